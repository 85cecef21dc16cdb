"""The stored form of a record: format version, checksum, time, and a tagged MessagePack payload.

A long text or file inside a record moves to a blob, so it is stored once however often it recurs.
"""

import struct
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, Union

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from repertory.codecs.errors import CorruptError, FormatError
from repertory.codecs.record import RECORD_TYPES, Record
from repertory.codecs.values import digest

FORMAT = 1
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""For each older format, the step that turns one of its records into the next format's."""

_LARGE_RECORD = 4096
_LARGE_CONTENT = 2048
_MANY_MEMBERS = 16
_TEXT, _BYTES = 1, 2

# The checksum, and then the format, come first in every format.
_FIELDS = struct.Struct("<B?d")  # format, has blobs, time
_PAYLOAD = 4 + _FIELDS.size
_encode = Encoder().encode


def seal(record: Record, blobs: dict[str, bytes], at: float = 0.0) -> bytes:
    """The envelope of `record`. The blobs that it needs are added to `blobs`."""
    payload = _encode(record)
    has_blobs = len(payload) > _LARGE_RECORD
    if has_blobs:
        payload = _encode(_move_to_blobs(builtins_of(record), blobs))
    body = _FIELDS.pack(FORMAT, has_blobs, at) + payload
    return zlib.crc32(body).to_bytes(4, "little") + body


def unseal(data: bytes, blob: Callable[[str], bytes]) -> Any:
    if len(data) < _PAYLOAD or zlib.crc32(data[4:]) != int.from_bytes(data[:4], "little"):
        raise CorruptError("its checksum does not match")
    version, has_blobs = data[4], data[5]
    if version > FORMAT:
        raise FormatError(f"it is in format {version}, and this release reads up to format {FORMAT}")
    decoder = _decoder(len(RECORD_TYPES))

    def fetch(code: int, name: memoryview) -> str | bytes:
        content = blob(name.hex())
        return content.decode() if code == _TEXT else content

    try:
        if version == FORMAT and not has_blobs:
            return decoder.decode(data[_PAYLOAD:])
        fields = msgspec.msgpack.decode(data[_PAYLOAD:], ext_hook=fetch)
        for older in range(version, FORMAT):
            fields = UPGRADES[older](fields)
        return msgspec.convert(fields, decoder.type, builtin_types=(bytes,))
    except (msgspec.DecodeError, KeyError, UnicodeDecodeError, RecursionError) as error:
        raise CorruptError(f"it is not a record of format {version}: {error}") from None


def sealed_at(data: bytes) -> float:
    at: float = _FIELDS.unpack_from(data, 4)[2]
    return at


def builtins_of(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def any_record() -> Any:
    """The union of all types of record."""
    return Union[tuple(kind for kind in RECORD_TYPES if not kind.__subclasses__())]  # noqa: UP007


@cache
def _decoder(known_types: int) -> "Decoder[Any]":
    return Decoder(any_record())


def _move_to_blobs(value: Any, blobs: dict[str, bytes], among: int = 1) -> Any:
    if among > _MANY_MEMBERS and len(_encode(value)) < _LARGE_CONTENT:
        return value  # one of many is likely small, and encoding it is quicker than walking it
    kind = type(value)
    if kind is dict:
        return {key: _move_to_blobs(item, blobs, len(value)) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [_move_to_blobs(item, blobs, len(value)) for item in value]
    if (kind is str or kind is bytes) and len(value) >= _LARGE_CONTENT:
        content = value.encode() if kind is str else value
        name = digest(content)
        blobs[name] = content
        return Ext(_TEXT if kind is str else _BYTES, bytes.fromhex(name))
    return value
