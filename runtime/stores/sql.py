"""A store in PostgreSQL or SQLite, chosen by URL."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from sqlalchemy import URL, Connection, Executable, Select, bindparam, func, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from repertory.codecs.errors import ConflictError, CorruptError, FormatError, StoreError
from repertory.runtime.stores import sql_tables as tables
from repertory.runtime.stores.base import Batch, Row, refuse_unfinished_copy
from repertory.runtime.stores.ownership import abandon, forked, owned, this_process
from repertory.runtime.stores.sql_change import Change, lookup
from repertory.runtime.stores.sql_database import Database
from repertory.runtime.stores.sql_postgres import Postgres
from repertory.runtime.stores.sql_sqlite import Sqlite
from repertory.runtime.stores.sql_tables import appends, blobs, heads, records, references

T = TypeVar("T")

_PATIENCE = 45.0  # seconds to go on trying while other writers are in the way
_ROWS_A_FETCH = 16  # few, because one may be many megabytes
_NO_END = 1 << 62

_GET = select(records).where(records.c.key == bindparam("key"))
_SCAN = (
    select(records)
    .where(records.c.key.between(bindparam("low"), bindparam("high")))
    .order_by(records.c.key)
    .limit(bindparam("limit"))
)
_HEAD = select(heads.c.head).where(heads.c.stream == bindparam("stream"))
_BLOB = select(blobs.c.content).where(blobs.c.digest == bindparam("digest"))
_IN_STREAM = appends.c.stream == bindparam("stream")
_LAST_NEEDED = (
    select(func.min(appends.c.head)).where(_IN_STREAM, appends.c.head >= bindparam("stop")).correlate(None)
)
_READ = (
    select(appends.c.head, appends.c["items"])
    .where(_IN_STREAM, appends.c.head > bindparam("start"))
    .where(appends.c.head <= func.coalesce(_LAST_NEEDED.scalar_subquery(), _NO_END))
    .order_by(appends.c.head)
)


class SqlStore:
    local = False

    def __init__(self, url: str, readonly: bool = False) -> None:
        parsed = _parse(url)
        self._name = parsed.set(query={}).render_as_string(hide_password=True)
        self._readonly = readonly
        self.claim_ends_with_process = _is_sqlite(parsed)
        self._closed = self._inherited = self._claimed = False
        self._writing = threading.Lock()
        self._writer: Connection | None = None
        self._writer_has_claim = False
        self._in_doubt = False  # a COMMIT got no answer, and the server may yet carry it out
        try:
            self._database: Database = Sqlite(parsed, readonly) if _is_sqlite(parsed) else Postgres(parsed)
        except (OSError, ArgumentError) as error:
            raise StoreError(f"{self!r} could not be opened: {error}") from error
        self._lookup = lookup(self._database)
        self._reads = {read: _compile(read, self._database) for read in (_GET, _SCAN, _HEAD, _BLOB, _READ)}
        _stores.add(self)
        try:
            with self._errors():
                self._retry(self._prepare_tables)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"SqlStore({self._name!r})"

    def claim(self) -> None:
        refuse_unfinished_copy(self)
        with self._errors(write=True), self._writing:
            if self._claimed:
                raise owned(self, this_process())
            self._retry(lambda: self._with_writer(self._hold_claim))
            self._claimed = True

    def commit(self, batches: Sequence[Batch]) -> list[ConflictError | None]:
        def stage(writer: Connection) -> list[ConflictError | None]:
            if self._claimed:
                self._hold_claim(writer)
            return Change(self._database, writer).stage(batches, self._lookup)

        with self._errors(write=True), self._writing:
            outcomes = self._retry(lambda: self._with_writer(stage))
            try:
                self._with_writer(lambda writer: writer.exec_driver_sql("COMMIT"))
            except BaseException:
                self._in_doubt = True
                self._drop_writer()
                raise
            return outcomes

    def get(self, key: bytes) -> Row | None:
        rows = self._query(_GET, key=key)
        return Row(*rows[0]) if rows else None

    def scan(self, prefix: bytes, start: bytes = b"", limit: int = 1000) -> list[Row]:
        rows = self._query(_SCAN, low=max(prefix, start), high=tables.past(prefix), limit=limit)
        return [Row(*row) for row in rows]

    def head(self, stream: bytes) -> int:
        rows = self._query(_HEAD, stream=stream)
        return rows[0][0] if rows else 0

    def read(self, stream: bytes, start: int = 0, stop: int | None = None) -> list[bytes]:
        stop = _NO_END if stop is None else min(stop, _NO_END)
        found: list[bytes] = []
        for head, packed in self._query(_READ, stream=stream, start=start, stop=stop):
            items = self._unpack(stream, packed)
            skip = start + len(found) - (head - len(items))
            if skip < 0:
                raise CorruptError(f"In {self!r}, the stream {stream!r} lacks item {start + len(found)}.")
            found += items[skip:]
        return found[: max(0, stop - start)]

    def blob(self, digest: str) -> bytes | None:
        rows = self._query(_BLOB, digest=bytes.fromhex(digest))
        return rows[0][0] if rows else None

    def dump(self) -> Generator[Batch, None, None]:
        batches = self._dump()
        try:
            for batch in batches:
                yield batch
                self._check()
        finally:
            if self._inherited:  # the transaction is the parent's
                abandon(batches)
            else:
                batches.close()

    def close(self) -> None:
        if self._inherited:
            return
        with self._writing:
            self._closed = True
            self._drop_writer()
            self._database.close()
            _stores.discard(self)

    def _dump(self) -> Generator[Batch, None, None]:
        self.head(b"")  # settles a commit in doubt, and replaces connections that have broken
        with self._errors(), self._database.engine.connect() as connection:
            connection.exec_driver_sql(self._database.begin_snapshot)
            for key, value, _ in _stream(connection, select(records)):
                yield Batch(records={key: value})
            for stream, head, packed in _stream(connection, select(appends).order_by(*appends.primary_key)):
                items = self._unpack(stream, packed)
                yield Batch(appends=[(stream, head - len(items), items)])
            loaded, content = None, None
            for owner, digest in _stream(connection, select(references).order_by(references.c.digest)):
                if digest != loaded:
                    loaded, content = digest, connection.scalar(_BLOB, {"digest": digest})
                if content is None:
                    raise CorruptError(f"In {self!r}, the blob {digest.hex()} is missing.")
                yield Batch(owner=owner, blobs={digest.hex(): content})

    def _prepare_tables(self) -> None:
        with self._database.engine.connect() as connection:
            if not inspect(connection).has_table(tables.version.name):
                if self._readonly:
                    raise StoreError(f"There is no store in {self._name}.")
                self._database.begin_creation(connection)
                tables.schema.create_all(connection)
                if connection.scalar(select(tables.version)) is None:  # or another host was quicker
                    connection.execute(tables.version.insert().values(version=tables.VERSION))
                connection.exec_driver_sql("COMMIT")
            found = connection.scalar(select(tables.version))
        if found != tables.VERSION:
            raise FormatError(f"{self!r} has tables of version {found}; this release reads {tables.VERSION}.")

    def _query(self, statement: Select[Any], **parameters: Any) -> Sequence[Any]:
        fetch = partial(self._reads[statement], parameters)
        with self._errors():
            if self._in_doubt:
                with self._writing:  # starting a new writer ends the old one
                    self._retry(lambda: self._with_writer(lambda _: None))
            return self._retry(fetch)

    def _retry(self, action: Callable[[], T]) -> T:
        """For what is safe to repeat: try again after contention, and after a connection broke."""
        deadline, reconnections = time.monotonic() + _PATIENCE, 2
        while True:
            try:
                return action()
            except DBAPIError as error:
                if error.connection_invalidated and reconnections:
                    reconnections -= 1
                elif self._database.contended(error.orig) and time.monotonic() < deadline:
                    # This may be forbidden, if the other writer has another role.
                    with suppress(DBAPIError), self._database.engine.connect() as connection:
                        self._database.clear_the_way(connection)
                else:
                    raise

    def _with_writer(self, action: Callable[[Connection], T]) -> T:
        if self._writer is None:
            self._start_writer()
        assert self._writer is not None
        try:
            return action(self._writer)
        except BaseException:
            if not _rolled_back(self._writer):
                self._drop_writer()
            raise

    def _start_writer(self) -> None:
        self._check()
        self._writer = self._database.engine.connect()
        try:
            self._database.start_writer(self._writer)
        except BaseException:
            self._drop_writer()
            raise
        self._in_doubt = False

    def _drop_writer(self) -> None:
        if self._writer is not None:
            self._writer.invalidate()  # it holds locks, so it must not go back to the pool
            self._writer.close()
        self._writer, self._writer_has_claim = None, False

    def _hold_claim(self, writer: Connection) -> None:
        if not self._writer_has_claim:
            self._database.claim(writer, self)
            self._writer_has_claim = True

    def _unpack(self, stream: bytes, packed: bytes) -> list[bytes]:
        try:
            return msgspec.msgpack.decode(packed, type=list[bytes])
        except msgspec.DecodeError as error:
            raise CorruptError(f"In {self!r}, the stream {stream!r} is damaged: {error}") from error

    def _check(self, write: bool = False) -> None:
        if self._inherited:
            raise forked(self._name)
        if self._closed:
            raise StoreError(f"{self!r} is closed.")
        if write and self._readonly:
            raise StoreError(f"{self!r} is open read-only.")

    @contextmanager
    def _errors(self, write: bool = False) -> Iterator[None]:
        self._check(write)
        try:
            yield
        except SQLAlchemyError as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            reason = str(cause).partition("\n")[0]  # later lines may quote stored data
            raise self._database.error_type(cause)(f"{self!r} could not be used: {reason}") from None


def _compile(statement: Select[Any], database: Database) -> Callable[[dict[str, Any]], Sequence[Any]]:
    """A read on the driver's own cursor, which takes half the CPU that `Connection.execute` does."""
    engine, dialect = database.engine, database.engine.dialect
    compiled, driver_error = statement.compile(engine), dialect.loaded_dbapi.Error
    constants = {name: bound.value for bound, name in compiled.bind_names.items()}

    def fetch(parameters: dict[str, Any]) -> Sequence[Any]:
        values: Any = constants | parameters
        if compiled.positiontup is not None:
            values = [values[name] for name in compiled.positiontup]
        with engine.connect() as connection:
            driver: Any = connection.connection.driver_connection
            try:
                rows: Sequence[Any] = driver.execute(compiled.string, values).fetchall()
            except driver_error as error:
                if broken := dialect.is_disconnect(error, driver, None):
                    connection.invalidate()
                    engine.dispose()  # the other idle connections are as likely to be broken
                raise DBAPIError(None, None, error, connection_invalidated=broken) from None
        return rows

    return fetch


def _parse(text: str) -> URL:
    """No error here quotes the URL, since a password may be anywhere in one that is malformed."""
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise StoreError("The store's URL is malformed.") from None
    if _is_sqlite(url):
        return url
    if url.drivername not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise StoreError(f"A store's URL starts with postgresql:// or sqlite://, not {url.drivername}://.")
    if url.password is not None and text.count("@") > 1 + (url.username or "").count("@"):
        raise StoreError("The store's URL has an @ in or after its password. Write that one as %40.")
    return url


def _is_sqlite(url: URL) -> bool:
    return url.drivername in ("sqlite", "sqlite+pysqlite")


def _rolled_back(writer: Connection) -> bool:
    if writer.invalidated:
        return False
    try:
        writer.rollback()
    except SQLAlchemyError:
        return False
    return True


def _stream(connection: Connection, query: Executable) -> Iterator[Any]:
    with connection.execute(query, execution_options={"yield_per": _ROWS_A_FETCH}) as rows:
        yield from rows


_stores: weakref.WeakSet[SqlStore] = weakref.WeakSet()


def _disown_in_child() -> None:
    for store in _stores:
        store._inherited = True
        store._database.disown()
        abandon(store)


os.register_at_fork(after_in_child=_disown_in_child)
