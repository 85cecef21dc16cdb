"""Messages in the JSON form that the GenAI conventions give them. Files are named, not copied."""

from collections.abc import Iterable
from typing import Any

import msgspec

from repertory.codecs.messages import Call, File, Message, Part, Text


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def instructions(text: str) -> str:
    return as_json([_part(Text(text))])


def inputs(messages: Iterable[Message]) -> str:
    return as_json([_message(message) for message in messages])


def output(message: Message, finish_reason: str) -> str:
    return as_json([_message(message) | {"finish_reason": finish_reason}])


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
        return {"role": "tool", "parts": parts}
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "content": part.text}
    if isinstance(part, Call):
        return {"type": "tool_call", "id": part.id or None, "name": part.name, "arguments": part.arguments}
    if isinstance(part, File):
        return {"type": "text", "content": f"[{part.name or part.media_type}]"}
    return {"type": "reasoning", "content": part.text}
