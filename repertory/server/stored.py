"""A `Host` that only reads a store, so that the inspector can run beside the store's owner."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from repertory.codecs.commands import Submit
from repertory.codecs.errors import ForbiddenError
from repertory.codecs.record import Record
from repertory.persistence import Persistence
from repertory.result import Definitions
from repertory.runtime.feeds import OVERFLOW, Feed
from repertory.runtime.future import Future

T = TypeVar("T")

_POLL_SECONDS = 0.5
_NO_ACTORS = "this server only reads a store; use `detail` and `execution` to see how things stand"


class StoredHost:
    """Used on one event loop."""

    def __init__(self, persistence: Persistence) -> None:
        self.definitions: Definitions = {}
        self._persistence = persistence

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        raise ForbiddenError(_NO_ACTORS)

    def _submit(self, address: str, message: Any) -> Submit:
        raise ForbiddenError(_NO_ACTORS)

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def read() -> None:
            try:
                future.set(getattr(self._persistence, name)(*arguments))
            except Exception as error:
                future.fail(error)

        asyncio.get_running_loop().run_in_executor(None, read)
        return future

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        """A reader that is told it has missed something catches up from the journal."""

        async def poll() -> None:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                feed.push(OVERFLOW)

        polling = asyncio.create_task(poll())

        def stop() -> None:
            polling.cancel()

        return stop
