"""`connect`: refs to actors that run in another process, behind `repertory serve` or a mounted app."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Self, TypeVar, Unpack, overload
from urllib.parse import quote, urlencode

import msgspec
from aiohttp import ClientResponse
from yarl import URL

from repertory import api
from repertory.actors.agent.definition import submit_to_model
from repertory.actors.agent.knowledge import knowledge_item
from repertory.actors.definition import Definition, Output, gather
from repertory.channel import Call, Channel, Lines, Opening
from repertory.codecs import commands, lifecycle
from repertory.codecs.addresses import check_id
from repertory.codecs.commands import Submit
from repertory.codecs.errors import ClosedError, InputError, UnreachableError
from repertory.codecs.events import Event
from repertory.codecs.messages import File
from repertory.codecs.record import Record
from repertory.codecs.values import plain
from repertory.codecs.workflow import Visit
from repertory.queries.views import AddressInfo, JournalEntry
from repertory.ref import Ref, SendOptions
from repertory.result import Result
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future
from repertory.streams import Finished, Pump, Stream

T = TypeVar("T")
Operation = tuple[str, api.Arguments]

_REJOIN_PAUSES = (0.0, 0.2, 1.0, 3.0)  # seconds before each try to take up broken events
_NOTHING = api.Arguments()
_encode = msgspec.json.Encoder().encode
_inherited: list[Channel] = []  # a fork must not collect these, which would close its parent's connections


def connect(url: str, token: str | None = None, definitions: Iterable[Definition[Any]] = ()) -> "Connection":
    """`token` defaults to `$REPERTORY_TOKEN`. With `definitions`, outputs have their types."""
    return Connection(url, token, definitions)


class Connection:
    """A `Host` at a URL. Threads may share it, and a forked process may go on using it."""

    def __init__(self, url: str, token: str | None, definitions: Iterable[Definition[Any]]) -> None:
        self.definitions = gather([definitions] if isinstance(definitions, Definition) else definitions)
        self._url = _check_url(url)
        token = os.environ.get(api.TOKEN_VARIABLE) if token is None else token
        self._headers = {"Authorization": f"Bearer {api.check_token(token)}"} if token else {}
        self._channels: dict[int, Channel] = {}  # by process
        self._closed = False
        self._finalize = weakref.finalize(self, _close_channels, self._channels)

    @overload
    def ref(self, address: str, /) -> Ref[Any]: ...
    @overload
    def ref(self, definition: Definition[T], identity: str, /) -> Ref[T]: ...
    def ref(self, where: str | Definition[Any], identity: str = "", /) -> Ref[Any]:
        if isinstance(where, Definition):
            self.definitions.setdefault(where.name, where)
            return _RemoteRef(self, f"{where.name}/{identity}")
        return _RemoteRef(self, where)

    def close(self) -> None:
        """Send what is queued, and stop waiting for executions. They go on at the server."""
        self._closed = True
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._closed = True
        if channel := self._channels.get(os.getpid()):
            channel.close()
            await channel.closed

    # What a Ref needs

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        return self._call(address, _OPERATIONS[type(command)](command, follow), convert)

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        if name == "addresses":
            return self._addresses(*arguments)
        address, *page = arguments
        return self._call(address, (name, api.Page(*plain(page, "a page")) if page else _NOTHING))

    def _addresses(self, *arguments: Any) -> Future[list[AddressInfo]]:
        given = zip(("prefix", "status", "kind", "after", "limit"), arguments, strict=False)
        channel, query = self._channel(), urlencode({name: value for name, value in given if value})
        body = channel.fetch(f"actors?{query}")
        page = Future(channel.thread.ident, lambda _: _decoder(list[AddressInfo]).decode(body.get()))
        body.on_done(page.set)
        return page

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        raise InputError("commits do not cross HTTP; use `ref.events()`")

    def _submit(self, address: str, message: Any) -> Submit:
        parts = message if isinstance(message, list | tuple) else [message]
        if any(isinstance(part, File) for part in parts):
            return submit_to_model(message)
        return Submit(plain(message, "the message"))  # the server's definition checks the rest

    def _call(
        self, address: str, operation: Operation, convert: Callable[[Any], T] | None = None
    ) -> Future[T]:
        name, arguments = operation
        answer_type, local = _ANSWERS.get(name, _DONE)

        def read(answer: msgspec.Raw) -> T:
            value: T = local(_decoder(answer_type).decode(answer))
            return value if convert is None else convert(value)

        channel = self._channel()
        future = Future(channel.thread.ident, read)
        body = _encode(api.Call(name, address, msgspec.Raw(_encode(arguments))))
        channel.send(Call(body, future, answer_type is api.Result, self))
        return future

    def _channel(self) -> Channel:
        if self._closed:
            raise ClosedError("the connection is closed")
        if os.getpid() not in self._channels:
            _inherited.extend(self._channels.values())
            made = Channel(self._url, self._headers)
            if self._channels.setdefault(os.getpid(), made) is not made:  # another thread was quicker
                made.close()
        return self._channels[os.getpid()]


def _close_channels(channels: dict[int, Channel]) -> None:
    if channel := channels.get(os.getpid()):
        channel.close()
        if channel.thread is not threading.current_thread():
            channel.thread.join()


def _check_url(url: str) -> URL:
    try:
        parsed = URL(url)
    except (TypeError, ValueError):
        parsed = URL()
    if (
        parsed.scheme not in ("http", "https")
        or not parsed.host
        or parsed.query
        or parsed.fragment
        or parsed.user
    ):
        raise InputError("a server's URL is like http://127.0.0.1:8765, with no user, query or fragment")
    return parsed


# A Ref's commands as operations, and their answers as a Ref expects them


def _message(submit: Submit, follow: bool) -> Operation:
    fields = submit.input, submit.parts, submit.key, submit.context, submit.if_busy, submit.timeout
    return ("ask", api.Ask(*fields)) if follow else ("tell", api.Tell(*fields, submit.after))


def _decision(decide: commands.Decide, follow: bool) -> Operation:
    if decide.verdict == "approved":
        return "approve", api.Approve(decide.call_id, decide.value, decide.by)
    if decide.verdict == "rejected":
        return "reject", api.Reject(decide.call_id, decide.reason, decide.by)
    return "resolve", api.Resolve(decide.call_id, decide.verdict, decide.value, decide.by, decide.round)


_OPERATIONS: dict[type, Callable[[Any, bool], Operation]] = {
    Submit: _message,
    commands.Decide: _decision,
    commands.Signal: lambda it, _: ("signal", api.Signal(it.event, it.payload, it.key, it.wait)),
    commands.Watch: lambda it, _: ("result", api.Execution(it.execution_id)),
    commands.Retry: lambda it, _: ("retry", api.Execution(it.execution_id)),
    commands.Cancel: lambda it, _: ("cancel", api.Cancel(it.execution_id or None)),
    commands.Inspect: lambda it, _: ("status", _NOTHING),
    lifecycle.Close: lambda it, _: ("close", _NOTHING),
    lifecycle.Release: lambda it, _: ("release", _NOTHING),
    lifecycle.Purge: lambda it, _: ("purge", api.Purge(it.idle_for)),
}

_DONE = api.Done, lambda done: None
_ANSWERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    **dict.fromkeys(
        ("ask", "signal", "approve", "reject", "resolve", "result", "retry"), (api.Result, api.Result.outcome)
    ),
    **dict.fromkeys(
        ("tell", "add_knowledge", "clear_knowledge", "clear_transcript", "reset_context"),
        (api.Accepted, lambda accepted: accepted.execution_id),
    ),
    **dict.fromkeys(("cancel", "purge", "release"), (api.Changed, lambda answer: answer.changed)),
    "status": (api.Actor, api.Actor.overview),
    "transcript": (list[api.Said], lambda page: [said.local() for said in page]),
    "model_calls": (list[api.Request], lambda page: [request.local() for request in page]),
    "journal": (list[JournalEntry], api.typed_journal),
    "history": (list[Visit], list),
    "export": (list[dict[str, Any]], list),
}


@cache
def _decoder(answer_type: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(answer_type)


class _RemoteRef(Ref[Output]):
    """Differs only where a local ref makes stored items or reads commits: that is left to the server."""

    _host: Connection

    def stream(
        self, message: Any, key: str | None = None, context: Any = None, **options: Unpack[SendOptions]
    ) -> Stream[Output]:
        _, ask = _message(self._submit(message, key, context, None, **options), True)
        return _RemoteStream(self._host, self._own_address(), ask)

    def events(self, after: int | None = None) -> Stream[Output]:
        return _RemoteStream(self._host, self.address, None, after)

    def create(
        self, history: Any = (), knowledge: Iterable[str | tuple[str, Mapping[str, Any]]] = ()
    ) -> Future[None]:
        if isinstance(history, bytes | bytearray):
            try:
                history = history.decode()
            except UnicodeDecodeError as error:
                raise InputError(f"the history is not UTF-8: {error}") from None
        history = plain(list(history) if isinstance(history, Iterator) else history, "the history")
        texts = [knowledge] if isinstance(knowledge, str) else knowledge
        items = [_knowledge(*each) if isinstance(each, tuple) else _knowledge(each, None) for each in texts]
        return self._act("create", api.Create(history, tuple(api.Knowledge(*item) for item in items)))

    def add_knowledge(
        self, text: str, metadata: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> Future[str]:
        key = None if key is None else check_id(key, "the key")
        return self._act("add_knowledge", api.AddKnowledge(*_knowledge(text, metadata), key))

    def clear_knowledge(self) -> Future[str]:
        return self._act("clear_knowledge")

    def clear_transcript(self) -> Future[str]:
        return self._act("clear_transcript")

    def reset_context(self) -> Future[str]:
        return self._act("reset_context")

    def fork(self, address: str, *, after: str | None = None) -> Future[Ref[Any]]:
        target = _RemoteRef[Any](self._host, address)
        return self._host._call(
            self.address, ("fork", api.Fork(target._own_address(), after)), lambda _: target
        )

    def _act(self, name: str, arguments: api.Arguments = _NOTHING) -> Future[Any]:
        return self._host._call(self._own_address(), (name, arguments))


def _knowledge(text: str, metadata: Mapping[str, Any] | None) -> tuple[str, dict[str, Any]]:
    checked = knowledge_item(text, metadata)
    return plain(text, "the knowledge"), checked.metadata


class _RemoteStream(Stream[T]):
    def __init__(
        self, connection: Connection, address: str, ask: api.Arguments | None, after: int | None = None
    ) -> None:
        reader = _EventReader(connection, address, ask, after)
        self.close = weakref.finalize(self, reader.close)
        self._pump, self._waiting = reader.events(), None


class _EventReader:
    """Reads server-sent events only as they are asked for, so a slow reader holds no memory."""

    def __init__(
        self, connection: Connection, address: str, ask: api.Arguments | None, after: int | None
    ) -> None:
        self._connection, self._channel = connection, connection._channel()
        self._path, self._ask, self._after = f"actors/{quote(address, safe='')}", ask, after
        self._closed = False
        self._open()

    def close(self) -> None:
        self._closed = True
        self._channel.drop(self._opened)

    def events(self) -> Pump:
        pauses: Iterator[float] = iter(())
        while True:
            try:
                response = yield from _value(self._opened)
                pauses = iter(() if self._ask else _REJOIN_PAUSES)
                return (yield from self._read(response))
            except UnreachableError:
                if self._closed:
                    return
                if (pause := next(pauses, None)) is None:
                    raise
            except ClosedError:
                if self._ask:
                    raise
                return
            yield self._channel.pause(pause)
            self._open()

    def _open(self) -> None:
        self._opened: Future[ClientResponse] = Future(self._channel.thread.ident)
        if self._ask:
            self._channel.send(Opening("POST", f"{self._path}/stream", _encode(self._ask), self._opened))
        else:
            query = "" if self._after is None else f"?after={quote(str(self._after))}"
            self._channel.send(Opening("GET", f"{self._path}/events{query}", None, self._opened))

    def _read(self, response: ClientResponse) -> Pump:
        lines, fields = Lines(), dict[bytes, bytes]()
        while chunk := (yield from _value(self._channel.read(response))):
            for line in lines.take(chunk):
                name, _, value = line.partition(b": ")
                fields[name] = value
                if line:
                    continue
                if fields.get(b"event") == b"end":
                    return
                if fields.get(b"event") == b"error":
                    raise _decoder(api.Refusal).decode(fields[b"data"]).error.error()
                self._after = int(fields[b"id"]) if b"id" in fields else self._after
                if b"data" in fields:
                    yield self._event(fields[b"data"])
                fields = {}
        raise UnreachableError("the server's events broke off")

    def _event(self, data: bytes) -> Event:
        event = _decoder(api.any_event()).decode(data)
        if isinstance(event, Event):
            return event
        result = Result[Any](event.result.outcome(), self._connection.definitions)
        return Finished(event.address, event.execution_id, result, event.position)


def _value(future: Future[T]) -> Generator[Future[Any], Any, T]:
    """Wait inside a pump so that the future's error is raised there, and not past it."""
    settled: Future[None] = Future(future._thread)
    future.on_done(settled.set)
    yield settled
    return future.get()
