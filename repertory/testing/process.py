"""One life of a simulated process: the production `ActorSystem` in a world that can fail it."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, MutableSet, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from repertory.actors.calls import Operation
from repertory.actors.models import Model, ModelRequest
from repertory.actors.models.remote import RemoteModel
from repertory.actors.models.scripted import ScriptedModel
from repertory.codecs.commands import Mail, Notice
from repertory.codecs.errors import (
    DefinitionError,
    MalformedReplyError,
    OverloadedError,
    RateLimitError,
    StoreError,
    TransportError,
)
from repertory.codecs.messages import Reply
from repertory.runtime.effects import Effect, is_async
from repertory.runtime.shell import Shell
from repertory.runtime.stores import Batch, Store
from repertory.runtime.world import Done, Lane, World
from repertory.system import ActorSystem
from repertory.testing.clock import PROCESS
from repertory.testing.ledger import Run
from repertory.testing.schedule import Fault

if TYPE_CHECKING:
    from repertory.testing.simulation import Simulation

T = TypeVar("T")

EPOCH = 1_800_000_000.0
"""The wall clock when a simulation begins."""

_ANYWHERE: tuple[Fault, ...] = ("crash", "restart", "evict", "stall", "read_fails")
_COMMIT: tuple[Fault, ...] = (*_ANYWHERE, "commit_fails", "commit_in_doubt")
_DELIVERY: tuple[Fault, ...] = ("delivery_lost", "receipt_lost", "delivery_repeated", "stall")
_MODEL: tuple[Fault, ...] = ("model_fails", "model_malformed")
_UNNOTICED_FAILURES = 2  # of one model call; after a third, its execution would rest or fail


class Process(ActorSystem):
    dead = False
    shell: Shell

    def __init__(self, sim: "Simulation", *arguments: Any, **options: Any) -> None:
        self.sim = sim
        self.callers: dict[asyncio.Future[None], None] = {}  # outside it, waiting for an answer
        self._world = partial(_World, self)
        self._models: dict[Model, Model] = {}
        self._store = _Store(sim)
        super().__init__(self._store, *arguments, **options)  # type: ignore[arg-type]

    def enter(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call from outside: whatever this starts belongs to the process and dies with it."""
        token = PROCESS.set(self)
        try:
            return function(*arguments)
        finally:
            PROCESS.reset(token)

    def point(self, possible: tuple[Fault, ...], where: str, *values: Any) -> Fault | None:
        """A place at which something may go wrong. Faults that can strike anywhere are dealt here."""
        sim = self.sim
        fault = sim.schedule.strike(possible)
        if fault is not None:
            sim.story.note(f"{fault.replace('_', ' ')} {where}", *values, fault=True)
        if fault == "crash":
            sim.kill()
        elif fault == "restart":
            sim.spawn(sim.restart(grace=sim.schedule.random.choice((0, 0.005, 1))))
        elif fault == "evict":
            sim.evict()
        elif fault == "read_fails":
            self._store.reads_until_failure = sim.schedule.random.randrange(1, 6)
        return fault

    def delay(self, fault: Fault | None) -> float:
        schedule = self.sim.schedule
        return schedule.random.uniform(0.1, 2.0) if fault == "stall" else schedule.latency()

    def _opened(self, shell: Shell) -> None:
        self.shell = shell
        shell.running, shell._queries = _InOrder(self._watch), _InOrder()  # type: ignore[assignment]
        shell.feeds.observers.append(self.sim.ledger.released)
        self.deliver, shell.route = shell.route, self._route
        super()._opened(shell)

    def _watch(self, effect: Effect) -> None:
        # A call's effect is a partial of its operation, and runs the body through `Effect.call`.
        operation = next(iter(getattr(effect._work, "args", ())), None)
        if isinstance(operation, Operation):
            effect.call = partial(self._call, effect, operation)  # type: ignore[method-assign]

    async def _call(self, effect: Effect, operation: Operation, body: Callable[[], Any], *rest: Any) -> Any:
        runs: list[Run] = []

        def plain() -> Any:
            runs.append(run := self.sim.ledger.entering(self, effect.key, operation))
            try:
                value = body()
            except BaseException:
                run.outcome = "raised"
                raise
            if not inspect.isawaitable(value):
                run.outcome, run.value = "returned", value
            return value

        async def coroutine() -> Any:
            return await plain()

        try:
            value = await Effect.call(effect, coroutine if is_async(body) else plain, *rest)
            runs[0].outcome, runs[0].value = "returned", value
            return value
        finally:
            if runs and runs[0].outcome == "running":
                runs[0].outcome = "raised"

    async def _route(self, address: str, mail: Mail) -> Any:
        fault = self.point(_DELIVERY, "for a {} to {}", type(mail).__name__.lower(), address)
        await asyncio.sleep(self.delay(fault))
        if fault == "delivery_repeated":
            self.sim.spawn(self.sim.repeat(address, mail))
        answer = None if fault == "delivery_lost" else await self.deliver(address, mail)
        if fault in ("delivery_lost", "receipt_lost"):
            raise OverloadedError("a simulated delivery was lost")
        return answer

    async def _notify(self, effect: Effect, notice: Notice) -> None:
        await super()._notify(effect, notice)
        self.sim.ledger.notices.add(notice.key)

    def _model_swaps(self, models: Any) -> Callable[[str], Sequence[Model] | None]:
        swaps = super()._model_swaps(models)

        def watched(name: str) -> Sequence[Model]:
            chosen = swaps(name) or getattr(self.definitions[name], "models", ())
            return [self._models.setdefault(model, _Model(self, model)) for model in chosen]

        return watched


