"""The events that `ref.stream` and `ref.events` yield."""

from repertory.codecs.events import (
    ApprovalNeeded,
    AssistantMessage,
    Event,
    HandedOff,
    ReasoningDelta,
    TextDelta,
    ToolCall,
    ToolResult,
)
from repertory.codecs.workflow import FieldsUpdated, StateEntered
from repertory.streams import Finished, Stream

__all__ = [
    "ApprovalNeeded",
    "AssistantMessage",
    "Event",
    "FieldsUpdated",
    "Finished",
    "HandedOff",
    "ReasoningDelta",
    "StateEntered",
    "Stream",
    "TextDelta",
    "ToolCall",
    "ToolResult",
]
