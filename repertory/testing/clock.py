"""An event loop with a virtual clock, no threads and no sockets, on which a process can be killed."""

import asyncio
import contextlib
import heapq
import warnings
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol


class Mortal(Protocol):
    dead: bool


PROCESS: ContextVar[Any] = ContextVar("repertory.simulated_process", default=None)
"""The `Mortal` that the running code belongs to. Once it is dead, none of its callbacks is run."""

_CLOSES = 4  # a coroutine that awaits in a `finally` block outlives one


class _Handle:
    __slots__ = ("arguments", "callback", "context")

    def __init__(self, callback: Callable[..., Any], arguments: Any, context: Context | None) -> None:
        self.callback: Callable[..., Any] | None = callback
        self.arguments = arguments
        self.context = copy_context() if context is None else context

    def cancel(self) -> None:
        self.callback = None


class VirtualLoop(asyncio.AbstractEventLoop):
    """When nothing is ready, time jumps to the next timer."""

    def __init__(self, on_error: Callable[[str, BaseException | None], None]) -> None:
        self.now = 0.0
        self.steps = 0
        self.halted = False
        self._on_error = on_error
        self._ready: deque[_Handle] = deque()
        self._timers: list[tuple[float, int, _Handle]] = []
        self._timers_made = 0
        # The tasks of a killed process are kept, or the collector would run their `finally` blocks.
        self._tasks: list[asyncio.Task[Any]] = []
        self._closed = False

    def run(self, until: Callable[[], bool], most_steps: int) -> None:
        """It also returns when it is halted, has nothing left to do, or has taken `most_steps`."""
        ready, timers, outer = self._ready, self._timers, asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while (ready or timers) and not self.halted and self.steps < most_steps and not until():
                at, _, handle = (self.now, 0, ready.popleft()) if ready else heapq.heappop(timers)
                process: Mortal | None = handle.context.get(PROCESS)
                if handle.callback is None or (process is not None and process.dead):
                    continue
                self.now, self.steps = max(at, self.now), self.steps + 1
                try:
                    handle.context.run(handle.callback, *handle.arguments)
                except Exception as error:
                    self._on_error("a callback on the event loop raised", error)
        finally:
            asyncio._set_running_loop(outer)

    def close(self) -> None:
        self._closed = True
        with warnings.catch_warnings(action="ignore"):  # a kill leaves coroutines that were never awaited
            for task in self._tasks:
                for _ in range(0 if task.done() else _CLOSES):
                    with contextlib.suppress(Exception, asyncio.CancelledError):
                        task.get_coro().close()
        for kept in (self._tasks, self._ready, self._timers):
            kept.clear()

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Any, *arguments: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = _Handle(callback, arguments, context)
        self._ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def call_at(self, when: float, callback: Any, *arguments: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        handle = _Handle(callback, arguments, context)
        self._timers_made += 1
        heapq.heappush(self._timers, (when, self._timers_made, handle))
        return handle

    def call_later(self, delay: float, callback: Any, *arguments: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def run_in_executor(self, executor: Any, function: Any, *arguments: Any) -> Any:  # type: ignore[override]
        async def run() -> Any:
            return function(*arguments)

        return self.create_task(run())

    def create_future(self) -> "asyncio.Future[Any]":
        return asyncio.Future(loop=self)

    def create_task(self, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":  # type: ignore[override]
        task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=self, **options)
        self._tasks.append(task)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if not self._closed:
            self._on_error(context["message"], context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return asyncio._get_running_loop() is self

    def is_closed(self) -> bool:
        return self._closed
