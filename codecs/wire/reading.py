"""What the wire formats share in reading a reply: tolerant JSON, and server-sent events."""

import json
from contextlib import suppress
from typing import Any, ClassVar, Literal, TypeVar, cast

import msgspec

from repertory.codecs.errors import MalformedReplyError
from repertory.codecs.messages import Reply, Usage
from repertory.codecs.text import clean_text
from repertory.codecs.wire.base import OnDelta
from repertory.codecs.wire.errors import provider_error

T = TypeVar("T")
Stop = Literal["end", "length", "refusal"]


class Shape(msgspec.Struct, gc=False):
    """The fields that we read of something that a provider sends."""


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """The strings of the result may hold lone surrogates: pass them through `clean_text`."""
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        return _decode_damaged(decoder, data)


def _decode_damaged(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    """msgspec refuses invalid UTF-8 and lone surrogates, which models do produce."""
    try:
        value = json.loads(data.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError) as error:
        raise MalformedReplyError(f"the model's reply is not JSON ({error}): {data[:200]!r}") from None
    return convert(value, cast("type[T]", decoder.type))


def convert(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except (ValueError, RecursionError) as error:
        raise MalformedReplyError(clean_text(f"the model's reply has the wrong shape: {error}")) from None


def json_text(value: Any) -> str:
    try:
        return clean_text(json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise MalformedReplyError(f"the model's reply holds what JSON cannot carry: {error}") from None


def usage_of(*counts: int | None) -> Usage:
    """Input, output, cached and reasoning tokens. A count that cannot be true is left out."""
    return Usage(*[count if count and 0 < count < 2**40 else 0 for count in counts])


class EventStream:
    """Splits server-sent events, and hands the decoded data of each to `take`."""

    decoder: ClassVar[msgspec.json.Decoder[Any]]

    def __init__(self, provider: str, on_delta: OnDelta) -> None:
        self.provider = provider
        self.on_delta = on_delta
        self.done = False  # `[DONE]` was seen
        self._line: list[bytes] = []  # the pieces of a line that has not ended
        self._data: list[bytes] = []  # the data lines of an event that has not ended
        self._after_cr = False

    def take(self, event: Any) -> None:
        raise NotImplementedError

    def result(self) -> Reply | None:
        """None if the provider never said that the reply was over."""
        raise NotImplementedError

    def feed(self, chunk: bytes) -> None:
        if self._after_cr or 13 in chunk:
            chunk = self._without_cr(chunk)
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._line and lines:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        if rest:
            self._line.append(rest)
        data = self._data
        for line in lines:
            if not line:
                if data:
                    self._dispatch(b"\n".join(data))
                    data.clear()
            elif line[:5] == b"data:":
                data.append(line[5:])
            elif line[:6] == b"error:":  # llama.cpp's own field
                raise provider_error(200, line[6:])
            elif line[:8] == b"\xef\xbb\xbfdata:":
                data.append(line[8:])

    def finish(self) -> Reply:
        with suppress(MalformedReplyError):  # half an event: whether the reply is whole is decided below
            self.feed(b"\n\n")  # some servers leave their last event open
        reply = self.result()
        if reply is None:
            raise MalformedReplyError("the model's stream stopped before the reply was complete")
        return reply

    def _without_cr(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        start = 1 if self._after_cr and chunk[0] == 10 else 0
        self._after_cr = chunk[-1] == 13
        return chunk[start:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _dispatch(self, data: bytes) -> None:
        try:
            event = self.decoder.decode(data)
        except (ValueError, RecursionError):
            if data.strip() in (b"", b"[DONE]"):
                self.done = self.done or b"[DONE]" in data
                return
            event = _decode_damaged(self.decoder, data)
            if not isinstance(self.on_delta, _Mender):
                self.on_delta = _Mender(self.on_delta)
        self.take(event)


class _Mender:
    """Cleans deltas, holding back the first half of a surrogate pair for the delta that completes it."""

    def __init__(self, on_delta: OnDelta) -> None:
        self._on_delta = on_delta
        self._held: dict[str, str] = {}

    def __call__(self, kind: Literal["text", "reasoning"], text: str) -> None:
        text = self._held.pop(kind, "") + text
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._held[kind] = text[:-1], text[-1]
        if text:
            self._on_delta(kind, clean_text(text))
