"""How many tokens a request takes, and how many it may."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

from repertory.codecs.context import Item
from repertory.codecs.messages import Call, File, Setup, Text
from repertory.codecs.values import canonical_json

Estimate = Callable[[str], int]

SMALLEST_WINDOW = 3_000  # no request below this needs the table of models, which is slow to import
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
    return tokens


def setup_tokens(setup: Setup, estimate: Estimate) -> int:
    schemas = [each for each in (setup.tools, setup.output_schema) if each]
    return (
        _EACH_MESSAGE
        + estimate(setup.instructions)
        + sum(estimate(canonical_json(s).decode()) for s in schemas)
    )


@cache
def has_table() -> bool:
    return find_spec("genai_prices") is not None


@cache
def listed_window(model: str) -> int | None:
    """The window that the `genai-prices` table gives for a model's name. It blocks the first time."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, info = get_snapshot().find_provider_model(model, None, None, None)
    except LookupError:
        return None
    window: int | None = info.context_window
    return window
