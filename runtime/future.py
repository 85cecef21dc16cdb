"""The one future: `.get()` from a thread, `await` from any event loop."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, NoReturn, TypeVar

import pykka

from repertory.codecs.errors import DeadlockError, WaitTimeoutError

log = logging.getLogger("repertory")

T = TypeVar("T")
U = TypeVar("U")

_guard = threading.Lock()
# So that no child inherits it held by a thread that it lacks
os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_guard.release)


class Future(pykka.Future[T]):
    """The answer to a call. To stop waiting for it, by timeout or cancellation, stops nothing else."""

    _get_hook = None  # pykka's combinators (`map`, `filter`, `join`) set one

    def __init__(self, thread: int | None = None, convert: Callable[[Any], T] | None = None) -> None:
        self._thread = thread  # the thread that will settle it, and so must not wait for it
        self._convert = convert
        self._done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[], object]] = []

    def __repr__(self) -> str:
        return f"<repertory.Future {'done' if self._done else 'pending'}>"

    def done(self) -> bool:
        return self._done

    def set(self, value: Any = None) -> None:
        """Settle it, unless it has been."""
        if self._done:
            return
        try:
            self._value = value if self._convert is None else self._convert(value)
        except Exception as error:
            self._error = error
        self._finish()

    def fail(self, error: BaseException) -> None:
        if not self._done:
            self._error = error
            self._finish()

    def set_exception(self, exc_info: Any = None) -> None:
        self.fail(exc_info[1])

    def set_get_hook(self, func: Callable[[float | None], T]) -> None:
        super().__init__()
        super().set_get_hook(func)

    def on_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` when it is settled, on the thread that settles it; at once if it has been."""
        with _guard:
            if not self._done:
                self._callbacks.append(callback)
                return
        callback()

    def then(self, start: "Callable[[T], Future[U]]") -> "Future[U]":
        """The future of a second call, which is made with this one's value."""
        chained: Future[U] = Future(self._thread, lambda second: second.get())

        def go_on() -> None:
            try:
                second = start(self.get())
            except Exception as error:
                return chained.fail(error)
            second.on_done(lambda: chained.set(second))

        self.on_done(go_on)
        return chained

    def get(self, timeout: float | None = None) -> T:
        if self._get_hook is not None:
            return super().get(timeout=timeout)
        if not self._done:
            self.wait(timeout)
        if self._error is not None:
            raise self._error
        value: T = self._value
        return value

    def __await__(self) -> Generator[Any, None, T]:
        if self._get_hook is not None:
            return (yield from asyncio.to_thread(self.get).__await__())
        if not self._done:
            yield from self.settled().__await__()
        return self.get()

    def __iter__(self) -> NoReturn:  # pykka's would yield one None
        raise TypeError("this is a Future; call .get() or await it first")

    def wait(self, timeout: float | None = None) -> None:
        """Block until it is settled, without raising its error."""
        if self._thread == threading.get_ident() and not self._done:
            raise DeadlockError(
                "this would block the event loop that has to answer it; use await or async for"
            )
        gate = threading.Lock()
        gate.acquire()
        self.on_done(gate.release)
        if not gate.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)):
            self._forget(gate.release)
            raise WaitTimeoutError(f"no answer within {timeout} s; the work itself goes on")

    async def settled(self) -> None:
        """Wait until it is settled, without raising its error."""
        waiter = asyncio.get_running_loop().create_future()
        wake = _waker(waiter)
        self.on_done(wake)
        try:
            await waiter
        except asyncio.CancelledError:
            self._forget(wake)
            raise

    def _finish(self) -> None:
        with _guard:
            self._done = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("A future's callback failed")

    def _forget(self, callback: Callable[[], object]) -> None:
        with _guard, contextlib.suppress(ValueError):
            self._callbacks.remove(callback)


def _waker(waiter: "asyncio.Future[None]") -> Callable[[], None]:
    """A function that wakes `waiter` from any thread."""
    home = threading.get_ident()

    def wake_here() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def wake() -> None:
        try:
            if threading.get_ident() == home:
                wake_here()
            else:
                waiter.get_loop().call_soon_threadsafe(wake_here)
        except RuntimeError:  # the waiter's loop has closed
            pass

    return wake
