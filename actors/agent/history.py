"""Histories in Chat Completions form."""

from typing import Any

from repertory.codecs.context import Item


def items_from(history: Any) -> tuple[Item, ...]:
    if history:
        raise NotImplementedError
    return ()
