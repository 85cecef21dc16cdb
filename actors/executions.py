"""What every kind of actor does with its messages: executions, one at a time and in order.

A kind subclasses `Executions` and writes `work`, which moves the current execution on.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from msgspec.structs import replace

from repertory.actors import calls, children, decisions, lifecycle
from repertory.actors.definition import Definition, Services
from repertory.actors.state import APPLIERS, RUNNING, CallState, Execution, ExecutionsState, S
from repertory.codecs import commands, errors, facts
from repertory.codecs.addresses import name_of, short_hash
from repertory.codecs.commands import Outcome, Overview, Standing, Submit
from repertory.codecs.errors import Failure, RefusedError
from repertory.codecs.events import Event
from repertory.codecs.handoff import Transfer
from repertory.codecs.lifecycle import Close
from repertory.codecs.messages import Usage
from repertory.codecs.values import canonical_json, digest
from repertory.runtime import outbox
from repertory.runtime.behaviour import Behaviour
from repertory.runtime.step import Step

D = TypeVar("D", bound=Definition[Any])
Handler = Callable[[Any, Step[Any], Any], None]

_OVERVIEW = "overview"
_NOTHING_USED = Usage()
_COMPLETED = Standing("completed")


class Executions(Behaviour[S], Generic[S, D]):
    """With no definition it can still be read, cancelled and answered; its work shows as blocked."""

    kind = ""
    state_type = ExecutionsState
    appliers = APPLIERS
    events: ClassVar[Mapping[type, Callable[[str, str, Any], list[Event]]]] = {}
    """For this kind's own facts: what readers of a stream see, given the address and execution."""

    def __init__(self, services: Services, definition: D | None = None) -> None:
        self.services = services
        self.definition = definition

    # For a kind to write

    def work(self, step: Step[S], definition: D) -> Standing | None:
        """Do what the current execution owes. Return how it stands, or None after `end`.

        A `RepertoryError` raised here fails the execution.
        """
        raise NotImplementedError

    def wind_up(self, step: Step[S], failure: Failure) -> None:
        """The current execution is about to end without an output: leave the state fit for the next."""

    def check_decision(self, step: Step[S], call: CallState, decision: commands.Decide) -> None:
        """Refuse a decision whose edited arguments or result the call cannot take."""

    def answerer(self, state: S) -> str:
        """The definition that answers for the current execution, if not this one."""
        return ""

    # The two entry points

    def decide(self, step: Step[S], message: Any) -> None:
        if step.state.purging:
            return lifecycle.while_purging(step, message)
        handler = self.handlers.get(type(message))
        if handler is None:
            if type(message) in lifecycle.HANDLERS:
                return lifecycle.HANDLERS[type(message)](step, message)
            self.require_definition(step)
            raise RefusedError(f"{step.address} takes no {type(message).__name__.lower()}")
        handler(self, step, message)

    def advance(self, step: Step[S]) -> None:
        state = step.state
        if state.purging:
            return lifecycle.purge_on(step)
        if not (step.actor.dormant or step.held):
            if state.alarms:
                self._ring(step)
            self.catch_up(step)
            if step.shell.awake is not None and state.current is not None:
                for child in state.current.children.values():
                    step.shell.rouse(child.address)
            if state.outbox:
                outbox.deliver(step)
        if state.current is not None:
            standing = state.current.standing
            step.status, step.reason = standing.status, standing.reason
            step.unfinished = step.unfinished or standing.status in ("running", "blocked")
            step.labels = () if standing.status == "running" else (standing.status,)
            step.labels += ("pending",) if standing.pending else ()
            step.backlog = len(state.queue) + (standing.status in ("running", "retrying"))
        elif state.failed is not None:
            step.labels = ("failed",)
        if step.held or state.closed:
            lifecycle.show(step)
        if step.waiters:
            self._answer_waiters(step)

    def catch_up(self, step: Step[S]) -> None:
        """Do the work that is owed, up to an execution that has to wait."""
        while step.state.current and not step.held and not self._stand(step, step.state.current):
            pass

    # Ending and resting

    def end(
        self,
        step: Step[S],
        output: Any = None,
        failure: Failure | None = None,
        note: str = "",
        transfer: Transfer | None = None,
    ) -> None:
        """End the current execution, and start the next."""
        execution = step.state.execution
        if failure is not None:
            calls.abandon(step, failure.message)
            self.wind_up(step, failure)
        children.cancel_all(step)
        self._close(step, execution.accepted, execution.usage, output, failure, note, transfer)
        step.actor.broken = ""
        self._begin(step)

    def _close(
        self,
        step: Step[S],
        accepted: facts.Accepted,
        usage: Usage,
        output: Any,
        failure: Failure | None,
        note: str = "",
        transfer: Transfer | None = None,
    ) -> None:
        execution_id, submit = accepted.execution_id, accepted.submit
        standing = Standing("completed", note) if note else _COMPLETED
        if failure is not None:
            cancelled = isinstance(failure.error(), errors.CancelledError)
            standing = Standing("cancelled" if cancelled else "failed")
        agent = self.answerer(step.state)
        outcome = Outcome(
            step.address, execution_id, standing, output, usage, submit.context, agent, failure, transfer
        )
        step.emit(facts.Ended(outcome, accepted.fingerprint, submit.trace))
        step.remember(execution_id)
        step.settle(execution_id, outcome)
        step.unbind(execution_id)
        step.actor.spent = submit.parent is not None and not submit.parent.keeps
        self._announce(step, submit, outcome, to_host=True)

    def _announce(self, step: Step[S], submit: Submit, outcome: Outcome, to_host: bool) -> None:
        if submit.parent is not None:
            report = commands.Report(submit.parent.request, step.position, outcome)
            outbox.send(step, submit.parent.address, report)
        elif to_host and self.services.notifies and not submit.only_edits:
            outcome = outcome if outcome.ended else replace(outcome, fields=step.state.place()[1])
            outbox.send(step, outbox.HOST, commands.Notice(step.new_id("notice"), outcome))

    def _begin(self, step: Step[S]) -> None:
        if step.state.current is None and step.state.queue:
            version = self.definition.version if self.definition else ""
            step.emit(facts.Started(next(iter(step.state.queue)), version))

    def _stand(self, step: Step[S], execution: Execution) -> bool:
        """False if the execution has ended."""
        before, standing = execution.standing, self._work(step, execution)
        if standing is None:
            return False
        if standing != before:
            context, agent = execution.submit.context, self.answerer(step.state)
            outcome = Outcome(step.address, execution.id, standing, None, execution.usage, context, agent)
            outcome = replace(outcome, state=step.state.place()[0])
            step.emit(facts.Stood(outcome))
            news = replace(standing, reason="") != replace(before, reason="")
            self._announce(step, execution.submit, outcome, to_host=news and standing.status != "running")
        return True

    def _work(self, step: Step[S], execution: Execution) -> Standing | None:
        if execution.deadline is not None and step.past(execution.deadline):
            self.end(step, failure=_deadline_passed())
            return None
        if step.actor.broken or self.definition is None:
            missing = f"this system has no {self.kind} named {name_of(step.address)!r}"
            return Standing("blocked", step.actor.broken or missing, execution.pending)
        step.scope = execution.id
        try:
            return self.work(step, self.definition)
        except errors.StoreError:
            raise
        except errors.RepertoryError as error:
            self.end(step, failure=error.failure())
            return None

    def _ring(self, step: Step[S]) -> None:
        """Queue delayed messages that are due, and drop queued ones whose deadline has passed."""
        state = step.state
        while state.agenda and step.past(state.alarms[execution_id := state.agenda[0]]):
            if execution_id in state.scheduled:
                step.emit(facts.Queued(execution_id))
            else:
                self._close(step, state.queue[execution_id], _NOTHING_USED, None, _deadline_passed())
        self._begin(step)

    def _answer_waiters(self, step: Step[S]) -> None:
        """No caller waits on a person, an outage or a timer: at rest, all are told how things stand."""
        state = step.state
        if _OVERVIEW in step.waiters:
            current = self._outcome(step, state.current.id) if state.current else None
            scheduled = {name: state.alarms[name] for name in state.scheduled}
            overview = Overview(step.address, current, tuple(state.queue), scheduled, state.closed)
            step.settle(_OVERVIEW, overview)
        if step.status != "running" or step.actor.dormant:
            topics = [topic for topic in step.waiters if _accepted(state, topic)]
        else:
            topics = [topic for topic in step.waiters if topic in state.scheduled] if state.scheduled else []
        for execution_id in topics:
            step.settle(execution_id, self._outcome(step, execution_id))

    def _outcome(self, step: Step[S], execution_id: str) -> Outcome | None:
        agent = self.answerer(step.state)
        return unfinished_outcome(step.address, step.state, execution_id, agent, step.held)

    def require_definition(self, step: Step[S]) -> None:
        if self.definition is None and not step.position:
            self.services.definition(name_of(step.address))

    def follow(self, step: Step[S], execution_id: str, ended: facts.Ended | None = None) -> None:
        """Answer a `tell` with the execution's id, and an `ask` with its outcome."""
        if not step.letter.follow:
            step.reply(execution_id)
        elif ended is not None:
            step.reply(ended.outcome)
        else:
            step.wait(execution_id)

    def join(self, step: Step[S], execution_id: str) -> None:
        """Follow an execution that may have ended. Call it before emitting anything."""
        ended = None if _accepted(step.state, execution_id) else step.recall(execution_id)
        if not isinstance(ended, facts.Ended) and not _accepted(step.state, execution_id):
            raise errors.NotFoundError(f"{step.address} has no execution {execution_id!r}")
        self.follow(step, execution_id, ended)

    # Messages

    def _submit(self, step: Step[S], submit: Submit) -> None:
        self.require_definition(step)
        state, fingerprint, execution_id = step.state, "", submit.execution_id
        if submit.key is not None:
            execution_id = f"exec_{short_hash(f'{state.incarnation} {submit.key}')}"
            content = canonical_json([submit.input, submit.parts, submit.edits, submit.context])
            fingerprint = digest(content)[:24]
        may_repeat = execution_id and not step.letter.fresh
        if may_repeat and (earlier := _accepted(state, execution_id) or step.recall(execution_id)):
            if earlier.fingerprint != fingerprint:
                conflict = errors.KeyConflictError(
                    f"key {submit.key!r} was used with another message or context"
                )
                conflict.execution_id = execution_id
                raise conflict
            return self.follow(step, execution_id, earlier if isinstance(earlier, facts.Ended) else None)
        self.check_admission(step, submit)
        if submit.chain and not step.position:
            state.root = submit.chain[0]
        execution_id = execution_id or step.new_id("exec")
        due = step.now + submit.after if submit.after else None
        deadline = submit.deadline if submit.timeout is None else (due or step.now) + submit.timeout
        interrupts = state.current is not None and submit.if_busy == "interrupt" and due is None
        step.emit(facts.Accepted(execution_id, submit, fingerprint, due, deadline))
        if due is None:
            step.bind(execution_id)
        self.follow(step, execution_id)
        if interrupts:
            interruption = errors.CancelledError("a newer message interrupted the execution")
            self.end(step, failure=interruption.failure())
        self._begin(step)

    def check_admission(self, step: Step[S], submit: Submit) -> None:
        state, limit = step.state, step.shell.limits.max_pending
        if state.closed:
            raise RefusedError(f"{step.address} is closed")
        if state.current is not None and submit.if_busy == "reject":
            raise errors.BusyError(f"{step.address} is busy with execution {state.current.id}")
        if len(state.queue) + len(state.scheduled) >= limit:
            raise errors.OverloadedError(f"{step.address} has {limit:,} messages waiting")
        if len(submit.chain) > children.MAX_DEPTH:
            raise errors.ExecutionLimitError(f"children are nested more than {children.MAX_DEPTH} deep")

    def _cancel(self, step: Step[S], cancel: commands.Cancel) -> None:
        self.require_definition(step)
        current, failure = step.state.current, errors.CancelledError("the execution was cancelled").failure()
        if current is not None and cancel.execution_id in ("", current.id):
            self.end(step, failure=failure)
        elif accepted := _accepted(step.state, cancel.execution_id):
            self._close(step, accepted, _NOTHING_USED, None, failure)
        elif cancel.execution_id and step.recall(cancel.execution_id) is None:
            raise errors.NotFoundError(f"{step.address} has no execution {cancel.execution_id!r}")
        else:
            return step.reply(False)
        step.reply(True)

    def _retry(self, step: Step[S], retry: commands.Retry) -> None:
        failed = step.state.failed
        if failed is not None and failed.id == retry.execution_id and not step.state.closed:
            timeout = failed.submit.timeout
            step.emit(facts.Retried(failed.id, None if timeout is None else step.now + timeout))
            step.bind(failed.id)
        elif not _accepted(step.state, retry.execution_id):
            ended = step.recall(retry.execution_id)
            if isinstance(ended, facts.Ended) and (status := ended.outcome.standing.status) != "completed":
                why = "was cancelled" if status == "cancelled" else "is no longer the last at this address"
                raise RefusedError(f"execution {retry.execution_id} {why}; send its message again")
        self.join(step, retry.execution_id)

    def _decide(self, step: Step[S], decision: commands.Decide) -> None:
        self.join(step, decisions.take(step, decision, self.check_decision))

    def _close_address(self, step: Step[S], message: Close) -> None:
        self.require_definition(step)
        lifecycle.close(step, message)

    def _inspect(self, step: Step[S], message: commands.Inspect) -> None:
        self.require_definition(step)
        step.wait(_OVERVIEW)

    handlers: ClassVar[Mapping[type, Handler]] = {
        Submit: _submit,
        commands.Watch: lambda self, step, watch: self.join(step, watch.execution_id),
        commands.Inspect: _inspect,
        commands.Cancel: _cancel,
        Close: _close_address,
        commands.Retry: _retry,
        commands.Decide: _decide,
        commands.Report: lambda self, step, report: children.on_report(step, report),
        calls.Finished: lambda self, step, finished: calls.on_finished(step, finished),
        outbox.Receipt: lambda self, step, receipt: children.on_receipt(step, receipt),
    }


def unfinished_outcome(
    address: str, state: ExecutionsState, execution_id: str, agent: str = "", held: str = ""
) -> Outcome | None:
    """How an execution that has not ended stands; None if the state holds no such execution."""
    accepted, current = _accepted(state, execution_id), state.current
    if accepted is None:
        return None
    context = accepted.submit.context
    if current is not None and current.id == execution_id:
        standing = replace(current.standing, status="blocked", reason=held) if held else current.standing
        outcome = Outcome(address, execution_id, standing, None, current.usage, context, agent)
        name, fields = state.place()
        return replace(outcome, state=name, fields=fields)
    ahead = (current.standing if current is not None else RUNNING).status
    reason = "it is not yet due" if execution_id in state.scheduled else f"the execution ahead is {ahead}"
    return Outcome(address, execution_id, Standing("queued", held or reason), context=context)


def _accepted(state: ExecutionsState, execution_id: str) -> facts.Accepted | None:
    if state.current is not None and state.current.id == execution_id:
        return state.current.accepted
    return state.queue.get(execution_id) or state.scheduled.get(execution_id)


def _deadline_passed() -> Failure:
    return errors.DeadlineError("the execution's deadline passed").failure()
