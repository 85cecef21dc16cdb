"""The tests that every `Store` must pass. Subclass `StoreConformance` and give it a `connect` fixture."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from hashlib import sha256

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from repertory.codecs.errors import ConflictError, CorruptError, OwnershipError
from repertory.runtime.stores import ABSENT, Batch, MemoryStore, Store
from repertory.runtime.stores.base import COPYING
from repertory.runtime.stores.copy import copy_store

__all__ = ["StoreConformance"]

Connect = Callable[[], Store]


def _blobs(*contents: bytes) -> dict[str, bytes]:
    return {sha256(content).hexdigest(): content for content in contents}


def _commit(store: Store, *batches: Batch) -> None:
    assert store.commit(batches) == [None] * len(batches)


def _revision(store: Store, key: bytes) -> int:
    row = store.get(key)
    return row.revision if row else ABSENT


class StoreConformance:
    """`connect` is a fixture. Each call of its value opens the same store, which each test finds empty."""

    examples = 25
    """How many runs of the state machine to compare with the model."""

    @pytest.fixture
    def reopen(self, connect: Connect) -> Iterator[Connect]:
        with ExitStack() as stack:
            yield lambda: stack.enter_context(closing(connect()))

    @pytest.fixture
    def store(self, reopen: Connect) -> Store:
        store = reopen()
        store.claim()
        return store

    def test_agrees_with_a_simple_model(self, store: Store) -> None:
        quick = settings(
            max_examples=self.examples,
            stateful_step_count=8,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(lambda: _Machine(store), settings=quick)  # type: ignore[arg-type]

    def test_a_stale_batch_fails_alone_and_whole(self, store: Store) -> None:
        stale = Batch([], [(b"new", 0, [b"x"]), (b"s", 0, [])], {b"k": b"x"}, _blobs(b"x"), b"o", [b"s"])
        first, second, third = store.commit(
            [Batch(appends=[(b"s", 0, [b"1"])]), stale, Batch(appends=[(b"s", 1, [b"2"])])]
        )
        assert first is None and isinstance(second, ConflictError) and third is None
        assert store.read(b"s") == [b"1", b"2"]
        assert (store.head(b"new"), store.get(b"k"), store.blob(*_blobs(b"x"))) == (0, None, None)

    def test_a_batch_sees_what_earlier_ones_in_its_group_did(self, store: Store) -> None:
        _commit(store, Batch(appends=[(b"s", 0, [b"old"])], records={b"k": b"old"}))
        held, absent = [(b"k", _revision(store, b"k"))], [(b"k", ABSENT)]
        outcomes = store.commit(
            [
                Batch(held, [(b"s", 1, [b"new"])], erase=[b""]),
                Batch(held),
                Batch(absent, [(b"s", 1, [b"newer"])], {b"k": b"new"}),
                Batch(absent),
            ]
        )
        assert [outcome is None for outcome in outcomes] == [True, False, True, False]
        assert store.read(b"s") == [b"new", b"newer"]

    def test_a_revision_never_comes_back(self, store: Store, reopen: Connect) -> None:
        revisions = set()
        for _ in range(3):
            _commit(store, Batch(records={b"k": b"same"}))
            revisions.add(_revision(store, b"k"))
            _commit(store, Batch(records={b"k": None}))
            store.close()
            store = reopen()
        assert len(revisions) == 3 and min(revisions) > 0

    def test_a_blob_lasts_as_long_as_its_last_owner(self, store: Store) -> None:
        blobs = _blobs(b"shared")
        _commit(store, *[Batch(blobs=blobs, owner=owner) for owner in (b"a", b"a", b"b")])
        _commit(store, Batch(erase=[b"a"]))
        assert store.blob(*blobs) == b"shared"
        _commit(store, Batch(erase=[b"b"]), Batch(blobs=blobs, owner=b"c"))
        assert store.blob(*blobs) == b"shared"
        _commit(store, Batch(erase=[b"c"]))
        assert store.blob(*blobs) is None

    def test_an_erase_matches_names_and_nothing_that_follows_them(self, store: Store) -> None:
        blobs = _blobs(b"x")
        _commit(store, Batch(appends=[(b"a", 0, [b"1"])], records={b"a": b"1"}, blobs=blobs, owner=b"a"))
        _commit(store, Batch(erase=[b"a\0", b"a" + bytes.fromhex(*blobs)[:1]]))
        assert store.read(b"a") == [b"1"] and store.get(b"a") and store.blob(*blobs) == b"x"

    def test_long_names_and_large_values(self, store: Store) -> None:
        name, value = b"\xff" * 470, bytes(range(256)) * 4096
        _commit(store, Batch([(name, ABSENT)], [(name, 0, [value, b""])], {name: value}, _blobs(value), name))
        assert [row[:2] for row in store.scan(name)] == [(name, value)]
        assert store.read(name) == [value, b""] and store.blob(*_blobs(value)) == value
        _commit(store, Batch(erase=[name]))
        assert list(store.dump()) == []

    def test_data_outlasts_the_owner(self, store: Store, reopen: Connect) -> None:
        _commit(store, Batch(appends=[(b"s", 0, [b"1"])], records={b"k": b"v"}, blobs=_blobs(b"x")))
        row = store.get(b"k")
        store.close()
        again = reopen()
        again.claim()
        assert (again.get(b"k"), again.read(b"s"), again.blob(*_blobs(b"x"))) == (row, [b"1"], b"x")

    def test_there_is_one_owner(self, store: Store, reopen: Connect) -> None:
        with pytest.raises(OwnershipError):
            reopen().claim()
        _commit(store, Batch(records={b"k": b"still mine"}))

    def test_two_handles_see_each_others_writes(self, store: Store, reopen: Connect) -> None:
        other = reopen()
        for head in 0, 2:
            _commit(store, Batch(appends=[(b"s", head, [b"mine"])]))
            _commit(store, Batch(appends=[(b"s", head + 1, [])]))
            _commit(other, Batch(appends=[(b"s", head + 1, [b"theirs"])]))
            assert isinstance(store.commit([Batch(appends=[(b"s", head + 1, [b"x"])])])[0], ConflictError)

    def test_racing_threads_lose_no_update(self, store: Store, reopen: Connect) -> None:
        def count(handle: Store) -> None:
            done = 0
            while done < 10:
                row = handle.get(b"n")
                value, revision = (row.value, row.revision) if row else (b"", ABSENT)
                done += handle.commit([Batch([(b"n", revision)], records={b"n": value + b"."})]) == [None]

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, [store, store, reopen(), reopen()]))
        assert [row.value for row in store.scan(b"n")] == [b"." * 40]

    def test_a_dump_is_one_view_while_commits_go_on(self, store: Store) -> None:
        _commit(store, Batch([], [(b"s", 0, [b"1"])], {b"a": b"1", b"b": b"1"}, _blobs(b"x"), b"o"))
        before = _Model.of(store)
        with closing(store.dump()) as dump:
            batches = [next(dump)]
            _commit(store, Batch(erase=[b""], records={b"z": b"2"}))
            batches += dump
        assert _Model(batches).contents() == before.contents()

    def test_copies_in_and_out(self, reopen: Connect) -> None:
        source, store, back = MemoryStore(), reopen(), MemoryStore()
        for name in b"a", b"b":
            _commit(source, Batch([], [(name, 0, [b"1", b"2"])], {name: b""}, _blobs(b"x", name), name))
        assert copy_store(source, store) == copy_store(store, back)
        assert _Model.of(back).contents() == _Model.of(source).contents()

    def test_an_unfinished_copy_cannot_be_claimed(self, reopen: Connect) -> None:
        _commit(reopen(), Batch(records={COPYING: b""}))
        with pytest.raises(CorruptError):
            reopen().claim()


class _Model:
    def __init__(self, batches: list[Batch]) -> None:
        self.records: dict[bytes, bytes] = {}
        self.streams: dict[bytes, list[bytes]] = {}
        self.references: dict[tuple[bytes, str], bytes] = {}
        self.revisions: dict[bytes, int | None] = {}  # None until the store has shown it
        assert all(map(self.apply, batches))

    @classmethod
    def of(cls, store: Store) -> "_Model":
        return cls(list(store.dump()))

    def contents(self) -> object:
        return self.records, self.streams, self.references

    def apply(self, batch: Batch) -> bool:
        if any(self.revisions.get(key, ABSENT) != revision for key, revision in batch.expect):
            return False
        if any(len(self.streams.get(stream, [])) != head for stream, head, _ in batch.appends):
            return False
        gone = tuple(batch.erase)
        self.streams = {name: items for name, items in self.streams.items() if not name.startswith(gone)}
        self.references = {pair: v for pair, v in self.references.items() if not pair[0].startswith(gone)}
        kept = {key: value for key, value in self.records.items() if not key.startswith(gone)}
        self.records = {key: value for key, value in (kept | batch.records).items() if value is not None}
        self.revisions = {key: None if key in batch.records else self.revisions[key] for key in self.records}
        self.streams |= {name: self.streams.get(name, []) + new for name, _, new in batch.appends if new}
        self.references |= {(batch.owner, digest): content for digest, content in batch.blobs.items()}
        return True


_NAMES = st.sampled_from([b"", b"a", b"a\0", b"a\xff", b"a\xff\xff", b"b", b"\xff"])
_STREAMS = [b"a\0", b"a\xff", b"b", b"\xff"]
_VALUES = st.sampled_from([b"", b"\0", b"one", b"two"])
_CONTENTS = [b"", b"blob"]
_MOSTLY_RIGHT = st.sampled_from([0, 0, 0, 0, 0, 0, 1, -1])
_SKETCHES = st.tuples(
    st.dictionaries(_NAMES, _MOSTLY_RIGHT, max_size=1),
    st.dictionaries(st.sampled_from(_STREAMS), st.tuples(_MOSTLY_RIGHT, st.lists(_VALUES, max_size=3))),
    st.dictionaries(_NAMES, st.none() | _VALUES, max_size=3),
    st.lists(st.sampled_from(_CONTENTS), max_size=2),
    _NAMES,
    st.lists(_NAMES, max_size=1),
)


class _Machine(RuleBasedStateMachine):
    def __init__(self, store: Store) -> None:
        super().__init__()
        _commit(store, Batch(erase=[b""]))
        self.store, self.model = store, _Model([])
        self.seen: set[tuple[bytes, int]] = set()

    @rule(data=st.data(), size=st.integers(0, 4))
    def commit(self, data: st.DataObject, size: int) -> None:
        group, applied = [], []
        for _ in range(size):
            expect, appends, records, contents, owner, erase = data.draw(_SKETCHES)
            group.append(
                Batch(
                    [(key, self._near_revision(key, off)) for key, off in expect.items()],
                    [(name, self._head(name) + off, items) for name, (off, items) in appends.items()],
                    records,
                    _blobs(*contents),
                    owner,
                    erase,
                )
            )
            applied.append(self.model.apply(group[-1]))
        assert [outcome is None for outcome in self.store.commit(group)] == applied
        self._compare()

    @rule(
        prefix=_NAMES, start=_NAMES, limit=st.integers(0, 4), first=st.integers(0, 6), stop=st.integers(0, 6)
    )
    def read_parts(self, prefix: bytes, start: bytes, limit: int, first: int, stop: int) -> None:
        keys = sorted(key for key in self.model.records if key.startswith(prefix) and key >= start)
        assert [row.key for row in self.store.scan(prefix, start, limit)] == keys[:limit]
        row = self.store.get(start)
        assert (row and row.value) == self.model.records.get(start)
        for stream in _STREAMS:
            items = self.model.streams.get(stream, [])
            assert self.store.head(stream) == len(items)
            assert self.store.read(stream, first) == items[first:]
            assert self.store.read(stream, first, stop) == items[first:stop]

    def _head(self, stream: bytes) -> int:
        return len(self.model.streams.get(stream, []))

    def _near_revision(self, key: bytes, off: int) -> int:
        """The right one, or else the one from before this group, or else absence."""
        if off == 0:
            return self.model.revisions.get(key) or ABSENT
        return _revision(self.store, key) if off > 0 else ABSENT

    def _compare(self) -> None:
        assert _Model.of(self.store).contents() == self.model.contents()
        for key, _, revision in self.store.scan(b""):
            if self.model.revisions[key] is None:
                assert revision > 0 and (key, revision) not in self.seen
                self.seen.add((key, revision))
                self.model.revisions[key] = revision
            assert revision == self.model.revisions[key]
        for digest, content in _blobs(*_CONTENTS).items():
            assert self.store.blob(digest) == (content if content in self.model.references.values() else None)
