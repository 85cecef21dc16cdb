"""Anthropic's Messages API. An opaque block is a content block."""

from collections.abc import Sequence
from typing import Any

import msgspec

from repertory.codecs.errors import MalformedReplyError
from repertory.codecs.messages import Call, File, Message, Opaque, Part, Reply, Setup, Text
from repertory.codecs.text import clean_text
from repertory.codecs.values import canonical_json
from repertory.codecs.wire import rendering as render
from repertory.codecs.wire.base import Frame, OnDelta
from repertory.codecs.wire.errors import error_from, provider_error
from repertory.codecs.wire.reading import EventStream, Shape, Stop, convert, decode, json_text, usage_of
from repertory.codecs.wire.schema import ANTHROPIC, strict

DEFAULT_MAX_TOKENS = 8192  # the API has no default
_MARKER = {"cache_control": {"type": "ephemeral"}}
_STOPS: dict[str | None, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}

# Fragments are cached as bytes. An assistant message has its role last and a user message has it first,
# so that a frame can tell from a fragment's ends what it holds.
_ASSISTANT_START, _ASSISTANT_END = b'{"content":', b'"role":"assistant"}'
_USER_END = b"}]}"
_MARKED_USER_END = b"," + render.encode(_MARKER)[1:] + b"]}"
_FILLER = render.encode({"role": "user", "content": [{"type": "text", "text": render.EMPTY}]})


def _block(item: str | File) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    source = {"type": "base64", "media_type": item.media_type, "data": render.base64_text(item)}
    return {"type": "document" if item.media_type == render.PDF else "image", "source": source}


def _assistant(message: Message, provider: str) -> dict[str, Any]:
    blocks: list[dict[str, Any] | msgspec.Raw] = []
    for part in message.parts:
        if isinstance(part, Call):
            use = {"type": "tool_use", "id": render.call_id(part.id), "name": render.call_name(part.name)}
            blocks.append({**use, "input": msgspec.Raw(render.object_text(part.arguments))})
        elif not isinstance(part, Opaque):
            if (text := part.text if isinstance(part, Text) else render.mention(part)).strip():
                blocks.append(_block(text))
        elif part.provider == provider:
            blocks.append(msgspec.Raw(part.json))
    if not blocks or isinstance(blocks[-1], msgspec.Raw):  # a message may not end in thinking
        blocks.append(_block(render.EMPTY))
    return {"content": blocks, "role": "assistant"}


def _alternating(fragments: list[bytes]) -> list[bytes]:
    """The API joins adjacent assistant messages, which would move a thinking block from its place."""
    result: list[bytes] = []
    previous = _ASSISTANT_END  # nor may the first message be the assistant's
    for fragment in fragments:
        if previous[-2] == _ASSISTANT_END[-2] and fragment[2] == _ASSISTANT_START[2]:  # these bytes tell
            result.append(_FILLER)
        result.append(previous := fragment)
    return result


class _Block(Shape):
    text: str = ""
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _Details(Shape):
    thinking_tokens: int | None = None


class _Usage(Shape):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _Details | None = None


class _Message(Shape):
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Delta(Shape):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Shape):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


_message = msgspec.json.Decoder(_Message)
_any = msgspec.json.Decoder()


def _part(given: dict[str, Any], provider: str, arguments: str = "") -> Part:
    """`arguments` is the text of the block's input, if that was streamed."""
    kind = given.get("type")
    if kind not in ("text", "tool_use", "thinking"):
        if arguments and render.is_object(arguments):  # a tool that the provider ran itself
            given["input"] = _any.decode(arguments)
        return Opaque(provider, json_text(given))
    block = convert(given, _Block)
    if kind == "text":
        return Text(clean_text(block.text))
    if kind == "thinking":
        return Opaque(provider, json_text(given), clean_text(block.thinking or ""))
    if not arguments and block.input is not None:
        arguments = block.input if isinstance(block.input, str) else json_text(block.input)
    return Call(clean_text(block.id or ""), clean_text(block.name or ""), clean_text(arguments))


def _reply(parts: list[Part], stop_reason: str | None, usage: _Usage) -> Reply:
    if stop_reason == "schema_enforcement_failed":
        raise MalformedReplyError("the provider could not hold the reply to its schema")
    cached, details = usage.cache_read_input_tokens or 0, usage.output_tokens_details
    total = (usage.input_tokens or 0) + cached + (usage.cache_creation_input_tokens or 0)
    return Reply(
        tuple([part for part in parts if not isinstance(part, Text) or part.text]),
        _STOPS.get(stop_reason, "end"),
        usage_of(total, usage.output_tokens, cached, details.thinking_tokens if details else 0),
    )


class _OpenBlock:
    def __init__(self, start: dict[str, Any]) -> None:
        self.start = start
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.signature: list[str] = []
        self.arguments: list[str] = []

    def closed(self, provider: str) -> Part:
        for name in ("text", "thinking", "signature"):
            if pieces := getattr(self, name):
                self.start[name] = f"{self.start.get(name) or ''}{''.join(pieces)}"
        return _part(self.start, provider, "".join(self.arguments))


