"""What a `Ref` needs of whatever runs its actor: this process, a server or a cluster."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from repertory.codecs.commands import Submit
from repertory.codecs.record import Record
from repertory.result import Definitions
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future

T = TypeVar("T")


class Host(Protocol):
    """Every method is thread-safe and returns at once. One thread's calls arrive in order."""

    definitions: Definitions

    def _send(
        self, address: str, command: Record, follow: bool, convert: Callable[[Any], T] | None
    ) -> Future[T]:
        """With `follow`, the answer is the execution's `Outcome`; otherwise it comes with the commit."""

    def _query(self, name: str, *arguments: Any) -> Future[Any]:
        """Call a method of `Persistence`."""

    def _listen(self, address: str, feed: Feed) -> Callable[[], None]:
        """Push all that happens at the address from now on, until the returned function is called."""

    def _submit(self, address: str, message: Any) -> Submit:
        """A caller's message as a `Submit`."""
