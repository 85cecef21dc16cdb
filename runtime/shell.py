"""The one shell: a directory of virtual actors on one loop, and their group commit."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from repertory.codecs.commands import Mail, Notice, Submit, Watch
from repertory.codecs.errors import (
    ClosedError,
    DeadlockError,
    InputError,
    OwnershipError,
    RepertoryError,
    StoreError,
    describe,
)
from repertory.runtime.actor import Actor
from repertory.runtime.behaviour import Behaviour
from repertory.runtime.effects import Effect, Pool
from repertory.runtime.feeds import Feeds
from repertory.runtime.future import Future
from repertory.runtime.http import Http
from repertory.runtime.intake import Intake
from repertory.runtime.mailbox import Letter
from repertory.runtime.ownership import Fence, Ownership
from repertory.runtime.reader import Reader
from repertory.runtime.stores.base import Batch, Store
from repertory.runtime.timers import Timers
from repertory.runtime.waits import CALLER, Waits
from repertory.runtime.world import Done, World

Committed = Callable[[RepertoryError | None], None]

_ACTORS_A_ROUND = 32  # then the loop serves sockets, and the writer syncs one group while the next forms
_IDLE_SECONDS = 300.0


class Resource(Protocol):
    async def close(self) -> None: ...


R = TypeVar("R", bound=Resource)


@dataclass(frozen=True)
class Limits:
    """The bounds of one system."""

    max_pending: int = 20_000
    """Messages waiting at one address."""
    max_backlog: int = 100_000
    """Unfinished messages at all addresses in memory."""
    max_idle: int = 2_000
    """Actors kept in memory with nothing to do."""
    max_threads: int = 64
    """Plain-function tools and actions running at once."""
    snapshot_every: int = 256
    """Facts between two snapshots of an actor, at least."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name == "max_idle" else 1
            if type(value) is not int or value < least:
                raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


