"""Getting one reply: plan it, send it, and decide what follows a failure."""

from functools import partial
from typing import Any

import msgspec

from repertory.actors.agent.budget import estimate_tokens
from repertory.actors.agent.definition import Agent
from repertory.actors.agent.knowledge import LlmInput
from repertory.actors.agent.memo import memo_of
from repertory.actors.agent.planning import Draft, Planner, Prepared
from repertory.actors.agent.retries import Retries
from repertory.actors.agent.sending import Audience, send
from repertory.actors.agent.setups import checked_settings
from repertory.actors.agent.shelves import NotInMemory, Shelves
from repertory.actors.agent.state import AgentState, input_message
from repertory.actors.calls import ToolContext, context_for
from repertory.actors.definition import Services
from repertory.codecs import errors
from repertory.codecs.agent import ModelFailed, ReasoningDropped
from repertory.codecs.commands import Standing
from repertory.codecs.context import CONVERSATION, Manifest
from repertory.codecs.errors import Failure, ModelError, failure_of
from repertory.codecs.messages import ToolSpec, Usage
from repertory.codecs.record import Record
from repertory.codecs.text import clean_text
from repertory.codecs.values import plain, seconds
from repertory.runtime.effects import Effect, run_callback
from repertory.runtime.step import Step


class Planned(msgspec.Struct):
    execution_id: str
    result: Prepared | Failure


class ModelCalls:
    def __init__(self, services: Services, agent: Agent[Any]) -> None:
        self._services, self._agent = services, agent
        self._planners: dict[str, Planner] = {}
        for model in services.models(agent.name) or agent.models:
            name = f"{model.name} {model.wire} {model.provider}"
            name += f"#{len(self._planners)}" if name in self._planners else ""  # with another key, say
            self._planners[name] = Planner(agent, model, name)
        self._retries = Retries([*self._planners.values()], seconds(agent.retry_for, "retry_for") or 0.0)
        self._hooks = (*services.before_llm_input, *agent.before_llm_input)
        self._filters = (*services.filters.output, *agent.filters.output)
        self._instructions = clean_text(agent.instructions) if isinstance(agent.instructions, str) else None
        users_code = self._hooks or agent.context_policy or agent.estimate is not estimate_tokens
        self._plans_inline = not users_code and self._instructions is not None

    def ask(self, step: Step[AgentState], tools: tuple[ToolSpec, ...]) -> Standing:
        """Move the next model call on, as far as it can go now."""
        turn, key = step.state.turn, _key(step)
        standing = self._retries.standing(step)
        if key in step.effects:
            return standing
        planner, pool = self._retries.choose(step)
        resume_at = max(turn.retry_at or 0.0, pool.held_until)
        if not step.past(resume_at):
            return self._retries.standing(step, resume_at)
        if not step.acquire([pool]):
            return standing
        manifest = step.state.manifest
        if not (turn.asking and manifest is not None and manifest.model == planner.name):
            manifest = self._plan(step, planner, tools)
        if manifest is not None:
            memo = memo_of(step)
            prepared, memo.prepared = memo.prepared, None
            audience = Audience(step.state.root or step.address, step.state.execution.id, turn.failures + 1)
            attempt = partial(send, planner.model, self._filters, manifest, prepared, memo.shelves, audience)
            step.run(key, attempt, [pool])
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
        manifest, error = step.state.manifest, failure.error()
        assert manifest is not None
        planner = self._planners[manifest.model]
        remedy = _remedy(step.state, planner, manifest, error)
        retry_at, tries = None, 1
        if remedy is None and isinstance(error, ModelError):
            retry_at, tries = self._retries.after(step, planner, error)
        step.emit(ModelFailed(manifest.call_id, failure, step.now, retry_at, usage, tries))
        if remedy is not None:
            step.emit(remedy)
        return remedy is not None or retry_at is not None

    def cancel(self, step: Step[AgentState]) -> str:
        """Stop the call in flight, and return the text that it had streamed."""
        effect = step.effects.get(_key(step))
        step.cancel(_key(step))
        return "".join(effect.progress or ()) if effect else ""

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
                call = LlmInput(input_message(ctx._submit).text, msgspec.to_builtins(planner.setups.settings))
                for hook in self._hooks:
                    await run_callback(shell.world, hook, ctx, call)
                draft.settings, draft.added = checked_settings(call.settings), call.added
            culprit = "the context policy or the estimate"
            view = shelves.view(shell.reader, draft.added)
            return Planned(
                ctx.execution_id, await run_callback(shell.world, planner.prepare, draft, view, True)
            )
        except errors.StoreError:
            raise
        except BaseException as error:
            effect.raise_if_interrupted(error)
            return Planned(ctx.execution_id, failure_of(error, culprit))


def _key(step: Step[AgentState]) -> str:
    return f"model {step.state.execution.id}"


def _remedy(
    state: AgentState, planner: Planner, manifest: Manifest, error: errors.RepertoryError
) -> Record | None:
    """A fact after which a new plan will differ from the one that the provider refused."""
    if isinstance(error, errors.ContextLengthError) and manifest.tokens > manifest.required_tokens:
        return planner.window.after_overflow(manifest.tokens, state.ratio, error.details)
    if error.details.get("stale_reasoning") and manifest.reasoning_from < state.extent(CONVERSATION).stop:
        return ReasoningDropped()
    return None
