"""The `Host` protocol over a router. Calls to a system's own shards stay in its process."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from repertory.cluster.calls import Listen, Query, Send, address_in
from repertory.cluster.router import Router
from repertory.codecs.addresses import shard_of
from repertory.codecs.errors import ClosedError
from repertory.codecs.record import Record
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future
from repertory.system import ActorSystem

T = TypeVar("T")

RESIDENT: dict[str, "RoutedSystem"] = {}
"""On a host, by the cluster's name: the system that acts for any `Cluster` that a tool holds or imports."""


class RoutedSystem(ActorSystem):
    name: str

    def _routing(self) -> Router:
        raise NotImplementedError

    def _forward(self, address: str, command: Record, follow: bool, future: Future[Any]) -> None:
        self._on_loop(self._routing().put, Send(address, command, follow, future))

    def _has(self, address: str) -> bool:
        return self._shards is not None and (not address or shard_of(address) in self._shards)

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        system = RESIDENT.get(self.name, self)
        if system._has(address):
            return ActorSystem._send(system, address, command, follow, convert)
        if system._telemetry is not None:
            command = system._telemetry.stamp(address, command)
        future = Future(system._loop_thread, convert)
        system._forward(address, command, follow, future)
        return future

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        system = RESIDENT.get(self.name, self)
        if system._has(address_in(arguments)):
            return ActorSystem._query(system, name, *arguments)
        future = Future[Any](system._loop_thread)
        system._on_loop(system._routing().put, Query(name, arguments, future))
        return future

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        system = RESIDENT.get(self.name, self)
        if system._has(address):
            return ActorSystem._listen(system, address, feed)
        router, call, feed.thread = system._routing(), Listen(address, feed), system._loop_thread
        system._on_loop(router.put, call)

        def stop() -> None:
            with suppress(ClosedError):
                system._on_loop(router.forget, call, later=True)

        return stop
