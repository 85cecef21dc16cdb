"""The pytest plugin. Installing Repertory makes these fixtures available."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from repertory.persistence import Persistence
from repertory.replay import replay
from repertory.system import ActorSystem

if TYPE_CHECKING:
    from repertory.testing.strict_server import StrictServer


@pytest.fixture
def actor_system(tmp_path: Path) -> Iterator[Callable[..., ActorSystem]]:
    """`actor_system(definitions, ...)` opens a system on a temporary store; a second call restarts it.

    When the test ends, every actor in the store is replayed.
    """
    folder = tmp_path / "repertory"
    with ExitStack() as running:

        def open_system(*arguments: Any, **options: Any) -> ActorSystem:
            running.close()
            return running.enter_context(ActorSystem(folder, *arguments, **options))

        yield open_system
    if folder.exists():
        with Persistence(folder) as store:
            for each in [*store.addresses(limit=None), *store.addresses("~", limit=None)]:
                replay(store, each.address)


@pytest.fixture
def strict_server() -> "Iterator[Callable[..., StrictServer]]":
    """`strict_server(script)` starts a `StrictServer`. The test fails if it has to refuse a request."""
    from repertory.testing.strict_server import StrictServer

    servers: list[StrictServer] = []
    with ExitStack() as running:

        def start(*arguments: Any) -> StrictServer:
            servers.append(running.enter_context(StrictServer(*arguments)))
            return servers[-1]

        yield start
    if faults := [fault for server in servers for fault in server.faults]:
        pytest.fail(f"a provider would have refused {len(faults)} of the requests: {faults[0]}")
