"""The providers' wire formats. Each is imported when it is first named."""

from functools import cache
from importlib import import_module

from repertory.codecs.errors import DefinitionError
from repertory.codecs.wire.base import Wire

WIRE_NAMES = ("chat", "responses", "messages")


@cache
def wire_named(name: str) -> Wire:
    if name not in WIRE_NAMES:
        raise DefinitionError(f"there is no wire format {name!r}; choose from {', '.join(WIRE_NAMES)}")
    wire: Wire = import_module(f"{__name__}.{name}").WIRE
    return wire
