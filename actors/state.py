"""The state that every kind of actor has, and what each shared fact does to it."""

from bisect import bisect_left, insort
from typing import Any, Literal, TypeVar

import msgspec

from repertory.codecs import facts, lifecycle
from repertory.codecs.commands import Decide, Delivered, Pending, Standing, Submit
from repertory.codecs.errors import Failure
from repertory.codecs.messages import Usage
from repertory.runtime import outbox
from repertory.runtime.behaviour import Applier, State, unchanged

RUNNING = Standing()
_ONE_CALL = Usage(tool_calls=1)


class CallState(msgspec.Struct, gc=False):
    """A call of a tool or an action.

    new -> gated -> ready -> started -> done, skipping what it does not need. When a crash, a timeout or
    a cancellation hides the outcome, started -> unknown -> ready or done.
    """

    id: str
    name: str
    arguments: Any
    phase: Literal["new", "gated", "ready", "started", "unknown", "done"] = "new"
    attempt: int = 0
    due: float | None = None
    pending: Pending | None = None  # the last time that it waited for a person
    schema: str = ""
    edited: bool = False
    value: Any = None
    error: str | None = None
    failure: Failure | None = None

    @property
    def waiting(self) -> Pending | None:
        return self.pending if self.phase in ("gated", "unknown") else None


class Child(msgspec.Struct, gc=False):
    address: str
    execution_id: str
    position: int = 0
    standing: Standing = RUNNING
    answered: dict[str, int] = {}  # call id: round, for decisions that the child has yet to report on
    usage: Usage = Usage()  # the part of its usage that its parent has counted


class Execution(msgspec.Struct, gc=False):
    accepted: facts.Accepted
    deadline: float | None = None
    version: str = ""
    standing: Standing = RUNNING
    usage: Usage = Usage()
    calls: dict[str, CallState] = {}
    children: dict[str, Child] = {}

    @property
    def id(self) -> str:
        return self.accepted.execution_id

    @property
    def submit(self) -> Submit:
        return self.accepted.submit

    @property
    def pending(self) -> tuple[Pending, ...]:
        """Its own calls that wait for a person."""
        return tuple(call.waiting for call in self.calls.values() if call.waiting)


class ExecutionsState(State, kw_only=True):
    current: Execution | None = None
    queue: dict[str, facts.Accepted] = {}
    scheduled: dict[str, facts.Accepted] = {}
    alarms: dict[str, float] = {}  # for what has not started: when it is due, or else its deadline
    agenda: list[str] = []  # the keys of `alarms`, soonest first, and in order of arrival at one time
    failed: Execution | None = None  # the last execution, while it can be retried
    closed: bool = False
    purging: bool = False

    @property
    def execution(self) -> Execution:
        assert self.current is not None
        return self.current

    def place(self) -> tuple[str, Any]:
        """For a kind that has them: the state that the current execution is in, and its fields."""
        return "", None


S = TypeVar("S", bound=ExecutionsState)


def _accepted(state: ExecutionsState, fact: facts.Accepted) -> None:
    if fact.due is None:
        _enqueue(state, fact)
    else:
        state.scheduled[fact.execution_id] = fact
        _set_alarm(state, fact.execution_id, fact.due)


def _queued(state: ExecutionsState, fact: facts.Queued) -> None:
    _clear_alarm(state, fact.execution_id)
    _enqueue(state, state.scheduled.pop(fact.execution_id))


def _enqueue(state: ExecutionsState, accepted: facts.Accepted) -> None:
    state.queue[accepted.execution_id] = accepted
    if accepted.deadline is not None:
        _set_alarm(state, accepted.execution_id, accepted.deadline)


def _set_alarm(state: ExecutionsState, execution_id: str, at: float) -> None:
    state.alarms[execution_id] = at
    insort(state.agenda, execution_id, key=state.alarms.__getitem__)


def _clear_alarm(state: ExecutionsState, execution_id: str) -> None:
    if (at := state.alarms.get(execution_id)) is not None:
        first = bisect_left(state.agenda, at, key=state.alarms.__getitem__)
        del state.agenda[state.agenda.index(execution_id, first)], state.alarms[execution_id]


def _started(state: ExecutionsState, fact: facts.Started) -> None:
    accepted = state.queue.pop(fact.execution_id)
    if not state.queue:
        state.queue.clear()  # frees its table
    _clear_alarm(state, fact.execution_id)
    state.current, state.failed = Execution(accepted, accepted.deadline, fact.version), None


def _retried(state: ExecutionsState, fact: facts.Retried) -> None:
    assert state.failed is not None
    state.current = Execution(state.failed.accepted, fact.deadline, state.failed.version)
    state.current.usage, state.failed = state.failed.usage, None


def _stood(state: ExecutionsState, fact: facts.Stood) -> None:
    state.execution.standing = fact.outcome.standing


def _ended(state: ExecutionsState, fact: facts.Ended) -> None:
    ended, current = fact.outcome.execution_id, state.current
    if current is not None and current.id == ended:
        state.current = None
        if fact.outcome.standing.status == "failed":
            state.failed = Execution(current.accepted, version=current.version, usage=current.usage)
    else:
        _clear_alarm(state, ended)
        for waiting in (state.queue, state.scheduled):
            waiting.pop(ended, None)


