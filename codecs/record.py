"""The two bases of everything that is stored."""

from typing import Any, dataclass_transform

import msgspec

RECORD_TYPES: list[type["Record"]] = []


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable part of a record."""


class Record(Value, tag_field="type"):
    """An immutable value that is stored or sent alone. Each subclass names its own `tag`."""

    def __init_subclass__(cls, **options: Any) -> None:
        RECORD_TYPES.append(cls)
