"""Hiding the parameters that a tool's `redact` names, wherever a listing or a trace shows a call."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from repertory.actors.agent.state import Turn
from repertory.actors.agent.tools import REDACTED, redacted
from repertory.codecs.agent import Replied
from repertory.codecs.context import Item
from repertory.codecs.facts import Decided
from repertory.codecs.messages import Call, Message

T = TypeVar("T")
Hidden = Mapping[str, tuple[str, ...]]


def hide(message: Message, hidden: Hidden) -> Message:
    if not hidden:
        return message
    parts = [
        replace(part, arguments=msgspec.json.encode(redacted(part.arguments, hidden[part.name])).decode())
        if type(part) is Call and part.name in hidden
        else part
        for part in message.parts
    ]
    return replace(message, parts=tuple(parts))


def shown(value: T) -> T:
    """Any fact, state or outcome. Items travel inside many of them, so all of it is searched."""
    result: T = _shown(value)
    return result


def _shown(value: Any) -> Any:
    kind = type(value)
    if kind is Item:
        return replace(value, messages=tuple([hide(message, value.redact) for message in value.messages]))
    if kind is Replied:
        return replace(value, message=hide(value.message, value.redact))
    if kind is Turn and value.reply is not None:
        value = replace(value, reply=hide(value.reply, value.redact))
    if isinstance(value, msgspec.Struct):
        return replace(value, **{name: _shown(getattr(value, name)) for name in value.__struct_fields__})
    if kind is dict:
        return {key: _shown(each) for key, each in value.items()}
    return kind(map(_shown, value)) if kind is list or kind is tuple else value


class Redactor:
    """Takes one execution's facts in order, since a decision with edited arguments does not name its tool."""

    def __init__(self) -> None:
        self._hidden: dict[str, tuple[str, ...]] = {}  # by call

    def fact(self, fact: Any) -> Any:
        if type(fact) is Replied:
            self._hidden = {call.id: fact.redact.get(call.name, ()) for call in fact.message.calls}
        elif type(fact) is Decided and fact.decision.verdict == "approved" and fact.decision.value:
            edited = fact.decision.value
            # Of a child's call, only the child knows what to hide; so all is hidden.
            hidden = self._hidden.get(fact.decision.call_id, edited)
            value = {name: REDACTED if name in hidden else each for name, each in edited.items()}
            return replace(fact, decision=replace(fact.decision, value=value))
        return shown(fact)
