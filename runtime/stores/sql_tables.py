"""The tables of a SQL store. Binary columns compare byte by byte in both databases."""

from typing import Any

from sqlalchemy import BigInteger, Column, ColumnElement, Integer, LargeBinary, MetaData, Table

VERSION = 1
schema = MetaData()

version = Table("repertory_version", schema, Column("version", Integer, nullable=False))
records = Table(
    "repertory_records",
    schema,
    Column("key", LargeBinary, primary_key=True),
    Column("value", LargeBinary, nullable=False),
    Column("revision", BigInteger, nullable=False),
)
heads = Table(
    "repertory_heads",
    schema,
    Column("stream", LargeBinary, primary_key=True),
    Column("head", BigInteger, nullable=False),
)
appends = Table(
    "repertory_appends",
    schema,
    Column("stream", LargeBinary, primary_key=True),
    Column("head", BigInteger, primary_key=True),  # after this append
    Column("items", LargeBinary, nullable=False),  # a msgpack list
)
blobs = Table(
    "repertory_blobs",
    schema,
    Column("digest", LargeBinary, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)
references = Table(
    "repertory_references",
    schema,
    Column("owner", LargeBinary, primary_key=True),
    Column("digest", LargeBinary, primary_key=True, index=True),
)

WRITTEN = (records, heads, appends, blobs, references)
Rows = dict[Table, list[tuple[Any, ...]]]


def past(prefix: bytes) -> bytes:
    """A bound above every name under `prefix`, since no name is this long, and below every later one."""
    return prefix + b"\xff" * 512


def under(column: ColumnElement[bytes], prefix: bytes) -> ColumnElement[bool]:
    return column.between(prefix, past(prefix))


def upsert(table: Table, insert: Any) -> Any:
    """Records and heads are replaced, blobs and references are kept, and appends never collide."""
    if table in (records, heads):
        changed = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
        return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)
    return insert if table is appends else insert.on_conflict_do_nothing()
