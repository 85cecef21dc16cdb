"""Asking another actor and following it, through the outbox alone. Nothing here blocks."""

import logging
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from repertory.actors.state import RUNNING, Child, ExecutionsState, S, combine
from repertory.codecs.addresses import child_address, short_hash
from repertory.codecs.commands import Cancel, Outcome, Parent, Pending, Report, Standing, Submit
from repertory.codecs.errors import Failure, NotFoundError
from repertory.codecs.facts import ChildAsked, ChildEnded, ChildStood
from repertory.runtime import outbox
from repertory.runtime.step import Step

log = logging.getLogger("repertory")

MAX_DEPTH = 16


def ask(step: Step[Any], request: str, name: str, submit: Submit, member: str = "") -> None:
    """Start an execution at a child of definition `name`. Its end comes back as a `ChildEnded` fact.

    `request` must differ from the other open requests. The child is fresh, unless `member` names
    one that this actor keeps.
    """
    execution = step.state.execution
    unique = step.new_id("request")
    address = child_address(name, step.address, f"{step.state.incarnation} {member}" if member else unique)
    execution_id = f"exec_{short_hash(unique)}"
    step.emit(ChildAsked(request, address, execution_id))
    own = execution.submit
    inherited = replace(
        submit,
        context=own.context,
        deadline=execution.deadline,
        stream=own.stream,
        trace=own.trace,
        execution_id=execution_id,
        parent=Parent(step.address, execution.id, request, bool(member)),
        chain=(*own.chain, step.address),
    )
    outbox.send(step, address, inherited)


def on_report(step: Step[S], report: Report) -> None:
    step.reply()
    child = _open_child(step.state, report.request, report.outcome.execution_id)
    if child is None or report.position <= child.position:
        return
    if report.outcome.ended:
        step.emit(ChildEnded(report.request, replace(report.outcome, context=None)))
    else:
        step.emit(ChildStood(report.request, report.position, report.outcome.standing, report.outcome.usage))


def on_receipt(step: Step[S], receipt: outbox.Receipt) -> None:
    """Take any receipt. A child that cannot take its mail cannot report either, so this stands in for it."""
    mail, refusal = step.state.outbox[receipt.to][0], receipt.refusal
    request = mail.parent.request if type(mail) is Submit and mail.parent else ""
    child = _open_child(step.state, request, mail.execution_id) if type(mail) is Submit else None
    if child is not None and refusal is not None and refusal.code == NotFoundError.code:
        receipt = replace(receipt, try_again=True)  # a rollback may bring its definition back
    outbox.on_receipt(step, receipt)
    if receipt.try_again:
        if refusal is not None:
            _block(step, receipt.to, refusal)
    elif child is None:
        if refusal is not None and type(mail) is Submit and not request:
            log.error("%s refused a message from %s: %s", receipt.to, step.address, refusal.message)
    elif refusal is not None:
        outcome = Outcome(child.address, child.execution_id, Standing("failed"), failure=refusal)
        step.emit(ChildEnded(request, outcome))
    elif not child.position and child.standing != RUNNING:  # it was blocked, and has yet to report
        step.emit(ChildStood(request, 0, RUNNING))


def _block(step: Step[S], address: str, cause: Failure) -> None:
    blocked = Standing("blocked", f"{address} takes no message: {cause.message}")
    for request, child in step.state.current.children.items() if step.state.current else ():
        if child.address == address and child.standing != blocked:
            step.emit(ChildStood(request, child.position, blocked, child.usage))


def cancel_all(step: Step[S]) -> None:
    for child in step.state.execution.children.values():
        outbox.send(step, child.address, Cancel(child.execution_id))


def standing(children: Iterable[Child]) -> Standing:
    """How some open children stand together."""
    at_rest_or_pending, running = [], False
    for child in children:
        if child.standing == RUNNING:
            running = True
        elif child.answered:  # it will move when the decision reaches it
            left = tuple(each for each in child.standing.pending if each.call_id not in child.answered)
            at_rest_or_pending.append(Standing(pending=left))
        else:
            at_rest_or_pending.append(child.standing)
    return combine([RUNNING, *at_rest_or_pending] if running else at_rest_or_pending)


def find_pending(state: ExecutionsState, call_id: str) -> tuple[str, Pending] | None:
    for request, child in state.execution.children.items():
        for pending in child.standing.pending:
            if pending.call_id == call_id and call_id not in child.answered:
                return request, pending
    return None


def _open_child(state: ExecutionsState, request: str, execution_id: str) -> Child | None:
    child = state.current.children.get(request) if state.current is not None else None
    return child if child is not None and child.execution_id == execution_id else None
