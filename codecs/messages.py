"""Provider-neutral messages, and what goes into and comes out of one model call."""

import operator
from typing import Any, Literal

from msgspec.structs import astuple

from repertory.codecs.record import Record, Value


class Text(Value, tag="text"):
    text: str


class File(Value, tag="file"):
    """An image or a PDF."""

    data: bytes
    media_type: str
    name: str = ""


class Call(Value, tag="call"):
    """A request to run a tool. `arguments` is the model's text, verbatim, valid JSON or not."""

    id: str
    name: str
    arguments: str


class Opaque(Value, tag="opaque"):
    """A block, such as signed reasoning, that goes back untouched to its provider and to no other."""

    provider: str
    json: str
    text: str = ""  # the readable part, if it has one


Part = Text | File | Call | Opaque


class Message(Value):
    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    call_id: str = ""  # the call that a tool message answers
    is_error: bool = False
    incomplete: bool = False  # cut short by a cancellation or a token limit

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if type(part) is Call]


class Usage(Value):
    """`input_tokens` includes the cached ones, and `output_tokens` the reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.model_calls + other.model_calls,
            self.tool_calls + other.tool_calls,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.sub, astuple(self), astuple(other)))


class ToolSpec(Value):
    name: str
    description: str
    parameters: dict[str, Any]  # JSON Schema


class Setup(Record, tag="setup"):
    """All of a request but its messages. It repeats from call to call, so it is stored once."""

    wire: str
    provider: str  # the owner of opaque blocks
    model: str
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    settings: dict[str, Any] = {}  # the vendor's own fields, passed through
    options: dict[str, Any] = {}  # switches that the wire codec reads


class Reply(Value):
    """A model's answer. The agent replaces the ids of its calls with its own."""

    parts: tuple[Part, ...]
    stop: Literal["end", "length", "refusal"] = "end"
    usage: Usage = Usage()
