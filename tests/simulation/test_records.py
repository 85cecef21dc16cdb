"""Every type of record survives its envelope, and no bytes make the decoder raise an untyped error."""

import contextlib
import struct
import zlib
from random import Random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect as types

from repertory.codecs.envelope import FORMAT, any_record, seal, sealed_at, unseal
from repertory.codecs.errors import CorruptError, FormatError

RECORDS = {kind.tag: kind for kind in types.type_info(any_record()).types}
TEXTS = ["", "a", "\0", "\U0001f600", "long " * 1000]
PLAIN = {
    types.AnyType: [None, 1, -0.5, True, [], {"a": [{"type": "ended"}]}, *TEXTS, {TEXTS[-1]: TEXTS}],
    types.NoneType: [None],
    types.BoolType: [False, True],
    types.IntType: [0, 1, -1, 2**63 - 1],
    types.FloatType: [0.0, 1.0, 1.8e9 + 0.1, float("inf")],
    types.StrType: TEXTS,
    types.BytesType: [b"", b"\0", b"\xff" * 5000],
}


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def make(kind, random):
    """A value of any declared type, so that a new record or field is covered by itself."""
    if type(kind) in PLAIN:
        return random.choice(PLAIN[type(kind)])
    if isinstance(kind, types.LiteralType):
        return random.choice(kind.values)
    if isinstance(kind, types.UnionType):
        return make(random.choice(kind.types), random)
    if isinstance(kind, types.TupleType):
        return tuple(make(each, random) for each in kind.item_types)
    if isinstance(kind, types.VarTupleType | types.ListType):
        items = [make(kind.item_type, random) for _ in range(random.randrange(3))]
        return tuple(items) if isinstance(kind, types.VarTupleType) else items
    if isinstance(kind, types.DictType):
        return {
            make(kind.key_type, random): make(kind.value_type, random) for _ in range(random.randrange(3))
        }
    fields = [each for each in kind.fields if each.required or random.random() < 0.6]
    return kind.cls(**{each.name: make(each.type, random) for each in fields})


def test_every_type_of_record_round_trips():
    assert len(RECORDS) > 50
    random = Random(0)
    for kind in [*RECORDS.values()] * 30:
        record, blobs = make(kind, random), {}
        sealed = seal(record, blobs, 12.5)
        assert (unseal(sealed, blobs.__getitem__), sealed_at(sealed)) == (record, 12.5)


def with_checksum(payload, version=FORMAT, has_blobs=False):
    body = struct.pack("<B?d", version, has_blobs, 0.0) + payload
    return zlib.crc32(body).to_bytes(4, "little") + body


def no_blob(name):
    raise CorruptError(f"blob {name} is missing")


def decodes_or_is_refused(data, blob=no_blob):
    with contextlib.suppress(CorruptError, FormatError):
        assert type(unseal(data, blob)).__struct_config__.tag in RECORDS


SAMPLE = st.builds(make, st.sampled_from([*RECORDS.values()]), st.integers().map(Random))


@seeded(60)
@given(SAMPLE, st.data())
def test_a_changed_or_shortened_record_is_always_noticed(record, data):
    sealed = seal(record, {})
    at = data.draw(st.integers(0, len(sealed) - 1))
    flipped = sealed[:at] + bytes([sealed[at] ^ data.draw(st.integers(1, 255))]) + sealed[at + 1 :]
    for damaged in (flipped, sealed[:at], sealed + b"\0"):
        with pytest.raises(CorruptError):
            unseal(damaged, no_blob)


@seeded(200)
@given(st.binary(max_size=40), st.integers(0, 2), st.booleans())
def test_any_bytes_under_a_good_checksum(payload, version, has_blobs):
    decodes_or_is_refused(with_checksum(payload, version, has_blobs))


@seeded(30)
@given(SAMPLE, st.integers())
def test_a_mutated_payload_under_a_good_checksum(record, seed):
    payload, random = seal(record, {})[len(with_checksum(b"")) :], Random(seed)
    for _ in range(100):
        mutated = bytearray(payload)
        for _ in range(random.randint(1, 3)):
            mutated[random.randrange(len(mutated))] = random.randrange(256)
        for has_blobs in (False, True):
            decodes_or_is_refused(with_checksum(bytes(mutated), FORMAT, has_blobs), lambda name: b"\xff")


@pytest.mark.parametrize("has_blobs", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        b"\x91" * 100_000,  # nested without end
        b"\xdd\xff\xff\xff\xff",  # an array of four billion
        b"\xdb\xff\xff\xff\xff",
        b"\x81\x90\xc0",  # a list as a key
        b"\x81\x80\xc0",
        b"\xd6\xff\xff\xff\xff\xff",  # a timestamp
        b"\xc7\x0c\xff" + b"\x7f" * 12,
        b"\xd4\x07\x00",  # an extension that is not ours
        b"\xa1\xff",
    ],
    ids=lambda value: value[:6].hex(),
)
def test_awkward_messagepack_in_a_field_of_any_type(value, has_blobs):
    start = msgspec.msgpack.encode({"type": "call_ended", "call_id": "c", "value": None})[:-1]
    decodes_or_is_refused(with_checksum(start + value, FORMAT, has_blobs))
