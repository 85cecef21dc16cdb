"""Chat Completions, as OpenAI and the many compatible servers speak it.

An opaque block holds extra fields of the assistant message or, under `tool_call`, of the call after it.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from repertory.codecs.errors import MalformedReplyError, TransportError
from repertory.codecs.messages import Call, File, Message, Opaque, Part, Reply, Setup, Text, Usage
from repertory.codecs.text import clean_text
from repertory.codecs.wire import rendering as render
from repertory.codecs.wire.base import Frame, OnDelta
from repertory.codecs.wire.errors import error_from, provider_error
from repertory.codecs.wire.reading import EventStream, Shape, Stop, decode, json_text, usage_of
from repertory.codecs.wire.schema import openai_format

# Gemini refuses a call without a signature, and takes this one for calls that another model made.
_GEMINI = "chat:generativelanguage.googleapis.com"
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_STOPS: dict[str | None, Stop] = {"length": "length", "model_length": "length", "content_filter": "refusal"}


def _block(item: str | File) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    url = render.data_url(item)
    if item.media_type == render.PDF:
        return {"type": "file", "file": {"filename": item.name or "document.pdf", "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}


def _user(items: Sequence[str | File]) -> dict[str, Any]:
    only_text = len(items) == 1 and isinstance(items[0], str)
    return {"role": "user", "content": items[0] if only_text else [_block(item) for item in items]}


def _assistant(message: Message, provider: str) -> dict[str, Any]:
    text = ""
    calls: list[dict[str, Any]] = []
    extras: dict[str, Any] = {}
    for part in message.parts:
        if isinstance(part, Text):
            text += part.text
        elif isinstance(part, Call):
            function = {"name": render.call_name(part.name), "arguments": render.object_text(part.arguments)}
            call = {"id": render.call_id(part.id), "type": "function", "function": function}
            calls.append(call | extras.pop("tool_call", {}))
        elif isinstance(part, File):
            text += render.mention(part)
        elif part.provider == provider:
            extras |= msgspec.json.decode(part.json)
    extras.pop("tool_call", None)  # its call was dropped
    if not calls:
        return {"role": "assistant", "content": text if text.strip() else render.EMPTY, **extras}
    if provider.startswith(_GEMINI):
        calls[0].setdefault("extra_content", _UNSIGNED)
    return {"role": "assistant", "content": text if text.strip() else None, "tool_calls": calls, **extras}


class _Function(Shape):
    name: str | None = None
    arguments: str | dict[str, Any] | list[Any] | None = None


class _ToolCall(Shape):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Piece(Shape):
    text: str = ""


class _Message(Shape):
    content: str | list[_Piece] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: dict[str, Any] | None = None


class _Choice(Shape):
    index: int | None = None
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Shape):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Shape):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Completion(Shape):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_completion = msgspec.json.Decoder(_Completion)


def _text(content: str | list[_Piece]) -> str:
    return content if isinstance(content, str) else "".join([piece.text for piece in content])


def _arguments(function: _Function) -> str:
    given = function.arguments
    return given if isinstance(given, str) else "" if given is None else json_text(given)


def _usage(usage: _Usage | None) -> Usage:
    if usage is None:
        return Usage()
    prompt, details = usage.prompt_tokens or 0, usage.completion_tokens_details
    # Gemini counts reasoning in the total alone.
    output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt if prompt else 0)
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    return usage_of(prompt, output, cached, details.reasoning_tokens if details else 0)


def _reply(message: _Message, finish: str | None, usage: _Usage | None, provider: str) -> Reply:
    if finish in ("error", "abort", "insufficient_system_resource"):
        raise TransportError(f"the provider gave up on the reply: its finish reason is {finish!r}")
    parts: list[Part] = []
    names = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
    if extras := {name: value for name in names if (value := getattr(message, name))}:
        readable = clean_text(message.reasoning_content or message.reasoning or "")
        parts.append(Opaque(provider, json_text(extras), readable))
    if text := _text(message.content or "") + (message.refusal or ""):
        parts.append(Text(clean_text(text)))
    for call in message.tool_calls or ():
        if call.function is None:
            raise MalformedReplyError("the model's reply has a tool call without a function")
        if call.extra_content:
            parts.append(Opaque(provider, json_text({"tool_call": {"extra_content": call.extra_content}})))
        fields = (call.id or "", call.function.name or "", _arguments(call.function))
        parts.append(Call(*map(clean_text, fields)))
    return Reply(tuple(parts), "refusal" if message.refusal else _STOPS.get(finish, "end"), _usage(usage))


class _OpenCall:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.pieces: list[str] = []
        self.extra_content: dict[str, Any] | None = None

    def ends_before(self, call_id: str | None, name: str | None, piece: str) -> bool:
        """Whether a delta at this call's index opens another: some servers number no call, or all alike."""
        if not name or not self.name:
            return False
        if name != self.name or (call_id and self.id and call_id != self.id):
            return True
        # The same name again is either a second call, or a server that repeats it in each delta.
        if not piece and (call_id or self.id):
            return bool(call_id) and not self.id
        if not self.pieces:
            return not piece
        at_seam = piece.lstrip()[:1] in ("", "{") and self.pieces[-1].rstrip()[-1:] in ("", "}")
        return at_seam and render.is_object("".join(self.pieces))

    def closed(self) -> _ToolCall:
        return _ToolCall(None, self.id, _Function(self.name, "".join(self.pieces)), self.extra_content)


