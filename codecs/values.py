"""Users' values as plain JSON data, so that a live run and its replay see the same thing."""

import hashlib
import json
import math
from datetime import timedelta
from typing import Any

import msgspec

from repertory.codecs.errors import InputError, LimitError
from repertory.codecs.text import clean_text

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100

_canonical = msgspec.json.Encoder(order="sorted")


def canonical_json(value: Any) -> bytes:
    """Compact UTF-8 JSON with sorted keys: equal data gives equal bytes."""
    return _canonical.encode(value)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def plain(value: Any, what: str) -> Any:
    """`value` as JSON data within the limits, or an `InputError` that names `what`."""
    if value is None or (type(value) is str and len(value) < MAX_BYTES // 6 and value.isascii()):
        return value  # even if every character were escaped, it would fit
    try:
        lowered = value if type(value) is str else msgspec.to_builtins(value, enc_hook=_lower)
        _check(lowered, what)
        encoded = _encode(lowered)
    except RecursionError:
        raise LimitError(f"{what} is nested more than {MAX_DEPTH} levels deep") from None
    except TypeError as error:
        raise InputError(f"{what} is not JSON data: {error}") from None
    if len(encoded) > MAX_BYTES + 2:  # a text's two quotes are not its own
        raise LimitError(f"{what} is {len(encoded):,} bytes as JSON; the limit is {MAX_BYTES:,}")
    return msgspec.json.decode(encoded)


def _check(value: Any, what: str) -> None:
    """Level by level, since a call for each item would cost more than all the rest of `plain`."""
    level, depth = [value], 0
    while level:
        inner: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is str:
                continue
            if kind is dict or kind is list or kind is tuple:
                if depth >= MAX_DEPTH:
                    raise LimitError(f"{what} is nested more than {MAX_DEPTH} levels deep")
                inner += item.values() if kind is dict else item
            elif kind is int and not -(2**63) <= item < 2**64:
                raise LimitError(f"{what} holds an integer of more than 64 bits; pass it as a string")
            elif kind is float and not math.isfinite(item):
                raise InputError(f"{what} holds {item}, which JSON cannot carry")
        level, depth = inner, depth + 1


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate
        return clean_text(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def seconds(duration: float | timedelta | None, what: str) -> float | None:
    if duration is None:
        return None
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise InputError(f"{what} must be a timedelta or a number of seconds, zero or more, not {duration!r}")
    return float(value)


def _lower(item: Any) -> Any:
    if hasattr(item, "model_dump"):
        return item.model_dump(mode="json", by_alias=True)
    if isinstance(item, str):
        return clean_text(item)
    if isinstance(item, int):
        return int(item)
    if isinstance(item, float):
        return float(item)
    raise TypeError(f"a value of type {type(item).__name__} cannot be stored")
