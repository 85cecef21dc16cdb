"""The default store: one LMDB file in a folder, synced on every commit."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

import lmdb

from repertory.codecs.errors import ConflictError, StoreError
from repertory.runtime.stores import lmdb_files
from repertory.runtime.stores.base import Batch, Row, refuse_unfinished_copy
from repertory.runtime.stores.lmdb_tree import Change, Damage, View
from repertory.runtime.stores.ownership import OwnerFile

T = TypeVar("T")

_CACHED_HEADS = 20_000
_COMMITS_BETWEEN_READER_CHECKS = 128
_FAILURES = (lmdb.Error, OSError, Damage)


class LmdbStore:
    local = claim_ends_with_process = True

    def __init__(self, path: str | os.PathLike[str], readonly: bool = False) -> None:
        self.path = Path(path).absolute()
        self._readonly = readonly
        self._files = lmdb_files.acquire(self.path, create=not readonly)
        self._closed = False
        self._owner: OwnerFile | None = None
        self._writing = threading.Lock()
        self._revisions = count(1 + int.from_bytes(os.urandom(7)))
        self._heads: dict[bytes, int] = {}
        self._heads_hold_for = 0  # a transaction id; any other means a failure or another writer since

    def __repr__(self) -> str:
        return f"LmdbStore({str(self.path)!r})"

    def claim(self) -> None:
        refuse_unfinished_copy(self)
        try:
            self._check(write=True)
            self._owner = OwnerFile(str(self.path / "owner"), self)
            # An owner killed at the end of a commit leaves it on disk but not announced to readers.
            # LMDB announces it when the write lock is next taken, which must be before we read.
            self._files.environment.begin(write=True).abort()
        except _FAILURES as error:
            raise self._translate(error) from error

    def commit(
        self, batches: Sequence[Batch], staged: Callable[[], object] | None = None
    ) -> list[ConflictError | None]:
        """`staged` is called when only the write to disk is left, unless the commit fails before that.

        Until then every LMDB call gives up the GIL, and a busy thread beside this one keeps taking it.
        Both finish sooner if that thread waits for `staged`.
        """
        try:
            self._check(write=True)
            with self._writing:
                return self._commit(batches, staged)
        except _FAILURES as error:
            raise self._translate(error) from error

    def get(self, key: bytes) -> Row | None:
        return self._read(lambda view: view.get(key))

    def scan(self, prefix: bytes, start: bytes = b"", limit: int = 1000) -> list[Row]:
        return self._read(lambda view: list(islice(view.scan(prefix, start), limit)))

    def head(self, stream: bytes) -> int:
        return self._read(lambda view: view.head(stream))

    def read(self, stream: bytes, start: int = 0, stop: int | None = None) -> list[bytes]:
        return self._read(lambda view: view.read(stream, start, stop))

    def blob(self, digest: str) -> bytes | None:
        return self._read(lambda view: view.blob(bytes.fromhex(digest)))

    def dump(self) -> Generator[Batch, None, None]:
        """The one long read. Freed pages are not reused until it ends."""
        try:
            self._check()
            transaction = self._files.environment.begin(buffers=True)
            try:
                for batch in View(transaction).dump():
                    yield batch
                    self._check()
            finally:
                if not self._files.inherited:  # the reader slot is the parent's
                    transaction.abort()
        except _FAILURES as error:
            raise self._translate(error) from error

    def close(self) -> None:
        if self._files.inherited:
            return
        with self._writing:
            if not self._closed:
                self._closed = True
                self._files.release()
                if self._owner:
                    self._owner.release()

    def _check(self, write: bool = False) -> None:
        if self._closed:
            raise StoreError(f"{self!r} is closed.")
        if write and self._readonly:
            raise StoreError(f"{self!r} is open read-only.")
        self._files.check()

    def _read(self, query: Callable[[View], T]) -> T:
        try:
            self._check()
            with self._files.environment.begin(buffers=True) as transaction:
                return query(View(transaction))
        except _FAILURES as error:
            raise self._translate(error) from error

    def _commit(
        self, batches: Sequence[Batch], staged: Callable[[], object] | None
    ) -> list[ConflictError | None]:
        environment = self._files.environment
        with environment.begin(write=True, buffers=True) as transaction:
            number = transaction.id()
            if number != self._heads_hold_for or len(self._heads) > _CACHED_HEADS:
                self._heads.clear()
            self._heads_hold_for = 0
            if number % _COMMITS_BETWEEN_READER_CHECKS == 0:
                environment.reader_check()  # a killed reader's slot would keep freed pages from reuse
            change = Change(transaction, self._heads)
            outcomes = [change.apply(batch, next(self._revisions)) for batch in batches]
            change.count_references()
            if staged:
                staged()
        # A transaction that changed nothing leaves its id to the next, which may be another writer's.
        self._heads_hold_for = number + 1 if change.wrote else 0
        self._files.keep_margin()
        return outcomes

    def _translate(self, error: Exception) -> StoreError:
        if isinstance(error, Damage):
            return lmdb_files.damaged(self._files.data, error)
        return lmdb_files.translate(error, self._files.data)
