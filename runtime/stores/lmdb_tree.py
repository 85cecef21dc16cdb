"""How records, streams and blobs lie in one LMDB B-tree.

| Key                                    | Payload                                    |
|----------------------------------------|--------------------------------------------|
| `b` digest                             | the blob                                   |
| `c` digest                             | the number of its owners                   |
| `o` owner digest                       | nothing: a reference                       |
| `r` key                                | revision, value                            |
| `s` stream, the head after this run    | a run of appended items, as a msgpack list |

LMDB has no checksums, so each payload follows two CRC-32s: of the key, and of the key and payload.
"""

from collections.abc import Iterator
from struct import Struct
from zlib import crc32

import lmdb
import msgspec

from repertory.codecs.errors import ConflictError
from repertory.runtime.stores.base import ABSENT, Batch, Row, conflict, runs

_KINDS = BLOB, COUNT, REFERENCE, RECORD, STREAM = b"b", b"c", b"o", b"r", b"s"
_DIGEST_SIZE = 32
_LAST = b"\xff" * 8
_pack_number = Struct(">Q").pack
_pack_checksums = Struct(">II").pack
_encode_items = msgspec.msgpack.Encoder().encode
_decode_items = msgspec.msgpack.Decoder(list[bytes]).decode


class Damage(Exception):
    """What is wrong with an entry. The store adds the file's name."""


def _seal(key: bytes, payload: bytes) -> bytes:
    seed = crc32(key)
    return _pack_checksums(seed, crc32(payload, seed)) + payload


def _unseal(key: bytes, stored: memoryview) -> bytes:
    seed, payload = crc32(key), stored[8:]
    if _pack_checksums(seed, crc32(payload, seed)) != stored[:8]:
        raise Damage(f"the entry {key[:500]!r} fails its checksum")
    return bytes(payload)


def _entry(cursor: "lmdb.Cursor[memoryview]") -> tuple[bytes, memoryview]:
    """The checked key under the cursor, and its sealed payload."""
    key = bytes(cursor.key())
    # The key's shape comes first: asking for the value of a stray node can read far past the file.
    if (
        len(key) > 511
        or key[:1] not in _KINDS
        or crc32(key) != int.from_bytes((stored := cursor.value())[:4])
    ):
        raise Damage(f"the key {key[:100]!r} fails its checksum")
    return key, stored


def _row(key: bytes, payload: bytes) -> Row:
    return Row(key[1:], payload[8:], int.from_bytes(payload[:8]))


