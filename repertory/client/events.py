"""A `Stream` that reads server-sent events."""

import weakref
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import ClientResponse

from repertory import api
from repertory.client.channel import Lines, Opening
from repertory.client.translation import decoder
from repertory.codecs.errors import ClosedError, UnreachableError
from repertory.codecs.events import Event
from repertory.result import Result
from repertory.runtime.future import Future
from repertory.streams import Finished, Pump, Stream

if TYPE_CHECKING:
    from repertory.client.connection import Connection

T = TypeVar("T")

_REJOIN_PAUSES = (0.0, 0.2, 1.0, 3.0)  # seconds before each try to take up broken events


class RemoteStream(Stream[T]):
    def __init__(
        self, connection: "Connection", address: str, ask: api.Arguments | None, after: int | None = None
    ) -> None:
        reader = _EventReader(connection, address, ask, after)
        self.close = weakref.finalize(self, reader.close)
        self._pump, self._waiting = reader.events(), None


class _EventReader:
    """Reads server-sent events only as they are asked for, so a slow reader holds no memory."""

    def __init__(
        self, connection: "Connection", address: str, ask: api.Arguments | None, after: int | None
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
            self._channel.send(
                Opening("POST", f"{self._path}/stream", msgspec.json.encode(self._ask), self._opened)
            )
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
                    raise decoder(api.Refusal).decode(fields[b"data"]).error.error()
                self._after = int(fields[b"id"]) if b"id" in fields else self._after
                if b"data" in fields:
                    yield self._event(fields[b"data"])
                fields = {}
        raise UnreachableError("the server's events broke off")

    def _event(self, data: bytes) -> Event:
        event = decoder(api.any_event()).decode(data)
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
