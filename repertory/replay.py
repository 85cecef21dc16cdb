"""Rebuild a stored actor from its journal alone, and compare all else that is stored about it."""

import os
from collections import defaultdict
from typing import Any

import msgspec

from repertory.actors.agent.state import AgentState, shelved_by
from repertory.actors.kinds import KINDS
from repertory.codecs import facts, layout
from repertory.codecs.addresses import check_address, shard_of
from repertory.codecs.context import Item
from repertory.codecs.errors import CorruptError, NotFoundError, describe
from repertory.codecs.layout import Born, Header, Pointer, Snapshot
from repertory.persistence import Persistence
from repertory.runtime.behaviour import Behaviour
from repertory.runtime.stores import Store

_CALLS_A_PAGE = 64


class Replay(msgspec.Struct, frozen=True):
    address: str
    kind: str
    facts: int
    requests: int
    """How many were rebuilt, each to the digest of what was sent."""
    state: Any


def replay(store: Persistence | Store | str | os.PathLike[str], address: str) -> Replay:
    """It needs no model, tool or definition, writes nothing, and may run beside the store's owner.

    A `CorruptError` names the first record that differs.
    """
    if not isinstance(store, Persistence):
        with Persistence(store) as persistence:
            return replay(persistence, address)
    return _Replayer(store, check_address(address)).run()