class _Stream(EventStream):
    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, provider: str, on_delta: OnDelta) -> None:
        super().__init__(provider, on_delta)
        self._blocks: list[_OpenBlock] = []
        self._open: dict[int, _OpenBlock] = {}
        self._stop_reason: str | None = None
        self._usage = _Usage()

    def take(self, event: _Event) -> None:
        kind, delta = event.type, event.delta
        if kind == "content_block_delta" and delta is not None:
            if (block := self._open.get(event.index)) is None:
                raise MalformedReplyError("the model's stream continues a block that it never started")
            if delta.text:
                block.text.append(delta.text)
                self.on_delta("text", delta.text)
            elif delta.thinking:
                block.thinking.append(delta.thinking)
                self.on_delta("reasoning", delta.thinking)
            elif delta.partial_json:
                block.arguments.append(delta.partial_json)
            elif delta.signature is not None:
                block.signature.append(delta.signature)
        elif kind == "error" or event.error:
            raise error_from(event.error)
        elif kind == "content_block_start" and event.content_block is not None:
            self._open[event.index] = block = _OpenBlock(event.content_block)
            self._blocks.append(block)
            if (text := block.start.get("text")) and isinstance(text, str):
                self.on_delta("text", text)
        elif kind == "message_start" and event.message is not None:
            self._count(event.message.usage)
        elif kind == "message_delta":
            self._stop_reason = (delta.stop_reason if delta else None) or self._stop_reason
            self._count(event.usage)

    def _count(self, usage: _Usage | None) -> None:
        for name in _Usage.__struct_fields__:  # counts are cumulative, and an event may give only some
            if value := getattr(usage, name, None):
                setattr(self._usage, name, value)

    def result(self) -> Reply | None:
        if self._stop_reason is None:
            return None
        return _reply([block.closed(self.provider) for block in self._blocks], self._stop_reason, self._usage)


def _fields(setup: Setup, marker: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = render.settings_of(setup) | {"model": setup.model}
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
    fields["max_tokens"] = setup.max_output_tokens or fields.get("max_tokens") or DEFAULT_MAX_TOKENS + budget
    system = [setup.instructions] if setup.instructions.strip() else []
    if setup.output_schema is not None:
        if schema := strict(setup.output_schema, ANTHROPIC):
            config = fields.get("output_config") or {}
            fields["output_config"] = {**config, "format": {"type": "json_schema", "schema": schema}}
        else:  # this API has no lenient schema mode
            wanted = canonical_json(setup.output_schema).decode()
            system.append(
                f"Give your final answer as JSON alone, with no code fence, in this schema: {wanted}"
            )
    if setup.tools:
        fields["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in setup.tools
        ]
    if system:
        fields["system"] = [_block(text) for text in system]
    if prefix := fields.get("system") or fields.get("tools"):  # shared by all of an agent's conversations
        prefix[-1] |= marker
    return fields


class MessagesWire:
    """Options: `cache=False` leaves out the cache markers. So does a `cache_control` in the settings."""

    name = "messages"
    stream = _Stream
    error = staticmethod(provider_error)

    def fragment(self, messages: Sequence[Message], provider: str) -> bytes:
        rendered: list[dict[str, Any]] = []
        for message in messages:
            if message.role == "assistant":
                rendered.append(_assistant(message, provider))
                continue
            blocks = [_block(item) for item in render.content(message.parts)]
            if message.role == "tool":
                result = {"type": "tool_result", "tool_use_id": render.call_id(message.call_id)}
                blocks = [{**result, "content": blocks} | ({"is_error": True} if message.is_error else {})]
            if rendered and rendered[-1]["role"] == "user":  # all results go in one message
                rendered[-1]["content"] += blocks
            else:
                rendered.append({"role": "user", "content": blocks})
        return render.elements(rendered)

    def frame(self, setup: Setup, stream: bool) -> Frame:
        cache = setup.options.get("cache", True) and "cache_control" not in setup.settings
        fields = _fields(setup, _MARKER if cache else {})
        head = render.opening(fields | {"stream": True} if stream else fields, "messages")

        def body(fragments: list[bytes]) -> bytes:
            fragments = _alternating(fragments)
            if cache and fragments and fragments[-1].endswith(_USER_END):
                fragments[-1] = fragments[-1].removesuffix(_USER_END) + _MARKED_USER_END
            return render.body(head, fragments)

        return body

    def reply(self, body: bytes, provider: str) -> Reply:
        message = decode(_message, body)
        if message.error:
            raise error_from(message.error)
        if message.content is None:
            raise MalformedReplyError(f"the model's reply holds no content: {body[:200]!r}")
        parts = [_part(block, provider) for block in message.content]
        return _reply(parts, message.stop_reason, message.usage or _Usage())


WIRE = MessagesWire()
