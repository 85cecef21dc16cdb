"""Writing answers: JSON, typed errors, server-sent events, and the lines of a batch."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from starlette.types import Receive, Send

from repertory import api
from repertory.codecs import errors
from repertory.codecs.events import Event
from repertory.server.operations import Events
from repertory.streams import Finished

log = logging.getLogger("repertory")

encode = msgspec.json.Encoder().encode
Header = tuple[bytes, bytes]

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ALWAYS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]
_EXTRA = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}

EXECUTION_FAILED = 422
STATUSES: dict[type[errors.RepertoryError], int] = {
    errors.LimitError: 413,
    errors.InputError: 400,
    errors.FilteredError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.KeyConflictError: 409,
    errors.RefusedError: 409,
    errors.OverloadedError: 429,
    errors.ClosedError: 503,
    errors.OwnershipError: 503,
}


def typed(error: Exception) -> errors.RepertoryError:
    if isinstance(error, errors.RepertoryError):
        return error
    log.error("An HTTP request failed", exc_info=error)
    return errors.RepertoryError("the server failed; its log says why")


def status_of(error: errors.RepertoryError) -> int:
    if error.execution_id and not isinstance(error, errors.KeyConflictError):
        return EXECUTION_FAILED  # whatever its cause, the request itself was taken
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


async def respond(
    send: Send, body: bytes, status: int = 200, media_type: bytes = b"application/json", *extra: Header
) -> None:
    headers = [*_ALWAYS, (b"content-type", media_type), (b"content-length", b"%d" % len(body)), *extra]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, error: errors.RepertoryError, status: int = 0, *extra: Header) -> None:
    status = status or status_of(error)
    body = encode(api.Refusal(api.Problem.of(error)))
    await respond(send, body, status, b"application/json", *_EXTRA.get(status, ()), *extra)


async def send_answers(receive: Receive, send: Send, answers: Sequence[Awaitable[bytes]]) -> None:
    """Each line as soon as it is ready."""
    ready: list[bytes] = []
    arrival = asyncio.Event()

    async def collect(answer: Awaitable[bytes]) -> None:
        ready.append(await answer)
        arrival.set()

    async def write_all(write: Callable[[bytes], Awaitable[None]]) -> None:
        missing = len(answers)
        while missing:
            await arrival.wait()
            lines, ready[:] = ready[:], []
            arrival.clear()
            missing -= len(lines)
            await write(b"\n".join(lines) + b"\n")

    tasks = [asyncio.create_task(collect(answer)) for answer in answers]
    try:
        await _streaming(receive, send, b"application/x-ndjson", b"\n", write_all)
    finally:
        for task in tasks:
            task.cancel()


async def send_events(receive: Receive, send: Send, events: Events) -> None:
    async def write_all(write: Callable[[bytes], Awaitable[None]]) -> None:
        try:
            if events.after is not None:
                await write(b"id: %d\n\n" % events.after)
            async for event in events.stream:
                await write(_frame(event))
            await write(b"event: end\ndata: {}\n\n")
        except Exception as error:
            await write(b"event: error\ndata: %b\n\n" % encode(api.Refusal(api.Problem.of(typed(error)))))

    try:
        await _streaming(receive, send, b"text/event-stream", b":\n\n", write_all, events.after is not None)
    finally:
        events.stream.close()


def _frame(event: Event) -> bytes:
    position: int | None = getattr(event, "position", None)
    data: Any = event
    if isinstance(event, Finished):
        data = api.FinishedEvent(event.address, event.execution_id, api.Result.of(event.result), position)
    frame = b"event: %b\ndata: %b\n\n" % (str(event.__struct_config__.tag).encode(), encode(data))
    return frame if position is None else b"id: %d\n%b" % (position, frame)


async def _streaming(
    receive: Receive,
    send: Send,
    media_type: bytes,
    keep_alive: bytes,
    write_all: Callable[[Callable[[bytes], Awaitable[None]]], Awaitable[None]],
    endless: bool = False,
) -> None:
    """Runs `write_all` until it ends or the client goes."""

    async def write(chunk: bytes) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def until_gone() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    headers = [*_ALWAYS, (b"content-type", media_type), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await write(keep_alive)  # some servers and proxies hold the headers back until there is a body
    tasks = [asyncio.ensure_future(write_all(write)), asyncio.ensure_future(until_gone())]
    try:
        tick, silence = min(1.0, api.KEEP_ALIVE_SECONDS), 0.0
        while not (await asyncio.wait(tasks, timeout=tick, return_when=asyncio.FIRST_COMPLETED))[0]:
            if endless and _server_is_stopping():
                break
            if (silence := silence + tick) >= api.KEEP_ALIVE_SECONDS:
                silence = 0.0
                await write(keep_alive)
    finally:
        for task in tasks:
            task.cancel()
    await send({"type": "http.response.body", "body": b""})


def _server_is_stopping() -> bool:
    """Uvicorn ends a host's lifespan only after every response has ended, and ASGI gives no warning."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return getattr(server, "should_exit", False) is True