class _Replayer:
    def __init__(self, persistence: Persistence, address: str) -> None:
        self._persistence, self._reader, self._address = persistence, persistence._reader, address
        # These are read before the head, so that none of them can be ahead of it.
        self._header = self._reader.header(address)
        self._snapshot: Snapshot | None = self._own(layout.SNAPSHOT)
        self._pointers = self._read_pointers()
        self._head = self._reader.head(address)
        self._shelved: dict[str, int] = defaultdict(int)
        self._ends: dict[str, int] = {}

    def run(self) -> Replay:
        header, address = self._header, self._address
        if header is None:
            if self._head and self._reader.header(address) is None:
                raise CorruptError(f"{address} has a journal but no header")
            raise NotFoundError(f"the store has no {address}")
        if header.kind not in KINDS or not self._head:
            raise self._differs("the header", f"it says {header.kind!r}, and there is no such journal")
        state = self._fold(KINDS[header.kind])
        requests = self._check_requests()
        self._check_pointers()
        try:
            self._check_shelf_lengths()
            self._check_header(header, state)
        except CorruptError:
            if (self._reader.header(address), self._reader.head(address)) == (header, self._head):
                raise  # otherwise its owner has gone on meanwhile
        return Replay(address, header.kind, self._head, requests, state)

    def _fold(self, kind: type[Behaviour[Any]]) -> Any:
        state, snapshot = kind.state_type(), self._snapshot
        if snapshot is not None and snapshot.position > self._head:
            raise self._differs("the snapshot", f"it is at {snapshot.position}, past the journal's end")
        for position, fact in enumerate(self._reader.facts(self._address, 0, self._head)):
            try:
                if (type(fact) is Born) != (position == 0):
                    raise ValueError("a journal has one birth, at its start")
                placed = shelved_by(state, fact) if isinstance(state, AgentState) else None
                kind.appliers[type(fact)](state, fact)
            except Exception as error:
                why = f"{type(fact).__name__} cannot follow the facts before it ({describe(error)})"
                raise self._differs(f"journal record {position}", why) from None
            if placed is not None:
                self._check_shelved(*placed, position)
            if type(fact) is facts.Ended:
                self._ends[fact.outcome.execution_id] = position
            if snapshot is not None and (snapshot.position, snapshot.layout) == (position + 1, kind.layout):
                self._check_snapshot(snapshot, state)
        return state

    def _check_shelved(self, shelf: str, item: Item, position: int) -> None:
        at = self._shelved[shelf]
        self._shelved[shelf] += 1
        if self._reader.items(self._address, shelf, at, at + 1) != [item]:
            raise self._differs(f"{shelf} record {at}", f"it is not what journal record {position} put there")

    def _check_shelf_lengths(self) -> None:
        for shelf, length in self._shelved.items():
            if self._reader.head(self._address, shelf) != length:
                raise self._differs(f"{shelf} record {length}", "no fact put it there")

    def _check_snapshot(self, snapshot: Snapshot, state: Any) -> None:
        try:
            stored = msgspec.convert(snapshot.state, type(state), builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise self._differs("the snapshot", str(error)) from None
        if stored != state:
            raise self._differs(
                "the snapshot", f"at journal record {snapshot.position - 1}, {difference(stored, state)}"
            )

    def _check_requests(self) -> int:
        count, after = 0, None
        while calls := self._persistence.model_calls(self._address, after, _CALLS_A_PAGE):
            for call in calls:
                if not call.exact:
                    why = f"the request of {call.manifest.call_id} is rebuilt"
                    raise self._differs(
                        f"journal record {call.position}", f"{why} to other bytes than were sent"
                    )
            count, after = count + len(calls), calls[-1].position
            if len(calls) < _CALLS_A_PAGE:
                break
        return count

    def _check_pointers(self) -> None:
        for name, position in self._pointers.items():
            if not 0 <= position < self._head:
                raise self._differs(f"index record {name}", f"it points at {position}, outside the journal")
            if name.startswith(("approval ", "resolution ")):
                [fact] = self._reader.items(self._address, layout.JOURNAL, position, position + 1)
                if type(fact) is not facts.Decided or fact.decision.call_id != name.partition(" ")[2]:
                    raise self._differs(
                        f"index record {name}", f"journal record {position} is not that decision"
                    )
        for name, position in self._ends.items():
            pointer = self._own(name)
            if pointer is None or not (pointer.position == position or pointer.position >= self._head):
                raise self._differs(f"index record {name}", f"it does not point at journal record {position}")

    def _check_header(self, header: Header, state: Any) -> None:
        status = state.current.standing.status if state.current else "idle"
        if header.status not in (status, "blocked", "closed", "purging"):
            raise self._differs("the header", f"it says {header.status}, and the journal {status}")
        if (status == "running" or state.outbox) and not (header.unfinished or header.held or state.purging):
            raise self._differs("the header", "it does not mark the actor's work as unfinished")
        for key in layout.index_keys(self._address, shard_of(self._address), header):
            if self._reader.store.get(key) is None:
                raise self._differs(f"index entry {key!r}", "the header calls for it, and it is missing")

    def _read_pointers(self) -> dict[str, int]:
        prefix = layout.own_prefix(self._address)
        names = {row.key[len(prefix) :].decode(): row.value for row in self._reader.rows(prefix)}
        names.pop(layout.SNAPSHOT, None)
        records = {
            name: self._reader.open(data, f"index record {name} of {self._address}")
            for name, data in names.items()
        }
        return {name: record.position for name, record in records.items() if type(record) is Pointer}

    def _own(self, name: str) -> Any:
        return self._reader.record(layout.own_key(self._address, name), f"record {name} of {self._address}")

    def _differs(self, record: str, why: str) -> CorruptError:
        return CorruptError(f"{record} of {self._address} differs: {why}", record=record)


def difference(found: Any, folded: Any, path: str = "state") -> str:
    """The first field in which a state differs from the fold of its journal."""
    parts: list[tuple[str, Any, Any]] = []
    if type(found) is type(folded) and isinstance(found, msgspec.Struct):
        parts = [
            (f".{name}", getattr(found, name), getattr(folded, name)) for name in found.__struct_fields__
        ]
    elif isinstance(found, dict) and isinstance(folded, dict) and found.keys() == folded.keys():
        parts = [(f"[{key!r}]", found[key], folded[key]) for key in found]
    for step, one, other in parts:
        if one != other:
            return difference(one, other, path + step)
    return f"{path} is {found!r:.200} where the journal gives {folded!r:.200}"
