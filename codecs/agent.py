"""The facts that only an agent records. A `Manifest` is one too."""

from repertory.codecs.context import Item
from repertory.codecs.errors import Failure
from repertory.codecs.messages import Message, Usage
from repertory.codecs.record import Record


class InputEntered(Record, tag="input_entered"):
    """The current execution's input, which `Accepted` holds, joined the conversation."""


class Replied(Record, tag="replied"):
    """The whole reply to the last manifest. With calls, it joins the conversation when they have ended."""

    call_id: str
    message: Message
    usage: Usage
    redact: dict[str, tuple[str, ...]] = {}  # by tool, so that readers need no definition to hide them


class ResultsEntered(Record, tag="results_entered"):
    """The messages made of the open reply's results, in call order."""

    messages: tuple[Message, ...]


class Corrected(Record, tag="corrected"):
    """The last reply was unusable, and the model is told why."""

    message: Message


class ModelFailed(Record, tag="model_failed"):
    call_id: str
    failure: Failure
    at: float
    retry_at: float | None = None
    usage: Usage | None = None
    tries: int = 1  # how many of its model's tries it used up


class WindowLearned(Record, tag="window_learned"):
    """A provider refused a request as too long. `ratio` is its tokens for each estimated one."""

    model: str
    window: int
    ratio: float


class ReasoningDropped(Record, tag="reasoning_dropped"):
    """The provider refused signed reasoning whose context has changed. What exists is not sent again."""


class Shelved(Record, tag="shelved"):
    """Knowledge, imported history, or material carried by a handoff."""

    shelf: str
    item: Item


class Cleared(Record, tag="cleared"):
    """A marker: what the shelf holds so far is no longer offered. Nothing is erased."""

    shelf: str


class Summarised(Record, tag="summarised"):
    item: Item
    until: int
    usage: Usage
