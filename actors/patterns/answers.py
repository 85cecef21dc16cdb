"""What the patterns share: their members, their text input, and how one child ended."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from repertory.actors.definition import Definition
from repertory.actors.workflow.asks import Reply
from repertory.codecs.errors import DefinitionError, Failure, InputError, RepertoryError
from repertory.codecs.values import plain


class Answer(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one child ended."""

    agent: str
    value: Any = msgspec.field(default=None, name="output")
    failure: Failure | None = None

    @classmethod
    def of(cls, reply: Reply, **fields: Any) -> Self:
        if error := reply.error:
            return cls(agent=reply.agent, failure=error.failure(), **fields)
        return cls(agent=reply.agent, value=reply.output, **fields)

    @property
    def output(self) -> Any:
        """Raises the child's error, if it has one."""
        if error := self.error:
            raise error
        return self.value

    @property
    def error(self) -> RepertoryError | None:
        return None if self.failure is None else self.failure.error()

    def typed(self, definitions: Mapping[str, Definition[Any]]) -> Self:
        """A stored answer, with its output of the agent's `output_type` again."""
        if self.failure is not None or self.agent not in definitions:
            return self
        return replace(self, value=definitions[self.agent].output(self.value))


def members(given: Iterable[Definition[Any]], what: str) -> tuple[Definition[Any], ...]:
    listed = tuple(given) if isinstance(given, Iterable) else ()
    if not listed or not all(isinstance(each, Definition) for each in listed):
        raise DefinitionError(f"{what} must be a list of one or more agents, not {given!r:.80}")
    return listed


def request_field(message: Any) -> dict[str, str]:
    if not isinstance(message, str):
        raise InputError(f"the request must be a text, not {message!r:.80}")
    return {"request": message}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(plain(value, "an output")).decode()
