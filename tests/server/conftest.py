import pytest
from http_kit import TOKEN, Curl, Shop, running

from repertory import ActorSystem
from repertory.server import create_app


@pytest.fixture(scope="module")
def _shop():
    return Shop()


@pytest.fixture
def shop(_shop):
    _shop.go.clear()
    _shop.holding.clear()
    yield _shop
    _shop.go.set()


@pytest.fixture(scope="module")
def system(_shop, tmp_path_factory):
    with ActorSystem(tmp_path_factory.mktemp("store"), _shop.definitions, grace=0) as system:
        yield system


@pytest.fixture(scope="module")
def url(system):
    with running(create_app(system, token=TOKEN)) as url:
        yield url


@pytest.fixture
def curl(url):
    return Curl(url)


@pytest.fixture
def name(request):
    """An id that no other test of the module uses."""
    return request.node.name.replace("[", "-").replace("]", "")
