"""`Cluster`: an `ActorSystem` whose actors run on several hosts."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repertory.cluster.joining import join_ray
from repertory.cluster.plan import NAMESPACE, RESOURCES, Code, Definitions, Plan, built
from repertory.cluster.routed import RESIDENT, RoutedSystem
from repertory.cluster.router import Router
from repertory.cluster.supervisor import Supervisor
from repertory.codecs.addresses import SHARDS, check_name
from repertory.codecs.errors import ClosedError, InputError, OwnershipError
from repertory.codecs.values import seconds
from repertory.runtime.future import Future


class Cluster(RoutedSystem):
    """It runs until the process that started it closes it or dies. Other processes `attach` to it.

    `options` are those of `ActorSystem`, and apply on each host.
    """

    _router: Router | None = None
    _supervisor: Any = None

    def __init__(
        self,
        store: str,
        definitions: Definitions,
        deps: Any = None,
        *,
        hosts: int = 2,
        name: str = "repertory",
        ray_address: str | None = None,
        make_deps: Callable[[], Any] | None = None,
        frozen_after: float | timedelta = 4.0,
        host_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(store, str) or not store.startswith("postgres"):
            raise InputError("a cluster's store is a postgresql:// URL")
        if type(hosts) is not int or not 1 <= hosts <= SHARDS:
            raise InputError(f"a cluster has 1 to {SHARDS} hosts, not {hosts!r}")
        if deps is not None and make_deps is not None:
            raise InputError("give deps or make_deps, not both")
        self._frozen_after = seconds(frozen_after, "frozen_after") or 0.0
        if self._frozen_after < 1:
            raise InputError("frozen_after must be at least one second")
        given = list(built(definitions))
        super().__init__(store, given, deps, **options)
        self.name, self.ray_address = check_name(name, "a cluster's"), ray_address
        self._hosts, self._host_options = hosts, dict(host_options or {})
        on_hosts = {**options, "wait_for_owner": 0}
        self._code: Code | None = Code(
            definitions if callable(definitions) else given, deps, make_deps, on_hosts
        )

    @classmethod
    def attach(
        cls, definitions: Definitions, *, name: str = "repertory", ray_address: str | None = None
    ) -> Self:
        """A way in to a cluster that another process started. Closing it leaves the cluster running."""
        cluster = cls("postgresql://", definitions, name=name, ray_address=ray_address)
        cluster._code = None
        return cluster

    def __reduce__(self) -> tuple[Any, ...]:
        """A tool may hold the cluster, in a closure or in `deps`, and use it on its host."""
        return _Resident, (self.name,)

    def close(self, grace: float | timedelta | None = None) -> Future[None]:
        closed = self._closed
        if self._router is None or closed is None or self._pid != os.getpid():
            closed = Future()
            closed.set()
            return closed
        allowed = self._grace if grace is None else seconds(grace, "grace") or 0.0
        with contextlib.suppress(ClosedError):
            self._on_loop(self._begin_leaving, self._router, closed, allowed)
        if self._thread is not None and self._thread is not threading.current_thread():
            atexit.unregister(self.close)
            closed.get()
            self._thread.join(timeout=2)
        return closed

    def _check_not_open(self) -> None:
        if self._router is not None:
            raise OwnershipError("this cluster is already open")

    async def _open(self) -> None:
        await asyncio.to_thread(self._join)
        self._pid, self._loop_thread, self._loop = (
            os.getpid(),
            threading.get_ident(),
            asyncio.get_running_loop(),
        )
        router = Router(self.name, self._limits.max_backlog)
        try:
            await self._reach_supervisor()
            await router.seated()
        except BaseException:
            await self._leave(router, 0)
            raise
        self._router, self._closed, self._closing = router, Future(self._loop_thread), None

    def _join(self) -> None:
        code = self._code and self._code.pack()
        join_ray(self.ray_address, may_start=code is not None)
        self.ray_address = ray.get_runtime_context().gcs_address
        if code is None:
            return
        url, timings = str(self._where), (self._frozen_after, self._wait_for_owner)
        plan = Plan(self.name, url, self._hosts, *timings, self._host_options, code)
        # It ends with this process in any case, so no other machine's failure should take it.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        named = ray.remote(Supervisor).options(
            name=self.name, namespace=NAMESPACE, max_restarts=-1, scheduling_strategy=here, **RESOURCES
        )
        try:
            self._supervisor = named.remote(plan)
        except ValueError:
            raise OwnershipError(f"a cluster named {self.name!r} is running; use Cluster.attach") from None

    async def _reach_supervisor(self) -> None:
        try:
            if self._supervisor is not None:
                await self._supervisor.watch.remote([])
        except RayError as error:
            raise ClosedError(f"Ray could not start the cluster: {error}") from None

    def _begin_leaving(self, router: Router, closed: Future[None], grace: float) -> None:
        async def finish() -> None:
            try:
                give_up = self._loop.time() + grace
                await router.flush(grace)
                await self._leave(router, max(give_up - self._loop.time(), 0))
            finally:
                self._router = None
                closed.set()

        self._closing = self._closing or self._loop.create_task(finish())

    async def _leave(self, router: Router, grace: float) -> None:
        supervisor, self._supervisor = self._supervisor, None
        try:
            if supervisor is not None:
                with contextlib.suppress(RayError, TimeoutError):
                    await asyncio.wait_for(supervisor.close.remote(grace), grace + self._frozen_after + 10)
                await router.hear_out()
                ray.kill(supervisor)
        finally:
            router.close(ClosedError("the cluster was closed here; accepted work is not lost").failure())

    def _routing(self) -> Router:
        if self._router is None:
            raise ClosedError("the cluster is not open; use `with`, `async with` or `start()`")
        if self._pid != os.getpid():
            raise ClosedError(f"the cluster was opened by process {self._pid}; attach to it after forking")
        return self._router

    def _on_loop(self, function: Callable[..., object], *arguments: Any, later: bool = False) -> None:
        if threading.get_ident() == self._loop_thread and not later:
            function(*arguments)
            return
        try:
            self._loop.call_soon_threadsafe(function, *arguments)
        except RuntimeError:
            raise ClosedError("the cluster's event loop has closed") from None


class _Resident:
    """A cluster as it arrives on a host, before the system that it stands for has been made."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if self.name not in RESIDENT:
            raise ClosedError(f"this process is not a host of cluster {self.name!r}; use Cluster.attach")
        return getattr(RESIDENT[self.name], attribute)
