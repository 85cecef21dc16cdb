"""A model server on loopback that speaks all three APIs and refuses what a provider would."""

import asyncio
import inspect
import json
import socket
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from aiohttp import web

from repertory.actors.models import Anthropic, Model, OpenAIChat, OpenAIResponses
from repertory.actors.models.scripted import Scripted, reply_from
from repertory.codecs.errors import AuthError, ContextLengthError, RateLimitError, RepertoryError, describe
from repertory.codecs.messages import Call, Opaque, Reply
from repertory.testing.strict import request_fault
from repertory.testing.wire_replies import WRITERS, event_chunks, events_until

__all__ = ["Drop", "ServerRequest", "Stall", "Status", "StrictServer", "reasoning"]

_WIRES = {"completions": "chat", "responses": "responses", "messages": "messages"}
_MODELS: dict[str, Callable[..., Model]] = {
    "chat": OpenAIChat,
    "responses": OpenAIResponses,
    "messages": Anthropic,
}
_STATUSES = {AuthError: 401, ContextLengthError: 413, RateLimitError: 429}


@dataclass(frozen=True)
class Status:
    """An HTTP response as it is. A text body is wrapped as an error's message; bytes are sent unchanged."""

    code: int
    body: str | bytes | Mapping[str, Any] = "scripted failure"
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stall:
    """Go silent until `seconds` pass or `server.release()`, then finish `reply`.

    A stream first sends `after` chunks: words, or halves of a call's arguments.
    """

    reply: Scripted = "late"
    after: int = 0
    seconds: float | None = None


@dataclass(frozen=True)
class Drop:
    """Break the connection. A stream first sends `after` chunks, as for `Stall`.

    With `clean`, the HTTP response ends properly, though the reply does not.
    """

    reply: Scripted = "never sent in full"
    after: int = 0
    clean: bool = False


Answer = Scripted | Status | Stall | Drop


def reasoning(text: str) -> Opaque:
    """A part of a reply that the server signs, and accepts back only unchanged."""
    return Opaque("strict", "{}", text)


@dataclass(frozen=True)
class ServerRequest:
    wire: str
    path: str
    headers: Mapping[str, str]
    body: bytes
    fault: str | None  # why it was refused

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class StrictServer:
    """Answers from a list, in order, or with `function(request)`. A refused request uses up no answer.

    The function may be async. It runs on the server's own loop, so a plain one must not block.
    """

    def __init__(
        self, script: Iterable[Answer] | Callable[[ServerRequest], Answer | Awaitable[Answer]] = ()
    ) -> None:
        if callable(script):
            self._answer = script
        else:
            answers = iter([script] if isinstance(script, str) else script)
            self._answer = lambda _: next(answers, Status(400, "the strict server ran out of replies"))
        self.requests: list[ServerRequest] = []
        self.url = ""  # the base URL for any of the three models
        self._calls = 0

    @property
    def faults(self) -> list[str]:
        return [request.fault for request in self.requests if request.fault]

    def model(self, wire: str = "chat", name: str = "strict", **options: Any) -> Model:
        return _MODELS[wire](name, **{"base_url": self.url, "api_key": "strict", **options})

    def release(self) -> None:
        """End the stalls of the requests that have arrived."""
        self._loop.call_soon_threadsafe(self._release)

    def __enter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"
        self._loop = asyncio.new_event_loop()
        self._stopped, self._released = asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="strict-server", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=2**30)
        app.router.add_post("/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        await self._stopped.wait()
        await runner.cleanup()

    def _release(self) -> None:
        self._released.set()
        self._released = asyncio.Event()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        if (wire := _WIRES.get(http.path.rpartition("/")[2])) is None:
            return _respond(Status(404, f"there is no API at {http.path}"))
        body, signer, released = await http.read(), f"{wire}-{self._port}", self._released
        request = ServerRequest(wire, http.path_qs, http.headers, body, request_fault(wire, body, signer))
        self.requests.append(request)
        if request.fault:
            return _respond(Status(400, request.fault))
        try:
            given = self._answer(request)
            answer = await given if inspect.isawaitable(given) else given
            if isinstance(answer, Status):
                return _respond(answer)
            reply = reply_from(answer.reply if isinstance(answer, Stall | Drop) else answer, len(body))
        except Exception as error:
            return _respond(_status_of(error))
        fields = request.json
        whole, events = WRITERS[wire](self._with_ids(reply), fields["model"], signer)
        fault = answer if isinstance(answer, Stall | Drop) else None
        if fields.get("stream"):
            cut = events_until(events, fault.after) if fault else 0
            return await _stream(http, event_chunks(wire, events), cut, fault, released)
        if isinstance(fault, Stall):
            await _stall(fault, released)
        elif fault is not None:
            return _respond(Status(200, json.dumps(whole).encode()[:-1])) if fault.clean else _drop(http)
        return _respond(Status(200, whole))

    def _with_ids(self, reply: Reply) -> Reply:
        parts = list(reply.parts)
        for index, part in enumerate(parts):
            if isinstance(part, Call) and not part.id:
                self._calls += 1
                parts[index] = msgspec.structs.replace(part, id=f"strict_{self._calls}")
        return msgspec.structs.replace(reply, parts=tuple(parts))


def _status_of(error: Exception) -> Status:
    """The response that a client turns back into this kind of error."""
    details = error.details if isinstance(error, RepertoryError) else {}
    known = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    code = details.get("status") or known or (500 if getattr(error, "transient", False) else 400)
    fields = {
        "message": describe(error),
        "n_ctx": details.get("window"),
        "n_prompt_tokens": details.get("tokens"),
    }
    wait = details.get("retry_after")
    return Status(code, {"error": fields}, {} if wait is None else {"Retry-After": str(wait)})


def _respond(status: Status) -> web.Response:
    body = status.body
    if isinstance(body, str):
        body = {"type": "error", "error": {"message": body}}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **status.headers}
    return web.Response(status=status.code, body=data, headers=headers)


def _drop(http: web.Request) -> web.Response:
    if http.transport is not None:
        http.transport.close()
    return web.Response()


async def _stall(stall: Stall, released: asyncio.Event) -> None:
    try:
        await asyncio.wait_for(released.wait(), stall.seconds)
    except TimeoutError:
        return


async def _stream(
    http: web.Request, chunks: list[bytes], cut: int, fault: Stall | Drop | None, released: asyncio.Event
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    try:
        for chunk in chunks[:cut]:
            await response.write(chunk)
        if isinstance(fault, Drop):
            await asyncio.sleep(0.02)  # a client may discard what it has not read when a connection breaks
            return response if fault.clean else _drop(http)
        if fault is not None:
            await _stall(fault, released)
        for chunk in chunks[cut:]:
            await response.write(chunk)
    except ConnectionError:
        pass  # the client has gone
    return response
