"""`Connection`: the `Host` protocol over HTTP."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload
from urllib.parse import urlencode

import msgspec
from yarl import URL

from repertory import api
from repertory.actors.agent.definition import submit_to_model
from repertory.actors.definition import Definition, gather
from repertory.client.channel import Call, Channel
from repertory.client.ref import RemoteRef
from repertory.client.translation import NOTHING, OPERATIONS, Operation, answer_to, decoder
from repertory.codecs.commands import Submit
from repertory.codecs.errors import ClosedError, InputError
from repertory.codecs.messages import File
from repertory.codecs.record import Record
from repertory.codecs.values import plain
from repertory.queries.views import AddressInfo
from repertory.ref import Ref, address_of
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future

if TYPE_CHECKING:
    from repertory.telemetry import Telemetry

T = TypeVar("T")

_inherited: list[Channel] = []  # a fork must not collect these, which would close its parent's connections


def connect(
    url: str,
    token: str | None = None,
    definitions: Iterable[Definition[Any]] = (),
    *,
    telemetry: "Telemetry | None" = None,
) -> "Connection":
    """`token` defaults to `$REPERTORY_TOKEN`. With `definitions`, outputs have their types.

    With `telemetry`, the server's spans for a message join its sender's trace.
    """
    return Connection(url, token, definitions, telemetry)


class Connection:
    """A `Host` at a URL. Threads may share it, and a forked process may go on using it."""

    def __init__(
        self,
        url: str,
        token: str | None,
        definitions: Iterable[Definition[Any]],
        telemetry: "Telemetry | None",
    ) -> None:
        self.definitions = gather([definitions] if isinstance(definitions, Definition) else definitions)
        self._url, self._telemetry = _check_url(url), telemetry
        token = os.environ.get(api.TOKEN_VARIABLE) if token is None else token
        self._headers = {"Authorization": f"Bearer {api.check_token(token)}"} if token else {}
        self._channels: dict[int, Channel] = {}  # by process
        self._closed = False
        self._finalize = weakref.finalize(self, _close_channels, self._channels)

    @overload
    def ref(self, address: str, /) -> Ref[Any]: ...
    @overload
    def ref(self, definition: Definition[T], identity: str, /) -> Ref[T]: ...
    def ref(self, where: str | Definition[Any], identity: str | None = None, /) -> Ref[Any]:
        if isinstance(where, Definition):
            self.definitions.setdefault(where.name, where)
        return RemoteRef(self, address_of(where, identity))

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
        return self._call(address, self._operation(address, command, follow), convert)

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        if name == "addresses":
            return self._addresses(*arguments)
        address, *page = arguments
        return self._call(address, (name, api.Page(*plain(page, "a page")) if page else NOTHING))

    def _addresses(self, *arguments: Any) -> Future[list[AddressInfo]]:
        given = zip(("prefix", "status", "kind", "after", "limit"), arguments, strict=False)
        channel, query = self._channel(), urlencode({name: value for name, value in given if value})
        body = channel.fetch(f"actors?{query}")
        page = Future(channel.thread.ident, lambda _: decoder(list[AddressInfo]).decode(body.get()))
        body.on_done(page.set)
        return page

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        raise InputError("commits do not cross HTTP; use `ref.events()`")

    def _submit(self, address: str, message: Any) -> Submit:
        parts = message if isinstance(message, list | tuple) else [message]
        if any(isinstance(part, File) for part in parts):
            return submit_to_model(message)
        return Submit(plain(message, "the message"))  # the server's definition checks the rest

    def _operation(self, address: str, command: Record, follow: bool) -> Operation:
        if self._telemetry is not None:
            command = self._telemetry.stamp(address, command)
        return OPERATIONS[type(command)](command, follow)

    def _call(
        self, address: str, operation: Operation, convert: Callable[[Any], T] | None = None
    ) -> Future[T]:
        name, arguments = operation
        answer_type, local = answer_to(name)

        def read(answer: msgspec.Raw) -> T:
            value: T = local(decoder(answer_type).decode(answer))
            return value if convert is None else convert(value)

        channel = self._channel()
        future = Future(channel.thread.ident, read)
        body = msgspec.json.encode(api.Call(name, address, msgspec.Raw(msgspec.json.encode(arguments))))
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
    unwanted = parsed.user or parsed.password or parsed.query or parsed.fragment
    if parsed.scheme not in ("http", "https") or not parsed.host or unwanted:
        raise InputError("a server's URL is like http://127.0.0.1:8765, with no user, query or fragment")
    return parsed
