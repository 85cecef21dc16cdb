"""Stores: the protocol and its implementations."""

import os
import re

from repertory.codecs.errors import InputError, StoreError
from repertory.runtime.stores.base import ABSENT, Batch, Row, Store, refuse_unfinished_copy
from repertory.runtime.stores.lmdb import LmdbStore
from repertory.runtime.stores.memory import MemoryStore

__all__ = ["ABSENT", "Batch", "LmdbStore", "MemoryStore", "Row", "Store", "open_store"]


def open_store(where: str | os.PathLike[str] | Store, *, readonly: bool = False) -> Store:
    """A folder opens as LMDB and a URL as SQL; a `Store` is returned as it is. This blocks."""
    if not isinstance(where, str | os.PathLike):
        if not hasattr(where, "commit"):
            raise InputError(f"a store is a folder, a SQL URL or a Store, not {type(where).__name__}")
        return where
    store = _open_sql(where, readonly) if _is_url(where) else LmdbStore(where, readonly)
    try:
        refuse_unfinished_copy(store)
    except BaseException:
        store.close()
        raise
    return store


def _is_url(where: str | os.PathLike[str]) -> bool:
    if isinstance(where, str) and "://" in where:
        return True
    if re.match(r"(postgres(ql)?|sqlite)(\+\w+)?:/", os.fspath(where)):  # not quoted: it may hold a password
        raise StoreError("A store's URL is a string, not a Path, and has // after its scheme.")
    return False


def _open_sql(url: str | os.PathLike[str], readonly: bool) -> Store:
    try:
        from repertory.runtime.stores.sql import SqlStore

        return SqlStore(os.fspath(url), readonly)
    except ImportError as error:
        raise StoreError("A SQL store needs `pip install 'repertory[sql]'`.") from error
