"""Live readers of an address. Publishing never waits for one, and never fails for one."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from repertory.runtime.future import Future
from repertory.runtime.step import Step

log = logging.getLogger("repertory")

_BUFFER = 10_000
OVERFLOW = object()  # stands for all that was dropped


class Commit(NamedTuple):
    address: str
    start: int  # the journal position of the first fact
    facts: Sequence[Any]


class Feed:
    """A bounded buffer of commits and deltas. A reader that overflows it catches up from the journal."""

    thread: int | None = None  # the one that pushes
    first: int | None = None  # the journal position of the first fact pushed for the address itself

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._items: list[Any] = []
        self._weight = 0
        self._arrival: Future[None] | None = None

    def push(self, item: Any, weight: int = 1) -> None:
        with self._guard:
            if self._weight > _BUFFER:
                self._items, self._weight = [OVERFLOW], 0
            self._items.append(item)
            self._weight += weight
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set()

    def take(self) -> "list[Any] | Future[None]":
        """What has come or, if nothing has, a future for when something does."""
        with self._guard:
            if not self._items:
                self._arrival = Future(self.thread)
                return self._arrival
            items, self._items, self._weight = self._items, [], 0
            return items


class Feeds:
    def __init__(self) -> None:
        self._feeds: dict[str, list[Feed]] = {}
        self.observers: list[Callable[[Step[Any]], None]] = []

    def add(self, address: str, feed: Feed) -> None:
        self._feeds.setdefault(address, []).append(feed)

    def remove(self, address: str, feed: Feed) -> None:
        if others := [each for each in self._feeds.pop(address, ()) if each is not feed]:
            self._feeds[address] = others

    def committed(self, step: Step[Any]) -> None:
        for observer in self.observers:
            try:
                observer(step)
            except Exception:
                log.exception("An observer failed")
        audience = step.state.root or step.address
        if audience in self._feeds:
            commit = Commit(step.address, step.position - len(step.facts), step.facts)
            kilobytes = sum(map(len, step.batch.blobs.values())) // 1024
            for feed in self._feeds[audience]:
                if feed.first is None and not step.state.root:
                    feed.first = commit.start
                feed.push(commit, len(step.facts) + kilobytes)

    def publish(self, audience: str, item: Any) -> None:
        """Something that is not stored, such as a token."""
        for feed in self._feeds.get(audience, ()):
            feed.push(item)

    def close(self, error: BaseException) -> None:
        for address in list(self._feeds):
            self.publish(address, error)
        self._feeds.clear()
