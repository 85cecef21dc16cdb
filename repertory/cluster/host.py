"""A host: an `ActorSystem` on some of the shards, inside a Ray actor."""

import asyncio
import os
import pickle
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import closing
from dataclasses import replace
from inspect import isawaitable
from typing import Any, TypeVar

import ray

from repertory.cluster.calls import Answer, Request, Send
from repertory.cluster.plan import Code, Plan, built
from repertory.cluster.routed import RESIDENT, RoutedSystem
from repertory.cluster.router import Router, until
from repertory.cluster.session import Session
from repertory.codecs import layout
from repertory.codecs.addresses import SHARDS
from repertory.codecs.commands import Mail
from repertory.codecs.errors import ClosedError, DeadlockError
from repertory.codecs.record import Record
from repertory.runtime.future import Future
from repertory.runtime.shell import Shell
from repertory.runtime.stores import ABSENT, open_store
from repertory.runtime.waits import CALLER

T = TypeVar("T")
SessionId = tuple[str, str, int]  # the seat's token, the router, and a number that rises with each link


class HostedSystem(RoutedSystem):
    make_deps: Callable[[], Any] | None = None

    async def _open(self) -> None:
        if self.make_deps is not None:  # here, so that connection pools belong to the tools' loop
            made = self.make_deps()
            self._services = replace(self._services, deps=await made if isawaitable(made) else made)
        await super()._open()

    def _opened(self, shell: Shell) -> None:
        super()._opened(shell)
        self.router = Router(self.name, self._limits.max_backlog)
        self.sessions: dict[str, Session] = {}
        here = shell.route

        def route(address: str, mail: Mail) -> Awaitable[Any]:
            if self._has(address):
                return here(address, mail)
            future: Future[Any] = Future()
            self.router.put(Send(address, mail, False, future))
            return future

        shell.route = route
        RESIDENT[self.name] = self

    def _routing(self) -> Router:
        return self.router

    def _forward(self, address: str, command: Record, follow: bool, future: Future[Any]) -> None:
        """A tool's call names all who wait for it, so that either host can see a cycle."""
        shell, caller = self._running(), CALLER.get()

        def forward() -> None:
            waiting = []
            try:
                if caller is not None and caller[0] in shell.running:
                    waiting = shell.waits.behind(caller[1][0])
                    if follow:
                        shell.waits.add(caller[1], address, future)
            except DeadlockError as error:
                return future.fail(error)
            self.router.put(Send(address, command, follow, future, waiting))

        self._on_loop(forward)


class Host:
    """The system has a thread of its own, so that `ping` is answered however busy its loop is."""

    def __init__(self) -> None:
        self._token = ""

    async def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    async def ping(self) -> str:
        """The token of its seat; none if it has yet to open."""
        if self._token and self._shell.stopped:
            raise self._shell.stopped.failure().error()
        return self._token

    async def prepare(self, plan: Plan, index: int) -> None:
        """Note the epochs that `open` will raise. If a successor raises them first, `open` fails."""
        shards = range(index, SHARDS, plan.hosts)
        self._code: Code = await asyncio.to_thread(pickle.loads, plan.code)
        self._plan, self._shards = plan, shards
        self._epochs = await asyncio.to_thread(_epochs, plan.url, shards)

    async def open(self) -> str:
        self._system = await asyncio.to_thread(self._start)
        self._shell, self._token = self._system._running(), os.urandom(8).hex()
        return self._token

    async def greet(self, session: SessionId) -> bool:
        return session[0] == self._token and bool(await self._on_shell(self._greet(*session[1:])))

    async def deliver(self, session: SessionId, frames: list[Request]) -> bool:
        async def deliver(found: Session) -> bool:
            if not found.ended:
                found.deliver(frames)
            return not found.ended

        return bool((found := self._session(session)) and await self._on_shell(deliver(found)))

    async def collect(self, session: SessionId) -> list[Answer] | None:
        return await self._on_shell(found.collect()) if (found := self._session(session)) else None

    async def drain(self, grace: float) -> None:
        """Start nothing new, except what a tool on some host is waiting for."""

        async def drain() -> None:
            self._shell.closing = True
            await until(self._shell.quiet, grace)

        await self._on_shell(drain())

    async def close(self) -> None:
        async def part() -> None:
            sessions = self._system.sessions.values()
            await until(lambda: self._shell.quiet() and not any(each.answers for each in sessions), 1.0)
            for session in sessions:
                session.end()
            self._system.router.close(ClosedError("the cluster has closed").failure())

        await self._on_shell(part())
        await asyncio.to_thread(self._system.close, 0)

    def _start(self) -> HostedSystem:
        definitions, deps, make_deps, options = self._code
        system = HostedSystem(self._plan.url, built(definitions), deps, **options)
        system.name, system.make_deps = self._plan.name, make_deps
        system._shards, system._succeeds = self._shards, self._epochs
        return system.start()

    async def _greet(self, router: str, number: int) -> bool:
        sessions = self._system.sessions
        if self._shell.stopped or (router in sessions and sessions[router].number > number):
            return False
        for name in [name for name, each in sessions.items() if name == router or each.abandoned]:
            sessions.pop(name).end()
        sessions[router] = Session(self._shell, self._system._persistence, number)
        return True

    def _session(self, session: SessionId) -> Session | None:
        token, router, number = session
        found = self._system.sessions.get(router) if token == self._token else None
        return found if found is not None and found.number == number else None

    async def _on_shell(self, work: Coroutine[Any, Any, T]) -> T | None:
        if self._shell.loop.is_closed():
            return work.close()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._shell.loop))


def _epochs(url: str, shards: Collection[int]) -> tuple[tuple[bytes, int], ...]:
    with closing(open_store(url)) as store:
        revisions = {row.key: row.revision for row in store.scan(layout.WHOLE_STORE_EPOCH[:1])}
    return tuple((key, revisions.get(key, ABSENT)) for key in map(layout.epoch_key, shards))
