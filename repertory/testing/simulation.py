"""One simulated run: a store, a process that comes and goes, and a scenario that outlives it."""

import asyncio
import dataclasses
import logging
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Self, TypeVar

from repertory.actors.definition import Definition
from repertory.codecs.commands import Mail, Pending
from repertory.codecs.errors import ClosedError, RefusedError, StoreError, describe
from repertory.codecs.messages import Reply
from repertory.ref import Ref
from repertory.result import Result
from repertory.runtime.shell import Limits
from repertory.runtime.stores import Batch, MemoryStore
from repertory.testing import audit, ledger
from repertory.testing.client import Client
from repertory.testing.clock import PROCESS, VirtualLoop
from repertory.testing.process import EPOCH, Process
from repertory.testing.schedule import Schedule
from repertory.testing.story import Story, Violation

T = TypeVar("T")

log = logging.getLogger("repertory")

_MOST_STEPS = 3_000_000
_PATIENCE = 6 * 3600.0  # for work to end or rest
_TIMERS_AWAITED = 3600.0  # at the end of a run


class Simulation:
    """What a scenario is given. `asyncio.sleep` passes virtual time, at no cost."""

    process: Process
    resolves = True
    """Whether an operator resolves unknown outcomes truthfully, so that `ask` never shows one."""

    def __init__(self, schedule: Schedule, name: str = "scenario") -> None:
        self.schedule, self._name = schedule, name
        self.random = schedule.random
        """For a scenario's own choices, so that the seed fixes those too."""
        self.loop = loop = VirtualLoop(self._loop_failed)  # type: ignore[abstract]  # it has no sockets
        self.store, self.story = MemoryStore(), Story(lambda: loop.now)
        self.ledger = ledger.Ledger(self.store, self.story, self.fail)
        self.thread = threading.get_ident()
        self.performing: dict[object, str] = {}  # the address of each effect's task
        self.scripted: dict[str, Reply] = {}  # by model call
        self.models_down_until = self.store_down_until = 0.0
        self.is_up = False
        self._client = Client(self, retries=True)
        self.ledger.on_standing = self._client.on_standing
        self._settings: tuple[Any, dict[str, Any]] | None = None
        self._waiting: list[asyncio.Future[None]] = []  # for the process to be up
        self._errands = 0
        self._invariants: list[Callable[[], object]] = []
        self._violation: Violation | None = None

    # For scenarios

    async def open(self, definitions: Iterable[Definition[Any]], deps: Any = None, **options: Any) -> None:
        """Takes what `ActorSystem` does, less the store. Call it again to deploy other definitions."""
        limits = options.get("limits") or Limits()
        options["limits"] = dataclasses.replace(limits, snapshot_every=self.schedule.snapshot_every)
        running, self._settings = self._settings, (definitions, {"deps": deps, **options})
        if running:
            return await self.restart()
        self._boot()
        await self.up()

    def ref(self, address: str, *, retries: bool = True) -> Ref[Any]:
        """Its calls survive crashes. With `retries=False` they get no key and raise what a host would see."""
        host: Any = self._client if retries else Client(self, retries=False)
        return Ref(host, address)

    async def finish(
        self, result: Result[T], approve: Callable[[Pending], bool] = lambda pending: True
    ) -> Result[T]:
        """Answer each approval and wait out each outage, until the execution ends, waits or is blocked."""
        ref, pause = self.ref(result.address), 0.01
        while result.status not in ("completed", "waiting", "blocked"):
            for pending in result.pending:
                try:
                    if pending.needs == "approval":
                        await (ref.approve if approve(pending) else ref.reject)(pending.call_id)
                except RefusedError:  # it expired, or someone else has answered
                    pass
            await asyncio.sleep(pause := min(pause * 2, 60))
            result = await ref.result(result.execution_id)
        return result

    async def settle(self) -> None:
        """Wait until all work has ended or rests."""
        give_up, pause = self.loop.now + _PATIENCE, 0.025
        while doing := self._unrest():
            if self.loop.now > give_up:
                self.fail(ledger.STUCK, f"after {_PATIENCE / 3600:.0f} hours, {doing}")
            await asyncio.sleep(pause := min(pause * 1.5, 60))

    def always(self, invariant: Callable[[], object]) -> None:
        """Call `invariant` after every commit and at the end. It fails by raising or returning False."""
        self._invariants.append(invariant)

    def heal(self) -> None:
        """Inject no more faults, and end any outage."""
        self.models_down_until = self.store_down_until = 0.0
        self.schedule.healed = True

    def outage(self, seconds: float, of: str = "models") -> None:
        """From now on, every call of the `models` fails, or every read and commit of the `store`."""
        self.story.note("an outage of the {} begins, for {} s", of, seconds, fault=True)
        field = {"models": "models_down_until", "store": "store_down_until"}[of]
        setattr(self, field, self.loop.now + seconds)

    async def crash(self) -> None:
        """Kill the process, and start another."""
        await self.up()
        self.story.note("crash, by the scenario", fault=True)
        self.kill()
        await self.up()

    async def restart(self, grace: float | None = None) -> None:
        """Close the system, and open it again."""
        process = await self.up()
        self.is_up = False
        self.story.note("the system is closing")
        try:
            await self._client._once(process, lambda process: process.close(grace))
        except ClosedError:
            pass
        else:
            self.kill()
        await self.up()

    def evict(self) -> None:
        """Drop every idle actor from memory."""
        if self.is_up:
            for address in list(self.process.shell.actors):
                self.process.shell.evict(address)

    @property
    def now(self) -> float:
        return EPOCH + self.loop.now

    # The process

    async def up(self) -> Process:
        while not self.is_up:
            self._waiting.append(self.loop.create_future())
            await self._waiting[-1]
        return self.process

    def kill(self) -> None:
        process, self.is_up = self.process, False
        process.dead = True
        for waiter in process.callers:
            if not waiter.done():
                waiter.set_result(None)
        self._boot()

    def _boot(self) -> None:
        assert self._settings is not None
        definitions, options = self._settings
        self.process = process = Process(self, definitions, **options)

        async def start() -> None:
            while True:
                await asyncio.sleep(max(self.store_down_until - self.loop.now, 0) + self.schedule.latency())
                with suppress(StoreError):
                    await process.__aenter__()
                    break
            self.story.note("the system is open")
            self.is_up, waiting, self._waiting = True, self._waiting, []
            self._client.reconnect(process)
            for waiter in waiting:
                if not waiter.done():
                    waiter.set_result(None)

        process.enter(lambda: self.loop.create_task(start()).add_done_callback(self._require_success))

    def spawn(self, work: Any, then: Callable[["asyncio.Task[Any]"], None] | None = None) -> None:
        """Start an errand outside the process. The run does not end before it does."""

        def done(task: "asyncio.Task[Any]") -> None:
            self._errands -= 1
            (then or self._require_success)(task)

        self._errands += 1
        outside = copy_context()
        outside.run(PROCESS.set, None)
        self.loop.create_task(work, context=outside).add_done_callback(done, context=outside)

    async def repeat(self, address: str, mail: Mail) -> None:
        purged = len(self.ledger.purged)
        await asyncio.sleep(self.random.choice((0.001, 0.05, 3)))
        process = await self.up()
        # A purge forgets what was delivered. It waits for the sender's effects, and knows of no copy.
        books = self.ledger.books.values()
        if len(self.ledger.purged) > purged or any(book.state and book.state.purging for book in books):
            return
        self.story.note("a copy of a {} reaches {}", type(mail).__name__.lower(), address)
        process.enter(process.deliver, address, mail)

    # Checking

    def committed(self, batch: Batch) -> None:
        self.ledger.committed(batch)
        self._check_invariants()

    def fail(self, check: str, detail: str) -> None:
        """It halts the loop and does not raise, since the code under test would catch that."""
        self.loop.halted = True
        again = f"simulate({self._name}, {self.schedule})"
        self._violation = self._violation or self.story.violation(check, detail, again)

    def _check_invariants(self) -> None:
        for invariant in self._invariants:
            try:
                if invariant() is False:
                    self.fail(ledger.SCENARIO, f"the invariant {invariant.__name__} is false")
            except Exception as error:
                self._failed_with(ledger.SCENARIO, error)

    def _unrest(self) -> str:
        if not self.is_up:
            return "the system is not open"
        return audit.unrest(self.ledger, self.process.shell) or ("a call is unanswered" * bool(self._errands))

    def _require_success(self, task: "asyncio.Task[Any]") -> None:
        if (error := task.exception()) is not None:
            self._failed_with(ledger.SCENARIO, error)

    def _loop_failed(self, message: str, error: BaseException | None) -> None:
        self.fail(ledger.THREW, message) if error is None else self._failed_with(ledger.THREW, error)

    def _failed_with(self, check: str, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        first, line = self._violation is None, f" at `{frames[-1].line}`" if frames else ""
        self.fail(check, describe(error) + ("" if error.args else line))
        if first and self._violation is not None:
            self._violation.__cause__ = error

    def _logged(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and "threw" in str(record.msg):
            self._failed_with(ledger.THREW, error)
        if record.module != "blocking":  # it reads the real clock
            self.story.note("log: {}", record.getMessage().partition("\n")[0])
        return False

    # Driving it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._listening():  # to what the coroutines of killed processes log as they are closed
            self.loop.close()

    @contextmanager
    def _listening(self) -> Iterator[None]:
        log.addFilter(self._logged)
        try:
            yield
        finally:
            log.removeFilter(self._logged)

    def run(self, work: Awaitable[T]) -> T:
        """Run the loop until `work` is done. Raises a `Violation` if it fails, or a promise does."""

        async def main() -> T:
            return await work

        task: asyncio.Task[T] = self.loop.create_task(main())
        with self._listening():
            self.loop.run(task.done, _MOST_STEPS)
        if task.done():
            self._require_success(task)
        else:
            self.fail(ledger.STUCK, f"the scenario never ends; {self._unrest() or 'all work is at rest'}")
        if self._violation is not None:
            raise self._violation
        return task.result()

    async def conclude(self) -> None:
        """Heal, demand that all work ends or rests, and check the store against all that was seen."""
        if self._settings is None:
            raise RefusedError("the scenario never called sim.open")
        self.heal()
        await self.settle()
        headers = [self.ledger._reader.header(address) for address in self.ledger.books]
        timers = [header.due - self.now for header in headers if header and header.due is not None]
        if soon := [wait for wait in timers if wait < _TIMERS_AWAITED]:
            await asyncio.sleep(max(*soon, 0) + 10)
            await self.settle()
        self._check_invariants()
        for check, detail in audit.audit(self.ledger, self.store, self.process.shell):
            self.fail(check, detail)
