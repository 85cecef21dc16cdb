import desk
import pytest

from tests.stores.postgres import postgres  # noqa: F401


@pytest.fixture
def new_store(request, tmp_path_factory):
    """Gives where a new store of a back end would be."""

    def place(back_end):
        if back_end == "postgres":
            return request.getfixturevalue("postgres").new_url()
        folder = tmp_path_factory.mktemp(back_end)
        return f"sqlite:///{folder}/store.db" if back_end == "sqlite" else str(folder / "store")

    return place


@pytest.fixture
def store(request, new_store):
    """LMDB, unless a test is marked `on_postgres_too`."""
    desk.refunds.clear()
    return new_store(getattr(request, "param", "lmdb"))
