"""The Ray actor that holds the store's claim, opens the hosts, and replaces one that falls silent.

Ray restarts a process that dies, but does not notice one that is frozen. A wrong guess here costs time
and never safety: the epochs in the store decide who may commit.
"""

import asyncio
import contextlib
import logging
import math
import time
import warnings
from collections.abc import Awaitable
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from repertory.cluster.host import Host
from repertory.cluster.plan import RESOURCES, Plan, Seat, Seating
from repertory.codecs.errors import (
    ClosedError,
    DefinitionError,
    Failure,
    HostLostError,
    OwnershipError,
    StoreError,
    failure_of,
)
from repertory.runtime.stores import Store, open_store

log = logging.getLogger("repertory")

_TICK = 0.5
_LONGEST_POLL = 10.0
_START_SECONDS = 120.0
_CLOSE_SECONDS = 5.0
_LENIENT_SECONDS = 300.0
_HOST_OPTIONS = {**RESOURCES, "scheduling_strategy": "SPREAD"}


class _Silent(Exception):
    pass


class Supervisor:
    """If it dies its hosts die too, and Ray starts it again."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._seating = Seating([None] * plan.hosts)
        self._changed = asyncio.Event()
        with warnings.catch_warnings(action="ignore"):  # Ray uses a property that it has deprecated
            self._starting = not ray.get_runtime_context().was_current_actor_reconstructed
        self._store: Store | None = None
        self._running: asyncio.Task[None] | None = None

    async def watch(self, tokens: list[str | None]) -> Seating:
        """The seating, as soon as it differs from what the caller has."""
        self._running = self._running or asyncio.create_task(self._run())
        if tokens == self._seating.tokens and not self._seating.ended:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LONGEST_POLL)
        return self._seating

    async def close(self, grace: float) -> None:
        hosts = [seat.host for seat in self._seating.seats if seat is not None]
        if self._running is not None:
            self._running.cancel()
        # None closes until all are quiet, since a tool on one may yet need an address on another.
        await _all_within([host.drain.remote(grace) for host in hosts], grace + self._plan.frozen_after)
        await _all_within([host.close.remote() for host in hosts], _CLOSE_SECONDS)
        await self._end(ClosedError("the cluster closed; accepted work goes on at its next start").failure())

    async def _run(self) -> None:
        try:
            await self._claim()
            async with asyncio.TaskGroup() as group:
                group.create_task(self._hold_claim())
                for index in range(self._plan.hosts):
                    group.create_task(self._keep(index))
        except Exception as error:
            hosts = [seat.host for seat in self._seating.seats if seat is not None]
            await self._end(_failure(error.exceptions[0] if isinstance(error, ExceptionGroup) else error))
            for host in hosts:
                ray.kill(host)

    async def _end(self, why: Failure) -> None:
        if self._store is not None:
            await asyncio.to_thread(self._store.close)
        self._publish(Seating([], self._seating.ended or why))

    # The claim keeps out other clusters and embedded systems. Hosts do not need it to commit.

    async def _claim(self) -> None:
        give_up = time.monotonic() + (self._plan.wait_for_owner if self._starting else _START_SECONDS)
        while True:
            try:
                self._store = self._store or await asyncio.to_thread(open_store, self._plan.url)
                return await asyncio.to_thread(self._store.claim)
            except StoreError:
                if time.monotonic() >= give_up:
                    raise
            await asyncio.sleep(_TICK)

    async def _hold_claim(self) -> None:
        while True:
            await asyncio.sleep(2 * _TICK)
            await self._confirm_claim()

    async def _confirm_claim(self) -> None:
        """Waits out an outage. An empty commit takes the claim again if its connection was lost."""
        assert self._store is not None
        while True:
            try:
                await asyncio.to_thread(self._store.commit, [])
                return
            except OwnershipError:
                raise
            except StoreError:
                await asyncio.sleep(_TICK)

    # Hosts

    async def _keep(self, index: int) -> None:
        patience, suspect = _Patience(self._plan.frozen_after), ""
        while True:
            host, pause = self._place(avoid=suspect), 0.0
            try:
                suspect = await _node_of(host)
                while True:
                    await self._serve(index, host, patience)
                    log.warning("Host %d died, and Ray is restarting it", index)
                    self._seat(index, None)
            except _Silent:
                log.warning("Host %d is silent, and is being replaced", index)
                patience.double()
            except Exception as error:
                if self._starting:
                    raise
                log.warning("Host %d is being replaced: %s", index, _failure(error).message)
                suspect, pause = "", _TICK
            self._seat(index, None)
            ray.kill(host)
            await asyncio.sleep(pause)

    def _place(self, avoid: str) -> Any:
        options: dict[str, Any] = {**_HOST_OPTIONS, **self._plan.host_options, "max_restarts": -1}
        if avoid:  # the whole machine may be gone, which Ray is slow to conclude
            labels = options.get("label_selector", {})
            options["label_selector"] = {"ray.io/node-id": f"!{avoid}", **labels}
            options["fallback_strategy"] = [{"label_selector": labels}, *options.get("fallback_strategy", ())]
        return ray.remote(Host).options(**options).remote()

    async def _serve(self, index: int, host: Any, patience: "_Patience") -> None:
        """Open the host and watch it. Returns if its process dies."""
        token = await patience.wait_for(host.ping.options(max_task_retries=-1).remote())
        opening = asyncio.create_task(self._open(index, host, token))
        try:
            while True:
                opened = opening.done() and opening.result()
                token = await patience.wait_for(host.ping.remote())
                if opened and token != opened:
                    return
                await asyncio.sleep(_TICK)
        except RayActorError:
            if self._starting and not opening.done():
                raise
        finally:
            opening.cancel()

    async def _open(self, index: int, host: Any, token: str) -> str:
        if not token:  # otherwise only the connection to it broke
            await self._confirm_claim()
            await host.prepare.remote(self._plan, index)
            token = await host.open.remote()
        self._seat(index, Seat(token, host))
        self._starting = self._starting and not all(self._seating.seats)
        return token

    def _seat(self, index: int, seat: Seat | None) -> None:
        self._publish(Seating([seat if at == index else old for at, old in enumerate(self._seating.seats)]))

    def _publish(self, seating: Seating) -> None:
        self._seating = seating
        self._changed.set()
        self._changed = asyncio.Event()


class _Patience:
    """It doubles for a while after each replacement, so a host that is only busy gets through its work."""

    def __init__(self, seconds: float) -> None:
        self._usual = self._raised = seconds
        self._raised_until = 0.0

    def double(self) -> None:
        self._raised = 2 * self._seconds()
        self._raised_until = time.monotonic() + self._raised + _LENIENT_SECONDS

    async def wait_for(self, answer: Awaitable[str]) -> str:
        """Time is counted in ticks of this process, so that a stall of its own is not blamed on a host."""
        waiting = asyncio.ensure_future(answer)
        try:
            for _ in range(math.ceil(self._seconds() / _TICK)):
                if (await asyncio.wait([waiting], timeout=_TICK))[0]:
                    return waiting.result()
            raise _Silent
        finally:
            waiting.cancel()

    def _seconds(self) -> float:
        return self._raised if time.monotonic() < self._raised_until else self._usual


async def _node_of(host: Any) -> str:
    try:
        return str(await asyncio.wait_for(host.node.remote(), _START_SECONDS))
    except TimeoutError:
        raise HostLostError(f"Ray found no place for a host in {_START_SECONDS:.0f} s") from None


async def _all_within(answers: list[Any], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*answers, return_exceptions=True), seconds)


def _failure(error: BaseException) -> Failure:
    return failure_of(error.cause if isinstance(error, RayTaskError) else error, "a host", DefinitionError)
