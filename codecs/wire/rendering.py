"""What the wire formats share in writing a request that a provider will accept."""

import base64
import re
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from repertory.codecs.messages import File, Part, Setup, Text
from repertory.codecs.values import digest

EMPTY = "(empty)"  # providers refuse a message without content
IMAGE_TYPES = frozenset({"image/gif", "image/jpeg", "image/png", "image/webp"})
PDF = "application/pdf"
RESERVED_SETTINGS = frozenset({"input", "instructions", "messages", "model", "stream", "system", "tools"})

encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode
_valid_id = re.compile(r"[A-Za-z0-9_-]{1,40}").fullmatch
_not_in_name = re.compile(r"[^A-Za-z0-9_-]")


def elements(items: list[Any]) -> bytes:
    return encode(items)[1:-1]


def is_object(text: str) -> bool:
    try:
        _decode_object(text)
    except (ValueError, RecursionError):
        return False
    return True


def object_text(arguments: str) -> str:
    """Arguments as a JSON object. The model still sees what it wrote, next to the error that it got."""
    if is_object(arguments):
        return arguments
    return encode({"invalid_json": arguments}).decode() if arguments.strip() else "{}"


def call_id(given: str) -> str:
    return given if _valid_id(given) else "call_" + digest(given.encode())[:32]


def call_name(given: str) -> str:
    """A model may invent a name that its own provider refuses in a history."""
    return _not_in_name.sub("_", given[:64]) or "unnamed"


def base64_text(file: File) -> str:
    return base64.b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_text(file)}"


def mention(file: File) -> str:
    """What stands in for a file where the API has no place for it."""
    if file.media_type.startswith("text/"):
        return file.data.decode(errors="replace")
    return f"[{file.name or 'a file'} ({file.media_type}) is not shown]"


def content(parts: Iterable[Part]) -> list[str | File]:
    """The texts, images and PDFs of a user or tool message: at least one, and none blank."""
    items: list[str | File] = []
    for part in parts:
        if type(part) is Text:
            items.append(part.text)
        elif type(part) is File:
            items.append(part if part.media_type in IMAGE_TYPES or part.media_type == PDF else mention(part))
    return [item for item in items if not isinstance(item, str) or item.strip()] or [EMPTY]


def settings_of(setup: Setup) -> dict[str, Any]:
    """The vendor's fields that may go into this request."""
    barred: Collection[str] = RESERVED_SETTINGS
    if not setup.tools:
        barred = {*barred, "parallel_tool_calls", "tool_choice"}
    return {key: value for key, value in setup.settings.items() if key not in barred}


def opening(fields: dict[str, Any], array: str) -> bytes:
    """A body up to its first message."""
    return encode({**_ordered(fields), array: []})[:-2]


def body(head: bytes, fragments: list[bytes]) -> bytes:
    """A whole body, in which a long history is copied only once."""
    pieces = [*fragments] or [b""]
    pieces[0] = head + pieces[0]
    pieces[-1] += b"]}"
    return b",".join(pieces)


def _ordered(value: Any) -> Any:
    """Keys in an order that survives canonical storage: sorted, but properties as `required` lists them.

    A model writes fields in the order of the schema, so that order is worth keeping.
    """
    if isinstance(value, list | tuple):
        return [_ordered(item) for item in value]
    if not isinstance(value, dict):
        return value
    result = {key: _ordered(value[key]) for key in sorted(value)}
    properties, required = result.get("properties"), result.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        first = {name: None for name in required if isinstance(name, str) and name in properties}
        result["properties"] = first | properties
    return result
