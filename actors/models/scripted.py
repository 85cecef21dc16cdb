"""Models for tests, which answer without any I/O."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import msgspec

from repertory.actors.models.base import Model, ModelRequest
from repertory.codecs.errors import ModelError
from repertory.codecs.messages import Call, Opaque, Part, Reply, Text, Usage
from repertory.codecs.text import clean_text

Scripted = str | Part | Sequence[str | Part] | Reply | BaseException


def call(name: str, raw: str | None = None, /, **arguments: Any) -> Call:
    """A tool call: `call("add", a=1)`, or `call("add", '{"a":')` with the argument text as it is."""
    if raw is not None and (arguments or not isinstance(raw, str)):
        raise TypeError("call() takes either keyword arguments or one string of raw argument text")
    return Call("", name, msgspec.json.encode(arguments).decode() if raw is None else clean_text(raw))


def words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def reply_from(scripted: Scripted, request_bytes: int) -> Reply:
    """Raises an exception. Unless a `Reply` gives the usage, four bytes count as a token."""
    if isinstance(scripted, BaseException):
        raise scripted
    if isinstance(scripted, Reply):
        return scripted
    items: Sequence[Any] = scripted if isinstance(scripted, list | tuple) else [scripted]
    parts = tuple([Text(clean_text(item)) if isinstance(item, str) else item for item in items])
    size = 0
    for part in parts:
        if not isinstance(part, Text | Call | Opaque):
            raise ModelError(f"a scripted reply is made of strings and calls, not {type(part).__name__}")
        size += len(part.arguments if isinstance(part, Call) else part.text)
    return Reply(parts, usage=Usage(request_bytes // 4, size // 4 + 1))


class FunctionModel(Model):
    """Answers with `function(request)`, plain or async. A plain one runs on the loop, so keep it quick."""

    provider = "scripted"

    def __init__(
        self,
        function: Callable[[ModelRequest], Scripted | Awaitable[Scripted]],
        *,
        name: str = "scripted",
        max_concurrency: int | None = None,
    ) -> None:
        super().__init__(name, max_concurrency=max_concurrency)
        self.function = function
        self.requests: list[ModelRequest] = []

    async def complete(self, request: ModelRequest) -> Reply:
        self.requests.append(request)
        answer = self.function(request)
        reply = reply_from(await answer if inspect.isawaitable(answer) else answer, len(request.body))
        if request.on_delta is not None:
            for part in reply.parts:
                for word in words(part.text) if isinstance(part, Text | Opaque) else ():
                    request.on_delta("text" if isinstance(part, Text) else "reasoning", word)
                    await asyncio.sleep(0)
        return reply


class ScriptedModel(FunctionModel):
    """Hands out its replies in order."""

    def __init__(
        self, replies: Iterable[Scripted], *, name: str = "scripted", max_concurrency: int | None = None
    ) -> None:
        super().__init__(self._next, name=name, max_concurrency=max_concurrency)
        self._replies = iter([replies] if isinstance(replies, str) else replies)

    def _next(self, request: ModelRequest) -> Scripted:
        for reply in self._replies:
            return reply
        raise ModelError(f"the scripted model ran out of replies at call {len(self.requests)}")