class _World(World):
    """Work for a thread runs whole, between two callbacks of the loop, after a seeded delay."""

    def __init__(self, process: Process) -> None:
        self._process, self._sim, self._loop = process, process.sim, process.sim.loop
        self.random = process.sim.schedule.random
        self._writer_free = 0.0

    def now(self) -> float:
        return EPOCH + self._loop.now

    def token(self) -> str:
        return f"{self.random.getrandbits(32):08x}"

    def close(self) -> None:
        pass

    def offload(self, lane: Lane, work: Callable[[], Any], done: Done) -> None:
        process, chance = self._process, self.random
        if lane == "commit":  # behind any write in flight
            before, after = (
                max(self._writer_free - self._loop.now, 0) + process.delay(None),
                process.delay(None),
            )
        else:
            delays = [
                process.delay(process.point(("stall",), "in a {} on a thread", lane)),
                process.delay(None),
            ]
            before, after = delays if chance.random() < 0.5 else reversed(delays)

        def run() -> None:
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = (work(), None)
            except BaseException as error:
                outcome = (None, error)
            self._loop.call_later(after, done, *outcome)

        self._loop.call_later(before, run)

    def commit(self, store: Store, batches: Sequence[Batch], done: Done, alone: bool) -> None:
        process = self._process

        def begin() -> None:
            fault = process.point(_COMMIT, "before a commit")
            self._writer_free = self._loop.now + process.delay(fault)
            self._loop.call_at(self._writer_free, write, fault)

        def write(fault: Fault | None) -> None:
            if self._loop.now < self._sim.store_down_until:
                fault = self.random.choice(("commit_fails", "commit_in_doubt"))
            conflicts = None if fault == "commit_fails" else store.commit(batches)
            failed = conflicts is None or fault == "commit_in_doubt"
            outcome = (None, StoreError("a simulated commit failed")) if failed else (conflicts, None)
            self._loop.call_later(process.delay(process.point(_ANYWHERE, "after a commit")), done, *outcome)

        self._loop.call_soon(begin)

    async def perform(self, address: str, key: str, effect: Any) -> Any:
        self._sim.performing[asyncio.current_task()] = address
        try:
            await self._pass("before {} of {}", key, address)
            result = await effect
        finally:
            effect.close()
        await self._pass("after {} of {}", key, address, uninterrupted=True)
        return result

    async def _pass(self, where: str, *values: str, uninterrupted: bool = False) -> None:
        fault = self._process.point(_ANYWHERE, where, *values)
        if fault in ("crash", "stall"):
            try:
                await asyncio.sleep(self._process.delay(fault))
            except asyncio.CancelledError:
                if not uninterrupted:  # a result on its way cannot be called back
                    raise


