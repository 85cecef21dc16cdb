"""What a stream yields. A committed event has a `position`, from which `ref.events(after=)` rejoins.

Deltas are never stored and have none. Nor have the events of children, whose journals are their own.
"""

from typing import Any

from repertory.codecs.commands import Pending
from repertory.codecs.record import Value


class Event(Value, tag_field="type"):
    address: str
    execution_id: str


class TextDelta(Event, tag="text_delta"):
    """Provisional. When `model_call` or `attempt` changes, the text begins again."""

    text: str
    model_call: str
    attempt: int
    position: None = None


class ReasoningDelta(Event, tag="reasoning_delta"):
    text: str
    model_call: str
    attempt: int
    position: None = None


class AssistantMessage(Event, tag="assistant_message"):
    """The whole text of one reply, as committed."""

    text: str
    model_call: str
    position: int | None = None


class ToolCall(Event, tag="tool_call"):
    call_id: str
    tool: str
    arguments: Any
    position: int | None = None


class ToolResult(Event, tag="tool_result"):
    call_id: str
    result: Any
    error: str | None = None
    position: int | None = None


class HandedOff(Event, tag="handed_off"):
    source: str
    target: str
    responsibility: str
    position: int | None = None


class ApprovalNeeded(Event, tag="approval_needed"):
    pending: Pending
    position: int | None = None
