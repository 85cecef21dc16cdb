"""Takes each call to the host of its shard, in order, and to that host's successor if it is lost."""

import asyncio
import contextlib
import itertools
import os
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from repertory.cluster.calls import Call, Listen, Request
from repertory.cluster.plan import NAMESPACE, Seat, Seating
from repertory.codecs.errors import ClosedError, Failure, HostLostError, OverloadedError

PATIENCE = 60.0  # seconds that a call waits for its shard to have a host
_PAUSE = 0.25
_CALLS_A_BATCH = 512
_FORGET = pickle.dumps(("forget",))


class Router:
    """Not thread-safe: all of it is used on its loop."""

    def __init__(self, cluster: str, max_backlog: int) -> None:
        self.seating = Seating([])
        self._cluster, self._max_backlog = cluster, max_backlog
        self._id, self._numbers = os.urandom(8).hex(), itertools.count(1)
        self._calls: dict[int, Call] = {}  # unanswered, oldest first
        self._links: dict[int, _Link] = {}  # by seat
        self._loop = asyncio.get_running_loop()
        self._tasks = [self._loop.create_task(job) for job in (self._follow(), self._mend())]

    def put(self, call: Call) -> None:
        if self.seating.ended:
            return call.fail(self.seating.ended.error())
        if call.is_input and len(self._calls) >= self._max_backlog:
            return call.fail(OverloadedError(f"this process has {self._max_backlog:,} unanswered calls"))
        call.number = next(self._numbers)
        self._calls[call.number] = call
        if link := self._links.get(self._seat_of(call)):
            link.put(call)

    def forget(self, call: Listen) -> None:
        if self._calls.pop(call.number, None) and (link := self._links.get(self._seat_of(call))):
            call.request = _FORGET
            link.put(call)

    async def seated(self) -> None:
        """Wait until every shard has a host."""
        while not (self.seating.seats and all(self.seating.seats)):
            if self.seating.ended:
                raise self.seating.ended.error()
            await asyncio.sleep(0.02)

    async def flush(self, seconds: float) -> None:
        """Wait until the calls made so far have reached their hosts, and the short ones are answered."""
        calls = list(self._calls.values())
        await until(lambda: all(c.future.done() or (c.lasts and c.taken) for c in calls), seconds)

    async def hear_out(self) -> None:
        """Hosts that are closing may still have answers on the way."""
        await until(lambda: not any(link.open for link in self._links.values()), 1.0)

    def close(self, why: Failure) -> None:
        for task in self._tasks:
            task.cancel()
        self._reseat(Seating([], why))

    async def _follow(self) -> None:
        supervisor: Any = None
        while True:
            try:
                if supervisor is None:
                    supervisor = await asyncio.to_thread(ray.get_actor, self._cluster, NAMESPACE)
                seating = await supervisor.watch.remote(self.seating.tokens)
            except ValueError:
                absent = ClosedError(f"no cluster named {self._cluster!r} is running").failure()
                seating = Seating([], self.seating.ended or absent)
            except RayError:  # Ray is restarting it, or it has gone
                supervisor = None
                await asyncio.sleep(_PAUSE)
                continue
            if seating.ended:
                await self.hear_out()
            self._reseat(seating)
            if seating.ended:
                await asyncio.sleep(_PAUSE)

    async def _mend(self) -> None:
        """Reopen links that broke, and give up on calls that have had no host for too long."""
        while True:
            await asyncio.sleep(_PAUSE)
            if self._links and sum(link.open for link in self._links.values()) == len(self.seating.seats):
                continue
            self._reseat(self.seating)
            now = self._loop.time()
            for call in [call for call in self._calls.values() if not call.taken]:
                call.stranded_since = call.stranded_since or now
                link = self._links.get(self._seat_of(call))
                if now > call.stranded_since + PATIENCE and not (link and link.open):
                    self._give_up(call, f"shard {call.shard} has had no host for {PATIENCE:.0f} s")

    def _reseat(self, seating: Seating) -> None:
        before, self.seating = self.seating, seating
        resized = len(before.seats) != len(seating.seats)
        for index, link in list(self._links.items()):
            if resized or link.task.done() or link.seat.token != seating.tokens[index]:
                self._drop(self._links.pop(index))
        if seating.ended:
            for number in list(self._calls):
                self._calls.pop(number).fail(seating.ended.error())
        for index, seat in enumerate(seating.seats):
            if seat is not None and index not in self._links:
                session = (seat.token, self._id, next(self._numbers))
                link = self._links[index] = _Link(seat, session, self._answer)
                for call in self._calls.values():
                    if self._seat_of(call) == index:
                        link.put(call)

    def _drop(self, link: "_Link") -> None:
        link.task.cancel()
        for call in [call for call in self._calls.values() if call.number in link.sent]:
            call.taken, call.stranded_since = False, None
            if not call.repeatable:
                self._give_up(call, f"the host of {call.address} was lost before it answered")

    def _give_up(self, call: Call, why: str) -> None:
        del self._calls[call.number]
        effect = "may or may not have taken effect" if call.sent else "was not sent"
        call.fail(HostLostError(f"{why}; the call {effect}"))

    def _answer(self, number: int, answer: bytes) -> bool:
        """True if no more answers will come."""
        call = self._calls.get(number)
        if call is not None:
            call.answer(pickle.loads(answer))
            if isinstance(call, Listen):
                return False
            del self._calls[number]
        return True

    def _seat_of(self, call: Call) -> int:
        return call.shard % (len(self.seating.seats) or 1)


class _Link:
    """One session with one host. A single batch travels each way at a time, which keeps the order."""

    def __init__(self, seat: Seat, session: Any, answer: Callable[[int, bytes], bool]) -> None:
        self.seat, self._session, self._answer = seat, session, answer
        self.open = False
        self.sent: set[int] = set()  # and not yet answered
        self._unsent: deque[Call] = deque()
        self._more = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def put(self, call: Call) -> None:
        self._unsent.append(call)
        self._more.set()

    async def _run(self) -> None:
        with contextlib.suppress(RayError):
            self.open = await self.seat.host.greet.remote(self._session)
        if not self.open:
            return
        halves = [asyncio.create_task(half) for half in (self._deliver(), self._collect())]
        try:
            done, _ = await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            self.open = False
            for half in halves:
                half.cancel()

    async def _deliver(self) -> None:
        with contextlib.suppress(RayError):
            while await self._more.wait():
                calls = [self._unsent.popleft() for _ in range(min(len(self._unsent), _CALLS_A_BATCH))]
                if not self._unsent:
                    self._more.clear()
                frames = [self._frame(call) for call in calls if not call.future.done()]
                if not await self.seat.host.deliver.remote(self._session, frames):
                    return
                for call in calls:
                    call.taken = True

    def _frame(self, call: Call) -> Request:
        if call.request is _FORGET:
            self.sent.discard(call.number)
        else:
            self.sent.add(call.number)
            if call.sent and isinstance(call, Listen):
                call.interrupted()
        fresh, call.sent = call.own_id and not call.sent, True
        return call.number, call.request, fresh

    async def _collect(self) -> None:
        with contextlib.suppress(RayError):
            while (frames := await self.seat.host.collect.remote(self._session)) is not None:
                for number, answer in frames:
                    if self._answer(number, answer):
                        self.sent.discard(number)


async def until(condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.01)
