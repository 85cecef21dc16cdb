"""What a workflow instance remembers, and what each fact does to it."""

from typing import Any

import msgspec

from repertory.actors import state as shared
from repertory.actors.state import CallState, ExecutionsState, extend
from repertory.codecs import facts as common
from repertory.codecs import workflow as facts
from repertory.codecs.commands import Outcome, Signal
from repertory.codecs.errors import Failure
from repertory.runtime.behaviour import Applier


class Round(msgspec.Struct):
    """The children of one visit to a state. A request's id is the visit and its index here."""

    single: bool = False
    requests: list[facts.Request] = []
    outcomes: list[Outcome | None] = []
    launched: int = 0
    unread: list[int] = []  # replies that `on_reply` has yet to see, oldest first
    first_failed: int | None = None
    resumes: dict[int, str] = {}  # the executions of children that have not succeeded, for a retry
    joined: bool = False


class Run(msgspec.Struct):
    """The actions that it owes are its execution's `calls`, in order."""

    version: str
    fields: dict[str, Any]
    id: str  # of the execution that opened it
    state: str = ""
    visit: str = ""
    steps: int = 0
    kept: list[Signal] = []
    # These last for one visit.
    since: float | None = None
    round: Round | None = None
    forwarded: dict[str, str] = {}  # request: the wait that was signalled, until that child reports
    failure: Failure | None = None
    target: str = ""
    trigger: str = ""
    payload: Any = None
    # The first action owed.
    failures: int = 0
    backoff: facts.BackedOff | None = None
    # Once its execution has ended.
    last: str | None = None
    parked: dict[str, CallState] = {}


class WorkflowState(ExecutionsState, kw_only=True):
    opened: Run | None = None  # of the current execution, or of one that may go on
    graph: str = ""

    @property
    def run(self) -> Run:
        assert self.opened is not None
        return self.opened

    @property
    def round(self) -> Round:
        assert self.opened is not None and self.opened.round is not None
        return self.opened.round

    def place(self) -> tuple[str, Any]:
        return ("", None) if self.opened is None else (self.opened.state, self.opened.fields)


def index_of(request: str) -> int:
    return int(request.rpartition("/")[2])


def _started(state: WorkflowState, fact: common.Started) -> None:
    shared.APPLIERS[common.Started](state, fact)
    if state.opened is not None and state.opened.last == state.execution.submit.resumes:
        _resume(state, fact)  # its parent was retried
    else:
        state.opened = None


def _ended(state: WorkflowState, fact: common.Ended) -> None:
    """A child keeps its run however it ended: its parent may have failed before it heard, and ask again."""
    current = state.current
    shared.APPLIERS[common.Ended](state, fact)
    if current is not None and state.current is None and state.opened is not None:
        state.opened.parked, state.opened.last = current.calls, current.id
        if state.failed is None and not state.root:
            state.opened = None


def _resume(state: WorkflowState, fact: common.Retried | common.Started) -> None:
    """What succeeded stays done. What failed is owed again, under the same ids."""
    if (run := state.opened) is None:
        return
    state.execution.calls, run.parked = run.parked, {}
    run.steps, run.failures, run.forwarded = 0, 0, {}
    _rearm(state)
    if not run.target:
        run.failure = None
    if (round := run.round) is not None:
        for index in round.unread:
            if (outcome := round.outcomes[index]) is not None and outcome.failure is not None:
                round.outcomes[index] = None
        round.unread = [index for index in round.unread if round.outcomes[index] is not None]
        round.launched, round.first_failed = 0, None


def _rearm(state: WorkflowState) -> None:
    for call in state.execution.calls.values():
        if call.phase == "done":
            call.phase, call.value, call.error, call.failure = "ready", None, None, None


def _stood(state: WorkflowState, fact: common.Stood) -> None:
    if state.opened is not None and fact.outcome.standing.status in ("waiting", "suspended"):
        state.opened.steps = 0


def _opened(state: WorkflowState, fact: facts.Opened) -> None:
    execution = state.execution
    state.opened = Run(execution.version, {**execution.submit.input, **fact.defaults}, execution.id)


def _charted(state: WorkflowState, fact: facts.Charted) -> None:
    state.graph = fact.graph


def _migrated(state: WorkflowState, fact: facts.Migrated) -> None:
    run = state.run
    for call in state.execution.calls.values():
        call.name = fact.renamed(call.name, run.state, run.target)
    run.version, run.state, run.target, run.fields = fact.version, fact.state, fact.target, fact.fields


