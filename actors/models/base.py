"""The protocol that admits a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from repertory.codecs.messages import Message, Reply, Setup
from repertory.codecs.wire.base import OnDelta

if TYPE_CHECKING:
    from repertory.runtime.http import Http


@dataclass(slots=True)
class ModelRequest:
    """One attempt at a model call."""

    body: bytes  # JSON in the model's wire format, exactly as its manifest fixes it
    setup: Setup
    on_delta: OnDelta | None  # set when the reply should be streamed
    http: "Http"  # the system's connection pool
    _messages: Callable[[], list[Message]]

    @property
    def messages(self) -> list[Message]:
        """The messages of `body`, in neutral form."""
        return self._messages()


class Model:
    """Subclass this and write `complete`. The agent does all retrying."""

    wire = "chat"
    provider = "custom"  # only a model of the same provider gets this one's opaque blocks
    options: Mapping[str, Any] = {}  # stored with each request, for the wire codec; never a secret
    counts_output = True  # the provider counts `max_output_tokens` against the context window

    def __init__(
        self, name: str, *, settings: Mapping[str, Any] | None = None, max_concurrency: int | None = None
    ) -> None:
        self.name = name
        self.settings = dict(settings or {})
        self.max_concurrency = max_concurrency

    @property
    def identity(self) -> object:
        """Models with an equal one share their `max_concurrency` and a provider's Retry-After."""
        return self

    async def complete(self, request: ModelRequest) -> Reply:
        """Make one attempt. Raise a `ModelError` of the kind that says whether another may help."""
        raise NotImplementedError
