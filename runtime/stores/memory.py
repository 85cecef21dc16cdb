"""A deterministic store in memory, for tests and simulations."""

import threading
from bisect import bisect_left, insort
from collections.abc import Generator, Sequence
from typing import Generic, TypeVar

from repertory.codecs.errors import ConflictError, OwnershipError
from repertory.runtime.stores.base import ABSENT, Batch, Row, conflict, refuse_unfinished_copy

V = TypeVar("V")


class _Ordered(Generic[V]):
    """A dict that finds the keys under a prefix by bisection."""

    def __init__(self) -> None:
        self.values: dict[bytes, V] = {}
        self._keys: list[bytes] = []

    def put(self, key: bytes, value: V) -> None:
        if key not in self.values:
            insort(self._keys, key)
        self.values[key] = value

    def discard(self, key: bytes) -> None:
        if self.values.pop(key, None) is not None:
            del self._keys[bisect_left(self._keys, key)]

    def scan(self, prefix: bytes, start: bytes, limit: int) -> list[V]:
        low, high = self._span(prefix, start)
        return [self.values[key] for key in self._keys[low : min(high, low + limit)]]

    def erase(self, prefix: bytes) -> list[V]:
        low, high = self._span(prefix, b"")
        erased = [self.values.pop(key) for key in self._keys[low:high]]
        del self._keys[low:high]
        return erased

    def _span(self, prefix: bytes, start: bytes) -> tuple[int, int]:
        low = bisect_left(self._keys, max(prefix, start))
        return low, bisect_left(self._keys, True, low, key=lambda key: not key.startswith(prefix))


class MemoryStore:
    """`close` only gives up the claim, so one object can be opened again with its data."""

    local = claim_ends_with_process = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claimed = False
        self._revision = 0
        self._records: _Ordered[Row] = _Ordered()
        self._streams: _Ordered[list[bytes]] = _Ordered()
        self._references: _Ordered[dict[str, None]] = _Ordered()  # by owner; a dict keeps its order
        self._blobs: dict[str, tuple[bytes, int]] = {}  # content and number of owners

    def __repr__(self) -> str:
        return "MemoryStore()"

    def claim(self) -> None:
        refuse_unfinished_copy(self)
        with self._lock:
            if self._claimed:
                raise OwnershipError("This MemoryStore already has an owner in this process.")
            self._claimed = True

    def commit(self, batches: Sequence[Batch]) -> list[ConflictError | None]:
        with self._lock:
            return [self._apply(batch) for batch in batches]

    def get(self, key: bytes) -> Row | None:
        with self._lock:
            return self._records.values.get(key)

    def scan(self, prefix: bytes, start: bytes = b"", limit: int = 1000) -> list[Row]:
        with self._lock:
            return self._records.scan(prefix, start, limit)

    def head(self, stream: bytes) -> int:
        with self._lock:
            return self._head(stream)

    def read(self, stream: bytes, start: int = 0, stop: int | None = None) -> list[bytes]:
        with self._lock:
            return self._streams.values.get(stream, [])[start:stop]

    def blob(self, digest: str) -> bytes | None:
        with self._lock:
            return self._blobs[digest][0] if digest in self._blobs else None

    def dump(self) -> Generator[Batch, None, None]:
        with self._lock:
            batches = [Batch(records={row.key: row.value}) for row in self._records.values.values()]
            for stream, items in self._streams.values.items():
                batches += [Batch(appends=[(stream, at, [item])]) for at, item in enumerate(items)]
            for owner, digests in self._references.values.items():
                batches += [Batch(owner=owner, blobs={each: self._blobs[each][0]}) for each in digests]
        yield from batches

    def close(self) -> None:
        self._claimed = False

    def _head(self, stream: bytes) -> int:
        return len(self._streams.values.get(stream, ()))

    def _revision_of(self, key: bytes) -> int:
        row = self._records.values.get(key)
        return row.revision if row else ABSENT

    def _apply(self, batch: Batch) -> ConflictError | None:
        if stale := conflict(batch, self._revision_of, self._head):
            return stale
        for prefix in batch.erase:
            self._erase(prefix)
        for stream, _, items in batch.appends:
            if stream in self._streams.values:
                self._streams.values[stream] += items
            elif items:
                self._streams.put(stream, list(items))
        self._revision += 1
        for key, value in batch.records.items():
            if value is None:
                self._records.discard(key)
            else:
                self._records.put(key, Row(key, value, self._revision))
        for digest, content in batch.blobs.items():
            self._refer(batch.owner, digest, content)
        return None

    def _refer(self, owner: bytes, digest: str, content: bytes) -> None:
        digests = self._references.values.get(owner, {})
        if digest not in digests:
            digests[digest] = None
            self._references.put(owner, digests)
            content, owners = self._blobs.get(digest, (content, 0))
            self._blobs[digest] = content, owners + 1

    def _erase(self, prefix: bytes) -> None:
        self._records.erase(prefix)
        self._streams.erase(prefix)
        for digests in self._references.erase(prefix):
            for digest in digests:
                content, owners = self._blobs.pop(digest)
                if owners > 1:
                    self._blobs[digest] = content, owners - 1