def _entered(state: WorkflowState, fact: facts.Entered) -> None:
    run, execution = state.run, state.execution
    run.state, run.visit, run.target, run.trigger = fact.state, fact.visit, "", ""
    run.since = run.round = run.failure = run.payload = None
    run.steps += 1
    run.failures = 0
    execution.calls = {fact.visit: CallState(fact.visit, fact.state, None)} if fact.acts else {}
    if run.kept:
        run.kept = [signal for signal in run.kept if not signal.wait]


def _leaving(state: WorkflowState, fact: facts.Leaving) -> None:
    run, execution = state.run, state.execution
    run.target, run.trigger, run.failures = fact.target, fact.trigger, 0
    run.round, run.forwarded, execution.children = None, {}, {}
    execution.calls = {call_id: CallState(call_id, name, None) for call_id, name in fact.calls.items()}
    if fact.signal is not None:
        run.payload, run.steps = run.kept.pop(fact.signal).payload, 0


def _acted(state: WorkflowState, fact: facts.Acted) -> None:
    run, owed = state.run, state.execution.calls
    del owed[next(iter(owed))]
    run.fields, run.failures, run.backoff = fact.change.onto(run.fields), 0, None


def _backed_off(state: WorkflowState, fact: facts.BackedOff) -> None:
    state.run.failures += 1
    state.run.backoff = fact
    _rearm(state)


def _stumbled(state: WorkflowState, fact: facts.Stumbled) -> None:
    state.run.failure, state.run.backoff = fact.failure, None


def _waited(state: WorkflowState, fact: facts.Waited) -> None:
    state.run.since = fact.since


def _signalled(state: WorkflowState, fact: facts.Signalled) -> None:
    if fact.request:
        state.run.forwarded[fact.request] = fact.signal.wait
    else:
        state.run.kept.append(fact.signal)


def _signal_returned(state: WorkflowState, fact: facts.SignalReturned) -> None:
    if (run := state.opened) is not None:
        run.forwarded = {request: wait for request, wait in run.forwarded.items() if wait != fact.wait}


def _asked(state: WorkflowState, fact: facts.Asked) -> None:
    run = state.run
    if fact.reply is None:
        run.round = Round(fact.single)
    round = state.round
    if fact.reply is not None:
        round.unread.remove(fact.reply)
    round.requests += fact.requests
    round.outcomes += [None] * len(fact.requests)
    run.fields = fact.change.onto(run.fields)


def _child_asked(state: WorkflowState, fact: common.ChildAsked) -> None:
    round, index = state.round, index_of(fact.request)
    round.launched, round.resumes[index] = index + 1, fact.execution_id


def _child_stood(state: WorkflowState, fact: common.ChildStood) -> None:
    state.run.forwarded.pop(fact.request, None)


def _child_ended(state: WorkflowState, fact: common.ChildEnded) -> None:
    round, index = state.round, index_of(fact.request)
    round.outcomes[index] = fact.outcome
    round.unread.append(index)
    state.run.forwarded.pop(fact.request, None)
    if fact.outcome.failure is None:
        del round.resumes[index]
    elif round.first_failed is None or index < round.first_failed:
        round.first_failed = index


def _joined(state: WorkflowState, fact: facts.Joined) -> None:
    run = state.run
    run.fields, run.round = fact.change.onto(run.fields), Round(joined=True)
    run.forwarded, state.execution.children = {}, {}


APPLIERS: dict[type, Applier] = {
    **shared.APPLIERS,
    common.Started: _started,
    common.Ended: _ended,
    common.Retried: extend(common.Retried, _resume),
    common.Stood: extend(common.Stood, _stood),
    common.ChildAsked: extend(common.ChildAsked, _child_asked),
    common.ChildStood: extend(common.ChildStood, _child_stood),
    common.ChildEnded: extend(common.ChildEnded, _child_ended),
    facts.Opened: _opened,
    facts.Charted: _charted,
    facts.Migrated: _migrated,
    facts.Entered: _entered,
    facts.Leaving: _leaving,
    facts.Acted: _acted,
    facts.BackedOff: _backed_off,
    facts.Stumbled: _stumbled,
    facts.Waited: _waited,
    facts.Signalled: _signalled,
    facts.SignalReturned: _signal_returned,
    facts.Asked: _asked,
    facts.Joined: _joined,
}
