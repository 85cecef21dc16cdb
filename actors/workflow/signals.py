"""Where a signal goes: into a transition, down to a waiting child, among the kept ones, or back."""

from msgspec.structs import replace

from repertory.actors.workflow import rounds, steps
from repertory.actors.workflow.state import WorkflowState
from repertory.actors.workflow.view import View
from repertory.codecs.commands import Signal
from repertory.codecs.errors import OverloadedError, RefusedError
from repertory.codecs.workflow import Signalled, SignalReturned
from repertory.runtime import outbox
from repertory.runtime.step import Step


def index_name(key: str) -> str:
    return f"signal {key}"


def take(view: View, signal: Signal) -> None:
    """Use or keep a signal. A refusal is raised before anything is emitted."""
    step = view.step
    run, execution = step.state.run, step.state.execution
    state = view.workflow.states[run.state]
    meant_for_this_visit = signal.wait in ("", run.visit)
    listens = run.since is not None and not run.target and signal.event in state.events
    if listens and (meant_for_this_visit or signal.wait == execution.standing.wait):
        way = steps.way_for(view, state, signal)
        if way is None:
            raise RefusedError(f"no guard of state {run.state!r} lets this {signal.event!r} through")
        _record(step, signal)
        steps.leave(view, way, len(run.kept) - 1)
    elif signal.event in view.workflow.early and meant_for_this_visit and not (signal.wait and run.target):
        if len(run.kept) >= step.shell.limits.max_pending:
            raise OverloadedError(f"{step.address} keeps {len(run.kept):,} early events already")
        _record(step, signal)
    elif waiting := _waiting_children(step.state, signal.wait):
        _forward(step, signal, waiting)
    elif not meant_for_this_visit or (signal.wait and run.target):
        raise RefusedError(f"the wait that this {signal.event!r} answers is over")
    else:
        now = f"takes {', '.join(state.events) or 'no event'}"
        if execution.calls:
            now = f"is {execution.standing.status}"
        raise RefusedError(f"{step.address} cannot take {signal.event!r}: state {run.state!r} {now}")


def on_receipt(step: Step[WorkflowState], receipt: outbox.Receipt, signal: Signal) -> None:
    """The caller of a signal that a child refused gets that refusal."""
    callers = step.waiters.pop(_topic(signal), ())
    if receipt.refusal is None:
        return
    step.answers += [(future, receipt.refusal.error()) for future in callers]
    forwarded = step.state.run.forwarded if step.state.current and step.state.opened else {}
    for request, original in list(forwarded.items()):
        if original.wait == signal.wait:
            step.emit(SignalReturned(request))
            if original.key is not None:
                step.remember(index_name(original.key))


def _record(step: Step[WorkflowState], signal: Signal, request: str = "") -> None:
    step.emit(Signalled(step.state.execution.id, signal, request))
    if signal.key is not None:
        step.remember(index_name(signal.key))


def _waiting_children(state: WorkflowState, wait: str) -> list[str]:
    return [
        request
        for request, child in state.execution.children.items()
        if child.standing.wait and wait in ("", child.standing.wait)
        if not rounds.is_signalled(state, request)
    ]


def _forward(step: Step[WorkflowState], signal: Signal, waiting: list[str]) -> None:
    if len(waiting) > 1:
        raise RefusedError(f"{len(waiting):,} children of {step.address} are waiting; say which with wait=")
    child = step.state.execution.children[waiting[0]]
    pinned = replace(signal, wait=child.standing.wait)
    _record(step, pinned, waiting[0])
    mail = replace(pinned, key=step.new_id("signal"))  # by which the child drops a repeat
    outbox.send(step, child.address, mail)
    step.wait(_topic(mail))


def _topic(signal: Signal) -> str:
    return f"receipt {signal.key}"
