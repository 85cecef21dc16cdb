"""Hiding the parameters that a tool's `redact` names, wherever a listing or a trace shows a call."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from repertory.actors.agent.tools import REDACTED, redacted
from repertory.codecs.agent import Replied, Shelved
from repertory.codecs.commands import Submit
from repertory.codecs.context import Item
from repertory.codecs.facts import Accepted, Decided
from repertory.codecs.messages import Call, Message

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


def hide_item(item: Item) -> Item:
    if not item.redact:
        return item
    return replace(item, messages=tuple(hide(message, item.redact) for message in item.messages))


class Redactor:
    """Takes one execution's facts in order, since a decision does not name its tool."""

    def __init__(self) -> None:
        self._hidden: dict[str, tuple[str, ...]] = {}  # by call

    def fact(self, fact: Any) -> Any:
        if type(fact) is Replied:
            self._hidden = {call.id: fact.redact.get(call.name, ()) for call in fact.message.calls}
            return replace(fact, message=hide(fact.message, fact.redact))
        if type(fact) is Shelved:
            return replace(fact, item=hide_item(fact.item))
        if type(fact) is Accepted:
            return replace(fact, submit=_hide_edits(fact.submit))
        if type(fact) is Decided and fact.decision.verdict == "approved" and fact.decision.value:
            # Of a child's call, only the child knows what may be shown.
            edited = fact.decision.value
            hidden = self._hidden.get(fact.decision.call_id, edited)
            shown = {name: REDACTED if name in hidden else value for name, value in edited.items()}
            return replace(fact, decision=replace(fact.decision, value=shown))
        return fact


def _hide_edits(submit: Submit) -> Submit:
    edits = [replace(edit, items=tuple(map(hide_item, edit.items))) for edit in submit.edits]
    return replace(submit, edits=tuple(edits))
