"""A state's children: asked within a bound, read one by one, and joined in the order asked."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from repertory.actors import children
from repertory.actors.state import Child
from repertory.actors.workflow.asks import Ask, Reply
from repertory.actors.workflow.functions import Inline, guarded
from repertory.actors.workflow.graph import Asking
from repertory.actors.workflow.state import Round, WorkflowState, index_of
from repertory.actors.workflow.view import View
from repertory.codecs.commands import Standing
from repertory.codecs.errors import CallbackError, ExecutionLimitError
from repertory.codecs.values import plain
from repertory.codecs.workflow import NO_CHANGE, Asked, Joined, Request

_MOVING = Child("", "")  # stands for a waiting child to which a signal is on its way


def drive(view: View, asking: Asking) -> Standing | None:
    """How the children stand; None once they are joined. Raises the error that fails the state."""
    step = view.step
    if step.state.run.round is None:
        step.emit(_asked(view, asking.ask, view.call(asking.ask)))
    round, execution = step.state.round, step.state.execution
    enough = _read(view, asking, round)
    if not enough and round.first_failed is not None and not asking.keeps_errors:
        return _fail(view, round, round.first_failed)
    if not enough:
        _launch(view, asking, round)
        if execution.children:
            return standing_of(step.state, list(execution.children))
    change = NO_CHANGE
    if asking.join is not None:
        replies = [_reply(view, at) for at in range(len(round.requests)) if _is_usable(asking, round, at)]
        given = replies[0] if round.single and replies else None if round.single else replies
        change = view.returned(asking.join, view.call(asking.join, given))
    children.cancel_all(step)
    step.emit(Joined(change))
    return None


def standing_of(state: WorkflowState, requests: list[str]) -> Standing:
    """A member takes its asks in order, so only its first says how it stands."""
    open_children, signalled = state.execution.children, state.run.forwarded
    firsts: dict[str, Child] = {}
    for request in requests:
        child = open_children[request]
        firsts.setdefault(child.address, _MOVING if request in signalled else child)
    return children.standing(firsts.values())


def _read(view: View, asking: Asking, round: Round) -> bool:
    """Give `on_reply` what has come. True as soon as `until` holds."""
    if asking.until is not None and view.call(asking.until):
        return True
    if asking.on_reply is None:
        return False
    for index in [each for each in round.unread if _is_usable(asking, round, each)]:
        view.step.emit(_asked(view, asking.on_reply, view.call(asking.on_reply, _reply(view, index)), index))
        if asking.until is not None and view.call(asking.until):
            return True
    return False


def _is_usable(asking: Asking, round: Round, index: int) -> bool:
    outcome = round.outcomes[index]
    return outcome is not None and (outcome.failure is None or asking.keeps_errors)


def _launch(view: View, asking: Asking, round: Round) -> None:
    step, run, execution = view.step, view.step.state.run, view.step.state.execution
    for index in range(round.launched, len(round.requests)):
        if len(execution.children) >= asking.max_concurrency:
            return
        if round.outcomes[index] is None:
            request, name = round.requests[index], f"{run.visit}/{index}"
            submit = replace(request.submit, timeout=asking.timeout, resumes=round.resumes.get(index, ""))
            member = f"{run.id} {request.name} {request.member}" if request.member else name
            children.ask(step, name, request.name, submit, member)


def _fail(view: View, round: Round, failed: int) -> Standing:
    """An earlier child may still fail, and comes first. None is cut off in mid-work, or in doubt."""
    state = view.step.state
    open_children = list(state.execution.children)
    if open_children and (standing := standing_of(state, open_children)).status == "running":
        return standing
    if awaited := [
        request
        for request, child in state.execution.children.items()
        if index_of(request) < failed or any(each.needs == "resolution" for each in child.standing.pending)
    ]:
        return standing_of(state, awaited)
    error = _reply(view, failed).error
    assert error is not None
    raise error


def _reply(view: View, index: int) -> Reply:
    round = view.step.state.round
    request, outcome = round.requests[index], round.outcomes[index]
    assert outcome is not None
    return Reply(index, request, outcome, view.services.definitions.get(outcome.agent or request.name))


def _asked(view: View, function: Inline, returned: Any, reply: int | None = None) -> Asked:
    items = returned if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    asks = [each for each in items if isinstance(each, Ask)]
    updates = [each for each in items if isinstance(each, dict)]
    if len(asks) + len(updates) < len(items) or len(updates) > 1:
        raise CallbackError(f"{function.what} must return Asks and at most one dict, not {returned!r:.200}")
    depth = 0 if reply is None else view.step.state.round.requests[reply].depth + 1
    if asks and depth >= view.workflow.max_steps:
        raise ExecutionLimitError(f"{function.what} asked again max_steps={depth:,} times in a row")
    requests = tuple(_request(view, each, depth) for each in asks)
    change = view.returned(function, updates[0] if updates else None)
    return Asked(requests, change, reply is None and isinstance(returned, Ask), reply)


def _request(view: View, ask: Ask, depth: int) -> Request:
    to = view.services.definition(getattr(ask.to, "name", str(ask.to)))
    submit = guarded(f"the input of {to.name}", partial(to.submit, ask.message))
    if ask.filtered and "" in view.step.state.execution.submit.screened:
        submit = replace(submit, screened=("",))
    tag = None if ask.tag is None else plain(ask.tag, "the tag of an Ask")
    return Request(to.name, submit, plain(str(ask.member), "a member"), tag, depth)
