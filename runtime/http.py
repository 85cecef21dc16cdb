"""The connection pool through which a system calls its models."""

import asyncio
import io
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from repertory.codecs.errors import MalformedReplyError, ModelError, TransportError, describe

if TYPE_CHECKING:
    import aiohttp

CONNECT_TIMEOUT = 10.0
MAX_CONNECTIONS = 1024
MAX_RESPONSE_BYTES = 64 * 1024 * 1024
_SOCKET_BUFFER = 64 * 1024  # a body above this can stall while it is sent
_LARGE_BODY = 1024 * 1024  # aiohttp wants a body above this as a file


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
        merged = CIMultiDict({"Content-Type": "application/json", "User-Agent": "repertory"})
        merged.update(headers)
        self.options: dict[str, Any] = {
            "headers": merged,
            "timeout": aiohttp.ClientTimeout(sock_connect=min(CONNECT_TIMEOUT, timeout), sock_read=timeout),
            "proxy": proxy and (proxy if "://" in proxy else f"http://{proxy}"),
            "allow_redirects": False,  # a redirect would carry the key to a host that the user never named
        }


def connection_limit() -> int:
    """A quarter of the process's descriptors: idle connections, stores and tools need the rest."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else max(1, min(MAX_CONNECTIONS, files // 4))


class Http:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._slots = asyncio.Semaphore(connection_limit())

    async def post(
        self, endpoint: Endpoint, body: bytes, on_chunk: Callable[[bytes], None] | None = None
    ) -> Response:
        """Send once, and raise a `ModelError` if no response comes."""
        import aiohttp

        async with self._slots:  # before any timeout starts
            try:
                response = await self._send(endpoint, body)
                try:
                    return await _read(response, on_chunk)
                finally:
                    response.release()  # closes the connection unless the body was read to its end
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                raise _failure(error, endpoint) from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _send(self, endpoint: Endpoint, body: bytes) -> "aiohttp.ClientResponse":
        if self._session is None:
            import aiohttp

            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
            )
        data = io.BytesIO(body) if len(body) > _LARGE_BODY else body
        sending = self._session.post(endpoint.url, data=data, **endpoint.options)
        if len(body) <= _SOCKET_BUFFER:
            return await sending
        async with asyncio.timeout(endpoint.timeout):  # aiohttp's own clock starts once the body is out
            return await sending


async def _read(response: "aiohttp.ClientResponse", on_chunk: Callable[[bytes], None] | None) -> Response:
    import aiohttp

    reader, content = BodyReader(response.status, response.headers, on_chunk), response.content
    try:
        while chunk := await content.readany():
            reader.take(chunk)
    except (aiohttp.ClientPayloadError, aiohttp.http.HttpProcessingError):
        if not reader.streaming:  # the reader of a stream knows best whether it had all of it
            raise
    return reader.response()


def _failure(error: Exception, endpoint: Endpoint) -> ModelError:
    """The errors of aiohttp that quote a URL are not quoted in turn: it may hold a password."""
    import aiohttp

    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return TransportError(f"connecting to {endpoint.host} timed out")
    if isinstance(error, TimeoutError):
        return TransportError(f"{endpoint.host} timed out: it was silent for {endpoint.timeout:g} s")
    if isinstance(error, aiohttp.InvalidURL):
        return ModelError(f"the URL of {endpoint.host} or of its proxy is not valid")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        kind = TransportError if error.status >= 500 else ModelError
        return kind(f"the proxy answered {error.status} for {endpoint.host}", status=error.status)
    if isinstance(error, aiohttp.ClientResponseError):
        return TransportError(f"{endpoint.host} did not answer in HTTP: {error.message[:200]!r}")
    kind = ModelError if isinstance(error, aiohttp.ClientConnectorCertificateError) else TransportError
    return kind(f"the call to {endpoint.host} failed: {describe(error)}")
