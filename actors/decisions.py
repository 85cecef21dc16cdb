"""A person's answer for a call that waits, here or in a child: an approval, a rejection or a resolution."""

from collections.abc import Callable

from msgspec.structs import replace

from repertory.actors import calls, children
from repertory.actors.state import CallState, ExecutionsState, S
from repertory.codecs.commands import Decide, Pending
from repertory.codecs.errors import RefusedError
from repertory.codecs.facts import Decided
from repertory.runtime import outbox
from repertory.runtime.step import Step


def take(step: Step[S], decision: Decide, check: Callable[[Step[S], CallState, Decide], None]) -> str:
    """Record it, pass it on or refuse it, and return the id of the execution that it is for."""
    if step.held and not step.state.root:
        raise RefusedError(f"{step.address} is {step.held}")
    request, pending = _find_pending(step.state, decision.call_id)
    if pending is None or pending.needs != _needs(decision) or decision.round not in (None, pending.round):
        return _repeat(step, decision)
    if pending.expires is not None and pending.expires <= step.now:
        raise RefusedError(f"the approval of call {decision.call_id} has expired")
    if decision.verdict == "not_performed" and decision.round is None and step.recall(_index_name(decision)):
        raise RefusedError(
            f"call {decision.call_id} was already resolved once, ran again, and is unknown again; "
            f"pass round={pending.round} if this answer is for the new attempt"
        )
    execution = step.state.execution
    if not request:
        call = execution.calls[decision.call_id]
        if decision.verdict == "not_performed" and calls.is_running(step, call):
            raise RefusedError(f"call {call.id} is still running, so it cannot be run again yet")
        check(step, call, decision)
        calls.stop(step, call)
    decision = replace(decision, round=pending.round)
    record(step, decision, request)
    if request:
        outbox.send(step, execution.children[request].address, decision)
    return execution.id


def record(step: Step[S], decision: Decide, request: str = "") -> None:
    step.emit(Decided(step.state.execution.id, decision, request))
    step.remember(_index_name(decision))


def _repeat(step: Step[S], decision: Decide) -> str:
    """The same decision joins the first; a contrary one is refused."""
    earlier: Decided | None = step.recall(_index_name(decision))
    if earlier is None:
        raise RefusedError(f"no call {decision.call_id} at {step.address} is waiting for {_needs(decision)}")
    if (earlier.decision.verdict, earlier.decision.value) != (decision.verdict, decision.value):
        raise RefusedError(f"call {decision.call_id} was already decided: {earlier.decision.verdict}")
    return earlier.execution_id


def _find_pending(state: ExecutionsState, call_id: str) -> tuple[str, Pending | None]:
    """Also the request of the child that has it, if one does."""
    if state.current is None:
        return "", None
    if call_id in state.current.calls:
        return "", state.current.calls[call_id].waiting
    return children.find_pending(state, call_id) or ("", None)


def _needs(decision: Decide) -> str:
    return "approval" if decision.verdict in ("approved", "rejected") else "resolution"


def _index_name(decision: Decide) -> str:
    return f"{_needs(decision)} {decision.call_id}"
