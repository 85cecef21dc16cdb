"""SQLite under the SQL store. It has one writer at a time, so nothing finer is locked."""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, ColumnElement, Connection, bindparam, create_engine, event
from sqlalchemy.dialects.sqlite import insert

from repertory.codecs.errors import CorruptError, StoreError, StoreFullError
from repertory.runtime.stores import sql_tables as tables
from repertory.runtime.stores.ownership import OwnerFile

_UPSERTS = {table: tables.upsert(table, insert(table)) for table in tables.WRITTEN}
_DELETE = tables.records.delete().where(tables.records.c.key == bindparam("deleted"))
_ERRORS = {
    sqlite3.SQLITE_FULL: StoreFullError,
    sqlite3.SQLITE_CORRUPT: CorruptError,
    sqlite3.SQLITE_NOTADB: CorruptError,
}


class Sqlite:
    begin_snapshot = "BEGIN"

    def __init__(self, url: URL, readonly: bool) -> None:
        if not url.database or url.database == ":memory:" or url.query:
            raise StoreError("A SQLite store needs a file and no options, as in sqlite:///data.db.")
        self._path = Path(url.database).resolve()
        self._owner: OwnerFile | None = None
        if not readonly:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):  # SQLite gives its side files the mode of this one
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        elif not self._path.exists():
            raise StoreError(f"There is no store at {self._path}.")
        self.engine = create_engine(
            URL.create("sqlite", database=str(self._path)), isolation_level="AUTOCOMMIT", hide_parameters=True
        )
        event.listen(self.engine, "connect", _sync_fully)

    def among(self, column: ColumnElement[bytes], parameter: str) -> ColumnElement[bool]:
        return column.in_(bindparam(parameter, expanding=True))

    def begin_creation(self, connection: Connection) -> None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def start_writer(self, connection: Connection) -> None:
        """A commit runs in this process, so none outlives its call."""

    def claim(self, writer: Connection, store: object) -> None:
        self._owner = self._owner or OwnerFile(f"{self._path}-owner", store)

    def begin(self, writer: Connection, names: Iterable[bytes], alone: bool) -> None:
        writer.exec_driver_sql("BEGIN IMMEDIATE")

    def write(self, writer: Connection, rows: tables.Rows, deleted: list[bytes]) -> None:
        for table, values in rows.items():
            if values:
                names = table.c.keys()
                writer.execute(_UPSERTS[table], [dict(zip(names, row, strict=True)) for row in values])
        if deleted:
            writer.execute(_DELETE, [{"deleted": key} for key in deleted])

    def contended(self, error: Any) -> bool:
        return _code(error) == sqlite3.SQLITE_BUSY

    def clear_the_way(self, connection: Connection) -> None:
        """SQLite cannot take a lock from another process."""

    def error_type(self, error: Any) -> type[StoreError]:
        return _ERRORS.get(_code(error), StoreError)

    def disown(self) -> None:
        """The owner file sees to itself."""

    def close(self) -> None:
        self.engine.dispose()
        if self._owner:
            self._owner.release()


def _sync_fully(connection: sqlite3.Connection, _: object) -> None:
    connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")


def _code(error: Any) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
