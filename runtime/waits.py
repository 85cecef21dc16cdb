"""Which addresses have a tool that is waiting for which, so that a cycle is an error and not a hang."""

from collections import Counter
from contextvars import ContextVar
from typing import Any

from repertory.codecs.errors import DeadlockError
from repertory.runtime.effects import Effect
from repertory.runtime.future import Future

CALLER: ContextVar[tuple[Effect, tuple[str, ...]] | None] = ContextVar("repertory.caller", default=None)
"""Inside users' code that an execution waits for: its effect, and its address after its ancestors'."""


class Waits:
    def __init__(self) -> None:
        self._edges: dict[str, Counter[str]] = {}
        self._awaited: Counter[str] = Counter()

    def is_awaited(self, address: str) -> bool:
        return address in self._awaited

    def add(self, chain: tuple[str, ...], target: str, future: Future[Any]) -> None:
        # Hosts can only wait on their own addresses, so the root stands for the whole chain.
        caller = chain[0]
        if path := self._path(target, caller, set()):
            cycle = " -> ".join([*chain, *path])
            raise DeadlockError(f"{cycle}: each waits for the next; use tell, or ask another address")
        self._edges.setdefault(caller, Counter())[target] += 1
        self._awaited[target] += 1
        future.on_done(lambda: self._remove(caller, target))

    def behind(self, address: str) -> list[str]:
        """The address, and all that wait for it through any others."""
        found = [address]
        for target in found:
            if target in self._awaited:
                found += [one for one, edges in self._edges.items() if target in edges and one not in found]
        return found

    def _remove(self, caller: str, target: str) -> None:
        for counts in (self._edges[caller], self._awaited):
            counts[target] -= 1
            if not counts[target]:
                del counts[target]
        if not self._edges[caller]:
            del self._edges[caller]

    def _path(self, start: str, goal: str, seen: set[str]) -> list[str]:
        if start == goal:
            return [start]
        seen.add(start)
        for following in self._edges.get(start, ()):
            if following not in seen and (rest := self._path(following, goal, seen)):
                return [start, *rest]
        return []
