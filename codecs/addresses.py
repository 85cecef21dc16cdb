"""Addresses (`name/id`), their shards, and the ids derived from them."""

import hashlib
import re
import zlib

from repertory.codecs.errors import DefinitionError, InputError, LimitError
from repertory.codecs.text import clean_text

SHARDS = 64
MAX_ID_BYTES = 256
CHILD = "~"  # no definition's name starts with it, so hosts cannot send to a child

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_CHILD_ADDRESS = re.compile(f"{CHILD}{_NAME.pattern}/[0-3][0-9a-f]{{31}}")
_CONTROL = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def check_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DefinitionError(f"{what} name {name!r} must be 1 to 64 letters, digits, '_' or '-'")
    return name


def check_id(value: str, what: str, limit: int = MAX_ID_BYTES) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{what} must be a non-empty string, not {value!r:.80}")
    if _CONTROL.search(value):
        raise InputError(f"{what} {value!r:.80} holds a control character or a lone surrogate")
    if len(value.encode()) > limit:
        raise LimitError(f"{what} is {len(value.encode()):,} bytes long; the limit is {limit}")
    return clean_text(value)


def check_address(address: str) -> str:
    """An address that a host may name. A child's is among them, for reading only."""
    name, slash, identity = address.partition("/") if isinstance(address, str) else ("", "", "")
    if not (slash and _NAME.fullmatch(name)) and not (name and _CHILD_ADDRESS.fullmatch(address)):
        raise InputError(f"{address!r:.80} is not an address; write 'definition-name/any-id'")
    return f"{name}/{check_id(identity, 'the id in an address')}"


def name_of(address: str) -> str:
    return address.partition("/")[0].removeprefix(CHILD)


def shard_of(address: str) -> int:
    if address[0] == CHILD:
        return int(address[-32:-30], 16)
    return zlib.crc32(address.encode()) % SHARDS


def child_address(name: str, parent: str, seed: str) -> str:
    """A child lives on its parent's shard, so a delegation never crosses machines."""
    return f"{CHILD}{name}/{shard_of(parent):02x}{short_hash(seed, 15)}"


def short_hash(text: str, size: int = 12) -> str:
    return hashlib.blake2b(text.encode(), digest_size=size).hexdigest()