class _Stream(EventStream):
    decoder = _completion

    def __init__(self, provider: str, on_delta: OnDelta) -> None:
        super().__init__(provider, on_delta)
        self._content: list[str] = []
        self._texts: dict[str, list[str]] = {"refusal": [], "reasoning_content": [], "reasoning": []}
        self._details: list[dict[str, Any]] = []
        self._extra_content: dict[str, Any] | None = None
        self._calls: list[_OpenCall] = []
        self._known: dict[int | str | None, _OpenCall] = {}  # by index, by id, and the latest under None
        self._finish: str | None = None
        self._usage: _Usage | None = None

    def take(self, event: _Completion) -> None:
        if event.error:
            raise error_from(event.error)
        if event.usage is not None:
            self._usage = event.usage
        for choice in event.choices or ():
            if choice.error:
                raise error_from(choice.error)
            if choice.index:
                continue
            if choice.finish_reason:
                self._finish = choice.finish_reason
            if (delta := choice.delta) is None:
                continue
            if thought := delta.reasoning_content or delta.reasoning:
                self._texts["reasoning_content" if delta.reasoning_content else "reasoning"].append(thought)
                self.on_delta("reasoning", thought)
            if delta.content and (text := _text(delta.content)):
                self._content.append(text)
                self.on_delta("text", text)
            if delta.tool_calls or delta.refusal or delta.reasoning_details or delta.extra_content:
                self._take_rest(delta)

    def _take_rest(self, delta: _Message) -> None:
        if delta.refusal:
            self._texts["refusal"].append(delta.refusal)
            self.on_delta("text", delta.refusal)
        self._details += delta.reasoning_details or ()
        self._extra_content = delta.extra_content or self._extra_content
        for given in delta.tool_calls or ():
            function = given.function or _Function()
            piece = _arguments(function)
            key = given.id if given.index is None and given.id in self._known else given.index
            call = self._known.get(key)
            if call is None or call.ends_before(given.id, function.name, piece):
                call = _OpenCall()
                self._calls.append(call)
            call.id, call.name = call.id or given.id or "", call.name or function.name or ""
            call.extra_content = given.extra_content or call.extra_content
            if piece:
                call.pieces.append(piece)
            self._known[given.index] = self._known[call.id or None] = self._known[None] = call

    def result(self) -> Reply | None:
        if self._finish is None and not (self.done and (self._content or self._calls)):
            return None
        message = _Message(
            content="".join(self._content),
            tool_calls=[call.closed() for call in self._calls],
            reasoning_details=_joined(self._details),
            extra_content=self._extra_content,
            **{name: "".join(pieces) for name, pieces in self._texts.items()},
        )
        return _reply(message, self._finish, self._usage, self.provider)


def _joined(details: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams one reasoning block as many; its signature covers their joined text."""
    blocks: list[tuple[dict[str, Any], str, list[str]]] = []
    for detail in details:
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(detail.get("type")), "")
        last = blocks[-1][0] if field and blocks and blocks[-1][1] == field else None
        if last is None or last.get("index") != detail.get("index") or last.get("signature"):
            blocks.append((detail, field, []))
        else:
            last.update({key: value for key, value in detail.items() if value})
        if isinstance(piece := detail.get(field), str):
            blocks[-1][2].append(piece)
    return [block | {field: "".join(pieces)} if pieces else block for block, field, pieces in blocks]


class ChatWire:
    """Options: `max_tokens_field` names the output limit, which is `max_tokens` by default."""

    name = "chat"
    stream = _Stream
    error = staticmethod(provider_error)

    def fragment(self, messages: Sequence[Message], provider: str) -> bytes:
        rendered: list[dict[str, Any]] = []
        attached: list[str | File] = []  # a tool message takes only text, so its files follow the results
        for message in messages:
            if message.role == "assistant":
                rendered.append(_assistant(message, provider))
                continue
            items = render.content(message.parts)
            if message.role == "user":
                rendered.append(_user(items))
                continue
            call_id = render.call_id(message.call_id)
            text = "\n".join([item if isinstance(item, str) else "[a file follows]" for item in items])
            rendered.append({"role": "tool", "tool_call_id": call_id, "content": text})
            if files := [item for item in items if isinstance(item, File)]:
                attached += [f"From the result of call {call_id}:", *files]
        return render.elements([*rendered, _user(attached)] if attached else rendered)

    def frame(self, setup: Setup, stream: bool) -> Frame:
        fields = render.settings_of(setup) | {"model": setup.model}
        stream_options = fields.pop("stream_options", {"include_usage": True})
        if stream:
            fields |= {"stream": True, "stream_options": stream_options}
        if setup.max_output_tokens is not None:
            fields.pop("max_tokens", None)
            fields.pop("max_completion_tokens", None)
            fields[setup.options.get("max_tokens_field", "max_tokens")] = setup.max_output_tokens
        if setup.tools:
            functions = map(msgspec.structs.asdict, setup.tools)
            fields["tools"] = [{"type": "function", "function": function} for function in functions]
        if setup.output_schema is not None:
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": openai_format(setup.output_schema),
            }
        head = render.opening(fields, "messages")
        if not setup.instructions:
            return lambda fragments: render.body(head, fragments)
        head += render.encode({"role": "system", "content": setup.instructions})
        continued = head + b","
        return lambda fragments: render.body(continued if fragments else head, fragments)

    def reply(self, body: bytes, provider: str) -> Reply:
        completion = decode(_completion, body)
        choice = completion.choices[0] if completion.choices else _Choice()
        if error := completion.error or choice.error:
            raise error_from(error)
        if choice.message is None and choice.finish_reason not in _STOPS:
            raise MalformedReplyError(f"the model's reply holds no message: {body[:200]!r}")
        return _reply(choice.message or _Message(), choice.finish_reason, completion.usage, provider)


WIRE = ChatWire()
