"""PostgreSQL under the SQL store, where several hosts may write at once.

A commit locks every record and stream that it names before it reads one. A row lock cannot cover what
is absent, and advisory locks run out at a few thousand, so it locks rows of a table of hash slots, in
order. An erase names whole ranges and frees blobs, so it passes alone through a gate that others share.
"""

import os
import socket
from collections.abc import Iterable
from typing import Any
from zlib import crc32

from sqlalchemy import URL, ColumnElement, Connection, any_, bindparam, create_engine, func, select, text
from sqlalchemy.dialects.postgresql import ARRAY, insert
from sqlalchemy.exc import DBAPIError

from repertory.codecs.errors import CorruptError, StoreError, StoreFullError
from repertory.runtime.stores import sql_tables as tables
from repertory.runtime.stores.ownership import owned, this_process

_SLOTS = 1 << 20
_CLIENT_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_WRITER_SETTINGS = """
    SET lock_timeout = '500ms';
    SET idle_in_transaction_session_timeout = '30s';
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SET enable_seqscan = off; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""  # without enable_seqscan, a plan that was prepared while the tables were small would go on scanning them

# An advisory lock is named by the store, which is the id of one of its tables, and a number.
_STORE = "'repertory_version'::regclass::oid"
_GATE, _CLAIM = 0, 1
_HOLDERS = f"""
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND classid = {_STORE} AND objid = :lock
      AND datname = current_database() AND pid <> pg_backend_pid()
"""
_TAKE = text(f"SELECT pg_advisory_lock({_STORE}::int, :lock)")
_NAME_HOLDER = text(f"SELECT application_name {_HOLDERS}")
_END_HOLDER = text(f"SELECT pg_terminate_backend(pid) {_HOLDERS}")
_END_STALLED = text(
    f"SELECT pg_terminate_backend(pid) {_HOLDERS} "
    "AND wait_event_type = 'Client' AND state_change < clock_timestamp() - interval '2s'"
)
_ERRORS = {"53100": StoreFullError, "XX001": CorruptError, "XX002": CorruptError}
_LOCK_TIMEOUT, _DEADLOCK = "55P03", "40P01"


def _write_statement() -> Any:
    """All the writes of a group in one statement, with an array for each column."""
    key = tables.records.c.key
    statement = tables.records.delete().where(key == any_(bindparam("deleted", type_=ARRAY(key.type))))
    for table in tables.WRITTEN:
        columns = [func.unnest(bindparam(f"{table.name}_{c.name}", type_=ARRAY(c.type))) for c in table.c]
        rows = insert(table).from_select(table.c.keys(), select(*columns))
        statement = statement.add_cte(tables.upsert(table, rows).cte())
    return statement


_WRITE = _write_statement()


class Postgres:
    begin_snapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: URL) -> None:
        options = {**_CLIENT_DEFAULTS, "application_name": f"repertory, {this_process()}", **url.query}
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query=options),
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            use_native_hstore=False,
        )
        self._writer_lock = 2 + (int.from_bytes(os.urandom(4)) >> 2)
        self._writer: Any = None  # the driver's connection

    def among(self, column: ColumnElement[bytes], parameter: str) -> ColumnElement[bool]:
        return column == any_(bindparam(parameter, type_=ARRAY(column.type)))

    def begin_creation(self, connection: Connection) -> None:
        connection.exec_driver_sql(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('repertory')); "
            "CREATE UNLOGGED TABLE IF NOT EXISTS repertory_locks (slot integer PRIMARY KEY)"
        )

    def start_writer(self, connection: Connection) -> None:
        # The server may not know that the last connection broke, and its COMMIT may still be on the way.
        self._writer = connection.connection.driver_connection
        connection.exec_driver_sql(_WRITER_SETTINGS)
        connection.execute(_END_HOLDER, {"lock": self._writer_lock})
        connection.execute(_TAKE, {"lock": self._writer_lock})

    def claim(self, writer: Connection, store: object) -> None:
        try:
            writer.execute(_TAKE, {"lock": _CLAIM})  # the short wait lets the server notice a dead owner
        except DBAPIError as error:
            if not self.contended(error.orig):
                raise
            raise owned(store, writer.scalar(_NAME_HOLDER, {"lock": _CLAIM}) or "") from None

    def begin(self, writer: Connection, names: Iterable[bytes], alone: bool) -> None:
        # Only numbers go into this text. Without parameters its three statements make one round trip.
        slots = ",".join(map(str, sorted({crc32(name) % _SLOTS for name in names})))
        writer.exec_driver_sql(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SELECT pg_advisory_xact_lock{'' if alone else '_shared'}({_STORE}::int, {_GATE}); "
            f"INSERT INTO repertory_locks SELECT unnest('{{{slots}}}'::int[]) "
            "ON CONFLICT (slot) DO UPDATE SET slot = 0 WHERE false"  # locks the row and leaves it as it is
        )

    def write(self, writer: Connection, rows: tables.Rows, deleted: list[bytes]) -> None:
        arrays = {
            f"{table.name}_{column.name}": [row[position] for row in values]
            for table, values in rows.items()
            for position, column in enumerate(table.c)
        }
        writer.execute(_WRITE, {"deleted": deleted, **arrays})

    def contended(self, error: Any) -> bool:
        return getattr(error, "sqlstate", None) in (_LOCK_TIMEOUT, _DEADLOCK)

    def clear_the_way(self, connection: Connection) -> None:
        """The server's own timeouts miss a client that froze in the middle of sending or receiving."""
        connection.execute(_END_STALLED, {"lock": _GATE})

    def error_type(self, error: Any) -> type[StoreError]:
        return _ERRORS.get(getattr(error, "sqlstate", ""), StoreError)

    def disown(self) -> None:
        if self._writer and not self._writer.closed:
            with socket.socket() as blank:
                os.dup2(blank.fileno(), self._writer.fileno(), inheritable=False)

    def close(self) -> None:
        self.engine.dispose()
