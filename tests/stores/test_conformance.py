import pytest

from repertory.runtime.stores import MemoryStore, open_store
from repertory.runtime.stores.lmdb import LmdbStore
from repertory.runtime.stores.sql import SqlStore
from repertory.testing.conformance import StoreConformance


class TestMemory(StoreConformance):
    @pytest.fixture
    def connect(self):
        store = MemoryStore()
        return lambda: open_store(store)


class TestLmdb(StoreConformance):
    @pytest.fixture
    def connect(self, tmp_path):
        return lambda: LmdbStore(tmp_path / "store")


class TestSqlite(StoreConformance):
    @pytest.fixture
    def connect(self, tmp_path):
        return lambda: SqlStore(f"sqlite:///{tmp_path}/store.db")


class TestPostgres(StoreConformance):
    @pytest.fixture
    def connect(self, postgres_url):
        return lambda: SqlStore(postgres_url)
