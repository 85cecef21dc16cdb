"""What a provider's wire format must do."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from repertory.codecs.errors import ModelError
from repertory.codecs.messages import Message, Reply, Setup

OnDelta = Callable[[Literal["text", "reasoning"], str], None]
Frame = Callable[[list[bytes]], bytes]


class ReplyStream(Protocol):
    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of the response, split anywhere."""

    def finish(self) -> Reply:
        """The whole reply; a `MalformedReplyError` if the stream just stopped."""


class Wire(Protocol):
    """Rendering is a pure function of its arguments: stored requests are rebuilt with it."""

    name: str

    def fragment(self, messages: Sequence[Message], provider: str) -> bytes:
        """One message, or an assistant message and all its results, as comma-joined array elements.

        Never empty, and valid next to any other fragment. Callers cache it.
        """

    def frame(self, setup: Setup, stream: bool) -> Frame:
        """Encode all but the messages once, and return the function that makes a body of fragments."""

    def reply(self, body: bytes, provider: str) -> Reply: ...

    def stream(self, provider: str, on_delta: OnDelta) -> ReplyStream: ...

    def error(self, status: int, body: bytes) -> ModelError: ...
