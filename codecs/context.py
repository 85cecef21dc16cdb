"""What a model call may be shown, and the manifest that fixes what it was shown."""

from typing import Any, Literal

from repertory.codecs.messages import Message
from repertory.codecs.record import Record, Value

# An agent keeps items on shelves, each an append-only stream. `ADDED` items last for one call and
# are kept in its manifest.
CONVERSATION = "conversation"
KNOWLEDGE = "knowledge"
SUMMARY = "summary"
CARRIED = "carried"
ADDED = "added"

Category = Literal["message", "exchange", "knowledge", "summary", "request"]


class Span(Value, array_like=True):
    """Items `start` up to but not including `stop` of one shelf."""

    shelf: str
    start: int
    stop: int


class Item(Record, tag="item"):
    """What is chosen whole or not at all: one message, or an assistant message and all its results."""

    messages: tuple[Message, ...]
    category: Category = "message"
    metadata: dict[str, Any] = {}
    priority: int = 0
    required: bool = False
    origin: str = ""  # the address that first held it, if another did
    sources: tuple[Span, ...] = ()  # what a summary was made from, or where `origin` keeps the item
    before: int | None = None  # if carried: the item of its holder's own conversation that it precedes
    redact: dict[str, tuple[str, ...]] = {}  # by tool, the parameters that listings hide


class Manifest(Record, tag="manifest"):
    """The input of one model call. The request is a function of this and what it refers to."""

    call_id: str
    model: str  # tells apart an agent's models, so that a request is only ever sent to its own
    setup: str  # the digest of a sealed `Setup`, which names the wire codec
    spans: tuple[Span, ...]  # in the order sent
    digest: str  # of the body
    tokens: int  # estimated, for the whole request
    required_tokens: int = 0  # the part of `tokens` that no policy could leave out
    budget: int | None = None
    omitted: tuple[Span, ...] = ()
    added: tuple[Item, ...] = ()
    stream: bool = False
    reasoning_from: int = 0  # opaque blocks of earlier conversation items are left out
    summary_until: int | None = None  # set when the call summarises the conversation up to here


class Edit(Value):
    """A change to what an agent knows, made in order with its executions."""

    shelf: str
    items: tuple[Item, ...] = ()
    clear: bool = False  # first hide all that the shelf holds
