import importlib.util
import os

import pytest

from tests.cluster.cluster_kit import Office
from tests.stores.postgres import postgres, postgres_url  # noqa: F401


@pytest.fixture
def office(tmp_path):
    return Office(tmp_path)


@pytest.fixture(scope="session")
def Cluster():
    """The class. Its first instance starts a private Ray on loopback, which ends with this process."""
    if importlib.util.find_spec("ray") is None:
        refuse = pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip
        refuse("Ray is not installed: pip install 'repertory[ray]'")
    os.environ.pop("RAY_ADDRESS", None)
    from repertory.cluster import Cluster

    return Cluster