def _gated(state: ExecutionsState, fact: facts.CallGated) -> None:
    call = state.execution.calls[fact.pending.call_id]
    call.phase, call.pending, call.schema = "gated", fact.pending, fact.schema


def _ready(state: ExecutionsState, fact: facts.CallAllowed | facts.CallNotPerformed) -> None:
    state.execution.calls[fact.call_id].phase = "ready"


def _decided(state: ExecutionsState, fact: facts.Decided) -> None:
    decision = fact.decision
    if fact.request:
        assert decision.round is not None
        state.execution.children[fact.request].answered[decision.call_id] = decision.round
        return
    call = state.execution.calls[decision.call_id]
    call.phase = "ready" if decision.verdict in ("approved", "not_performed") else "done"
    if decision.verdict == "approved" and decision.value is not None:
        call.arguments, call.edited = edited_arguments(call, decision.value), True
    elif decision.verdict == "succeeded":
        call.value = decision.value
    elif call.phase == "done":
        call.error = _explain(decision)


def edited_arguments(call: CallState, edit: dict[str, Any]) -> str:
    """A text that comes back as it was shown may be a redaction, so it keeps the model's value."""
    shown = call.pending.arguments if call.pending else {}
    kept = [name for name, value in edit.items() if type(value) is str and shown.get(name) == value]
    given = msgspec.json.decode(call.arguments) if kept else {}
    return msgspec.json.encode(edit | {name: given[name] for name in kept}).decode()


def _explain(decision: Decide) -> str:
    verdict = "The call was rejected and did not run" if decision.verdict == "rejected" else "The call failed"
    detail = decision.reason if decision.value is None else decision.value
    if not isinstance(detail, str):
        detail = msgspec.json.encode(detail).decode()
    return f"{verdict}: {detail}" if detail else f"{verdict}."


def _call_started(state: ExecutionsState, fact: facts.CallStarted) -> None:
    execution = state.execution
    call = execution.calls[fact.call_id]
    if not call.attempt:
        execution.usage += _ONE_CALL
    call.phase, call.attempt, call.due = "started", fact.attempt, fact.due


def _unknown(state: ExecutionsState, fact: facts.CallUnknown) -> None:
    call = state.execution.calls[fact.pending.call_id]
    call.phase, call.pending = "unknown", fact.pending


def _call_ended(state: ExecutionsState, fact: facts.CallEnded) -> None:
    call = state.execution.calls[fact.call_id]
    call.phase, call.value, call.error, call.failure = "done", fact.value, fact.error, fact.failure


def _child_asked(state: ExecutionsState, fact: facts.ChildAsked) -> None:
    state.execution.children[fact.request] = Child(fact.address, fact.execution_id)


def _child_stood(state: ExecutionsState, fact: facts.ChildStood) -> None:
    child = state.execution.children[fact.request]
    state.execution.usage += fact.usage - child.usage
    child.position, child.standing, child.usage = fact.position, fact.standing, fact.usage
    still = {(pending.call_id, pending.round) for pending in fact.standing.pending}
    child.answered = dict(answer for answer in child.answered.items() if answer in still)


def _child_ended(state: ExecutionsState, fact: facts.ChildEnded) -> None:
    child = state.execution.children.pop(fact.request)
    state.execution.usage += fact.outcome.usage - child.usage


def _delivered(state: ExecutionsState, fact: Delivered) -> None:
    mail = state.outbox[fact.to][0]
    outbox.APPLIERS[Delivered](state, fact)
    if fact.refusal is not None and type(mail) is Decide and state.current is not None:
        for child in state.current.children.values():
            child.answered.pop(mail.call_id, None)


def _closed(state: ExecutionsState, fact: lifecycle.Closed) -> None:
    state.closed = True


def _purging(state: ExecutionsState, fact: lifecycle.Purging) -> None:
    state.purging = True


APPLIERS: dict[type, Applier] = {
    **outbox.APPLIERS,
    Delivered: _delivered,
    facts.Accepted: _accepted,
    facts.Queued: _queued,
    facts.Started: _started,
    facts.Retried: _retried,
    facts.Stood: _stood,
    facts.Ended: _ended,
    facts.CallGated: _gated,
    facts.CallAllowed: _ready,
    facts.Decided: _decided,
    facts.CallStarted: _call_started,
    facts.CallUnknown: _unknown,
    facts.CallNotPerformed: _ready,
    facts.CallEnded: _call_ended,
    facts.LateResult: unchanged,
    facts.ChildAsked: _child_asked,
    facts.ChildStood: _child_stood,
    facts.ChildEnded: _child_ended,
    lifecycle.Closed: _closed,
    lifecycle.Released: unchanged,
    lifecycle.Purging: _purging,
}


def extend(fact_type: type, then: Applier) -> Applier:
    """The shared applier of a fact, followed by one kind's own."""
    shared = APPLIERS[fact_type]

    def both(state: Any, fact: Any) -> None:
        shared(state, fact)
        then(state, fact)

    return both


_URGENCY = ("running", "blocked", "resolution_required", "suspended", "retrying", "waiting", "queued")


def combine(standings: list[Standing]) -> Standing:
    """Work done side by side rests only when all of it does, and shows all that is pending."""
    if len(standings) == 1:
        return standings[0]
    first = min(standings, key=lambda standing: _URGENCY.index(standing.status))
    pending = tuple(each for standing in standings for each in standing.pending)
    return Standing(first.status, first.reason, pending, first.wait)
