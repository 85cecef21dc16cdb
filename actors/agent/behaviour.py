"""The agent's loop.

where the turn is          what is owed                        until
-------------------------  ----------------------------------  ---------------------------
input not entered          apply its edits, enter it           at once
a reply's calls are open   gate and run them (tool_calls.py)   all have ended; enter results
its one call is a handoff  end with a transfer (transfer.py)   at once
otherwise                  plan and send (model_calls.py)      a reply: calls, or the output
"""

from collections.abc import Awaitable
from typing import Any

import msgspec
from msgspec.structs import replace

from repertory.actors.agent import tool_calls, transfer
from repertory.actors.agent.definition import Agent
from repertory.actors.agent.memo import record
from repertory.actors.agent.model_calls import ModelCalls, Planned
from repertory.actors.agent.sending import Answered
from repertory.actors.agent.shelves import NotInMemory
from repertory.actors.agent.state import APPLIERS, AgentState
from repertory.actors.agent.tool_calls import Fetched, ToolCalls
from repertory.actors.agent.tools import redacted
from repertory.actors.agent.toolsets import ToolLoader
from repertory.actors.definition import Services
from repertory.actors.executions import Executions
from repertory.actors.filters import screening
from repertory.actors.state import RUNNING, CallState, edited_arguments
from repertory.codecs import agent as facts
from repertory.codecs import errors
from repertory.codecs.commands import Create, Decide, Standing, Submit
from repertory.codecs.context import ADDED, CONVERSATION, KNOWLEDGE, Item, Manifest
from repertory.codecs.errors import Failure
from repertory.codecs.events import AssistantMessage, Event, ToolCall
from repertory.codecs.facts import CallEnded
from repertory.codecs.messages import Call, Message, Reply, Text, Usage
from repertory.codecs.text import clean_text
from repertory.runtime.step import Step
from repertory.runtime.world import World

_MOST_CORRECTIONS = 2
_CUT_OFF = "the reply was cut off by the token limit"


def _reply_events(address: str, execution_id: str, fact: facts.Replied) -> list[Event]:
    text = fact.message.text
    events: list[Event] = [AssistantMessage(address, execution_id, text, fact.call_id)] if text else []
    for call in fact.message.calls:
        arguments = redacted(call.arguments, fact.redact.get(call.name, ()))
        events.append(ToolCall(address, execution_id, call.id, call.name, arguments))
    return events


