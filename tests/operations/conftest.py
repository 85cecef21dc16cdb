import desk
import pytest


@pytest.fixture
def store(tmp_path):
    desk.refunds.clear()
    return str(tmp_path / "store")
