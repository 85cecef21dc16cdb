"""Copy everything from one store to another: a backup, a move to another back end, or a compaction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from hashlib import sha256

import msgspec

from repertory.codecs.errors import CorruptError, StoreError
from repertory.runtime.stores.base import COPYING, Batch, Store, refuse_unfinished_copy

_GROUP_BATCHES = 2000
_GROUP_BYTES = 8 << 20


class Copied(msgspec.Struct):
    """Totals so far. `size` is in bytes, and counts a blob once for each owner."""

    records: int = 0
    items: int = 0
    references: int = 0
    size: int = 0
    checksum: int = 0
    """A sum of hashes, so it does not depend on the order or batches in which a store dumps itself."""

    def _count(self, batch: Batch) -> None:
        for key, value in batch.records.items():
            self.records += 1
            self._add(("record", key), value or b"")
        for stream, head, items in batch.appends:
            self.items += len(items)
            for position, item in enumerate(items, head):
                self._add(("item", stream, position), item)
        for digest, content in batch.blobs.items():
            if sha256(content).hexdigest() != digest:
                raise CorruptError(f"The blob {digest} does not match its digest.")
            self.references += 1
            self.size += len(content)
            self._add(("reference", batch.owner, digest), b"")

    def _add(self, name: tuple[object, ...], content: bytes) -> None:
        self.size += len(content)
        self.checksum += int.from_bytes(sha256(msgspec.msgpack.encode((name, content))).digest())


def copy_store(
    source: Store,
    target: Store,
    progress: Callable[[str, Copied], None] | None = None,
    amend: Callable[[Store], None] | None = None,
) -> Copied:
    """Copy one consistent view of `source`, whose owner may be running, into the empty `target`.

    This claims `target`; the caller closes both. `progress` is given "copying" or "verifying" and the
    totals of that pass. Until the copy is verified, and `amend` has made its changes to it, `target`
    cannot be opened or claimed again.
    """
    report = progress or (lambda stage, totals: None)
    refuse_unfinished_copy(source)
    target.claim()
    with closing(target.dump()) as existing:
        if next(existing, None) is not None:
            raise StoreError(f"{target!r} is not empty, so nothing was copied into it.")
    _commit(target, [Batch(records={COPYING: b""})])

    sent, found = Copied(), Copied()
    with closing(source.dump()) as batches:
        for group in _groups(batches, sent):
            _commit(target, group)
            report("copying", msgspec.structs.replace(sent))
    with closing(target.dump()) as batches:
        for _ in _groups(map(_without_marker, batches), found):
            report("verifying", msgspec.structs.replace(found))
    if found != sent:
        raise CorruptError(f"{target!r} does not hold what was copied into it from {source!r}.")

    if amend is not None:
        amend(target)
    _commit(target, [Batch(records={COPYING: None})])
    return sent


def _groups(batches: Iterable[Batch], totals: Copied) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    start = totals.size
    for batch in batches:
        totals._count(batch)
        group.append(batch)
        if len(group) >= _GROUP_BATCHES or totals.size - start >= _GROUP_BYTES:
            yield group
            group, start = [], totals.size
    if group:
        yield group


def _without_marker(batch: Batch) -> Batch:
    batch.records.pop(COPYING, None)
    return batch


def _commit(target: Store, group: list[Batch]) -> None:
    for stale in target.commit(group):
        if stale:
            raise CorruptError(f"The source has a gap, or something else wrote to {target!r}: {stale}")
