"""What queries return."""

from typing import Any

import msgspec

from repertory.codecs.commands import Outcome, Pending
from repertory.codecs.context import Manifest, Span
from repertory.codecs.errors import Failure
from repertory.codecs.messages import Call, Message, Setup, Usage


class AddressInfo(msgspec.Struct, frozen=True):
    address: str
    kind: str
    status: str
    """That of the current execution; with none, `idle`, `closed` or `purging`."""
    reason: str
    updated: float
    """The last activity, to within a second."""
    due: float | None = None
    """Its next timer."""
    pending: bool = False
    held: bool = False
    failed: bool = False
    """Its last execution failed, and can be retried."""


class Waiting(msgspec.Struct, frozen=True):
    """A call that waits for a person. It is answered at `address`, though it may be a child's."""

    address: str
    execution_id: str
    since: float
    """The last activity at the address."""
    call: Pending


class AddressDetail(msgspec.Struct, frozen=True):
    info: AddressInfo
    root: str
    """For a child, the host's address that it descends from."""
    head: int
    current: Outcome | None
    queued: list[str]
    scheduled: dict[str, float]
    outbox: dict[str, int]
    """Mail that has yet to be delivered, by receiver."""
    closed: bool
    state: dict[str, Any]
    """What its kind keeps, such as a workflow's current state and data."""


class ExecutionInfo(msgspec.Struct, frozen=True):
    position: int
    accepted: float
    ended: float | None
    input: Any
    key: str | None
    parent: str
    outcome: Outcome


class ChildInfo(msgspec.Struct, frozen=True):
    position: int
    at: float
    request: str
    """For an agent, the id of the call that delegated."""
    address: str
    execution_id: str
    outcome: Outcome | None
    """None until the child has taken the request."""


class JournalEntry(msgspec.Struct, frozen=True):
    position: int
    at: float
    fact: Any

    @property
    def type(self) -> str:
        tag: str = self.fact.__struct_config__.tag
        return tag


class TranscriptMessage(msgspec.Struct, frozen=True):
    position: int
    """Shared by an assistant message and the results of its calls."""
    message: Message

    @property
    def role(self) -> str:
        return self.message.role

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def calls(self) -> list[Call]:
        return self.message.calls

    @property
    def incomplete(self) -> bool:
        return self.message.incomplete


class ModelCall(msgspec.Struct, frozen=True):
    position: int
    at: float
    manifest: Manifest
    setup: Setup
    request: bytes
    """The JSON body, rebuilt from the store."""
    exact: bool
    """False if this release renders the same input to other bytes than were sent."""


class ModelCallInfo(msgspec.Struct, frozen=True):
    position: int
    at: float
    call_id: str
    model: str
    tokens: int
    """Estimated, as is `budget`. `usage` has the provider's count."""
    budget: int | None
    sent: int
    omitted: int
    summarises: bool
    seconds: float | None = None
    """Until the reply or the last failure, retries included."""
    usage: Usage | None = None
    failure: Failure | None = None


class ContextItem(msgspec.Struct, frozen=True):
    shelf: str
    position: int
    category: str
    tokens: int
    text: str
    """One line or more for each message, after its role."""
    new: bool = False
    """The call before did not send it."""


class Change(msgspec.Struct, frozen=True):
    """How a model call differs from the one before."""

    previous: int
    added: list[Span]
    dropped: list[Span]
    setup: list[str]
    """The fields of `Setup` that changed."""
    tokens: int


class ModelCallDetail(msgspec.Struct, frozen=True):
    info: ModelCallInfo
    setup: Setup
    setup_tokens: int
    sent: list[ContextItem]
    omitted: list[ContextItem]
    """The newest of what was left out. `info.omitted` counts all of it."""
    change: Change | None
    reply: str
    exact: bool
