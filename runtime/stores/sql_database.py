"""What the SQL store asks of a database, beyond the SQL that all of them share."""

from collections.abc import Iterable
from typing import Any, Protocol

from sqlalchemy import ColumnElement, Connection, Engine

from repertory.codecs.errors import StoreError
from repertory.runtime.stores.sql_tables import Rows


class Database(Protocol):
    """The engine is in autocommit, so a read is one round trip and transactions are begun by hand."""

    engine: Engine
    begin_snapshot: str

    def among(self, column: ColumnElement[bytes], parameter: str) -> ColumnElement[bool]:
        """The column is in the list that is bound to `parameter`."""

    def begin_creation(self, connection: Connection) -> None:
        """Begin a transaction that shuts out others who would create the tables."""

    def start_writer(self, connection: Connection) -> None:
        """Set up the store's one writing connection, and return only once its last one has ended."""

    def claim(self, writer: Connection, store: object) -> None:
        """Take the claim unless it is held already. Called again for each new writing connection."""

    def begin(self, writer: Connection, names: Iterable[bytes], alone: bool) -> None:
        """Begin a transaction that shuts out others with one of these names, or all others if `alone`."""

    def write(self, writer: Connection, rows: Rows, deleted: list[bytes]) -> None:
        """Upsert the rows, and delete the records with those keys."""

    def contended(self, error: Any) -> bool:
        """Whether the driver's error only says that another writer was in the way."""

    def clear_the_way(self, connection: Connection) -> None:
        """After contention, remove writers that have stalled."""

    def error_type(self, error: Any) -> type[StoreError]: ...

    def disown(self) -> None:
        """In a forked child, let go of whatever would keep the parent's claim alive."""

    def close(self) -> None: ...
