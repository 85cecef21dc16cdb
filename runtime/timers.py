"""Wakes actors from the indexes of unfinished work and due timers. Memory holds one time a shard."""

import asyncio
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from repertory.codecs import layout
from repertory.codecs.errors import CorruptError

if TYPE_CHECKING:
    from repertory.runtime.shell import Shell

log = logging.getLogger("repertory")

_LONGEST_SLEEP = 60.0  # the loop's clock stops while a machine sleeps; the wall clock does not
_FROM_THE_START = 0.0


class Timers:
    def __init__(self, shell: "Shell") -> None:
        self._shell = shell
        self._next: dict[int, float] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_due = math.inf

    def resume(self) -> None:
        self._next = dict.fromkeys(sorted(self._shell.ownership.shards), _FROM_THE_START)
        self._fire()

    def note(self, shard: int, due: float) -> None:
        """A timer of this shard has been committed."""
        if due < self._next.get(shard, math.inf):
            self._next[shard] = due
            if due < self._alarm_due:
                self._arm(due)

    def stop(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_due = -math.inf

    def _note_all(self, times: dict[int, float]) -> None:
        for shard, due in times.items():
            self.note(shard, due)

    def _arm(self, due: float) -> None:
        self.stop()
        delay = min(max(due - self._shell.world.now(), 0.001), _LONGEST_SLEEP)
        self._alarm, self._alarm_due = self._shell.later(delay, self._fire), due

    def _fire(self) -> None:
        shell, now = self._shell, self._shell.world.now()
        due = {shard: self._next.pop(shard) for shard, at in list(self._next.items()) if at <= now}
        self._alarm_due = math.inf
        if self._next:
            self._arm(min(self._next.values()))

        def scanned(found: Any, error: BaseException | None) -> None:
            if error is not None:
                log.warning("The timer index could not be read: %s", error)
                shell.later(1.0, lambda: self._note_all(due))
                return
            addresses, upcoming = found
            for address in addresses:
                shell.wake(address)
            self._note_all(upcoming)

        if due:
            shell.read(lambda: self._scan(due, now), scanned)

    def _scan(self, due: dict[int, float], now: float) -> tuple[list[str], dict[int, float]]:
        addresses, upcoming = [], {}
        for shard, since in due.items():
            try:
                for at, address in self._entries(shard, since):
                    if at > now:
                        upcoming[shard] = at
                        break
                    addresses.append(address)
            except CorruptError as error:  # it will not pass, and must not hold up the other shards
                log.error("Some actors of shard %d will not wake until they get a message: %s", shard, error)
        return addresses, upcoming

    def _entries(self, shard: int, since: float) -> Iterator[tuple[float, str]]:
        rows = self._shell.reader.rows
        if since == _FROM_THE_START:
            prefix = layout.unfinished_prefix(shard)
            yield from ((since, row.key[len(prefix) :].decode()) for row in rows(prefix))
        for row in rows(layout.timer_prefix(shard), layout.timer_prefix(shard, since), page=4):
            yield layout.timer_of(row.key)
