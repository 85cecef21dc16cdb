"""All that the shell takes from outside: time, chance and threads. A simulation replaces it."""

import asyncio
import os
import random
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from queue import SimpleQueue
from typing import Any, Literal, TypeVar

from repertory.runtime.stores import Batch, LmdbStore, Store

T = TypeVar("T")
Lane = Literal["commit", "read", "call", "callback"]
Done = Callable[[Any, BaseException | None], None]

# A call holds a slot of the shell's pool before it gets here, so its lane needs no bound of its own.
_THREADS: dict[Lane, int | None] = {"commit": 1, "read": 8, "call": None, "callback": 32}
_LONGEST_STAGING = 0.02
_QUICK_COMMIT = 0.002
_QUICK_IN_A_ROW = 4
_SMALL_BYTES = 16 * 1024


class World:
    def __init__(self) -> None:
        self.random = random.Random()
        self._quick = 0  # lone commits in a row
        self._lanes = {lane: _Workers(f"repertory-{lane}", limit) for lane, limit in _THREADS.items()}

    def now(self) -> float:
        return time.time()

    def token(self) -> str:
        return os.urandom(8).hex()

    def offload(self, lane: Lane, work: Callable[[], Any], done: Done) -> None:
        """Run blocking `work` off the loop, then call `done(value, error)` on it."""
        self._lanes[lane].submit(asyncio.get_running_loop(), work, done)

    def commit(self, store: Store, batches: Sequence[Batch], done: Done, alone: bool) -> None:
        """`alone` says that no other actor has work in hand."""
        if not isinstance(store, LmdbStore):
            return self.offload("commit", lambda: store.commit(batches), done)
        if len(batches) == 1:
            return self._commit_one(store, batches, done, alone)
        # Each LMDB call gives up the GIL, and a busy loop would snatch it every time. Both threads end
        # sooner if the loop stands aside until only the write and the sync are left.
        staged = threading.Lock()
        staged.acquire()
        self.offload("commit", lambda: store.commit(batches, staged.release), done)
        staged.acquire(timeout=_LONGEST_STAGING)

    def _commit_one(self, store: Store, batches: Sequence[Batch], done: Done, alone: bool) -> None:
        """On a quick disk, waking the writer and being woken by it is a good part of a lone step."""

        def commit() -> Any:
            began = time.perf_counter()
            try:
                return store.commit(batches)
            finally:
                self._quick = self._quick + 1 if time.perf_counter() - began < _QUICK_COMMIT else 0

        if not (alone and self._quick >= _QUICK_IN_A_ROW and _is_small(batches[0])):
            return self.offload("commit", commit, done)
        try:
            outcome: tuple[Any, Exception | None] = commit(), None
        except Exception as error:
            outcome = None, error
        asyncio.get_running_loop().call_soon(done, *outcome)

    def perform(self, address: str, key: str, effect: Awaitable[T]) -> Awaitable[T]:
        """Every effect passes through here."""
        return effect

    async def in_thread(self, lane: Lane, work: Callable[[], T]) -> T:
        # The error travels as a value: asyncio futures refuse StopIteration and loops obey SystemExit.
        waiter: asyncio.Future[tuple[T, BaseException | None]] = asyncio.get_running_loop().create_future()
        self.offload(lane, work, lambda *outcome: None if waiter.done() else waiter.set_result(outcome))
        value, error = await waiter
        if error is not None:
            raise error
        return value

    def owns(self, thread: threading.Thread) -> bool:
        return any(thread in workers.threads for workers in self._lanes.values())

    def close(self) -> None:
        for workers in self._lanes.values():
            workers.close()


def _is_small(batch: Batch) -> bool:
    size = sum(map(len, batch.blobs.values()))
    for _, _, items in batch.appends:
        size += sum(map(len, items))
    return size <= _SMALL_BYTES and not batch.erase


class _Workers:
    """Threads made on demand. Unlike an executor's they are daemons: a stuck tool cannot hold up exit."""

    def __init__(self, name: str, limit: int | None) -> None:
        self._name = name
        self._limit = limit
        self.threads: list[threading.Thread] = []
        self._jobs_out = 0  # counted on the loop alone
        self._jobs: SimpleQueue[tuple[asyncio.AbstractEventLoop, Callable[[], Any], Done] | None]
        self._jobs = SimpleQueue()

    def submit(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Any], done: Done) -> None:
        if self._jobs_out >= len(self.threads) and len(self.threads) != self._limit:
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self.threads.append(thread)
        self._jobs_out += 1
        self._jobs.put((loop, work, done))

    def close(self) -> None:
        for _ in self.threads:
            self._jobs.put(None)
        self.threads = []

    def _serve(self) -> None:
        while self._run(self._jobs.get()):
            pass

    def _run(self, job: tuple[asyncio.AbstractEventLoop, Callable[[], Any], Done] | None) -> bool:
        if job is None:
            return False
        loop, work, done = job
        value, failure = None, None
        try:
            value = work()
        except BaseException as error:
            failure = error
        try:
            loop.call_soon_threadsafe(self._finish, done, value, failure)
        except RuntimeError:  # the loop closed while a call outlived the grace period
            return False
        return True

    def _finish(self, done: Done, value: Any, error: BaseException | None) -> None:
        self._jobs_out -= 1
        done(value, error)
