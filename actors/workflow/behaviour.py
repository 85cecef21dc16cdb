"""A workflow instance: each execution is one run of the graph, from its first state."""

from collections.abc import Awaitable
from typing import Any

from repertory.actors import children
from repertory.actors.executions import Executions
from repertory.actors.filters import screening
from repertory.actors.state import CallState
from repertory.actors.workflow import signals, steps
from repertory.actors.workflow.definition import Workflow
from repertory.actors.workflow.functions import guarded
from repertory.actors.workflow.state import APPLIERS, WorkflowState
from repertory.actors.workflow.versions import bring_up_to_date
from repertory.actors.workflow.view import View
from repertory.codecs import errors
from repertory.codecs import workflow as facts
from repertory.codecs.commands import Decide, Signal, Standing, Submit
from repertory.codecs.envelope import builtins_of
from repertory.codecs.events import Event, ToolCall
from repertory.codecs.values import canonical_json
from repertory.runtime import outbox
from repertory.runtime.step import Step
from repertory.runtime.world import World


def _entered(address: str, execution_id: str, fact: facts.Entered) -> list[Event]:
    entered = facts.StateEntered(address, execution_id, fact.state, fact.source, fact.trigger)
    return [entered, ToolCall(address, execution_id, fact.visit, fact.state, {})] if fact.acts else [entered]


def _leaving(address: str, execution_id: str, fact: facts.Leaving) -> list[Event]:
    return [ToolCall(address, execution_id, call_id, name, {}) for call_id, name in fact.calls.items()]


def _updated(address: str, execution_id: str, fact: facts.Acted | facts.Asked | facts.Joined) -> list[Event]:
    if fact.change == facts.NO_CHANGE:
        return []
    return [facts.FieldsUpdated(address, execution_id, facts.Change(**builtins_of(fact.change)))]


def _fits(step: Step[WorkflowState]) -> bool:
    """The memo is the run that has been found to fit the definition since the actor was loaded."""
    return step.state.opened is not None and step.actor.memo is step.state.opened


class WorkflowBehaviour(Executions[WorkflowState, Workflow[Any]]):
    kind = "workflow"
    state_type = WorkflowState
    appliers = APPLIERS
    events = {
        facts.Entered: _entered,
        facts.Leaving: _leaving,
        facts.Acted: _updated,
        facts.Asked: _updated,
        facts.Joined: _updated,
    }

    def screen(self, world: World, submit: Submit) -> Awaitable[Submit] | None:
        fields = self.definition.filtered if self.definition and type(submit.input) is dict else ()
        return screening(world, submit, {"": self.services.filters}, fields) if fields else None

    def work(self, step: Step[WorkflowState], definition: Workflow[Any]) -> Standing | None:
        state = step.state
        if not _fits(step):
            if state.opened is None:
                step.emit(facts.Opened(definition.fields.defaults(state.execution.submit.input)))
            elif misfit := bring_up_to_date(step, definition):
                return Standing("blocked", misfit, state.execution.pending)
            step.actor.memo = state.opened
            name, content = definition.chart
            if state.graph != name:
                step.batch.blobs[name] = content
                step.emit(facts.Charted(name))
        view = View(step, self.services, definition)
        if standing := steps.drive(view):
            return standing
        output = state.run.fields
        if (conclude := definition.conclude) is not None:
            shape, value = definition.output_shape, view.call(conclude)
            output = guarded(conclude.what, lambda: shape.dump(value, "the output"))
            shape.load(output)
        self.end(step, output)
        return None

    # Messages

    def check_admission(self, step: Step[WorkflowState], submit: Submit) -> None:
        if type(submit.input) is not dict or submit.edits:
            raise errors.RefusedError(f"{step.address} is a workflow, and takes a dict of fields only")
        super().check_admission(step, submit)

    def check_decision(self, step: Step[WorkflowState], call: CallState, decision: Decide) -> None:
        """A result given for an action is checked now, while the person can still correct it."""
        definition = self.definition
        if decision.verdict != "succeeded" or definition is None:
            return
        if _fits(step) or step.state.run.version == definition.version:
            try:
                View(step, self.services, definition).checked(definition.fields.stored(decision.value))
            except errors.InputError as error:
                raise errors.InputError(f"the result of call {call.id} does not fit: {error}") from None

    def _signal(self, step: Step[WorkflowState], signal: Signal) -> None:
        self.require_definition(step)
        earlier = None if signal.key is None else step.recall(signals.index_name(signal.key))
        if isinstance(earlier, facts.Signalled):
            first = earlier.signal
            if canonical_json([first.event, first.payload]) != canonical_json([signal.event, signal.payload]):
                raise errors.KeyConflictError(f"key {signal.key!r} was used with another event or payload")
            return self.join(step, earlier.execution_id)
        # Earlier letters and overdue timers come first. That may emit, so a refusal is now a reply.
        self.catch_up(step)
        execution = step.state.current
        try:
            if execution is None:
                raise errors.RefusedError(f"{step.address} cannot take {signal.event!r}: no run is under way")
            if self.definition is None or step.held or step.actor.broken or not _fits(step):
                raise errors.RefusedError(
                    f"{step.address} is blocked: {step.held or execution.standing.reason}"
                )
            verdict = signals.take(View(step, self.services, self.definition), signal)
        except errors.RepertoryError as refusal:
            return step.reply(refusal.with_traceback(None))
        if step.letter.follow or not verdict:
            self.follow(step, execution.id)
        if verdict:  # second, since at rest all topics are settled in order and the first answer stands
            step.wait(verdict)

    def _receipt(self, step: Step[WorkflowState], receipt: outbox.Receipt) -> None:
        mail = step.state.outbox[receipt.to][0]
        children.on_receipt(step, receipt)
        if type(mail) is Signal and not receipt.try_again:
            signals.on_receipt(step, receipt, mail)

    handlers = {**Executions.handlers, Signal: _signal, outbox.Receipt: _receipt}
