"""The neutral protocol that every store implements. A store knows no record type."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

import msgspec

from repertory.codecs.errors import ConflictError, CorruptError

_RUN = 64
ABSENT = 0

COPYING = b"\xff\xffcopying"
"""A reserved key. A store has this record from the start of a copy into it until the copy is verified."""


class Row(NamedTuple):
    key: bytes
    value: bytes
    revision: int  # positive, and different after every write of the key; it has no order


class Batch(msgspec.Struct, gc=False):
    """Writes that land together or not at all. Keys, stream names and owners are at most 470 bytes.

    Conditions are checked first, then the erasures run, then the writes.
    """

    expect: Sequence[tuple[bytes, int]] = ()
    """(key, revision) that must hold; `ABSENT` for no record."""
    appends: list[tuple[bytes, int, list[bytes]]] = []
    """(stream, the head it must have, items), each stream once. With no items it is only a condition."""
    records: dict[bytes, bytes | None] = {}
    """Values to put; `None` deletes."""
    blobs: dict[str, bytes] = {}
    """Content by its SHA-256 in hex. Each is stored once, and `owner` gains a reference."""
    owner: bytes = b""
    erase: Sequence[bytes] = ()
    """Prefixes. Every record and stream under one goes, as do the references of every owner under
    it, and the blobs that are left with none."""


class Store(Protocol):
    """Methods block and are thread-safe. A failure is a `StoreError`, never an absent value."""

    local: bool
    """Whether a read is quick enough to make on the event loop."""
    claim_ends_with_process: bool
    """Whether a claim lasts until `close` or death, as a file lock does and a connection's lock does not."""

    def claim(self) -> None:
        """Become the one owner until `close`, or raise an `OwnershipError` that names the owner.

        It calls `refuse_unfinished_copy` first, and changes no data.
        """

    def commit(self, batches: Sequence[Batch]) -> list[ConflictError | None]:
        """Apply the batches in order, durably, with one sync. A stale batch fails alone.

        After a `StoreError` the group may or may not have landed, but it has landed whole or not at
        all, and will not land after a later read has missed it.
        """

    def get(self, key: bytes) -> Row | None: ...

    def scan(self, prefix: bytes, start: bytes = b"", limit: int = 1000) -> list[Row]:
        """Records under `prefix` whose key is at least `start`, in byte order."""

    def head(self, stream: bytes) -> int:
        """The number of items in a stream. No stream's name is a prefix of another's."""

    def read(self, stream: bytes, start: int = 0, stop: int | None = None) -> list[bytes]:
        """The items at positions `start` up to but not including `stop`, counted from 0."""

    def blob(self, digest: str) -> bytes | None: ...

    def dump(self) -> Generator[Batch, None, None]:
        """Batches of bounded size that rebuild the store in an empty one, from one consistent view.

        Commits go on meanwhile. Exhaust or close the generator, since it holds that view.
        """

    def close(self) -> None: ...


def refuse_unfinished_copy(store: Store) -> None:
    if store.get(COPYING):
        raise CorruptError(f"{store!r} is a copy that did not finish. Delete it and copy again.")


def runs(head: int, items: list[bytes]) -> list[tuple[int, list[bytes]]]:
    """An append in pieces, each with the head after it, so that reading a page never decodes much more."""
    if len(items) <= _RUN:
        return [(head + len(items), items)] if items else []
    return [(head + min(at + _RUN, len(items)), items[at : at + _RUN]) for at in range(0, len(items), _RUN)]


def conflict(
    batch: Batch, revision: Callable[[bytes], int], head: Callable[[bytes], int]
) -> ConflictError | None:
    """The first of a batch's conditions that does not hold."""
    for key, expected in batch.expect:
        if revision(key) != expected:
            return ConflictError(f"The record {key!r} is not at the expected revision.")
    for stream, expected, _ in batch.appends:
        if (found := head(stream)) != expected:
            return ConflictError(f"The stream {stream!r} has {found} items, not {expected}.")
    return None
