"""How many tokens a request takes, and how many it may."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

from repertory.actors.models import Model
from repertory.codecs.agent import WindowLearned
from repertory.codecs.context import Item
from repertory.codecs.messages import Call, File, Setup, Text
from repertory.codecs.values import canonical_json

Estimate = Callable[[str], int]

SMALLEST_WINDOW = 3_000  # no request below this needs the table of models, which is slow to import
_ROOM_FOR_A_REPLY = 4096  # at most, and only of a window that the host did not give
_SHRINK = 0.6
_EACH_MESSAGE = 4
_EACH_IMAGE = 1_500
_PDF_BYTES_A_TOKEN = 50


def estimate_tokens(text: str) -> int:
    """A token for four ASCII characters, and about one for each CJK character."""
    if text.isascii():
        return (len(text) + 3) // 4
    narrow = len(text.encode("ascii", "ignore"))
    return (narrow + 3) // 4 + (len(text.encode()) - narrow + 2) // 3


def item_tokens(item: Item, estimate: Estimate) -> int:
    tokens = 0
    for message in item.messages:
        tokens += _EACH_MESSAGE
        for part in message.parts:
            if isinstance(part, Text):
                tokens += estimate(part.text)
            elif isinstance(part, Call):
                tokens += estimate(part.name + part.arguments) + 2 * _EACH_MESSAGE
            elif isinstance(part, File):
                pages = len(part.data) // _PDF_BYTES_A_TOKEN if part.media_type == "application/pdf" else 0
                tokens += _EACH_IMAGE + min(pages, 20 * _EACH_IMAGE)
            else:
                tokens += estimate(part.text)
    return int(tokens)


def setup_tokens(setup: Setup, estimate: Estimate) -> int:
    schemas = [each for each in (setup.tools, setup.output_schema) if each]
    texts = [setup.instructions, *(canonical_json(each).decode() for each in schemas)]
    return _EACH_MESSAGE + int(sum(map(estimate, texts)))


class Window:
    """One model's context window: the host's figure or the table's, unless an overflow showed it smaller."""

    def __init__(self, name: str, model: Model, given: int | None, max_output_tokens: int | None) -> None:
        self.key = f"{name} {given}"  # a new `context_window` starts afresh
        self.unread = given is None and model.provider not in (Model.provider, "scripted") and _has_table()
        self._model, self._given, self._known, self._output = model, given, given, max_output_tokens

    def read(self) -> None:
        """It blocks the first time."""
        self._known, self.unread = _listed_window(self._model.name), False

    def budget(self, learned: int | None, ratio: float) -> float:
        """In estimated tokens, for each of which the provider counts `ratio`."""
        window = min(self._known or math.inf, learned or math.inf)
        reserved: float = 0
        if self._model.counts_output and window < math.inf:
            reserved = self._output or (0 if window == self._given else min(window / 8, _ROOM_FOR_A_REPLY))
        return (window - reserved) / ratio

    def after_overflow(self, tokens: int, ratio: float, said: Mapping[str, Any]) -> WindowLearned:
        """Whatever the provider said, the next budget is well below the `tokens` that it refused."""
        ratio = max(ratio, (said.get("tokens") or 0) / tokens)
        window = said.get("window") or max(int(tokens * ratio * _SHRINK), 1)
        allowed = self.budget(window, ratio)
        if allowed > tokens * 0.95:
            ratio *= allowed / (tokens * _SHRINK)
        return WindowLearned(self.key, window, ratio)


@cache
def _has_table() -> bool:
    return find_spec("genai_prices") is not None


@cache
def _listed_window(model: str) -> int | None:
    """The window that the `genai-prices` table gives for a model's name. No network is used."""
    from genai_prices.data_snapshot import get_snapshot

    try:  # as "litellm", it also reads gateways' names such as openai/gpt-4o
        _, info = get_snapshot().find_provider_model(model, None, "litellm", None)
    except LookupError:
        return None
    window: int | None = info.context_window
    return window