class Shell:
    """Not thread-safe: all of it is used on its loop."""

    def __init__(
        self,
        store: Store,
        behaviour_of: Callable[[str, str | None], Behaviour[Any]],
        limits: Limits,
        world: World,
        shards: Collection[int] | None = None,
    ) -> None:
        self.store, self.reader = store, Reader(store)
        self.behaviour_of = behaviour_of  # by address and, if it exists, its stored kind
        self.limits = limits
        self.world = world
        self.loop = asyncio.get_running_loop()
        self.context = copy_context()
        self.ownership = Ownership(store, shards)
        self.timers, self.feeds, self.waits, self.http = Timers(self), Feeds(), Waits(), Http()
        self.intake, self.threads = Intake(self), Pool(limits.max_threads)
        self.route: Callable[[str, Mail], Awaitable[Any]] = self._route_here
        self.on_notice: Callable[[Effect, Notice], Awaitable[None]] | None = None
        self.on_commit: Callable[[int, float], None] | None = None  # batches, seconds
        self.instrument: Callable[[Effect, Any], Any] | None = None  # wraps an effect's work as it starts
        self.on_stop: Callable[[], None] | None = None
        self.actors: dict[str, Actor] = {}
        self.running: set[Effect] = set()
        self.awake: set[str] | None = None
        self.backlog = 0
        self.closing = False
        self.stopped: RepertoryError | None = None
        self._pools: dict[object, Pool] = {}
        self._resources: dict[object, Resource] = {}
        self._idle: OrderedDict[str, float] = OrderedDict()
        self._sweep: asyncio.TimerHandle | None = None
        self._ready: list[Actor] = []
        self._serving = False
        self._group: list[tuple[Batch, Committed]] = []
        self._writing = False
        self._queries: set[Future[Any]] = set()

    async def claim(self, patience: float, succeeds: Fence = ()) -> None:
        token, give_up = self.world.token(), self.loop.time() + patience
        while True:
            try:
                return await self.world.in_thread("commit", lambda: self.ownership.take(token, succeeds))
            except OwnershipError:
                if self.loop.time() >= give_up:
                    raise
            await asyncio.sleep(0.05)

    def begin(self, resume: bool) -> None:
        if resume:
            self.timers.resume()
        else:
            self.awake = set()

    # Messages

    def send(self, address: str, letter: Letter, waiting: Collection[str] = ()) -> None:
        """Take a message from the host or from another actor. Its future gets any refusal.

        `waiting` names the addresses on other hosts whose tools are waiting for it.
        """
        assert letter.future is not None
        try:
            if self.stopped:
                raise self.stopped.failure().error()
            caller = letter.context.get(CALLER) if letter.context is not None else None
            inside = caller is not None and caller[0] in self.running
            try:
                if caller is not None and inside and letter.follow:
                    self.waits.add(caller[1], address, letter.future)
                for remote in waiting if letter.follow else ():
                    self.waits.add((remote,), address, letter.future)
            except DeadlockError as cycle:
                if type(letter.message) is not Watch:
                    raise
                letter.deadlock = cycle  # an execution that has ended can still be read
            self.intake.take(address, letter, inside or bool(waiting))
        except RepertoryError as refusal:
            letter.future.fail(refusal)

    def wake(self, address: str) -> None:
        if not self.closing:
            self.post(address, Letter())

    def rouse(self, address: str) -> None:
        """End an actor's dormancy, because one that is awake waits for it."""
        if self.awake is not None and address not in self.awake:
            self.awake.add(address)
            self.wake(address)

    def _route_here(self, address: str, mail: Mail) -> Future[Any]:
        future: Future[Any] = Future()
        self.send(address, Letter(mail, future, context=copy_context(), ordered=False))
        return future

    def post(self, address: str, letter: Letter) -> None:
        actor = self.actors.get(address)
        if actor is None:
            actor = self.actors[address] = Actor(self, address)
        if type(letter.message) is Submit:  # it counts from now, not from its commit
            actor.backlog += 1
            self.backlog += 1
        actor.actor_ref.tell(letter)

    # Turns

    def schedule(self, actor: Actor) -> None:
        self._idle.pop(actor.address, None)
        self._ready.append(actor)
        if not self._serving:
            self._serving = True
            self.loop.call_soon(self._serve, context=self.context)

    def _serve(self) -> None:
        actors, self._ready = self._ready[:_ACTORS_A_ROUND], self._ready[_ACTORS_A_ROUND:]
        if self.stopped:
            return
        for actor in actors:
            actor.serve()
        self._serving = bool(self._ready)
        if self._serving:
            self.loop.call_soon(self._serve, context=self.context)
        self._write()

    def commit(self, batch: Batch, committed: Committed) -> None:
        self._group.append((batch, committed))
        if not self._serving:
            self._write()

    def _write(self) -> None:
        if self._writing or not self._group:
            return
        group, self._group, self._writing = self._group, [], True
        batches, began = [batch for batch, _ in group], time.perf_counter()

        def written(conflicts: Any, error: BaseException | None) -> None:
            self._writing = False
            if self.stopped:
                return
            if error is not None and not isinstance(error, StoreError):
                error = StoreError(f"the store raised {describe(error)}")
            if self.on_commit is not None:
                self.on_commit(len(group), time.perf_counter() - began)
            self._write()
            for index, (_, committed) in enumerate(group):
                if not self.stopped:
                    committed(error or conflicts[index])

        self.world.commit(self.store, batches, written, not (self.running or self._ready or self._queries))

    def read(self, work: Callable[[], Any], done: Done) -> None:
        """A short read: at once on a local store, off the loop on any other."""
        if not self.store.local:
            return self.world.offload("read", work, lambda *got: None if self.stopped else done(*got))
        try:
            value = work()
        except Exception as error:
            return done(None, error)
        done(value, None)

    def query(self, work: Callable[[], Any], future: Future[Any], in_order: bool = False) -> None:
        """A read of any size, off the loop. A short one can be `in_order`: no later commit overtakes it."""

        def done(value: Any, error: BaseException | None) -> None:
            self._queries.discard(future)
            future.set(value) if error is None else future.fail(error)

        if self.stopped:
            return future.fail(self.stopped.failure().error())
        self._queries.add(future)
        self.world.offload("commit" if in_order else "read", work, done)

    def later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.loop.call_later(delay, lambda: self.stopped or callback(), context=self.context)

    def pool(self, owner: object, limit: int | None) -> Pool:
        if owner not in self._pools:
            self._pools[owner] = Pool(limit)
        return self._pools[owner]

    def resource(self, owner: object, make: Callable[[], R]) -> R:
        """What effects share, such as a connection: made once, and closed with the system."""
        if owner not in self._resources:
            self._resources[owner] = make()
        return cast(R, self._resources[owner])

    # Eviction

    def rested(self, actor: Actor) -> None:
        if not actor.idle:
            return
        if not actor.head or actor.state is None or actor.spent:
            return self.evict(actor.address)
        self._idle[actor.address] = self.loop.time()
        if len(self._idle) > self.limits.max_idle:
            self.evict(next(iter(self._idle)))
        if self._sweep is None:
            self._sweep = self.later(_IDLE_SECONDS, self._evict_long_idle)

    def evict(self, address: str) -> None:
        """Drop an actor from memory, if it is idle."""
        actor = self.actors.get(address)
        if actor is not None and actor.idle:
            del self.actors[address]
            self._idle.pop(address, None)
            self.backlog -= actor.backlog
            actor.retire()

    def _evict_long_idle(self) -> None:
        before = self.loop.time() - _IDLE_SECONDS
        for address in [address for address, since in self._idle.items() if since <= before]:
            self.evict(address)
        self._sweep = self.later(_IDLE_SECONDS, self._evict_long_idle) if self._idle else None

    # Closing

    async def close(self, grace: float) -> None:
        """Admit and start nothing new, let running calls end for `grace` seconds, and stop."""
        self.closing = True
        give_up, pause = self.loop.time() + grace, 0.001
        try:
            while not self.stopped and not self.quiet() and self.loop.time() < give_up:
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.02)
        finally:
            tasks = self._stop(ClosedError("the system closed; accepted work goes on when it is next opened"))
        if tasks:
            await asyncio.wait(tasks, timeout=1)
        await asyncio.gather(self.http.close(), *[each.close() for each in self._resources.values()])
        await self.world.in_thread("commit", self.store.close)  # after any commit still in flight

    def deposed_by(self, error: BaseException) -> bool:
        """If `error` says that another process owns the store now, stop."""
        if isinstance(error, OwnershipError):
            self._stop(error)
        return self.stopped is not None

    def quiet(self) -> bool:
        lingering = any(effect.lingers for effect in self.running)
        busy = any(actor.busy for actor in self.actors.values())
        return not (lingering or busy or self.intake.waiting or self._queries)

    def _stop(self, error: RepertoryError) -> "list[asyncio.Task[None]]":
        self.stopped, self.closing = self.stopped or error, True
        self.timers.stop()
        if self._sweep is not None:
            self._sweep.cancel()
        for actor in self.actors.values():
            actor.abort(error)
        for future in [*self._queries, *self.intake.waiting]:
            future.fail(error)
        self.actors.clear()
        self.feeds.close(error)
        if self.on_stop is not None:
            self.on_stop()
        return [task for effect in list(self.running) if (task := effect.abandon()) is not None]
