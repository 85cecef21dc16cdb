"""Owners, readers and forks, on every store that outlives a process."""

import os
import socket

import pytest

from repertory.codecs.errors import OwnershipError, StoreError
from repertory.runtime.stores import Batch, open_store


def test_a_second_process_is_told_the_owner_and_can_read(where, opened, run):
    store = opened(where)
    store.claim()
    store.commit([Batch(records={b"k": b"v"})])
    value, refusal, readonly = run(
        where,
        """
        reader = open_store(where, readonly=True)
        print(reader.get(b"k").value)
        for attempt in open_store(where).claim, lambda: reader.commit([Batch(erase=[b""])]):
            try:
                attempt()
            except StoreError as error:
                print(type(error).__name__, error)
        """,
    )
    assert value == "b'v'" and "read-only" in readonly
    assert (
        refusal.startswith("OwnershipError")
        and f"pid {os.getpid()} on {socket.gethostname()[:30]}" in refusal
    )


def test_an_owner_may_open_after_a_reader_and_outlive_it(where, opened):
    opened(where).close()
    reader, owner = opened(where, readonly=True), opened(where)
    owner.claim()
    owner.commit([Batch(records={b"k": b"v"})])
    assert reader.get(b"k").value == b"v"
    reader.close()
    assert owner.get(b"k").value == b"v"
    with pytest.raises(StoreError, match="closed"):
        reader.get(b"k")


def test_reading_a_missing_store_creates_nothing(where, tmp_path):
    for _ in range(2):
        with pytest.raises(StoreError, match="There is no store"):
            open_store(where, readonly=True)
    assert list(tmp_path.iterdir()) == []


def test_a_killed_owner_loses_nothing_and_its_child_keeps_no_claim(where, opened, spawn):
    owner = spawn(
        where,
        """
        store = open_store(where)
        store.claim()
        if not os.fork():
            print("forked")
            sys.stdin.read()  # outlives the owner, until the test ends
            os._exit(0)
        time.sleep(0.05)
        for head in range(10**9):
            store.commit([Batch(appends=[(name, head, [b"x"])]) for name in (b"a", b"b")])
            print(head + 1)
        """,
    )
    lines = {owner.stdout.readline().strip() for _ in range(21)}
    assert "forked" in lines
    store = opened(where)
    with pytest.raises(OwnershipError, match=f"pid {owner.pid} "):
        store.claim()
    owner.kill()
    owner.wait()
    store.claim()
    assert store.head(b"a") == store.head(b"b") >= 20
    assert store.commit([Batch(appends=[(b"a", store.head(b"a"), [b"y"])])]) == [None]


def test_forked_children_are_refused_and_leave_the_parent_unharmed(where, opened, spawn):
    parent = spawn(
        where,
        """
        import threading
        store = open_store(where)
        store.claim()
        store.commit([Batch(records={b"a": b"1", b"b": b"2"})])
        dump, done = store.dump(), threading.Event()
        next(dump)

        def write():
            while not done.is_set():
                store.commit([Batch(records={b"b": os.urandom(9)})])

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        for action in int, store.close, lambda: store.get(b"a"), lambda: store.commit([]), dump.__next__:
            if not (child := os.fork()):
                try:
                    action()
                    print("quiet")
                except OwnershipError as error:
                    print("refused" if "forked" in str(error) else error)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        assert writer.is_alive() and next(dump).records == {b"b": b"2"}
        done.set()
        writer.join()
        print(store.get(b"a").value)
        sys.stdin.read()
        """,
    )
    lines = [parent.stdout.readline().strip() for _ in range(6)]
    assert lines == ["quiet", "quiet", "refused", "refused", "refused", "b'1'"]
    with pytest.raises(OwnershipError):
        opened(where).claim()
