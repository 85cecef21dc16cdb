"""Where things are in a store, and the records that the shell keeps about every actor.

format                     Format
e <shard> | e*             Epoch: who may write that shard, or the whole store
a <address>                Header
u <shard> <address>        index: has work to do when the store is opened
t <shard> <due> <address>  index: its next timer
s <label> 0 <address>      index: rests with this status, or has something pending
x <address> 0 <name>       the actor's own records: Snapshot, Pointer, its descendants
x <address> 0 <name> 0     the actor's streams, the journal among them
"""

import struct
from typing import Any

from repertory.codecs.record import Record

FORMAT_KEY = b"format"
WHOLE_STORE_EPOCH = b"e*"
HEADERS = b"a"
UNFINISHED = b"u"
JOURNAL = "journal"
SNAPSHOT = "snapshot"
DESCENDANT = "descendant/"

_DUE = struct.Struct(">d")  # positive doubles sort as their bytes do


class Format(Record, tag="format"):
    """Empty: its envelope carries the newest format that has written to the store."""


class Epoch(Record, tag="epoch"):
    """Its revision is the epoch."""

    owner: str


class Mark(Record, tag="mark"):
    """Empty: the value of an index entry, whose key says it all."""


class Header(Record, tag="header"):
    """What listings show of an actor, and what its index entries are made from."""

    kind: str
    status: str = "idle"
    reason: str = ""
    labels: tuple[str, ...] = ()
    unfinished: bool = False
    due: float | None = None
    held: str = ""  # why it may not go on until an operator releases it
    updated: float = 0.0


class Born(Record, tag="born"):
    """The first fact of every journal."""

    kind: str
    incarnation: str
    root: str = ""  # for a child, the host's address that it descends from


class Snapshot(Record, tag="snapshot"):
    position: int
    layout: int
    state: Any


class Pointer(Record, tag="pointer"):
    """Finds a fact by name, so that state need hold nothing for past turns."""

    position: int


def epoch_key(shard: int) -> bytes:
    return b"e%02x" % shard


def header_key(address: str) -> bytes:
    return HEADERS + address.encode()


def own_prefix(address: str) -> bytes:
    return b"x%b\0" % address.encode()


def own_key(address: str, name: str) -> bytes:
    return f"x{address}\0{name}".encode()


def stream_key(address: str, name: str) -> bytes:
    return f"x{address}\0{name}\0".encode()


def unfinished_prefix(shard: int) -> bytes:
    return b"%b%c" % (UNFINISHED, shard)


def label_prefix(label: str) -> bytes:
    return b"s%b\0" % label.encode()


def timer_prefix(shard: int, due: float | None = None) -> bytes:
    return b"t%c%b" % (shard, b"" if due is None else _DUE.pack(due))


def timer_of(key: bytes) -> tuple[float, str]:
    return _DUE.unpack_from(key, 2)[0], key[2 + _DUE.size :].decode()


def index_keys(address: str, shard: int, header: Header) -> list[bytes]:
    name = address.encode()
    keys = [label_prefix(label) + name for label in header.labels] if header.labels else []
    if header.unfinished:
        keys.append(unfinished_prefix(shard) + name)
    if header.due is not None:
        keys.append(timer_prefix(shard, header.due) + name)
    return keys
