"""Where a signal goes: into a transition, down to a waiting child, among the kept ones, or back."""

from msgspec.structs import replace

from repertory.actors.workflow import steps
from repertory.actors.workflow.state import WorkflowState
from repertory.actors.workflow.view import View
from repertory.codecs.addresses import short_hash
from repertory.codecs.commands import Signal
from repertory.codecs.errors import OverloadedError, RefusedError
from repertory.codecs.workflow import Signalled, SignalReturned
from repertory.runtime import outbox
from repertory.runtime.step import Step


def index_name(key: str) -> str:
    return f"signal {short_hash(key, 16)}"  # a key grows as it is passed down, and a store's keys are short


def take(view: View, signal: Signal) -> str:
    """Use, keep or pass on a signal. A refusal is raised before anything is emitted.

    If it is passed on, this returns the topic on which the child's verdict will be settled.
    """
    step, run, execution = view.step, view.step.state.run, view.step.state.execution
    state = view.workflow.states[run.state]
    is_current = not signal.wait or (signal.wait in (run.visit, execution.standing.wait) and not run.target)
    is_for_state = is_current and signal.event in state.events and not run.target
    if is_for_state and run.since is not None:
        way = steps.way_for(view, state, signal)
        if way is None:
            raise RefusedError(f"no guard of state {run.state!r} lets this {signal.event!r} through")
        _record(step, signal)
        steps.leave(view, way, len(run.kept) - 1)
    elif signal.event in view.workflow.early and (is_for_state or not signal.wait):
        if len(run.kept) >= step.shell.limits.max_pending:
            raise OverloadedError(f"{step.address} keeps {len(run.kept):,} early events already")
        _record(step, signal)
    elif waiting := _waiting_children(step.state, signal.wait):
        return _forward(step, signal, waiting)
    elif not is_current:
        raise RefusedError(f"the wait that this {signal.event!r} answers is over")
    else:
        why = "is still at work" if execution.calls else f"takes {', '.join(state.events) or 'no event'}"
        raise RefusedError(f"{step.address} cannot take {signal.event!r}: state {run.state!r} {why}")
    return ""


def _record(step: Step[WorkflowState], signal: Signal, request: str = "") -> None:
    step.emit(Signalled(step.state.execution.id, signal, request))
    if signal.key is not None:
        step.remember(index_name(signal.key))


# Passing a signal on. Its sender waits for the child's receipt, and is given the child's refusal.


def _waiting_children(state: WorkflowState, wait: str) -> list[str]:
    return [
        request
        for request, child in state.execution.children.items()
        if child.standing.wait and wait in ("", child.standing.wait) and request not in state.run.forwarded
    ]


def _forward(step: Step[WorkflowState], signal: Signal, waiting: list[str]) -> str:
    if len(waiting) > 1:
        raise RefusedError(f"{len(waiting):,} children of {step.address} are waiting; say which with wait=")
    child = step.state.execution.children[waiting[0]]
    pinned = replace(signal, wait=child.standing.wait)
    _record(step, pinned, waiting[0])
    mail_id = step.new_id("signal")  # by which the child drops a repeat
    outbox.send(step, child.address, replace(pinned, key=f"{mail_id} {signal.key or ''}"))
    return f"refusal {mail_id}" if step.letter.follow else f"receipt {mail_id}"


def on_receipt(step: Step[WorkflowState], receipt: outbox.Receipt, mail: Signal) -> None:
    mail_id, _, key = (mail.key or "").partition(" ")
    refusal = receipt.refusal and receipt.refusal.error()
    step.settle(f"receipt {mail_id}", refusal)
    if refusal is None:
        step.waiters.pop(f"refusal {mail_id}", None)
        return
    step.settle(f"refusal {mail_id}", refusal)
    step.emit(SignalReturned(mail.wait))
    if key:
        step.remember(index_name(key))
