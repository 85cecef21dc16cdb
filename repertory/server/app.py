"""The ASGI app. A request is admitted, routed, granted, read and only then started."""

from collections.abc import Awaitable, Collection
from functools import cache
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from repertory import api
from repertory.codecs.addresses import check_address
from repertory.codecs.errors import InputError, LimitError, NotFoundError
from repertory.host import Host
from repertory.server import openapi
from repertory.server.access import Auth, Gate
from repertory.server.operations import OF_AN_ADDRESS, OF_THE_SYSTEM, Caller, Events, Operation
from repertory.server.responses import encode, refuse, respond, send_answers, send_events, typed

MAX_BODY = 24 * 1024 * 1024  # the largest message, with its files in base64

_Batch = Annotated[list[api.Call], msgspec.Meta(max_length=api.MAX_BATCH)]
_MEDIA_TYPES = {"html": b"text/html", "css": b"text/css", "js": b"text/javascript", "svg": b"image/svg+xml"}


def create_app(
    system: Host,
    *,
    token: str | None = None,
    auth: Auth | None = None,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    read_only: bool = False,
    max_body: int = MAX_BODY,
) -> "App":
    """An ASGI app over a system that its host opens and closes. It needs `token`, `auth` or both.

    `auth(request, access)`, plain or async, returns a `Grant` or True to allow. `hosts` are the domain
    names that the app answers to, and `origins` the other sites whose pages may call it.
    """
    return App(system, Gate(system, token, auth, hosts, origins, read_only), max_body)


class _WrongMethod(InputError):
    def __init__(self, allowed: str) -> None:
        super().__init__(f"use {allowed} here")
        self.allowed = allowed


class App:
    def __init__(self, host: Host, gate: Gate, max_body: int) -> None:
        self._host, self._gate, self._max_body = host, gate, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            answer = await self._answer(request, scope["path"].removeprefix(scope.get("root_path", "")))
        except ClientDisconnect:
            return
        except _WrongMethod as error:
            return await refuse(send, error, 405, (b"allow", error.allowed.encode()))
        except Exception as error:
            return await refuse(send, typed(error))
        if isinstance(answer, Events):
            await send_events(receive, send, answer)
        elif isinstance(answer, list):
            await send_answers(receive, send, answer)
        else:
            await respond(send, answer[0], 200, answer[1])

    async def _answer(
        self, request: Request, path: str
    ) -> tuple[bytes, bytes] | Events | list[Awaitable[bytes]]:
        if path in _static_files():  # they hold no data
            _require(request, "GET")
            return _static_files()[path]
        self._gate.admit(request)
        if path == "/api/batch":
            _require(request, "POST")
            calls = _decode(await self._body(request), _Batch)
            return [await self._start_call(request, index, call) for index, call in enumerate(calls)]
        if path == "/api/openapi.json":
            _require(request, "GET")
            await self._gate.grant(request, "info", "", False)
            return encode(openapi.document(request.scope.get("root_path", ""))), b"application/json"
        operation, address = _route(path)
        _require(request, operation.method)
        caller = await self._caller(request, operation, address)
        value = await operation.start(caller, await self._arguments(request, operation))
        return value if isinstance(value, Events) else (encode(operation.view(value)), b"application/json")

    async def _caller(self, request: Request, operation: Operation, address: str) -> Caller:
        grant = await self._gate.grant(request, operation.name, address, operation.writes)
        return Caller(self._host, self._gate, request, address, grant)

    async def _start_call(self, request: Request, index: int, call: api.Call) -> Awaitable[bytes]:
        """One call of a batch has reached the host when this returns. Its line comes later."""
        try:
            operation = OF_AN_ADDRESS.get(call.operation)
            if operation is None or operation.answer is Events:
                raise NotFoundError(f"a batch has no operation {call.operation!r:.80}")
            caller = await self._caller(request, operation, check_address(call.address))
            started = operation.start(caller, _decode(call.arguments, operation.arguments))
        except Exception as error:
            return _refused_line(index, error)
        return _line(index, operation, started)

    async def _arguments(self, request: Request, operation: Operation) -> Any:
        headers, query = request.headers, dict(parse_qsl(request.scope["query_string"].decode("latin-1")))
        if not operation.writes:
            if operation.answer is Events and headers.get("last-event-id"):
                query["after"] = headers["last-event-id"]
            try:
                return msgspec.convert(query, operation.arguments, strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"the query is not valid: {error}") from None
        if query:
            raise InputError(f"{operation.name} takes its arguments as a JSON body, not as a query")
        arguments = _decode(await self._body(request) or b"{}", operation.arguments)
        if "idempotency-key" not in headers or not hasattr(arguments, "key"):
            return arguments
        key = headers["idempotency-key"].encode("latin-1").decode(errors="surrogateescape")
        if arguments.key not in (None, key):
            raise InputError("the Idempotency-Key header and the body's key differ")
        return replace(arguments, key=key)

    async def _body(self, request: Request) -> bytes:
        too_large = LimitError(f"the body is larger than {self._max_body:,} bytes")
        if int(request.headers.get("content-length", 0)) > self._max_body:
            raise too_large
        chunks, size = [], 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > self._max_body:
                raise too_large
            chunks.append(chunk)
        return b"".join(chunks)


def _route(path: str) -> tuple[Operation, str]:
    """An operation's name is always the last segment, so an id may hold slashes."""
    head, _, name = path.rpartition("/")
    if head == "/api" and name in OF_THE_SYSTEM:
        return OF_THE_SYSTEM[name], ""
    if head.startswith("/api/actors/") and name in OF_AN_ADDRESS:
        return OF_AN_ADDRESS[name], check_address(head.removeprefix("/api/actors/"))
    raise NotFoundError("nothing is at this path; see /api/openapi.json")


def _require(request: Request, method: str) -> None:
    if request.method != method:
        raise _WrongMethod(method)


def _decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the body is not valid: {error}") from None
    except RecursionError:
        raise LimitError("the body is nested too deeply") from None


async def _line(index: int, operation: Operation, started: Awaitable[Any]) -> bytes:
    try:
        return encode(api.Answer(index, msgspec.Raw(encode(operation.view(await started)))))
    except Exception as error:
        return await _refused_line(index, error)


async def _refused_line(index: int, error: Exception) -> bytes:
    return encode(api.Answer(index, msgspec.Raw(b"null"), api.Problem.of(typed(error))))


@cache
def _static_files() -> dict[str, tuple[bytes, bytes]]:
    found = {
        f"/static/{file.name}": (file.read_bytes(), _MEDIA_TYPES[suffix] + b"; charset=utf-8")
        for file in (files(__package__) / "static").iterdir()
        if (suffix := file.name.rpartition(".")[2]) in _MEDIA_TYPES
    }
    found["/"] = found.pop("/static/index.html")
    return found
