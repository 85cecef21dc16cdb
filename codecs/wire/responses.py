"""OpenAI's Responses API, with nothing stored at the provider.

An opaque block is an output item, or the `phase` of the message after it.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from repertory.codecs.errors import MalformedReplyError
from repertory.codecs.messages import Call, File, Message, Opaque, Part, Reply, Setup, Text, Usage
from repertory.codecs.text import clean_text
from repertory.codecs.wire import rendering as render
from repertory.codecs.wire.base import Frame, OnDelta
from repertory.codecs.wire.errors import error_from, provider_error
from repertory.codecs.wire.reading import EventStream, Shape, Stop, convert, decode, json_text, usage_of
from repertory.codecs.wire.schema import openai_format

_ENCRYPTED = "reasoning.encrypted_content"
_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-", "ft:gpt-3", "ft:gpt-4")  # these refuse `_ENCRYPTED`


def _block(item: str | File) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "input_text", "text": item}
    url = render.data_url(item)
    if item.media_type == render.PDF:
        return {"type": "input_file", "filename": item.name or "document.pdf", "file_data": url}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def _content(message: Message) -> str | list[dict[str, Any]]:
    items = render.content(message.parts)
    return items[0] if len(items) == 1 and isinstance(items[0], str) else [_block(item) for item in items]


def _assistant(message: Message, provider: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    said = blank = {"type": "message", "role": "assistant"}
    for part in message.parts:
        if isinstance(part, Call):
            name, arguments = render.call_name(part.name), render.object_text(part.arguments)
            call_id = render.call_id(part.id)
            items.append({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
        elif not isinstance(part, Opaque):
            if (text := part.text if isinstance(part, Text) else render.mention(part)).strip():
                items.append(said | {"content": text})
            said = blank
        elif part.provider == provider:
            item = msgspec.json.decode(part.json)
            if item.get("type") == "message":
                said = blank | item
            # A reasoning item with neither of these is a reference to stored state, and there is none.
            elif item.get("type") != "reasoning" or item.get("encrypted_content") or item.get("content"):
                items.append(item)
    if not items or items[-1].get("type") == "reasoning":  # reasoning must lead to something
        items.append(blank | {"content": render.EMPTY})
    return items


class _Piece(Shape):
    text: str | None = None
    refusal: str | None = None


class _Item(Shape):
    content: list[_Piece] | None = None
    summary: list[_Piece] | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    status: str | None = None


class _Details(Shape):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    reason: str | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Shape):
    output: list[dict[str, Any]] | None = None
    status: str | None = None
    incomplete_details: _Details | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Shape):
    type: str = ""
    delta: Any = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_response = msgspec.json.Decoder(_Response)


def _usage(usage: _Usage | None) -> Usage:
    if usage is None:
        return Usage()
    cached = usage.input_tokens_details.cached_tokens if usage.input_tokens_details else 0
    reasoning = usage.output_tokens_details.reasoning_tokens if usage.output_tokens_details else 0
    return usage_of(usage.input_tokens, usage.output_tokens, cached, reasoning)


def _reply(response: _Response, provider: str) -> Reply:
    if response.error or response.status in ("failed", "cancelled"):
        raise error_from(response.error or f"the response's status is {response.status}")
    if response.output is None or response.status in ("queued", "in_progress"):
        raise MalformedReplyError("the model's reply holds no finished output")
    parts: list[Part] = []
    stop: Stop = "end"
    for given in response.output:
        kind = given.get("type")
        if kind not in ("message", "function_call", "reasoning"):
            parts.append(Opaque(provider, json_text(given)))
            continue
        item = convert(given, _Item)
        pieces = item.summary or item.content or ()
        texts = [piece.text or piece.refusal or "" for piece in pieces]
        if kind == "reasoning":
            parts.append(Opaque(provider, json_text(given), clean_text("\n\n".join(texts))))
        elif kind == "function_call":
            parts.append(Call(*map(clean_text, (item.call_id or "", item.name or "", item.arguments or ""))))
        elif text := clean_text("".join(texts)):
            if item.phase:
                parts.append(Opaque(provider, json_text({"type": "message", "phase": item.phase})))
            parts.append(Text(text))
        if any(piece.refusal for piece in pieces):
            stop = "refusal"
        elif item.status == "incomplete" and stop == "end":
            stop = "length"
    if response.status == "incomplete" and stop != "refusal":
        details = response.incomplete_details
        stop = "refusal" if details and details.reason == "content_filter" else "length"
    return Reply(tuple(parts), stop, _usage(response.usage))


class _Stream(EventStream):
    """Deltas are only shown. The reply is read from the last event, which repeats all of it."""

    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, provider: str, on_delta: OnDelta) -> None:
        super().__init__(provider, on_delta)
        self._items: list[dict[str, Any]] = []
        self._reply: Reply | None = None

    def take(self, event: _Event) -> None:
        kind = event.type
        if event.delta and type(event.delta) is str:
            if kind in ("response.output_text.delta", "response.refusal.delta"):
                self.on_delta("text", event.delta)
            elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
                self.on_delta("reasoning", event.delta)
        elif kind == "error" or event.error:
            raise error_from(event.error or {"code": event.code, "message": event.message})
        elif kind == "response.output_item.done" and event.item:
            self._items.append(event.item)
        elif kind in ("response.completed", "response.incomplete", "response.failed") and event.response:
            response = event.response
            response.output = response.output or self._items  # some servers do not repeat it
            response.status = response.status or kind.removeprefix("response.")
            self._reply = _reply(response, self.provider)

    def result(self) -> Reply | None:
        return self._reply


class ResponsesWire:
    name = "responses"
    stream = _Stream
    error = staticmethod(provider_error)

    def fragment(self, messages: Sequence[Message], provider: str) -> bytes:
        items: list[dict[str, Any]] = []
        for message in messages:
            if message.role == "assistant":
                items += _assistant(message, provider)
            elif message.role == "user":
                items.append({"role": "user", "content": _content(message)})
            else:
                call_id = render.call_id(message.call_id)
                items.append(
                    {"type": "function_call_output", "call_id": call_id, "output": _content(message)}
                )
        return render.elements(items)

    def frame(self, setup: Setup, stream: bool) -> Frame:
        fields: dict[str, Any] = {"store": False} | render.settings_of(setup) | {"model": setup.model}
        include = fields.get("include") or []
        if not setup.model.startswith(_WITHOUT_REASONING) and _ENCRYPTED not in include:
            fields["include"] = [*include, _ENCRYPTED]
        if stream:
            fields["stream"] = True
        if setup.instructions:
            fields["instructions"] = setup.instructions
        if setup.max_output_tokens is not None:
            fields["max_output_tokens"] = setup.max_output_tokens
        if setup.tools:  # left to itself, this API makes a tool strict, and its optional parameters required
            functions = map(msgspec.structs.asdict, setup.tools)
            fields["tools"] = [{"type": "function", "strict": False, **function} for function in functions]
        if setup.output_schema is not None:
            schema = {"type": "json_schema", **openai_format(setup.output_schema)}
            fields["text"] = {**(fields.get("text") or {}), "format": schema}
        head = render.opening(fields, "input")
        return lambda fragments: render.body(head, fragments)

    def reply(self, body: bytes, provider: str) -> Reply:
        return _reply(decode(_response, body), provider)


WIRE = ResponsesWire()
