"""Records out of a store: checked, upgraded and decoded. Every method blocks."""

from collections.abc import Iterator
from typing import Any

import msgspec

from repertory.codecs import layout
from repertory.codecs.envelope import unseal
from repertory.codecs.errors import CorruptError, FormatError
from repertory.codecs.layout import JOURNAL, Header, Pointer, Snapshot
from repertory.codecs.values import digest
from repertory.runtime.behaviour import Behaviour
from repertory.runtime.stores.base import Row, Store

_PAGE = 4096


class Reader:
    def __init__(self, store: Store) -> None:
        self.store = store

    def check_format(self) -> bool:
        """Refuse a store of a newer format. False if nothing has been written to it yet."""
        return self.record(layout.FORMAT_KEY, "the store's format record") is not None

    def record(self, key: bytes, what: str) -> Any:
        row = self.store.get(key)
        return None if row is None else self.open(row.value, what)

    def open(self, data: bytes, what: str) -> Any:
        try:
            return unseal(data, self.blob)
        except (CorruptError, FormatError) as error:
            raise type(error)(f"cannot read {what}: {error}") from None

    def blob(self, name: str) -> bytes:
        content = self.store.blob(name)
        if content is None or digest(content) != name:
            raise CorruptError(f"blob {name} is {'missing' if content is None else 'damaged'}")
        return content

    def header(self, address: str) -> Header | None:
        header: Header | None = self.record(layout.header_key(address), f"the header of {address}")
        return header

    def items(self, address: str, stream: str, start: int, stop: int) -> list[Any]:
        """Records that are known to exist."""
        found = self.store.read(layout.stream_key(address, stream), start, stop)
        if len(found) != stop - start:
            raise CorruptError(f"the {stream} of {address} lacks records between {start} and {stop}")
        return [self.open(data, f"{stream} record {at} of {address}") for at, data in enumerate(found, start)]

    def head(self, address: str, stream: str = JOURNAL) -> int:
        return self.store.head(layout.stream_key(address, stream))

    def facts(self, address: str, start: int = 0, stop: int | None = None) -> Iterator[Any]:
        stop = self.head(address) if stop is None else stop
        for page in range(start, stop, _PAGE):
            yield from self.items(address, JOURNAL, page, min(page + _PAGE, stop))

    def recall(self, address: str, name: str) -> Any:
        """The fact that was remembered under `name`, or None."""
        pointer = self.record(layout.own_key(address, name), f"index record {name} of {address}")
        if not isinstance(pointer, Pointer):  # a caller's id may name any of the actor's own records
            return None
        return self.items(address, JOURNAL, pointer.position, pointer.position + 1)[0]

    def rows(self, prefix: bytes, start: bytes = b"", page: int = 1000) -> Iterator[Row]:
        while rows := self.store.scan(prefix, start, page):
            yield from rows
            if len(rows) < page:
                return
            start, page = rows[-1].key + b"\0", min(page * 4, 1000)

    def snapshot(self, address: str, behaviour: type[Behaviour[Any]]) -> tuple[Any, int]:
        """The stored state and its position. A snapshot that cannot be used counts as none."""
        try:
            snapshot: Snapshot | None = self.record(layout.own_key(address, layout.SNAPSHOT), "a snapshot")
            if snapshot is not None and snapshot.layout == behaviour.layout:
                state = msgspec.convert(snapshot.state, behaviour.state_type, builtin_types=(bytes,))
                return state, snapshot.position
        except (CorruptError, msgspec.ValidationError):
            pass
        return behaviour.state_type(), 0

    def fold(self, address: str, behaviour: type[Behaviour[Any]]) -> tuple[Any, int, int]:
        """An existing actor's state, its journal's head, and the position of its snapshot."""
        state, start = self.snapshot(address, behaviour)
        head = self.head(address)
        if head < max(start, 1):
            raise CorruptError(f"the journal of {address} has lost records from {head} on")
        appliers = behaviour.appliers
        for fact in self.facts(address, start, head):
            appliers[type(fact)](state, fact)
        return state, head, start
