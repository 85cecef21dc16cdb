"""Histories in Chat Completions form: read into items, and written from messages."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from repertory.codecs.addresses import check_id
from repertory.codecs.context import Item
from repertory.codecs.errors import InputError, LimitError
from repertory.codecs.messages import Call, File, Message, Part, Text
from repertory.codecs.text import clean_text
from repertory.codecs.values import MAX_BYTES, plain
from repertory.codecs.wire.rendering import IMAGE_TYPES, PDF, data_url

# An import is one commit.
MAX_MESSAGES = 200_000
MAX_HISTORY_BYTES = 4 * MAX_BYTES

_REPEAT = "\x1f"  # no given id holds it, so what follows it can be taken off again
_DATA_URL = re.compile(r"data:([^;,]*)(?:;[^;,]*)*;base64,", re.IGNORECASE)
_next_value = re.compile(r"\S").search


class _Image(msgspec.Struct):
    url: str


class _Document(msgspec.Struct):
    file_data: str = ""
    filename: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Image | str | None = None
    file: _Document | None = None


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    id: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


def items_from(history: Any) -> tuple[Item, ...]:
    """All of a history, or an `InputError` that names the message at fault, counting from 1."""
    units, size = _Units(), 0
    for number, (line, given) in enumerate(_entries(history), 1):
        where = f"message {number} of the history" + (f" (line {line})" if line else "")
        try:
            message = _message(given, number)
            size += _size(message)
            if number > MAX_MESSAGES or size > MAX_HISTORY_BYTES:
                raise LimitError(f"the limit is {MAX_MESSAGES:,} messages and {MAX_HISTORY_BYTES:,} bytes")
            units.add(message, number)
        except InputError as error:
            raise type(error)(f"{where}: {error}", position=number) from None
    if units.waiting:
        raise InputError(f"the history ends, but {units.unanswered()}", position=units.asked_at)
    return tuple(Item(tuple(unit), "exchange" if len(unit) > 1 else "message") for unit in units.found)


def to_chat(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """A history that `items_from` takes: without reasoning, and without calls that are still open."""
    listed = list(messages)
    if listed and listed[-1].calls:
        last = listed.pop()
        listed += [Message("assistant", (Text(last.text),))] if last.text else []
    return [_exported(message) for message in listed]


class _Units:
    """Joins each assistant message to its results, and makes call ids unique, as providers demand."""

    def __init__(self) -> None:
        self.found: list[list[Message]] = []
        self.waiting: dict[str, str] = {}  # given id: stored id
        self.asked_at = 0
        self._seen: set[str] = set()

    def add(self, message: Message, number: int) -> None:
        if message.role == "tool":
            if message.call_id not in self.waiting:
                cause = "already has a result" if message.call_id in self._seen else "was never made"
                raise InputError(f"it answers call {message.call_id!r}, which {cause}")
            return self.found[-1].append(Message("tool", message.parts, self.waiting.pop(message.call_id)))
        if self.waiting:
            raise InputError(f"it comes while {self.unanswered()}")
        parts = [self._open(part, number) if type(part) is Call else part for part in message.parts]
        self.found.append([Message(message.role, tuple(parts))])

    def unanswered(self) -> str:
        return f"call {next(iter(self.waiting))!r} of message {self.asked_at} has no result"

    def _open(self, call: Call, number: int) -> Call:
        if call.id in self.waiting:
            raise InputError(f"two of its calls have the id {call.id!r}")
        stored = f"{call.id}{_REPEAT}{number}" if call.id in self._seen else call.id
        self.waiting[call.id], self.asked_at = stored, number
        self._seen.add(call.id)
        return Call(stored, call.name, call.arguments)


def _entries(history: Any) -> Iterable[tuple[int, Any]]:
    """Each message as it was given, with its line if it has one to itself."""
    if isinstance(history, bytes | bytearray):
        try:
            history = history.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"the history is not UTF-8: {error}") from None
    if isinstance(history, str):
        values = list(_json_values(history.removeprefix("\ufeff")))
        if not values:
            raise InputError("the history's text is empty; for no history, pass [] or nothing")
        if len(values) > 1 or (isinstance(values[0][1], dict) and "messages" not in values[0][1]):
            return values
        history = values[0][1]
    if isinstance(history, Mapping) and "messages" in history:  # a request body, or a fine-tuning example
        history = history["messages"]
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise InputError(f"a history is a list of messages, or its JSON or JSON Lines, not {history!r:.80}")
    return ((0, each) for each in history)


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    decode, line, start, end = json.JSONDecoder().raw_decode, 1, 0, 0
    while found := _next_value(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the history is neither JSON nor JSON Lines: {error}") from None
        yield line, value


def _message(given: Any, number: int) -> Message:
    if isinstance(given, str | bytes | list):
        raise InputError(f"it is not an object with a role, but {given!r:.60}")
    try:
        chat = msgspec.convert(given, _Message, from_attributes=True)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InputError(clean_text(str(error))) from None
    if chat.role in ("system", "developer"):
        advice = "pass it as the agent's instructions" if number == 1 else "pass it as knowledge instead"
        raise InputError(f"a history holds no {chat.role} message; {advice}")
    if chat.role not in ("user", "assistant", "tool"):
        raise InputError(f"the role {chat.role!r:.40} is not user, assistant or tool")
    if chat.function_call is not None or chat.audio is not None:
        raise InputError("audio and the old function_call are not supported")
    content = chat.content if chat.content is not None else chat.refusal
    parts: list[Part] = (
        [Text(clean_text(content))] if isinstance(content, str) else [*map(_part, content or ())]
    )
    if chat.role == "assistant":
        return Message("assistant", (*parts, *map(_call, chat.tool_calls or ())))
    if chat.tool_calls:
        raise InputError(f"a {chat.role} message cannot make calls")
    if chat.role == "tool":
        return Message("tool", tuple(parts), check_id(chat.tool_call_id or "", "its tool_call_id"))
    if content is None:
        raise InputError("it has no content")
    return Message("user", tuple(parts))


def _part(part: _Part) -> Text | File:
    text = part.text if part.type == "text" else part.refusal if part.type == "refusal" else None
    if text is not None:
        return Text(clean_text(text))
    if part.type == "image_url" and part.image_url is not None:
        return _file(part.image_url if isinstance(part.image_url, str) else part.image_url.url, "")
    if part.type == "file" and part.file is not None:
        return _file(part.file.file_data, part.file.filename or "")
    if part.type in ("text", "refusal", "image_url", "file"):
        raise InputError(f"a part of type {part.type!r} has no {part.type!r} field")
    raise InputError(f"a part of type {part.type!r:.40} is not supported; use text, image_url or file")


def _file(url: str, name: str) -> File:
    head = _DATA_URL.match(url)
    if head is None:
        raise InputError("an image or file must be a base64 data URL; links and file ids are not fetched")
    media_type = head[1].lower().replace("image/jpg", "image/jpeg")
    if media_type not in IMAGE_TYPES and media_type != PDF:
        raise InputError(f"a model cannot be sent {media_type!r:.40}; use PNG, JPEG, GIF, WebP or PDF")
    try:
        data = base64.b64decode("".join(url[head.end() :].split()), validate=True)
    except ValueError as error:
        raise InputError(f"the base64 of its {media_type} is damaged: {error}") from None
    if not data:
        raise InputError(f"its {media_type} is empty")
    return File(data, media_type, clean_text(name))


def _call(call: _Call) -> Call:
    call_id = check_id(call.id or "", "the id of a call")
    if call.function is None:
        raise InputError(f"call {call_id!r} has no function")
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        arguments = msgspec.json.encode(plain(arguments, f"call {call_id!r}")).decode()
    return Call(call_id, clean_text(call.function.name), clean_text(arguments or ""))


def _size(message: Message) -> int:
    size = 0
    for part in message.parts:
        if isinstance(part, File):
            size += len(part.data) + len(part.name)
        else:
            size += len((part.name + part.arguments if isinstance(part, Call) else part.text).encode())
    if size > MAX_BYTES:
        raise LimitError(f"it is {size:,} bytes; the limit is {MAX_BYTES:,}")
    return size


def _exported(message: Message) -> dict[str, Any]:
    shown = [part for part in message.parts if isinstance(part, Text | File)]
    content: Any = [_exported_part(part) for part in shown]
    if len(shown) < 2 and not any(isinstance(part, File) for part in shown):
        content = message.text if shown or not message.calls else None
    chat = {"role": message.role, "content": content}
    if message.role == "tool":
        chat["tool_call_id"] = message.call_id.partition(_REPEAT)[0]
    if calls := message.calls:
        chat["tool_calls"] = [_exported_call(call) for call in calls]
    return chat


def _exported_part(part: Text | File) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.media_type in IMAGE_TYPES:
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    named = {"filename": part.name} if part.name else {}
    return {"type": "file", "file": {**named, "file_data": data_url(part)}}


def _exported_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id.partition(_REPEAT)[0], "type": "function", "function": function}
