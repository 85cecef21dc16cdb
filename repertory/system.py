"""`ActorSystem`: a store, some definitions, and the shell that runs them in this process."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from repertory.actors.agent.definition import Models, models_from
from repertory.actors.definition import ApprovalPolicy, Definition, Services, gather
from repertory.actors.filters import Filters
from repertory.actors.kinds import behaviours
from repertory.actors.models import Model
from repertory.codecs.addresses import name_of
from repertory.codecs.commands import Notice, Submit
from repertory.codecs.errors import ClosedError, DefinitionError, OwnershipError
from repertory.codecs.record import Record
from repertory.codecs.values import seconds
from repertory.persistence import Persistence
from repertory.ref import Ref, address_of
from repertory.result import Result
from repertory.runtime.effects import Effect, run_callback
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter
from repertory.runtime.ownership import Fence
from repertory.runtime.shell import Limits, Shell
from repertory.runtime.stores import Store, open_store
from repertory.runtime.world import World

if TYPE_CHECKING:
    from repertory.telemetry import Telemetry

T = TypeVar("T")


class ActorSystem:
    """`async with` runs it on the host's event loop; `with`, or `start()`, on a thread of its own."""

    # A simulation and a cluster's host set these.
    _world: Callable[[], World] = World
    _shards: Collection[int] | None = None
    _succeeds: Fence = ()

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        definitions: Iterable[Definition[Any]],
        deps: Any = None,
        *,
        on_result: Callable[[Result[Any]], Any] | None = None,
        approval: ApprovalPolicy | None = None,
        filters: Filters | None = None,
        before_llm_input: Sequence[Callable[..., Any]] = (),
        models: Models | Mapping[str, Models] | None = None,
        limits: Limits | None = None,
        grace: float | timedelta = 20.0,
        wait_for_owner: float | timedelta = 0.0,
        resume: bool = True,
        telemetry: "Telemetry | None" = None,
    ) -> None:
        if isinstance(store, list | tuple | Definition):
            raise DefinitionError('the store comes first: ActorSystem("./data", definitions)')
        self.definitions = gather([definitions] if isinstance(definitions, Definition) else definitions)
        self._services = Services(
            self.definitions,
            deps,
            on_result is not None,
            filters or Filters(),
            tuple(before_llm_input),
            approval,
            self._model_swaps(models),
        )
        self._where, self._on_result, self._resume = store, on_result, resume
        self._limits, self._telemetry = limits or Limits(), telemetry
        self._grace = seconds(grace, "grace") or 0.0
        self._wait_for_owner = seconds(wait_for_owner, "wait_for_owner") or 0.0
        self._shell: Shell | None = None
        self._thread: threading.Thread | None = None
        self._closed: Future[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._pid = self._loop_thread = 0

    @overload
    def ref(self, address: str, /) -> Ref[Any]: ...
    @overload
    def ref(self, definition: Definition[T], identity: str, /) -> Ref[T]: ...
    def ref(self, where: str | Definition[Any], identity: str | None = None, /) -> Ref[Any]:
        """`ref("support/alice")`; or `ref(support, "alice")`, which gives a type checker the output type."""
        return Ref(self, address_of(where, identity))

    # Opening and closing

    def start(self) -> Self:
        """Open the store and resume its unfinished work, on a thread of the system's own."""
        opened: Future[None] = Future()

        async def serve() -> None:
            try:
                await self._open()
            except BaseException as error:
                return opened.fail(error)
            assert self._closed is not None
            opened.set()
            await self._closed.settled()

        self._check_not_open()
        thread = threading.Thread(
            target=copy_context().run, args=(_run, serve), name="repertory", daemon=True
        )
        thread.start()
        opened.get()
        self._thread = thread
        atexit.register(self.close)
        return self

    def close(self, grace: float | timedelta | None = None) -> Future[None]:
        """Take no new message, give running tools `grace` seconds, and release the store.

        A system on its own thread has closed when this returns, unless one of its own tools or callbacks
        is the caller. On the host's loop, await it.
        """
        shell, closed = self._shell, self._closed
        if shell is None or closed is None or self._pid != os.getpid():
            closed = Future()
            closed.set()
            return closed
        allowed = self._grace if grace is None else seconds(grace, "grace") or 0.0
        caller = threading.current_thread()
        waits = self._thread not in (None, caller) and not shell.world.owns(caller)
        with contextlib.suppress(ClosedError):
            self._on_loop(self._begin_closing, shell, allowed)
        if self._thread is not None and waits:
            atexit.unregister(self.close)
            closed.get()
            self._thread.join(timeout=2)
        return closed

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._check_not_open()
        self._thread = None
        await self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _check_not_open(self) -> None:
        if self._shell is not None and self._pid == os.getpid():
            raise OwnershipError("this system is already open")

    async def _open(self) -> None:
        behaviour_of, world = behaviours(self._services), self._world()
        store = None
        try:
            store = await world.in_thread("commit", lambda: open_store(self._where))
            shell = Shell(store, behaviour_of, self._limits, world, self._shards)
            shell.on_notice = None if self._on_result is None else self._notify
            self._pid, self._loop_thread = os.getpid(), threading.get_ident()
            await shell.claim(self._wait_for_owner, self._succeeds)
            self._persistence = await world.in_thread("commit", partial(Persistence, store))
        except BaseException as error:
            # A store object that another system owns is not ours to close.
            if store is not None and not (store is self._where and isinstance(error, OwnershipError)):
                await world.in_thread("commit", store.close)
            world.close()
            raise
        self._shell, self._closed, self._closing = shell, Future(self._loop_thread), None
        if self._telemetry is not None:
            self._telemetry.attach(shell)
        self._opened(shell)
        shell.begin(self._resume)

    def _opened(self, shell: Shell) -> None:
        """The last moment to attach to the shell before anything runs."""

    def _begin_closing(self, shell: Shell, grace: float) -> None:
        async def finish(closed: Future[None]) -> None:
            try:
                await shell.close(grace)
            except Exception as error:
                closed.fail(error)
            finally:
                shell.world.close()
                self._shell = None
                closed.set()

        if self._closing is None and self._closed is not None:
            shell.closing = True
            self._closing = shell.loop.create_task(finish(self._closed))

    # What a Ref needs

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        if self._telemetry is not None:
            command = self._telemetry.stamp(address, command)
        future: Future[T] = Future(self._loop_thread, convert)
        self._on_loop(self._running().send, address, Letter(command, future, follow, copy_context()))
        return future

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        shell, future = self._running(), Future[Any](self._loop_thread)
        read = partial(getattr(self._persistence, name), *arguments)
        self._on_loop(shell.query, read, future, name == "head")  # the head marks where `events()` begins
        return future

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        feeds = self._running().feeds
        feed.thread = self._loop_thread
        self._on_loop(feeds.add, address, feed)

        def stop() -> None:
            with contextlib.suppress(ClosedError):
                self._on_loop(feeds.remove, address, feed, later=True)  # it may run inside the collector

        return stop

    def _submit(self, address: str, message: Any) -> Submit:
        return self._services.definition(name_of(address)).submit(message)

    def _running(self) -> Shell:
        if self._shell is None:
            raise ClosedError("the system is not open; use `with`, `async with` or `start()`")
        if self._pid != os.getpid():
            raise ClosedError(
                f"the system belongs to process {self._pid}, and this is a fork of it; "
                "run one host with `repertory serve`, and use `repertory.connect` in the workers"
            )
        return self._shell

    def _on_loop(self, function: Callable[..., object], *arguments: Any, later: bool = False) -> None:
        shell = self._running()
        if threading.get_ident() == self._loop_thread and not later:
            function(*arguments)
            return
        try:
            shell.loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            raise ClosedError("the system's event loop has closed") from None

    async def _notify(self, effect: Effect, notice: Notice) -> None:
        assert self._on_result is not None
        result: Result[Any] = Result(notice.outcome, self.definitions, notice.key)
        await run_callback(effect.actor.shell.world, self._on_result, result)

    def _model_swaps(
        self, models: Models | Mapping[str, Models] | None
    ) -> Callable[[str], Sequence[Model] | None]:
        if not isinstance(models, Mapping):
            everywhere = None if models is None else models_from(models)
            return lambda name: everywhere
        if unknown := models.keys() - self.definitions.keys():
            raise DefinitionError(f"models= names {min(unknown)!r}, which is not among the definitions")
        return {name: models_from(each) for name, each in models.items()}.get


def _run(main: Callable[[], Any]) -> None:
    asyncio.run(main())