class View:
    """Reads within one transaction, which must have been begun with `buffers=True`."""

    def __init__(self, transaction: "lmdb.Transaction[memoryview]") -> None:
        self._transaction = transaction

    def get(self, key: bytes) -> Row | None:
        payload = self._find(RECORD + key)
        return None if payload is None else _row(RECORD + key, payload)

    def scan(self, prefix: bytes, start: bytes) -> Iterator[Row]:
        return (_row(*entry) for entry in self._entries(RECORD + prefix, RECORD + max(prefix, start)))

    def head(self, stream: bytes) -> int:
        name = STREAM + stream
        before = self._before(name + _LAST)
        return int.from_bytes(before[-8:]) if before[:-8] == name else 0

    def read(self, stream: bytes, start: int, stop: int | None) -> list[bytes]:
        found: list[bytes] = []
        name = STREAM + stream
        for key, payload in self._entries(name, name + _pack_number(start + 1)):
            items, end = _decode_items(payload), int.from_bytes(key[-8:])
            skip = start + len(found) - (end - len(items))
            if skip < 0:
                raise Damage(f"the stream {stream!r} lacks item {start + len(found)}")
            found += items[skip:]
            if stop is not None and end >= stop:
                return found[: max(0, stop - start)]
        return found

    def blob(self, digest: bytes) -> bytes | None:
        return self._find(BLOB + digest)

    def dump(self) -> Iterator[Batch]:
        seen = 0
        for key, payload in self._entries(b"", b"\0"):
            seen += 1
            if key.startswith(RECORD):
                yield Batch(records={key[1:]: payload[8:]})
            elif key.startswith(STREAM):
                items = _decode_items(payload)
                yield Batch(appends=[(key[1:-8], int.from_bytes(key[-8:]) - len(items), items)])
            elif key.startswith(REFERENCE):
                digest = key[-_DIGEST_SIZE:]
                if (content := self.blob(digest)) is None:
                    raise Damage(f"the blob {digest.hex()} is missing")
                yield Batch(owner=key[1:-_DIGEST_SIZE], blobs={digest.hex(): content})
        if seen != (written := self._transaction.stat()["entries"]):
            raise Damage(f"it holds {seen} of its {written} entries")

    def _find(self, key: bytes) -> bytes | None:
        stored = self._transaction.get(key)
        if stored is None:
            self._before(key)
            return None
        return _unseal(key, stored)

    def _before(self, key: bytes) -> bytes:
        """The last key below `key`, or an empty one.

        A search that a damaged key misleads ends beside that key, or between two that do not enclose
        the one sought. Checking both neighbours keeps such damage from reading as absence.
        """
        cursor = self._transaction.cursor()
        found = cursor.set_range(key)
        after = _entry(cursor)[0] if found else key
        before = _entry(cursor)[0] if (cursor.prev() if found else cursor.last()) else b""
        if not before < key <= after:
            raise Damage(f"the keys near {key!r} are out of order")
        return before

    def _entries(self, prefix: bytes, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        self._before(start)
        cursor = self._transaction.cursor()
        found = cursor.set_range(start)
        while found:
            key, stored = _entry(cursor)
            if not key.startswith(prefix):
                return
            yield key, _unseal(key, stored)
            found = cursor.next()


class Change(View):
    """One group commit. Every LMDB call gives up the GIL, so it makes as few as it can."""

    def __init__(self, transaction: "lmdb.Transaction[memoryview]", heads: dict[bytes, int]) -> None:
        super().__init__(transaction)
        self.wrote = False
        self._heads = heads
        self._revisions: dict[bytes, int] = {}
        self._gained: dict[bytes, int] = {}  # references by digest, not yet counted in the tree
        self._contents: dict[bytes, bytes] = {}

    def apply(self, batch: Batch, revision: int) -> ConflictError | None:
        if stale := conflict(batch, self._revision, self._head):
            return stale
        for prefix in batch.erase:
            self._erase(prefix)
        put = self._transaction.put
        for stream, head, items in batch.appends:
            for end, run in runs(self._head(stream) if batch.erase else head, items):
                self._heads[stream] = end
                key = STREAM + stream + _pack_number(end)
                put(key, _seal(key, _encode_items(run)))
                self.wrote = True
        for name, value in batch.records.items():
            key = RECORD + name
            if value is None:
                self._transaction.delete(key)
                self._revisions[name] = ABSENT
            else:
                put(key, _seal(key, _pack_number(revision) + value))
                self._revisions[name] = revision
                self.wrote = True
        for text, content in batch.blobs.items():
            digest = bytes.fromhex(text)
            key = REFERENCE + batch.owner + digest
            if put(key, _seal(key, b""), overwrite=False):
                self._gained[digest] = self._gained.get(digest, 0) + 1
                self._contents[digest] = content
        return None

    def count_references(self) -> None:
        """Once a group, store the blobs that gained their first owner and drop those that lost their last."""
        for digest, gained in self._gained.items():
            count, blob = COUNT + digest, BLOB + digest
            before = int.from_bytes(self._find(count) or b"")
            if before + gained < 0:
                raise Damage(f"the blob {digest.hex()} has more owners than were counted")
            if before + gained == 0:
                self._transaction.delete(count)
                self._transaction.delete(blob)
                continue
            self._transaction.put(count, _seal(count, _pack_number(before + gained)))
            if not before:
                self._transaction.put(blob, _seal(blob, self._contents[digest]))

    def _revision(self, key: bytes) -> int:
        if key not in self._revisions:
            row = self.get(key)
            self._revisions[key] = row.revision if row else ABSENT
        return self._revisions[key]

    def _head(self, stream: bytes) -> int:
        if stream not in self._heads:
            self._heads[stream] = self.head(stream)
        return self._heads[stream]

    def _erase(self, prefix: bytes) -> None:
        self._revisions.clear()
        for _ in self._remove(RECORD + prefix, 0):
            pass
        for key in self._remove(STREAM + prefix, len(_LAST)):
            self._heads.pop(key[1:-8], None)
        for key in self._remove(REFERENCE + prefix, _DIGEST_SIZE):
            digest = key[-_DIGEST_SIZE:]
            self._gained[digest] = self._gained.get(digest, 0) - 1

    def _remove(self, prefix: bytes, suffix: int) -> Iterator[bytes]:
        """Delete and yield the keys that are under `prefix` without their last `suffix` bytes."""
        cursor = self._transaction.cursor()
        cursor.set_range(prefix)
        while (key := bytes(cursor.key())).startswith(prefix):
            if len(key) - suffix >= len(prefix):
                cursor.delete()
                yield key
            else:
                cursor.next()