class _Store:
    """The simulation's one store, as a process sees it."""

    reads_until_failure = 0

    def __init__(self, sim: "Simulation") -> None:
        self._sim = sim
        self.local = self.claim_ends_with_process = sim.schedule.local_store
        for name in ("get", "scan", "head", "read", "blob"):
            setattr(self, name, partial(self._read, getattr(sim.store, name)))

    def claim(self) -> None:
        pass

    def close(self) -> None:
        pass

    def commit(self, batches: Sequence[Batch]) -> list[Any]:
        conflicts = []
        for batch in batches:
            conflicts += self._sim.store.commit([batch])
            if conflicts[-1] is None:
                self._sim.committed(batch)
        return conflicts

    def _read(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._sim.loop.now < self._sim.store_down_until:
            raise StoreError("a simulated outage")
        if self.reads_until_failure and not self._sim.schedule.healed:
            self.reads_until_failure -= 1
            if not self.reads_until_failure:
                raise StoreError("a simulated read failed")
        return method(*arguments, **options)


class _Model(Model):
    """Stands before a scenario's model, to check each request and to fail now and then."""

    def __init__(self, process: Process, model: Model) -> None:
        if isinstance(model, RemoteModel):
            raise DefinitionError(f"a simulation cannot reach {model!r}; give a stand-in with models=")
        super().__init__(model.name, settings=model.settings, max_concurrency=model.max_concurrency)
        self.wire, self.provider, self.options = model.wire, model.provider, model.options
        self.counts_output = model.counts_output
        self._process, self._model = process, model

    async def complete(self, request: ModelRequest) -> Reply:
        process, sim = self._process, self._process.sim
        address = sim.performing[asyncio.current_task()]
        call_id = sim.ledger.requested(address, self.wire, request.body)
        failures = getattr(getattr(sim.ledger.book(address).state, "turn", None), "failures", 0)
        fault = process.point(_MODEL, "for {}", address) if failures < _UNNOTICED_FAILURES else None
        await asyncio.sleep(process.delay(None))
        if sim.loop.now < sim.models_down_until:
            raise TransportError("a simulated outage", status=503)
        if fault == "model_malformed":
            if request.on_delta is not None:
                request.on_delta("text", "This stream just st")
            raise MalformedReplyError("a simulated reply could not be read")
        if fault == "model_fails":
            limited = RateLimitError("a simulated rate limit", status=429, retry_after=0.5)
            raise sim.schedule.random.choice((limited, TransportError("a simulated error", status=500)))
        if not isinstance(self._model, ScriptedModel):
            return await self._model.complete(request)
        # A script would run ahead each time that a crash lost one of its replies.
        if call_id not in sim.scripted:
            sim.scripted[call_id] = await self._model.complete(
                ModelRequest(request.body, request.setup, None, request.http, request._messages)
            )
        return await ScriptedModel([sim.scripted[call_id]]).complete(request)


class _InOrder(MutableSet[Any]):
    """For the shell's sets of objects: a `set` iterates by memory address, which no seed fixes."""

    def __init__(self, on_add: Callable[[Any], None] = lambda item: None) -> None:
        self._on_add = on_add
        self._items: dict[object, None] = {}

    def __contains__(self, item: object) -> bool:
        return item in self._items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, value: Any) -> None:
        self._items[value] = None
        self._on_add(value)

    def discard(self, value: Any) -> None:
        self._items.pop(value, None)
