"""The connection pool through which a system calls its models.

aiohttp resolves, connects, tunnels, pools and parses. Its session layer is left out: it rebuilds the same
request for every call, which costs more than all the rest. Every use of the layer below is in `_exchange`.
"""

import asyncio
import math
import resource
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from repertory.codecs.errors import MalformedReplyError, ModelError, TransportError, describe

if TYPE_CHECKING:
    import aiohttp

CONNECT_TIMEOUT = 10.0
MAX_CONNECTIONS = 1024
MAX_RESPONSE_BYTES = 64 * 1024 * 1024
_FRAMING = ("content-length", "transfer-encoding")


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes | None  # None if it was streamed


class BodyReader:
    """Collects a body of bounded size. One that is a stream goes to `on_chunk` instead, if given."""

    def __init__(
        self, status: int, headers: Mapping[str, str], on_chunk: Callable[[bytes], None] | None
    ) -> None:
        self._status, self._headers, self._room = status, headers, MAX_RESPONSE_BYTES
        self._chunks: list[bytes] = []
        self.streaming = bool(on_chunk) and status == 200 and "json" not in headers.get("Content-Type", "")
        self._sink = on_chunk if on_chunk and self.streaming else self._chunks.append

    def take(self, chunk: bytes) -> None:
        self._room -= len(chunk)
        if self._room < 0:
            raise MalformedReplyError(f"the model's reply is over {MAX_RESPONSE_BYTES:,} bytes")
        self._sink(chunk)

    def response(self) -> Response:
        return Response(self._status, self._headers, None if self.streaming else b"".join(self._chunks))


class Endpoint:
    """A URL with its headers, its proxy and the seconds for which it may be silent, worked out once."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        from urllib.request import getproxies, proxy_bypass

        import aiohttp
        from multidict import CIMultiDict
        from yarl import URL

        self.url = URL(url)
        self.host = self.url.host_port_subcomponent or ""
        self.timeout = timeout
        proxies = getproxies()
        proxy = None if proxy_bypass(self.host) else proxies.get(self.url.scheme, proxies.get("all"))
        self.proxy = URL(proxy if "://" in proxy else f"http://{proxy}") if proxy else None
        self.headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "repertory"})
        self.headers.update(headers)
        self.connect_timeout = aiohttp.ClientTimeout(sock_connect=min(CONNECT_TIMEOUT, timeout))


def connection_limit() -> int:
    """A quarter of the process's descriptors: idle connections, stores and tools need the rest."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else max(1, min(MAX_CONNECTIONS, files // 4))


class _Template:
    """A request without its body. aiohttp works out the headers, those for a proxy included."""

    def __init__(self, endpoint: Endpoint) -> None:
        import aiohttp

        self.request = aiohttp.ClientRequest(
            "POST",
            endpoint.url,
            headers=endpoint.headers,
            proxy=endpoint.proxy,
            loop=asyncio.get_running_loop(),
        )

    @cached_property
    def head(self) -> bytes:
        """Read it after the first connection, which is when a proxy's header is added."""
        request = self.request
        target = (
            request.url.with_user(None) if request.proxy and not request.is_ssl() else request.url.raw_path_qs
        )
        lines = [
            f"{name}: {value}" for name, value in request.headers.items() if name.lower() not in _FRAMING
        ]
        return "\r\n".join([f"POST {target} HTTP/1.1", *lines, "Content-Length: "]).encode()


