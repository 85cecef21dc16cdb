"""Running users' code that has effects, a tool or a workflow's action, at most once."""

import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from repertory.actors.definition import Services
from repertory.actors.state import RUNNING, CallState, S
from repertory.codecs.addresses import CHILD, check_address, name_of
from repertory.codecs.commands import Pending, Standing, Submit
from repertory.codecs.errors import (
    CallFailedError,
    Failure,
    InputError,
    OutcomeUnknownError,
    ToolError,
    describe,
)
from repertory.codecs.facts import CallEnded, CallNotPerformed, CallStarted, CallUnknown, LateResult
from repertory.codecs.text import clean_text
from repertory.codecs.values import plain, seconds
from repertory.runtime import outbox
from repertory.runtime.effects import Effect, Pool, is_async
from repertory.runtime.step import Step
from repertory.runtime.waits import CALLER

log = logging.getLogger("repertory")


class _NotPerformed:
    def __repr__(self) -> str:
        return "NOT_PERFORMED"

    def __reduce__(self) -> str:
        return "NOT_PERFORMED"  # the same object on a cluster's hosts


NOT_PERFORMED: Final[Any] = _NotPerformed()
"""What `reconcile` returns when it finds that the call had no effect."""

_MOST_ATTEMPTS = 20  # a call that kills its process would otherwise do so for ever


@dataclass(slots=True)
class ToolContext:
    """What a tool, an action, a predicate or a hook is told about the work that it serves."""

    address: str
    execution_id: str
    idempotency_key: str
    """The same for every attempt at one call, and for no other call. Empty outside a call."""
    _submit: Submit = field(repr=False)
    _services: Services = field(repr=False)
    _effect: Effect | None = field(default=None, repr=False)
    _sends: list[tuple[str, Submit]] = field(default_factory=list, repr=False)

    @property
    def deps(self) -> Any:
        return self._services.deps

    @property
    def context(self) -> Any:
        """The `context=` of the message that started the execution. Each read gives a copy."""
        return msgspec.to_builtins(self._submit.context)

    @property
    def cancelled(self) -> bool:
        """Whether its result is no longer awaited. A coroutine is cancelled as well."""
        return self._effect is not None and self._effect.cancelled

    def tell(self, address: str, message: Any, *, after: float | timedelta | None = None) -> None:
        """Send a message once, if and when this call's result is committed."""
        if not self.idempotency_key or self._effect is None:
            raise InputError("ctx.tell works only inside a tool or an action")
        if check_address(address).startswith(CHILD):
            raise InputError(f"{address} is a child's address; only its parent can send to it")
        submit = replace(
            self._services.definition(name_of(address)).submit(message),
            key=f"{self.idempotency_key}/{len(self._sends)}",
            context=self._submit.context,
            trace=self._submit.trace,
            after=seconds(after, "after"),
        )
        self._sends.append((address, submit))

    def _enter(self, effect: Effect) -> None:
        """Mark the running task as one that this execution waits for."""
        self._effect = effect
        CALLER.set((effect, (*self._submit.chain, self.address)))


def context_for(step: Step[Any], services: Services, call_id: str = "") -> ToolContext:
    accepted = step.state.execution.accepted
    return ToolContext(step.address, accepted.execution_id, call_id, accepted.submit, services)


class Operation:
    """Users' code, and what its author says may be done with it."""

    name: str
    function: Callable[..., Any]
    idempotent: bool = False
    reconcile: Callable[..., Any] | None = None
    timeout: float | None = None
    max_concurrency: int | None = None

    def bind(self, function: Callable[..., Any], ctx: ToolContext, arguments: Any) -> Callable[[], Any]:
        """`function`, which is this operation's or its `reconcile`, with its arguments filled in."""
        raise NotImplementedError

    def shown(self, call: CallState) -> Any:
        """The arguments of a call as a person who must answer for it sees them."""
        return call.arguments

    def stored(self, value: Any) -> Any:
        return plain(value, f"the result of {self.name}")


Screen = Callable[[CallEnded], Awaitable[CallEnded]]


class Finished(msgspec.Struct, gc=False):
    """What an attempt, or the `reconcile` that asked after it, came to."""

    attempt: int
    result: CallEnded | CallNotPerformed | CallUnknown
    sends: list[tuple[str, Submit]] = []


def drive(
    step: Step[Any],
    services: Services,
    call: CallState,
    operation: Operation,
    arguments: Any,
    screen: Screen | None = None,
) -> Standing | None:
    """Move a call that needs no approval towards its end, and say how it stands; None if it is done.

    `arguments` goes to `operation.bind`. `screen` sees the result before it is stored.
    """
    if call.phase == "unknown":
        assert call.pending is not None
        return Standing("resolution_required", call.pending.reason, (call.pending,))
    if is_running(step, call):
        due = call.due if call.phase == "started" and call.id in step.effects else None
        if due is None or not step.past(due):
            return RUNNING
        if operation.idempotent:
            step.cancel(call.id)
            step.emit(CallEnded(call.id, error=f"{operation.name} timed out."))
            return None
        step.emit(_unknown(step.address, call, operation, "it timed out, and may still finish"))
    elif call.phase != "started" or (operation.idempotent and call.attempt < _MOST_ATTEMPTS):
        return _start(step, services, call, operation, arguments, screen)
    elif operation.reconcile is not None and call.attempt < _MOST_ATTEMPTS:
        return _reconcile(step, services, call, operation, arguments, screen)
    else:
        step.emit(_unknown(step.address, call, operation, "its process stopped while it ran"))
    return drive(step, services, call, operation, arguments, screen)


def is_running(step: Step[Any], call: CallState) -> bool:
    return call.id in step.effects or f"reconcile {call.id}" in step.effects


