import os
import tracemalloc
from hashlib import sha256

import pytest

from repertory.codecs.errors import CorruptError, StoreError
from repertory.runtime.stores import Batch, MemoryStore, open_store
from repertory.runtime.stores.copy import copy_store


def everything(owner, text):
    return Batch([], [(owner, 0, [text])], {owner: text}, {sha256(text).hexdigest(): text}, owner)


def test_the_copy_is_one_moment_of_a_running_store(where, tmp_path, opened):
    source, target = opened(where), opened(tmp_path / "copy")
    source.claim()
    source.commit([everything(b"%04d" % number, b"text") for number in range(1000)])
    stages = []

    def progress(stage, totals):
        stages.append(stage)
        source.commit([Batch(erase=[b""])])

    copied = copy_store(opened(where, readonly=True), target, progress)
    assert (copied.records, copied.items, copied.references) == (1000, 1000, 1000)
    assert stages == ["copying", "copying", "verifying", "verifying"]
    assert target.read(b"0999") == [b"text"]


@pytest.mark.parametrize("scheme", ["", "sqlite:///"])
def test_erased_text_is_not_in_the_copy(tmp_path, opened, scheme):
    source, target = opened(tmp_path / "source"), opened(f"{scheme}{tmp_path}/target/store")
    source.commit([everything(b"alice", b"a secret " * 900), everything(b"bob", b"kept text")])
    source.commit([Batch(erase=[b"alice"])])
    assert b"a secret" in (tmp_path / "source/data.mdb").read_bytes()
    copy_store(source, target)
    target.close()
    written = b"".join(file.read_bytes() for file in (tmp_path / "target").rglob("*") if file.is_file())
    assert b"kept text" in written and b"a secret" not in written and b"alice" not in written


@pytest.mark.parametrize("stage", ["copying", "verifying"])
def test_a_killed_copy_is_refused(tmp_path, spawn, stage):
    code = f"""
        from repertory.runtime.stores.copy import copy_store
        source = MemoryStore()
        source.commit([Batch(records={{b"k": b"v"}})])
        copy_store(source, open_store(where), lambda stage, _: stage == {stage!r} and os._exit(7))
    """
    assert spawn(tmp_path, code).wait() == 7
    for readonly in False, True:
        with pytest.raises(CorruptError, match="did not finish"):
            open_store(tmp_path, readonly=readonly)


def test_a_target_that_is_not_empty_is_untouched():
    target = MemoryStore()
    target.commit([Batch(appends=[(b"s", 0, [b"x"])])])
    with pytest.raises(StoreError, match="not empty"):
        copy_store(MemoryStore(), target)
    assert list(target.dump()) == [Batch(appends=[(b"s", 0, [b"x"])])]


def test_verification_catches_a_target_that_loses_data():
    class Forgetful(MemoryStore):
        def commit(self, batches):
            return super().commit([batch for batch in batches if not batch.appends])

    source = MemoryStore()
    source.commit([everything(b"a", b"text")])
    with pytest.raises(CorruptError, match="does not hold"):
        copy_store(source, Forgetful())


def test_memory_does_not_follow_the_size_of_the_store(tmp_path, opened):
    source, target = opened(tmp_path / "source"), opened(tmp_path / "target")
    source.commit([Batch(records={b"%d" % number: os.urandom(1 << 20)}) for number in range(64)])
    tracemalloc.start()
    try:
        assert copy_store(source, target).size == 64 << 20
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