class Http:
    def __init__(self) -> None:
        self._connector: aiohttp.TCPConnector | None = None
        self._templates: dict[Endpoint, _Template] = {}
        self._silence = _Silence()
        self._parsing: WeakSet[object] = WeakSet()

    async def post(
        self, endpoint: Endpoint, body: bytes, on_chunk: Callable[[bytes], None] | None = None
    ) -> Response:
        """Send once, and raise a `ModelError` if no response comes. Waiting for a connection is no timeout.

        A redirect is not followed: it would carry the key to a host that the user never named.
        """
        import aiohttp

        try:
            if self._connector is None:
                self._connector = aiohttp.TCPConnector(limit=connection_limit())
            if endpoint not in self._templates:
                self._templates[endpoint] = _Template(endpoint)
            template = self._templates[endpoint]
            try:
                connection = await self._connector.connect(template.request, [], endpoint.connect_timeout)
            except TimeoutError:
                raise TransportError(f"connecting to {endpoint.host} timed out") from None
            data = b"%b%d\r\n\r\n%b" % (template.head, len(body), body)
            return await self._exchange(connection, data, endpoint.timeout, on_chunk)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError) as error:
            raise _failure(error, endpoint) from None

    async def close(self) -> None:
        self._silence.stop()
        connector, self._connector = self._connector, None
        if connector is not None:
            await connector.close()

    async def _exchange(
        self,
        connection: "aiohttp.connector.Connection",
        data: bytes,
        patience: float,
        on_chunk: Callable[[bytes], None] | None,
    ) -> Response:
        import aiohttp

        protocol, transport, silence = connection.protocol, connection.transport, self._silence
        try:
            if protocol is None or transport is None:
                raise aiohttp.ServerDisconnectedError
            if protocol not in self._parsing:  # one parser serves all the replies of a connection
                protocol.set_response_params(read_until_eof=True)
                self._parsing.add(protocol)
            transport.write(data)
            silence.allow(connection, protocol, patience)
            message, content = await protocol.read()
            while 100 <= message.code < 200:
                message, content = await protocol.read()
            reader = BodyReader(message.code, message.headers, on_chunk)
            try:
                while not content.at_eof():
                    silence.allow(connection, content, patience)
                    reader.take(await content.readany())
            except (aiohttp.ClientPayloadError, aiohttp.http.HttpProcessingError):
                if not reader.streaming:  # the reader of a stream knows best whether it had all of it
                    raise
            return reader.response()
        except BaseException:
            if protocol is not None:
                protocol.force_close()
            raise
        finally:
            silence.waits.pop(connection, None)
            if transport is not None and transport.get_write_buffer_size():  # it answered without reading
                transport.abort()
            connection.release()  # closes it unless the body was read to its end


class _Silence:
    """One timer for all reads, where aiohttp would make and cancel one for each packet."""

    def __init__(self) -> None:
        self.waits: dict[object, tuple[float, Any]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def allow(self, owner: object, source: Any, seconds: float) -> None:
        """Fail the read of `source` with a `TimeoutError` after `seconds`, unless this is called again."""
        due = time.monotonic() + seconds
        self.waits[owner] = (due, source)
        if due < self._due:
            self.stop()
            self._timer, self._due = asyncio.get_running_loop().call_later(seconds, self._check), due

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = math.inf

    def _check(self) -> None:
        waits, self.waits, self._due = self.waits, {}, math.inf
        for owner, (due, source) in waits.items():
            if (left := due - time.monotonic()) > 0:
                self.allow(owner, source, left)
            else:
                source.set_exception(TimeoutError())


def _failure(error: Exception, endpoint: Endpoint) -> ModelError:
    """The errors of aiohttp that quote a URL are not quoted in turn: it may hold a password."""
    import aiohttp

    if isinstance(error, TimeoutError):
        return TransportError(f"{endpoint.host} timed out: it was silent for {endpoint.timeout:g} s")
    if isinstance(error, aiohttp.InvalidURL):
        return ModelError(f"the URL of {endpoint.host} or of its proxy is not valid")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        kind = TransportError if error.status >= 500 else ModelError
        return kind(f"the proxy answered {error.status} for {endpoint.host}", status=error.status)
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.http.HttpProcessingError):
        return TransportError(f"{endpoint.host} did not answer in HTTP: {error.message[:200]!r}")
    kind = ModelError if isinstance(error, aiohttp.ClientConnectorCertificateError) else TransportError
    return kind(f"the call to {endpoint.host} failed: {describe(error)}")
