"""The `Host` behind a simulation's refs: a careful client, outside the process that gets killed."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from repertory.codecs.commands import Create, Decide, Outcome, Pending, Signal, Standing, Submit, Watch
from repertory.codecs.errors import ClosedError, InputError, RefusedError, StoreError
from repertory.codecs.record import Record
from repertory.codecs.values import plain
from repertory.result import Definitions
from repertory.runtime.feeds import OVERFLOW, Feed
from repertory.runtime.future import Future
from repertory.testing.clock import PROCESS
from repertory.testing.process import Process

if TYPE_CHECKING:
    from repertory.testing.simulation import Simulation

T = TypeVar("T")


class Client:
    """With `retries`, it gives every message a key and repeats each call until it is answered."""

    def __init__(self, sim: "Simulation", retries: bool) -> None:
        self._sim, self._retries = sim, retries
        self._keys = 0
        self._relays: list[tuple[str, _Relay]] = []
        self._resolving: set[tuple[str, int]] = set()

    @property
    def definitions(self) -> Definitions:
        return self._sim.process.definitions

    def _submit(self, address: str, message: Any) -> Submit:
        return self._sim.process._submit(address, message)

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        if (inside := PROCESS.get()) is not None:  # a tool or a hook, which dies with its process
            return inside._send(address, command, follow, convert)  # type: ignore[no-any-return]
        if self._retries and isinstance(command, Submit | Signal) and command.key is None:
            self._keys += 1
            command = replace(command, key=f"sim-{self._keys}")
        return self._future(self._converse(address, command, follow), convert)

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        return self._future(self._persist(lambda process: process._query(name, *arguments)), None)

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        feed.thread, feed.first = self._sim.thread, len(self._sim.ledger.book(address).sealed)
        entry = (address, _Relay(feed))
        self._relays.append(entry)
        if self._sim.is_up:
            self._sim.process.shell.feeds.add(*entry)

        def stop() -> None:
            self._relays.remove(entry)
            if self._sim.is_up:
                self._sim.process.shell.feeds.remove(*entry)

        return stop

    def reconnect(self, process: Process) -> None:
        for address, relay in list(self._relays):
            process.shell.feeds.add(address, relay)
            relay.push(OVERFLOW)

    def _future(self, work: Awaitable[Any], convert: Callable[[Any], T] | None) -> Future[T]:
        future: Future[T] = Future(self._sim.thread, convert)

        def settle(task: "asyncio.Task[Any]") -> None:
            error = task.exception()
            future.set(task.result()) if error is None else future.fail(error)

        self._sim.spawn(work, settle)
        return future

    async def _converse(self, address: str, command: Record, follow: bool) -> Any:
        sim, sent = self._sim, 0

        def send(command: Record, process: Process) -> Future[Any]:
            nonlocal sent
            sent += 1
            if type(command) is Submit and command.key is not None:
                sim.ledger.book(address).offered.append(command.key)
            return process._send(address, command, follow, None)

        sim.story.note("the host sends {} {}", address, command)
        try:
            answer = await self._persist(partial(send, command))
        except RefusedError:
            if type(command) is Create and sent > 1:  # by its own first try
                return None
            raise
        if type(command) is Submit or type(answer) is Outcome:
            sim.ledger.answered(address, answer)
        pause = 0.01
        while sim.resolves and type(answer) is Outcome and _waits_for_resolution(answer.standing):
            await asyncio.sleep(pause := min(pause * 2, 60))
            answer = await self._persist(partial(send, Watch(answer.execution_id)))
        return answer

    async def _persist(self, call: Callable[[Process], Future[T]]) -> T:
        pause = 0.005
        while True:
            try:
                return await self._once(await self._sim.up(), call)
            except (ClosedError, StoreError) as error:
                if not self._retries or type(error) not in (ClosedError, StoreError):
                    raise
            await asyncio.sleep(pause := min(pause * 2, 10))

    async def _once(self, process: Process, call: Callable[[Process], Future[T]]) -> T:
        future, waiter = process.enter(call, process), self._sim.loop.create_future()
        process.callers[waiter] = None
        future.on_done(lambda: None if waiter.done() else waiter.set_result(None))
        await waiter
        del process.callers[waiter]
        if not future.done():
            raise ClosedError("the process was killed; the message may or may not have been stored")
        return future.get()

    # The operator, who knows what really became of each call

    def on_standing(self, address: str, standing: Standing) -> None:
        if not self._sim.resolves or self._sim.ledger.book(address).state.root:
            return
        for pending in standing.pending:
            if pending.needs == "resolution" and (pending.call_id, pending.round) not in self._resolving:
                self._resolving.add((pending.call_id, pending.round))
                self._sim.spawn(self._resolve(address, pending))

    async def _resolve(self, address: str, pending: Pending) -> None:
        ledger, pause = self._sim.ledger, self._sim.schedule.latency()
        while True:
            await asyncio.sleep(pause := min(pause * 2, 60))
            standing = ledger.book(address).standing
            if standing is None or pending not in standing.pending:
                return self._resolving.discard((pending.call_id, pending.round))
            if not ledger.calls[pending.call_id].running:
                decision = self.truth(pending)
                self._sim.story.note("the operator finds {} {}", pending.call_id, decision.verdict)
                try:
                    await self._persist(lambda process, d=decision: process._send(address, d, False, None))  # type: ignore[misc]
                except RefusedError:
                    continue

    def truth(self, pending: Pending) -> Decide:
        runs, decide = self._sim.ledger.calls[pending.call_id].runs, partial(Decide, round=pending.round)
        if not runs:
            return decide(pending.call_id, "not_performed")
        if runs[-1].outcome == "returned":
            try:
                return decide(pending.call_id, "succeeded", value=plain(runs[-1].value, "the result"))
            except InputError:
                pass
        return decide(pending.call_id, "failed", value="it was cut short")


def _waits_for_resolution(standing: Standing) -> bool:
    ahead = standing.reason.rpartition(" ")[2] if standing.status == "queued" else standing.status
    return ahead == "resolution_required"


class _Relay(Feed):
    """Passes on all but the news that a process has closed."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def push(self, item: Any, weight: int = 1) -> None:
        if not isinstance(item, ClosedError):
            self._feed.push(item, weight)
