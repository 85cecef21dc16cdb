"""The client's side of HTTP: one thread that sends calls in order, as many to a request as are waiting.

The server answers with its headers once it has handed every call of a request to the system. The next
request leaves only then, which keeps the order; the answers follow as they come.
"""

import asyncio
import contextlib
import io
import selectors
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec
from yarl import URL

from repertory import api
from repertory.codecs.errors import ClosedError, RepertoryError, UnreachableError, describe
from repertory.runtime.future import Future

T = TypeVar("T")

_BATCH_BYTES = 256 * 1024
_CLOSING_SECONDS = 10.0
_IDLE_SECONDS = 1.5  # below any server's, so that no request meets a connection that is being closed
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=4 * api.KEEP_ALIVE_SECONDS)
# Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_decode_answer = msgspec.json.Decoder(api.Answer).decode


class Call(NamedTuple):
    """`future` is set to the JSON of the answer."""

    body: bytes
    future: Future[Any]
    follows: bool  # it waits for an execution, so closing does not wait for it
    owner: object  # kept from the collector, which would close the channel


class Opening(NamedTuple):
    """A request for events. `future` is set to the response, once its headers have come."""

    method: str
    path: str
    body: bytes | None
    future: Future[aiohttp.ClientResponse]


class Channel:
    def __init__(self, url: URL, headers: dict[str, str]) -> None:
        self._url, self._headers = url, {"Content-Type": "application/json", **headers}
        self._queue: deque[Call | Opening | None] = deque()
        self._unanswered: dict[Future[Any], bool] = {}
        self._guard = threading.RLock()  # the collector may close a stream at any point
        self._closing = self._woken = False
        self._work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop(_Selector())
        self.closed: Future[None] = Future()
        self.thread = threading.Thread(target=self._run, name="repertory-client", daemon=True)
        self.thread.start()

    # From any thread

    def send(self, item: Call | Opening | None) -> None:
        with self._guard:
            if self._closing:
                raise ClosedError("the connection is closed")
            self._closing = item is None
            self._queue.append(item)
            if not self._woken or self._closing:
                self._woken = True
                self._loop.call_soon_threadsafe(self._work.set)

    def read(self, response: aiohttp.ClientResponse) -> Future[bytes]:
        """What has come of a body since the last read; nothing at its end."""
        future: Future[bytes] = Future(self.thread.ident)

        async def read() -> None:
            with self._failing(future):
                future.set(await response.content.readany())

        return self._soon(read, future)

    def fetch(self, path: str) -> Future[bytes]:
        """The whole body of a GET."""
        opened: Future[aiohttp.ClientResponse] = Future(self.thread.ident)
        body: Future[bytes] = Future(self.thread.ident)

        async def read() -> None:
            with self._failing(body):
                body.set(await opened.get().read())

        self.send(Opening("GET", path, None, opened))
        return opened.then(lambda _: self._soon(read, body))

    def pause(self, seconds: float) -> Future[None]:
        future: Future[None] = Future(self.thread.ident)

        async def pause() -> None:
            await asyncio.sleep(seconds)
            future.set()

        return self._soon(pause, future)

    def drop(self, opened: Future[aiohttp.ClientResponse]) -> None:
        def drop() -> None:
            with contextlib.suppress(RepertoryError, RuntimeError):  # it never opened, or all has closed
                self._loop.call_soon_threadsafe(opened.get().close)

        opened.on_done(drop)

    def close(self) -> None:
        """Send what is queued, wait a while for it to be durable, and stop."""
        with contextlib.suppress(ClosedError):
            self.send(None)

    def _soon(self, work: Callable[[], Coroutine[Any, Any, None]], future: Future[T]) -> Future[T]:
        with self._guard:
            if self._closing:
                raise ClosedError("the connection is closed")
            self._loop.call_soon_threadsafe(self._start, work(), {future: True})
        return future

    # On the channel's thread

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            for future in list(self._unanswered):
                future.fail(ClosedError("the connection closed; accepted work goes on at the server"))
            self.closed.set()

    async def _serve(self) -> None:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS)
        async with aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
        ) as self._session:
            while await self._send(await self._next()):
                pass
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    for future in [each for each, follows in self._unanswered.items() if not follows]:
                        await future.settled()
            for task in self._tasks:
                task.cancel()

    async def _next(self) -> Call | Opening | None:
        while True:
            with self._guard:
                if self._queue:
                    return self._queue.popleft()
                self._woken = False
                self._work.clear()
            await self._work.wait()

    async def _send(self, item: Call | Opening | None) -> bool:
        if isinstance(item, Call):
            await self._send_batch(item)
        elif item is not None:
            with self._failing(item.future):
                item.future.set(await self._request(item.method, item.path, item.body))
        return item is not None

    async def _send_batch(self, first: Call) -> None:
        calls, size, queue = [first], len(first.body), self._queue
        while queue and isinstance(call := queue[0], Call) and len(calls) < api.MAX_BATCH:
            if (size := size + len(call.body)) > _BATCH_BYTES:
                break
            calls.append(call)
            queue.popleft()
        with self._failing(*(call.future for call in calls)):
            response = await self._request("POST", "batch", b"[%b]" % b",".join(call.body for call in calls))
            self._start(self._read_answers(response, calls), {call.future: call.follows for call in calls})

    async def _read_answers(self, response: aiohttp.ClientResponse, calls: list[Call]) -> None:
        lines, missing = Lines(), len(calls)
        with self._failing(*(call.future for call in calls)):
            async with response:
                while chunk := await response.content.readany():
                    for answer in map(_decode_answer, filter(None, lines.take(chunk))):
                        future, missing = calls[answer.call].future, missing - 1
                        future.fail(answer.error.error()) if answer.error else future.set(answer.value)
            if missing:
                raise aiohttp.ClientPayloadError("the response ended early")

    async def _request(self, method: str, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        url = URL(f"{str(self._url).rstrip('/')}/api/{path}", encoded=True)
        data = io.BytesIO(body) if body and len(body) > _BATCH_BYTES else body
        # A redirect would carry the token to a host that the user never named.
        response = await self._session.request(method, url, data=data, allow_redirects=False)
        if response.status == 200:
            return response
        async with response:
            content = await response.read()
        try:
            raise msgspec.json.decode(content, type=api.Refusal).error.error()
        except msgspec.DecodeError:
            raise self._unreachable(f"it answered {response.status} {response.reason}") from None

    def _start(self, work: Coroutine[Any, Any, None], futures: dict[Future[Any], bool]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            for future in futures:
                if future.done():
                    del self._unanswered[future]

        self._unanswered |= futures
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)

    @contextlib.contextmanager
    def _failing(self, *futures: Future[Any]) -> Iterator[None]:
        """An error goes to those of the futures that are not settled, and no further."""
        try:
            yield
        except Exception as error:
            typed = error if isinstance(error, RepertoryError) else self._unreachable(describe(error))
            for future in futures:
                future.fail(typed.failure().error())

    def _unreachable(self, why: str) -> UnreachableError:
        return UnreachableError(f"no answer from a Repertory server at {self._url}: {why}")


class Lines:
    """Whole lines out of chunks, at a cost that follows their length."""

    def __init__(self) -> None:
        self._begun: list[bytes] = []

    def take(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0], self._begun = b"".join([*self._begun, lines[0]]), []
        self._begun.append(rest)
        return lines
