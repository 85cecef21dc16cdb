"""One group commit in SQL: lock and read what the group names, decide in memory, write in bulk."""

import os
from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, Executable, literal_column, select, union_all

from repertory.codecs.errors import ConflictError
from repertory.runtime.stores.base import ABSENT, Batch, conflict, runs
from repertory.runtime.stores.sql_database import Database
from repertory.runtime.stores.sql_tables import Rows, appends, blobs, heads, records, references, under

_NAMES_A_QUERY = 10_000  # three such lists stay under SQLite's limit on parameters


def lookup(database: Database) -> Executable:
    """The revisions of `keys`, the heads of `streams` and which of `digests` are stored, as kinds 0 to 2."""
    kind = literal_column
    return union_all(
        select(kind("0"), records.c.key, records.c.revision).where(database.among(records.c.key, "keys")),
        select(kind("1"), heads.c.stream, heads.c.head).where(database.among(heads.c.stream, "streams")),
        select(kind("2"), blobs.c.digest, kind("1")).where(database.among(blobs.c.digest, "digests")),
    )


class Change:
    def __init__(self, database: Database, writer: Connection) -> None:
        self._database = database
        self._writer = writer
        self._revisions: dict[bytes, int] = {}
        self._heads: dict[bytes, int] = {}
        self._stored_blobs: dict[bytes, int] = {}
        self._start_writes()

    def stage(self, batches: Sequence[Batch], query: Executable) -> list[ConflictError | None]:
        """Everything but the COMMIT."""
        keys = list({key for batch in batches for key, _ in batch.expect})
        streams = list({stream for batch in batches for stream, _, _ in batch.appends})
        digests = list({bytes.fromhex(digest) for batch in batches for digest in batch.blobs})
        written = [key for batch in batches for key in batch.records]
        self._database.begin(self._writer, keys + streams + written, any(batch.erase for batch in batches))
        kinds = self._revisions, self._heads, self._stored_blobs
        for start in range(0, max(len(keys), len(streams), len(digests)), _NAMES_A_QUERY):
            part = slice(start, start + _NAMES_A_QUERY)
            names = {"keys": keys[part], "streams": streams[part], "digests": digests[part]}
            for kind, name, number in self._writer.execute(query, names).all():
                kinds[kind][name] = number
        outcomes = [self._apply(batch) for batch in batches]
        self._write()
        return outcomes

    def _start_writes(self) -> None:
        self._records: dict[bytes, bytes | None] = {}
        self._appends: list[tuple[bytes, int, bytes]] = []
        self._blobs: dict[bytes, bytes] = {}
        self._references: set[tuple[bytes, bytes]] = set()

    def _apply(self, batch: Batch) -> ConflictError | None:
        revisions, head = self._revisions, self._heads.get
        if stale := conflict(batch, lambda key: revisions.get(key, ABSENT), lambda name: head(name, 0)):
            return stale
        for prefix in batch.erase:
            self._erase(prefix)
        for stream, _, items in batch.appends:
            for end, run in runs(head(stream, 0), items):
                self._heads[stream] = end
                self._appends.append((stream, end, msgspec.msgpack.encode(run)))
        if batch.records:
            revision = 1 + (int.from_bytes(os.urandom(8)) >> 2)  # hosts share no counter
            self._records.update(batch.records)
            revisions.update({key: ABSENT if v is None else revision for key, v in batch.records.items()})
        for text, content in batch.blobs.items():
            digest = bytes.fromhex(text)
            self._references.add((batch.owner, digest))
            if digest not in self._stored_blobs:
                self._blobs[digest] = content
        return None

    def _write(self) -> None:
        if not (self._records or self._appends or self._references):
            return
        changed = self._records.items()
        rows: Rows = {
            records: [(key, value, self._revisions[key]) for key, value in changed if value is not None],
            heads: list({stream: head for stream, head, _ in self._appends}.items()),
            appends: self._appends,
            blobs: sorted(self._blobs.items()),  # in one order for all hosts, or they could deadlock
            references: sorted(self._references),
        }
        self._database.write(self._writer, rows, [key for key, value in changed if value is None])
        self._start_writes()

    def _erase(self, prefix: bytes) -> None:
        self._write()
        owned = under(references.c.owner, prefix)
        theirs = blobs.c.digest.in_(select(references.c.digest).where(owned))
        shared = select(references).where(references.c.digest == blobs.c.digest, ~owned).exists()
        self._writer.execute(blobs.delete().where(theirs, ~shared))
        for column in references.c.owner, records.c.key, heads.c.stream, appends.c.stream:
            self._writer.execute(column.table.delete().where(under(column, prefix)))
        self._stored_blobs.clear()
        for known in self._revisions, self._heads:
            for name in [name for name in known if name.startswith(prefix)]:
                del known[name]