def on_finished(step: Step[S], finished: Finished) -> None:
    result, current = finished.result, step.state.current
    call_id = result.pending.call_id if isinstance(result, CallUnknown) else result.call_id
    call = current.calls.get(call_id) if current is not None else None
    if call is not None and call.attempt == finished.attempt and call.phase in ("started", "unknown"):
        step.emit(result)
        for to, submit in finished.sends:
            outbox.send(step, to, submit)
    elif isinstance(result, CallEnded):
        step.emit(LateResult(result))


def abandon(step: Step[S], reason: str) -> None:
    """Stop waiting for the current execution's calls. What has started is unknown, not failed."""
    for call in step.state.execution.calls.values():
        stop(step, call)
        if call.phase == "started":
            step.emit(_unknown(step.address, call, None, reason))


def stop(step: Step[Any], call: CallState) -> None:
    step.cancel(call.id)
    step.cancel(f"reconcile {call.id}")


def next_round(call: CallState) -> int:
    return call.pending.round + 1 if call.pending else 1


def _unknown(address: str, call: CallState, operation: Operation | None, why: str) -> CallUnknown:
    shown = operation.shown(call) if operation else None
    reason = f"the outcome of {call.name} is unknown: {why}"
    return CallUnknown(Pending(call.id, call.name, shown, "resolution", address, reason, next_round(call)))


def _pools(step: Step[Any], operation: Operation, function: Callable[..., Any]) -> list[Pool]:
    pools = [step.shell.pool(operation, operation.max_concurrency)] if operation.max_concurrency else []
    return pools if is_async(function) else [*pools, step.shell.threads]


def _start(
    step: Step[Any],
    services: Services,
    call: CallState,
    operation: Operation,
    arguments: Any,
    screen: Screen | None,
) -> Standing:
    pools = _pools(step, operation, operation.function)
    if step.acquire(pools):
        due = None if operation.timeout is None else step.now + operation.timeout
        step.emit(CallStarted(call.id, call.attempt + 1, due))
        if due is not None:
            step.past(due)
        ctx = context_for(step, services, call.id)
        attempt = partial(_attempt, operation, arguments, ctx, call, call.attempt, screen)
        step.run(call.id, attempt, pools, lingers=True)
    return RUNNING


async def _attempt(
    operation: Operation,
    arguments: Any,
    ctx: ToolContext,
    call: CallState,
    attempt: int,
    screen: Screen | None,
    effect: Effect,
) -> Finished:
    ctx._enter(effect)
    call_id, sends, in_doubt = ctx.idempotency_key, [], False
    try:
        value = await effect.call(operation.bind(operation.function, ctx, arguments), operation.name)
    except ToolError as error:
        result = CallEnded(call_id, error=clean_text(str(error)))
        in_doubt = isinstance(error, OutcomeUnknownError) and not operation.idempotent
    except BaseException as error:
        effect.raise_if_interrupted(error)
        # Without the exception's text, which may quote a redacted argument or what a filter removes.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("%s raised %s at %s\n%s", operation.name, type(error).__name__, ctx.address, frames)
        result = _failed(call_id, f"{operation.name} raised {describe(error)}", error)
    else:
        result = _returned(operation, call_id, value)
        sends = ctx._sends if result.failure is None else []
    effect.see_through()
    result = await screen(result) if screen else result
    if in_doubt:
        return Finished(attempt, _unknown(ctx.address, call, operation, result.error or "it could not tell"))
    return Finished(attempt, result, sends)


def _returned(operation: Operation, call_id: str, value: Any) -> CallEnded:
    try:
        return CallEnded(call_id, operation.stored(value))
    except Exception as error:
        return _failed(call_id, f"{operation.name} ran, but what it returned cannot be kept: {error}", error)


def _failed(call_id: str, message: str, error: BaseException) -> CallEnded:
    return CallEnded(call_id, failure=Failure(CallFailedError.code, message, {"cause": type(error).__name__}))


def _reconcile(
    step: Step[Any],
    services: Services,
    call: CallState,
    operation: Operation,
    arguments: Any,
    screen: Screen | None,
) -> Standing:
    reconcile, attempt = operation.reconcile, call.attempt
    assert reconcile is not None
    ctx, unknown = context_for(step, services, call.id), _unknown(step.address, call, operation, "")

    def still_unknown(why: str) -> Finished:
        return Finished(attempt, CallUnknown(replace(unknown.pending, reason=unknown.pending.reason + why)))

    async def ask(effect: Effect) -> Finished:
        ctx._enter(effect)
        try:
            bound = operation.bind(reconcile, ctx, arguments)
            found = await effect.call(bound, f"reconcile of {operation.name}")
        except OutcomeUnknownError:
            return still_unknown("reconcile could not tell either")
        except ToolError as error:
            result = CallEnded(ctx.idempotency_key, error=clean_text(str(error)))
        except BaseException as error:
            effect.raise_if_interrupted(error)
            raised = CallEnded(ctx.idempotency_key, error=f"reconcile raised {describe(error)}")
            return still_unknown((await screen(raised) if screen else raised).error or "reconcile raised")
        else:
            if found is None:
                return still_unknown("reconcile returned None, not a result or NOT_PERFORMED")
            if found is NOT_PERFORMED and not effect.actor.shell.ownership.predecessor_is_dead:
                return still_unknown("reconcile found nothing, but the last owner may still be running it")
            if found is NOT_PERFORMED:
                return Finished(attempt, CallNotPerformed(ctx.idempotency_key))
            result = _returned(operation, ctx.idempotency_key, found)
        return Finished(attempt, await screen(result) if screen else result, ctx._sends)

    pools = _pools(step, operation, reconcile)
    if step.acquire(pools):
        step.run(f"reconcile {call.id}", ask, pools)
    return RUNNING
