"""The calls of one reply: checked, gated, run side by side, and made into messages in call order."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from repertory.actors import calls, children, decisions
from repertory.actors.agent.definition import Agent, AgentTool
from repertory.actors.agent.memo import memo_of
from repertory.actors.agent.state import AgentState
from repertory.actors.agent.tools import Tool, arguments_in
from repertory.actors.definition import Services
from repertory.actors.filters import Filter, filtered
from repertory.actors.state import RUNNING, CallState, combine
from repertory.codecs.commands import Decide, Pending, Standing, Submit
from repertory.codecs.context import KNOWLEDGE, Edit, Item, Span
from repertory.codecs.errors import Failure, FilteredError, InputError, RepertoryError
from repertory.codecs.facts import CallAllowed, CallEnded, CallGated
from repertory.codecs.messages import Message, Text
from repertory.runtime.effects import Effect
from repertory.runtime.step import Step
from repertory.runtime.world import World

log = logging.getLogger("repertory")

_DEFAULT_CAP = 100_000


class Fetched(msgspec.Struct):
    """What an effect made ready for a delegation: the knowledge to share, or the filtered answer."""

    call_id: str
    result: tuple[Item, ...] | CallEnded


class ToolCalls:
    def __init__(self, services: Services, agent: Agent[Any]) -> None:
        self._services, self._agent = services, agent
        self.offer(agent.tools_by_name)

    def offer(self, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self.specs = tuple(each.spec for each in dict.fromkeys(self.tools.values()))
        self._redact = {name: each.redact for name, each in self.tools.items() if each.redact}

    def redacted_in(self, message: Message) -> dict[str, tuple[str, ...]]:
        if not self._redact:
            return {}
        return {each.name: self._redact[each.name] for each in message.calls if each.name in self._redact}

    def drive(self, step: Step[AgentState]) -> Standing | None:
        """How the open calls stand; None when all have ended, or one has failed and the rest are quiet."""
        standings: list[Standing] = []
        exclusive, open_calls = False, step.state.execution.calls.values()
        failing = failure_among(step.state) is not None
        no_slot: set[str] = set()  # tools that can start nothing more in this step
        for call in open_calls:
            if call.phase == "done":
                continue
            tool = self.tools.get(call.name)
            if failing and not calls.is_running(step, call):
                continue
            # A call that runs alone waits for all before it, and holds back all after it.
            held_back = exclusive or (tool is not None and tool.alone and bool(standings))
            exclusive = exclusive or (tool is not None and tool.alone)
            if tool is None:
                missing = f"{self._agent.name} has no tool {call.name!r}"
                standings.append(Standing("blocked", missing, (call.waiting,) if call.waiting else ()))
            elif (held_back or call.name in no_slot) and self._needs_only_a_slot(call, tool):
                continue
            elif standing := self._drive(step, call, tool, held_back):
                standings.append(standing)
                if self._needs_only_a_slot(call, tool):
                    no_slot.add(call.name)
        if failing:
            return RUNNING if any(each.status == "running" for each in standings) else None
        if not standings and any(call.phase != "done" for call in open_calls):
            return self.drive(step)  # what held the others back has just ended
        return combine(standings) if standings else None

    def _needs_only_a_slot(self, call: CallState, tool: Tool) -> bool:
        if call.phase == "new":
            cleared = self._services.approval is None and not tool.requires_approval
        else:
            cleared = call.phase == "ready" and call.schema in ("", tool.schema_digest)
        return cleared and not isinstance(tool, AgentTool)

    def _drive(self, step: Step[AgentState], call: CallState, tool: Tool, held_back: bool) -> Standing | None:
        if call.id in step.state.execution.children or call.id in step.state.turn.answers:
            return self._follow_child(step, call, tool)
        if call.phase == "gated":
            return self._wait_for_approval(step, call)
        arguments = None
        if call.phase != "unknown" and not calls.is_running(step, call):
            try:
                arguments = tool.parse(call.arguments)
            except InputError as error:
                if call.phase == "started":
                    return Standing("blocked", f"a call in flight does not fit today's {tool.name}: {error}")
                step.emit(CallEnded(call.id, error=f"Invalid arguments for {tool.name}: {error}"))
                return None
        if call.phase == "new":
            self._gate(step, call, tool, arguments)
        elif call.phase == "ready" and call.schema not in ("", tool.schema_digest):
            self._ask_approval(
                step, call, tool, f"the parameters of {tool.name} changed after it was asked for"
            )
        phase: str = call.phase
        if phase in ("gated", "done"):
            return self._wait_for_approval(step, call) if phase == "gated" else None
        if held_back and call.phase in ("new", "ready"):
            return None
        if isinstance(tool, AgentTool) and arguments is not None:
            return self._delegate(step, call, tool, arguments["input"])
        return calls.drive(step, self._services, call, tool, arguments, self._screen(step, tool))

    # Approval

    def _gate(self, step: Step[AgentState], call: CallState, tool: Tool, arguments: Any) -> None:
        predicate, policy = tool.requires_approval, self._services.approval
        if policy is None and not predicate:
            return
        ctx, verdict = calls.context_for(step, self._services), None
        try:
            if policy is not None:
                verdict = policy(
                    ctx, Pending(call.id, tool.name, arguments_in(call.arguments), "approval", step.address)
                )
            if verdict is None:
                asks = tool.bind(predicate, ctx, arguments)() if callable(predicate) else predicate
                verdict = "ask" if asks else "allow"
        except (Exception, SystemExit) as error:
            log.error(
                "The approval check of %s raised %s, so a person is asked", tool.name, type(error).__name__
            )
        if verdict == "allow":
            step.emit(CallAllowed(call.id))
        elif verdict == "reject":
            _reject(step, call, "policy", "it is not allowed")
        else:
            self._ask_approval(step, call, tool)

    def _ask_approval(self, step: Step[AgentState], call: CallState, tool: Tool, reason: str = "") -> None:
        expires = None if tool.approval_timeout is None else step.now + tool.approval_timeout
        shown, turn = tool.shown(call), calls.next_round(call)
        pending = Pending(call.id, tool.name, shown, "approval", step.address, reason, turn, expires)
        step.emit(CallGated(pending, tool.schema_digest))

    def _wait_for_approval(self, step: Step[AgentState], call: CallState) -> Standing | None:
        assert call.pending is not None
        if call.pending.expires is not None and step.past(call.pending.expires):
            _reject(step, call, "timer", "nobody approved it in time")
            return None
        return Standing("suspended", pending=(call.pending,))

    # Delegation

    def _delegate(self, step: Step[AgentState], call: CallState, tool: AgentTool, request: str) -> Standing:
        extent = step.state.extent(KNOWLEDGE)
        if not tool.share_knowledge or extent.start == extent.stop:
            children.ask(step, call.id, tool.agent.name, Submit(request))
            return RUNNING
        shelves = memo_of(step).shelves.view(step.shell.reader, ())
        span, call_id = Span(KNOWLEDGE, extent.start, extent.stop), call.id

        async def fetch(effect: Effect) -> Fetched:
            items = await effect.actor.shell.world.in_thread("read", lambda: shelves.items([span]))
            return Fetched(call_id, tuple(items))

        step.run(call.id, fetch)
        return RUNNING

    def _follow_child(self, step: Step[AgentState], call: CallState, tool: Tool) -> Standing | None:
        outcome = step.state.turn.answers.get(call.id)
        if outcome is None:
            return children.standing([step.state.execution.children[call.id]])
        error = outcome.failure and f"{tool.name} failed: {outcome.failure.message}"
        result, screen = CallEnded(call.id, outcome.output, error or None), self._screen(step, tool)
        if screen is None:
            step.emit(result)
            return None

        async def fetch(effect: Effect) -> Fetched:
            return Fetched(result.call_id, await screen(result))

        if call.id not in step.effects:
            step.run(call.id, fetch)
        return RUNNING

    def on_fetched(self, step: Step[AgentState], fetched: Fetched) -> None:
        call = step.state.current.calls.get(fetched.call_id) if step.state.current else None
        if call is None:
            return
        if isinstance(fetched.result, CallEnded):
            return step.emit(fetched.result)
        tool = self.tools[call.name]
        assert isinstance(tool, AgentTool)
        submit = Submit(tool.parse(call.arguments)["input"], edits=(Edit(KNOWLEDGE, fetched.result),))
        children.ask(step, call.id, tool.agent.name, submit)

    def _screen(self, step: Step[AgentState], tool: Tool) -> calls.Screen | None:
        filters = (*self._services.filters.tool_result, *self._agent.filters.tool_result, *tool.filters)
        return partial(_filter_result, step.shell.world, filters) if filters else None


def failure_among(state: AgentState) -> Failure | None:
    for call in state.execution.calls.values():
        if call.failure is not None:
            return call.failure
    return None


def result_messages(state: AgentState, tools: Mapping[str, Tool]) -> tuple[Message, ...]:
    """An honest result for every call, ended or not."""
    messages = []
    for call in state.execution.calls.values():
        tool = tools.get(call.name)
        text, is_error = _result_text(state, call)
        cap = tool.max_result_chars if tool else _DEFAULT_CAP
        if len(text) > cap:
            text = f"{text[:cap]}\n[{len(text) - cap:,} more characters were cut]"
        if call.edited and tool is not None:
            text = f"[The approver changed the arguments to {_text_of(tool.shown(call))}]\n{text}"
        messages.append(Message("tool", (Text(text),), call.id, is_error))
    return tuple(messages)


def _result_text(state: AgentState, call: CallState) -> tuple[str, bool]:
    if call.failure is not None:
        return f"Error: {call.failure.message}", True
    if call.error is not None:
        return f"Error: {call.error}", True
    if call.phase == "done":
        return _text_of(call.value), False
    if call.phase == "unknown" or call.id in state.execution.children or call.id in state.turn.answers:
        return "Error: The call was interrupted. Whether it took effect is unknown.", True
    return "Error: The call was not run, because the work was stopped first.", True


def _text_of(value: Any) -> str:
    return value if type(value) is str else msgspec.json.encode(value).decode()


def _reject(step: Step[AgentState], call: CallState, by: str, reason: str) -> None:
    decisions.record(step, Decide(call.id, "rejected", by, reason))


async def _filter_result(world: World, filters: Sequence[Filter], result: CallEnded) -> CallEnded:
    """Errors are filtered too: they can quote the same data as a result."""
    try:
        if result.failure is not None:
            message = await filtered(world, filters, result.failure.message)
            return replace(result, failure=replace(result.failure, message=message))
        if result.error is not None:
            return replace(result, error=await filtered(world, filters, result.error))
        text = _text_of(result.value)
        kept = await filtered(world, filters, text)
        return result if kept == text else replace(result, value=kept)
    except FilteredError as blocked:
        note = f"The tool ran, but its result was withheld: {blocked.failure().message}"
        if result.failure is not None:
            return replace(result, failure=replace(result.failure, message=note))
        return CallEnded(result.call_id, error=note)
    except RepertoryError as error:
        return CallEnded(result.call_id, failure=error.failure())
