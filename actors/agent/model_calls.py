"""Getting one reply: plan it, send it, and decide what follows a failure."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from repertory.actors.agent.definition import Agent
from repertory.actors.agent.planning import Draft, LlmInput, Planner, Prepared
from repertory.actors.agent.shelves import NotInMemory, Shelves, rebuild
from repertory.actors.agent.state import AgentState, shelved_by
from repertory.actors.calls import ToolContext, context_for
from repertory.actors.definition import Services
from repertory.actors.filters import Filter, filtered
from repertory.actors.models import ModelRequest
from repertory.actors.state import RUNNING
from repertory.codecs import errors
from repertory.codecs.agent import ModelFailed, ReasoningDropped, WindowLearned
from repertory.codecs.commands import Standing, Submit
from repertory.codecs.context import CONVERSATION, Manifest
from repertory.codecs.errors import Failure, ModelError, failure_of
from repertory.codecs.events import ReasoningDelta, TextDelta
from repertory.codecs.messages import Call, Message, Opaque, Part, Reply, Text, ToolSpec, Usage
from repertory.codecs.record import Record
from repertory.codecs.text import clean_text
from repertory.codecs.values import plain, seconds
from repertory.runtime.effects import Effect, Pool, run_callback
from repertory.runtime.step import Step
from repertory.runtime.world import World

_QUICK_TRIES = 3  # of each model, before the execution rests
_FIRST_DELAY = 0.2
_LONGEST_DELAY = 60.0
_LONGEST_QUIET_WAIT = 3.0  # a caller is told of any longer one
_SHRINK = 0.6


class Planned(msgspec.Struct):
    execution_id: str
    result: Prepared | Failure


class Answered(msgspec.Struct):
    call_id: str
    result: Reply | Failure
    offered: Sequence[ToolSpec] = ()
    usage: Usage | None = None  # of a reply that a filter blocked


class Memo:
    def __init__(self, shelves: Shelves) -> None:
        self.shelves = shelves
        self.prepared: Prepared | None = None


def memo_of(step: Step[AgentState]) -> Memo:
    actor = step.actor
    if actor.memo is None:
        agent: Agent[Any] | None = actor.behaviour.definition  # type: ignore[attr-defined]
        reader = step.shell.reader if step.shell.store.local else None
        actor.memo = Memo(
            Shelves(step.address, reader, agent.estimate) if agent else Shelves(step.address, reader)
        )
    memo: Memo = actor.memo
    return memo


def record(step: Step[AgentState], fact: Record) -> None:
    """Emit a fact, and shelve the item that it makes."""
    if placed := shelved_by(step.state, fact):
        shelf, item = placed
        position = step.state.extent(shelf).stop
        step.append(shelf, position, item)
        memo_of(step).shelves.shelf(shelf).put(position, item)
    step.emit(fact)


def input_message(submit: Submit) -> Message:
    if submit.parts:
        return Message("user", submit.parts)
    text = submit.input if type(submit.input) is str else msgspec.json.encode(submit.input).decode()
    return Message("user", (Text(text),))


class ModelCalls:
    def __init__(self, services: Services, agent: Agent[Any]) -> None:
        self._services, self._agent = services, agent
        self._planners = [Planner(agent, model) for model in services.models(agent.name) or agent.models]
        self._hooks = (*services.before_llm_input, *agent.before_llm_input)
        self._filters = (*services.filters.output, *agent.filters.output)
        self._instructions = clean_text(agent.instructions) if isinstance(agent.instructions, str) else None
        self._plans_inline = not (self._hooks or agent.context_policy or self._instructions is None)

    def ask(self, step: Step[AgentState], tools: tuple[ToolSpec, ...]) -> Standing:
        """Move the next model call on, as far as it can go now."""
        turn, key = step.state.turn, _key(step)
        outage = turn.failures >= _QUICK_TRIES * len(self._planners)
        standing = Standing("retrying", turn.cause) if outage else RUNNING
        if key in step.effects:
            return standing
        planner, pool = self._choose(step)
        resume_at = max(turn.retry_at or 0.0, pool.held_until)
        if not step.past(resume_at):
            if (
                resume_at - step.now > _LONGEST_QUIET_WAIT
                or step.state.execution.standing.status == "retrying"
            ):
                return Standing("retrying", turn.cause if turn.failures else "the provider asked for a pause")
            return standing
        if not step.acquire([pool]):
            return standing
        manifest = step.state.manifest
        if not (turn.asking and manifest is not None and manifest.model == planner.name):
            manifest = self._plan(step, planner, tools)
        if manifest is not None:
            memo = memo_of(step)
            prepared, memo.prepared = memo.prepared, None
            audience = (step.state.root or step.address, step.state.execution.id, turn.failures + 1)
            step.run(key, partial(self._send, planner, manifest, prepared, memo.shelves, audience), [pool])
        return standing

    def on_planned(self, step: Step[AgentState], prepared: Prepared) -> None:
        manifest, last, memo = prepared.manifest, step.state.manifest, memo_of(step)
        if last is None or last.setup != manifest.setup:
            step.batch.blobs.update(prepared.setup.blobs)
        step.emit(manifest)
        memo.prepared = prepared
        if manifest.omitted or step.state.summarised:
            memo.shelves.keep_only(manifest.spans)

    def on_failure(self, step: Step[AgentState], failure: Failure, usage: Usage | None) -> bool:
        """Record a failed attempt, and return whether there will be another."""
        turn, manifest, error = step.state.turn, step.state.manifest, failure.error()
        assert manifest is not None
        planner = next(each for each in self._planners if each.name == manifest.model)
        retry_at = self._retry_at(step, planner, error) if isinstance(error, ModelError) else None
        step.emit(ModelFailed(manifest.call_id, failure, step.now, retry_at, usage))
        if isinstance(error, errors.ContextLengthError) and manifest.tokens > manifest.required_tokens:
            step.emit(self._smaller_window(step.state, planner, manifest, error.details))
            return True
        if (
            error.details.get("stale_reasoning")
            and manifest.reasoning_from < step.state.extent(CONVERSATION).stop
        ):
            step.emit(ReasoningDropped())
            return True
        return turn.asking

    def cancel(self, step: Step[AgentState]) -> str:
        """Stop the call in flight, and return the text that it had streamed."""
        effect = step.effects.get(_key(step))
        step.cancel(_key(step))
        return "".join(effect.progress or ()) if effect else ""

    # Choosing a model and a moment

    def _choose(self, step: Step[AgentState]) -> tuple[Planner, Pool]:
        failures, count = step.state.turn.failures, len(self._planners)
        first = failures // _QUICK_TRIES if failures < _QUICK_TRIES * count else failures % count
        in_turn = self._planners[first:] + self._planners[:first]
        choices = [(each, step.shell.pool(each.model, each.model.max_concurrency)) for each in in_turn]
        if count == 1:
            return choices[0]
        return min(choices, key=lambda choice: max(choice[1].held_until, step.now + _LONGEST_QUIET_WAIT))

    def _retry_at(self, step: Step[AgentState], planner: Planner, error: ModelError) -> float | None:
        turn, count = step.state.turn, len(self._planners)
        quick = _QUICK_TRIES * count
        patience = seconds(self._agent.retry_for, "retry_for") or 0.0
        if turn.failures + 1 < quick and (error.transient or isinstance(error, errors.MalformedReplyError)):
            doublings = turn.failures % _QUICK_TRIES
        elif error.transient and step.now - turn.failing_since < patience:
            doublings = min(turn.failures + 1 - quick + _QUICK_TRIES, 16)
        else:
            return None
        delay = min(_FIRST_DELAY * 2**doublings, _LONGEST_DELAY) * step.shell.world.random.uniform(0.5, 1.0)
        if pause := min(error.details.get("retry_after") or 0.0, max(patience, _LONGEST_QUIET_WAIT)):
            pool = step.shell.pool(planner.model, planner.model.max_concurrency)
            pool.held_until = max(pool.held_until, step.now + pause)
            delay += pause if count == 1 else 0.0
        return float(step.now + delay)

    @staticmethod
    def _smaller_window(
        state: AgentState, planner: Planner, manifest: Manifest, said: dict[str, Any]
    ) -> WindowLearned:
        """Whatever the provider said, the next budget is well below the request that it refused."""
        ratio = max(state.ratio, (said.get("tokens") or 0) / manifest.tokens)
        window = said.get("window") or max(int(manifest.tokens * ratio * _SHRINK), 1)
        allowed = planner.budget(window, ratio)
        if allowed > manifest.tokens * 0.95:
            ratio *= allowed / (manifest.tokens * _SHRINK)
        return WindowLearned(planner.window_key, window, ratio)

    # Planning

    def _plan(self, step: Step[AgentState], planner: Planner, tools: tuple[ToolSpec, ...]) -> Manifest | None:
        """Plan in this step when nothing can block. Otherwise start an effect that does, and return None."""
        draft, shelves = planner.draft(step.state, step.new_id("model"), tools), memo_of(step).shelves
        draft.instructions = self._instructions or ""
        if self._plans_inline:
            try:
                prepared = planner.prepare(draft, shelves, may_block=False)
            except NotInMemory:
                pass
            else:
                self.on_planned(step, prepared)
                return prepared.manifest
        for name in draft.extents:
            shelves.shelf(name)  # so that what the effect reads stays in this cache
        ctx = context_for(step, self._services)
        step.run(_key(step), partial(self._plan_outside, planner, draft, shelves.view(None, ()), ctx))
        return None

    async def _plan_outside(
        self, planner: Planner, draft: Draft, shelves: Shelves, ctx: ToolContext, effect: Effect
    ) -> Planned:
        ctx._enter(effect)
        shell, culprit = effect.actor.shell, "the instructions function"
        try:
            if callable(self._agent.instructions):
                instructions = await run_callback(shell.world, self._agent.instructions, ctx)
                if not isinstance(instructions, str):
                    raise errors.CallbackError(f"{culprit} returned {type(instructions).__name__}, not text")
                draft.instructions = plain(instructions, "the instructions")
            if self._hooks:
                culprit = "a before_llm_input hook"
                call = LlmInput(input_message(ctx._submit).text, msgspec.to_builtins(planner.settings))
                for hook in self._hooks:
                    await run_callback(shell.world, hook, ctx, call)
                draft.settings, draft.added = plain(call.settings, "the model's settings"), call.added
            culprit = "the context policy"
            view = shelves.view(shell.reader, draft.added)
            return Planned(
                ctx.execution_id, await run_callback(shell.world, planner.prepare, draft, view, True)
            )
        except errors.StoreError:
            raise
        except BaseException as error:
            effect.raise_if_interrupted(error)
            return Planned(ctx.execution_id, failure_of(error, culprit))

    # Sending

    async def _send(
        self,
        planner: Planner,
        manifest: Manifest,
        prepared: Prepared | None,
        shelves: Shelves,
        audience: tuple[str, str, int],
        effect: Effect,
    ) -> Answered:
        shell = effect.actor.shell
        if prepared is not None and prepared.manifest is manifest:
            setup, body = prepared.setup.setup, prepared.body
        else:
            setup, body = await shell.world.in_thread(
                "read", lambda: rebuild(shelves, shell.reader, manifest)
            )
        on_delta = None
        if manifest.stream:
            on_delta = (lambda kind, text: None) if self._filters else _publisher(effect, manifest, *audience)

        def messages() -> list[Message]:
            return shelves.view(shell.reader, manifest.added).messages(manifest.spans)

        try:
            reply = await planner.model.complete(ModelRequest(body, setup, on_delta, shell.http, messages))
            reply = replace(reply, parts=tuple([_storable(part) for part in reply.parts]))
        except BaseException as error:
            effect.raise_if_interrupted(error)
            return Answered(manifest.call_id, failure_of(error, f"model {planner.model.name}", ModelError))
        if self._filters and manifest.summary_until is None:
            try:
                reply = await _filter_reply(shell.world, self._filters, reply)
            except errors.RepertoryError as error:
                return Answered(manifest.call_id, error.failure(), usage=replace(reply.usage, model_calls=1))
            if manifest.stream and (text := Message("assistant", reply.parts).text):
                _publisher(effect, manifest, *audience)("text", text)
        return Answered(manifest.call_id, reply, setup.tools)


def _key(step: Step[AgentState]) -> str:
    return f"model {step.state.execution.id}"


def _publisher(effect: Effect, manifest: Manifest, root: str, execution_id: str, attempt: int) -> Any:
    publish, address, call_id = effect.actor.shell.feeds.publish, effect.actor.address, manifest.call_id
    effect.progress = streamed = []

    def on_delta(kind: str, text: str) -> None:
        if kind == "text":
            streamed.append(text)
            publish(root, TextDelta(address, execution_id, text, call_id, attempt))
        else:
            publish(root, ReasoningDelta(address, execution_id, text, call_id, attempt))

    return on_delta


def _storable(part: Part) -> Part:
    if isinstance(part, Text):
        return Text(clean_text(part.text))
    if isinstance(part, Call):
        return Call("", clean_text(part.name), clean_text(part.arguments))
    if isinstance(part, Opaque):
        return Opaque(part.provider, clean_text(part.json), clean_text(part.text))
    raise TypeError(f"a reply cannot hold {type(part).__name__}")


async def _filter_reply(world: World, filters: Sequence[Filter], reply: Reply) -> Reply:
    """The text is filtered whole. Signed reasoning cannot be edited, so it is kept or dropped."""
    text = Message("assistant", reply.parts).text
    kept: Text | None = Text(await filtered(world, filters, text)) if text else None
    parts: list[Part] = []
    for part in reply.parts:
        if isinstance(part, Text):
            if kept is not None:
                parts.append(kept)
            kept = None
        elif not (isinstance(part, Opaque) and part.text and await _changes(world, filters, part.text)):
            parts.append(part)
    return replace(reply, parts=tuple(parts))


async def _changes(world: World, filters: Sequence[Filter], text: str) -> bool:
    try:
        return await filtered(world, filters, text) != text
    except errors.FilteredError:
        return True