class AgentBehaviour(Executions[AgentState, Agent[Any]]):
    kind = "agent"
    state_type = AgentState
    appliers = APPLIERS
    events = {facts.Replied: _reply_events}

    def __init__(self, services: Services, definition: Agent[Any] | None = None) -> None:
        super().__init__(services, definition)
        if definition is not None:
            self.model = ModelCalls(services, definition)
            self.calls = ToolCalls(services, definition)
            self._loader = ToolLoader(definition.name, definition.tools, self.calls.offer)
            self._filters = {"": services.filters, definition.name: definition.filters}

    def screen(self, world: World, submit: Submit) -> Awaitable[Submit] | None:
        return screening(world, submit, self._filters) if self.definition else None

    def work(self, step: Step[AgentState], definition: Agent[Any]) -> Standing | None:
        turn, submit = step.state.turn, step.state.execution.submit
        if turn.input_at is None:
            self._apply_edits(step, submit)
            if submit.only_edits:
                self.end(step)
                return None
            record(step, facts.InputEntered())
        if self._loader.sets and (loading := self._loader.load(step)):
            return loading
        if turn.reply is not None:
            try:
                handing_over = transfer.requested(step, submit.seat) if submit.seat else None
            except NotInMemory:
                return RUNNING
            if standing := self.calls.drive(step):
                return standing
            if failure := tool_calls.failure_among(step.state):
                raise failure.error()
            self._enter_results(step)
            if handing_over is not None:
                self.end(step, transfer=handing_over)
                return None
        if turn.had_last_word:  # a retry; a provider would continue that reply, or refuse the request
            record(
                step, facts.Corrected(Message("user", (Text("That reply could not be used. Try again."),)))
            )
        if not turn.asking:
            _check_limits(step.state, definition)
        transfers = tuple(map(transfer.spec_of, submit.seat.offers)) if submit.seat else ()
        return self.model.ask(step, self.calls.specs + transfers)

    def wind_up(self, step: Step[AgentState], failure: Failure) -> None:
        state = step.state
        streamed = self.model.cancel(step) if self.definition else ""
        if state.turn.input_at is None and state.execution.submit.parent:  # which sends its edits only once
            self._apply_edits(step, state.execution.submit)
        elif state.turn.reply is not None:
            self._enter_results(step)
        elif streamed and state.turn.asking and state.manifest is not None:
            partial = Message("assistant", (Text(clean_text(streamed)),), incomplete=True)
            record(step, facts.Replied(state.manifest.call_id, partial, Usage(model_calls=1)))

    def check_decision(self, step: Step[AgentState], call: CallState, decision: Decide) -> None:
        tool = self.calls.tools.get(call.name) if self.definition else None
        if decision.verdict == "approved" and decision.value is not None and tool is not None:
            try:
                tool.parse(edited_arguments(call, decision.value))
            except errors.InputError as error:
                raise errors.InputError(f"the edited arguments do not fit {tool.name}: {error}") from None

    def _apply_edits(self, step: Step[AgentState], submit: Submit) -> None:
        for edit in submit.edits:
            if edit.clear:
                step.emit(facts.Cleared(edit.shelf))
            for item in edit.items:
                record(step, facts.Shelved(edit.shelf, item))

    def _enter_results(self, step: Step[AgentState]) -> None:
        tools = self.calls.tools if self.definition else {}
        record(step, facts.ResultsEntered(tool_calls.result_messages(step.state, tools)))

    # Messages

    def _create(self, step: Step[AgentState], create: Create) -> None:
        if step.position:
            raise errors.RefusedError(f"{step.address} already exists; history can only start a new address")
        for shelf, items in ((KNOWLEDGE, create.knowledge), (CONVERSATION, create.history)):
            for item in items:
                record(step, facts.Shelved(shelf, item))
        step.reply()

    def _planned(self, step: Step[AgentState], planned: Planned) -> None:
        if step.state.current is None or step.state.current.id != planned.execution_id:
            return
        if isinstance(planned.result, Failure):
            self.end(step, failure=planned.result)
        else:
            self.model.on_planned(step, planned.result)

    def _answered(self, step: Step[AgentState], answered: Answered) -> None:
        state, manifest, result = step.state, step.state.manifest, answered.result
        if not (state.current and state.turn.asking and manifest and manifest.call_id == answered.call_id):
            return
        if isinstance(result, Failure):
            if not self.model.on_failure(step, result, answered.usage):
                self.end(step, failure=result)
        elif manifest.summary_until is not None:
            record(step, _summary(manifest, result))
        else:
            self._replied(step, answered, result)

    def _replied(self, step: Step[AgentState], answered: Answered, reply: Reply) -> None:
        prefix = step.new_id("call")
        parts = [
            Call(f"{prefix}_{index}", part.name, part.arguments) if type(part) is Call else part
            for index, part in enumerate(reply.parts)
        ]
        message = Message("assistant", tuple(parts), incomplete=reply.stop == "length")
        redact = self.calls.redacted_in(message)
        record(step, facts.Replied(answered.call_id, message, replace(reply.usage, model_calls=1), redact))
        if reply.stop == "refusal":
            self.end(step, failure=errors.ModelRefusalError(message.text or "the model refused").failure())
        elif step.state.turn.reply is not None:
            self._open_calls(step, answered, message)
        else:
            self._finish(step, message)

    def _open_calls(self, step: Step[AgentState], answered: Answered, message: Message) -> None:
        """Answer at once the calls that cannot run. If another lacks its tool later, a deploy took it."""
        assert self.definition is not None
        turn, limit = step.state.turn, self.definition.max_tool_calls
        offered = [spec.name for spec in answered.offered]
        for call in step.state.execution.calls.values():
            tool = self.calls.tools.get(call.name)
            if message.incomplete:
                step.emit(CallEnded(call.id, error=f"The call was not run: {_CUT_OFF}. Try a shorter one."))
            elif call.name not in offered and (tool is None or tool.name not in offered):
                known = ", ".join(offered) or "none"
                step.emit(
                    CallEnded(call.id, error=f"There is no tool {call.name!r}. The tools are: {known}.")
                )
        if turn.corrections > _MOST_CORRECTIONS:
            self.end(step, failure=errors.OutputError(f"{_CUT_OFF}, again and again").failure())
        elif limit is not None and turn.tool_calls > limit:
            self.end(step, failure=_past_limit("max_tool_calls", limit).failure())

    def _finish(self, step: Step[AgentState], message: Message) -> None:
        assert self.definition is not None
        typed, text = self.definition.typed_output, message.text
        if message.incomplete and (typed or not text):
            return self.end(step, failure=errors.OutputError(_CUT_OFF).failure())
        if typed is None:
            return self.end(step, text, note=_CUT_OFF if message.incomplete else "")
        try:
            output = typed.read(text)
        except errors.InputError as error:
            if step.state.turn.corrections >= _MOST_CORRECTIONS:
                return self.end(step, failure=errors.OutputError(f"the output is invalid: {error}").failure())
            schema = msgspec.json.encode(typed.schema).decode()
            advice = f"That reply is invalid: {error}. Reply with JSON alone, following this schema: {schema}"
            return record(step, facts.Corrected(Message("user", (Text(clean_text(advice)),))))
        self.end(step, output)

    handlers = {
        **Executions.handlers,
        Create: _create,
        Planned: _planned,
        Answered: _answered,
        Fetched: lambda self, step, fetched: self.calls.on_fetched(step, fetched),
    }


def _check_limits(state: AgentState, agent: Agent[Any]) -> None:
    if state.turn.model_calls >= agent.max_model_calls:
        raise _past_limit("max_model_calls", agent.max_model_calls)
    if agent.max_total_tokens is not None and state.execution.usage.total_tokens >= agent.max_total_tokens:
        raise _past_limit("max_total_tokens", agent.max_total_tokens)


def _past_limit(name: str, limit: int) -> errors.ExecutionLimitError:
    return errors.ExecutionLimitError(f"the execution reached {name}={limit:,} without an answer")


def _summary(manifest: Manifest, reply: Reply) -> facts.Summarised:
    assert manifest.summary_until is not None
    text = f"Summary of the conversation so far:\n{Message('assistant', reply.parts).text}"
    sources = tuple(span for span in manifest.spans if span.shelf != ADDED)
    item = Item((Message("user", (Text(text),)),), "summary", sources=sources)
    return facts.Summarised(item, manifest.summary_until, replace(reply.usage, model_calls=1))
