"""Knowledge: stored with an address, or offered to one model call by a hook."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from repertory.codecs.context import Item
from repertory.codecs.errors import InputError
from repertory.codecs.messages import Message, Text
from repertory.codecs.values import plain


def knowledge_item(
    text: str, metadata: Mapping[str, Any] | None, priority: int = 0, required: bool = False
) -> Item:
    if not isinstance(text, str) or not isinstance(metadata, Mapping | None) or type(priority) is not int:
        raise InputError("knowledge is a text, with a dict of metadata and an integer priority")
    message = Message("user", (Text(f"Background knowledge:\n{plain(text, 'the knowledge')}"),))
    return Item(
        (message,), "knowledge", plain(dict(metadata or {}), "the metadata"), priority, bool(required)
    )


@dataclass
class LlmInput:
    """What a `before_llm_input` hook may change, for one model call."""

    input: str
    """The text of the message being answered."""
    settings: dict[str, Any]
    added: list[Item] = field(default_factory=list)

    def add(
        self,
        text: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
        required: bool = False,
    ) -> None:
        """Offer the policy one more candidate. It does not join the history."""
        self.added.append(knowledge_item(text, metadata, priority, required))
