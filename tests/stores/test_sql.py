import os
import signal
import sqlite3
import stat
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import pytest

from repertory.codecs.errors import ConflictError, CorruptError, FormatError, OwnershipError, StoreError
from repertory.runtime.stores import ABSENT, Batch, open_store
from tests.stores import proxy as faults
from tests.stores.postgres import PASSWORD


@pytest.fixture
def proxy(postgres, postgres_url):
    with closing(faults.Proxy(postgres.port)) as proxy:
        proxy.url = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        yield proxy


def append(head, **more):
    return Batch(appends=[(b"s", head, [b"item"])], **more)


def test_sqlite_files_are_private(tmp_path, opened):
    opened(f"sqlite:///{tmp_path}/store.db").claim()
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}


def test_newer_tables_are_refused_untouched(tmp_path):
    file = tmp_path / "store.db"
    open_store(f"sqlite:///{file}").close()
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE repertory_version SET version = 2")
    before = file.read_bytes()
    with pytest.raises(FormatError, match="version 2"):
        open_store(f"sqlite:///{file}")
    assert file.read_bytes() == before


def test_a_truncated_sqlite_file_is_named(tmp_path):
    open_store(f"sqlite:///{tmp_path}/store.db").close()
    os.truncate(tmp_path / "store.db", 5000)
    with pytest.raises(CorruptError, match=r"store\.db"):
        open_store(f"sqlite:///{tmp_path}/store.db")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://repertory:SECRET@127.0.0.1:{port}/postgres",
        "postgresql://repertory@127.0.0.1:{port}/postgres?password=SECRET",
        "postgresql://repertory:x@SECRET@127.0.0.1:{port}/postgres",
        "postgresql://repertory:SECRET/postgres",
        "mysql://repertory:SECRET@127.0.0.1:{port}/postgres",
    ],
)
def test_no_error_shows_a_password(postgres, url):
    with pytest.raises(StoreError) as caught:
        open_store(url.format(port=postgres.port))
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_hosts_may_create_the_tables_at_once(where, opened):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(opened, [where] * 4))
    assert [store.commit([append(head)]) for head, store in enumerate(stores)] == [[None]] * 4
    assert PASSWORD not in repr(stores[0])


def test_round_trips_do_not_follow_the_size_of_a_group(proxy, opened):
    store = opened(proxy.url)
    store.commit([])
    before = proxy.requests
    names = [b"%03d" % number for number in range(50)]
    store.commit([Batch([(b"e", ABSENT)], [(name, 0, [b"x"])], {name: b"v"}) for name in names])
    assert proxy.requests - before == 4


def test_a_connection_lost_before_commit_goes_unnoticed(proxy, opened):
    store = opened(proxy.url)
    store.claim()
    proxy.trigger, proxy.fault = b"INSERT INTO repertory_appends", faults.lose_request
    assert store.commit([append(0)]) == [None]
    assert proxy.struck.is_set() and store.read(b"s") == [b"item"]


@pytest.mark.parametrize(
    ("fault", "landed"), [(faults.lose_request, 0), (faults.lose_reply, 1), (faults.deliver_late, 0)]
)
def test_the_first_read_after_a_lost_commit_is_final(proxy, postgres_url, opened, fault, landed):
    store = opened(proxy.url)
    store.claim()
    proxy.trigger, proxy.fault = b"COMMIT\0", fault
    with pytest.raises(StoreError):
        store.commit([append(0)])
    assert store.head(b"s") == landed
    proxy.resume.set()
    proxy.ended.wait()
    assert store.head(b"s") == landed
    assert store.commit([append(landed)]) == [None]
    with pytest.raises(OwnershipError):
        opened(postgres_url).claim()


@pytest.mark.slow
def test_it_goes_on_after_the_server_crashes_unless_another_took_over(postgres, postgres_url, opened):
    store = opened(postgres_url)
    store.claim()
    store.commit([append(0)])
    postgres.stop("immediate")
    for attempt in lambda: store.head(b"s"), lambda: store.commit([append(1)]):
        with pytest.raises(StoreError):
            attempt()
    postgres.start()
    assert store.head(b"s") == 1 and store.commit([append(1)]) == [None]
    postgres.restart()
    opened(postgres_url).claim()
    with pytest.raises(OwnershipError):
        store.commit([append(2)])
    assert store.head(b"s") == 2


@pytest.mark.parametrize("records", [{}, {b"epoch": b"1"}], ids=["absent", "present"])
def test_a_takeover_waits_for_a_commit_that_it_would_fence(postgres, proxy, postgres_url, opened, records):
    old, new = opened(proxy.url), opened(postgres_url)
    new.commit([Batch(records=records)])
    fence = [(b"epoch", new.get(b"epoch").revision if records else ABSENT)]

    def take_over():
        assert new.commit([Batch(fence, records={b"epoch": b"2"})]) == [None]
        return new.head(b"s")

    proxy.trigger, proxy.fault = b"COMMIT\0", faults.deliver_late
    with pytest.raises(StoreError):
        old.commit([append(0, expect=fence)])
    with ThreadPoolExecutor(1) as pool:
        takeover = pool.submit(take_over)
        while not (takeover.done() or postgres.execute("SELECT 1 FROM pg_locks WHERE NOT granted")):
            pass
        proxy.resume.set()
        proxy.ended.wait()
        assert takeover.result() == new.head(b"s") == 1
    assert isinstance(old.commit([append(1, expect=fence)])[0], ConflictError)


def test_an_erase_never_takes_a_blob_that_another_host_just_gained(postgres_url, opened):
    digest = sha256(b"shared").hexdigest()

    def churn(owner):
        store = opened(postgres_url)
        for _ in range(30):
            store.commit([Batch(blobs={digest: b"shared"}, owner=owner)])
            assert store.blob(digest) == b"shared"
            store.commit([Batch(erase=[owner])])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, [b"a", b"b", b"c"]))
    assert opened(postgres_url).blob(digest) is None


@pytest.mark.slow
def test_a_frozen_writer_is_removed_and_then_fenced(postgres, postgres_url, opened, spawn):
    store = opened(postgres_url)
    frozen = spawn(
        postgres_url,
        """
        store = open_store(where)
        print("open")
        while True:
            try:
                head = store.head(b"s")
                if (outcome := store.commit([Batch([(b"epoch", ABSENT)], [(b"s", head, [b"x"])])])[0]):
                    break
            except StoreError:
                pass
        print(type(outcome).__name__)
        """,
    )
    frozen.stdout.readline()
    holding = "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL"
    while True:
        frozen.send_signal(signal.SIGSTOP)
        if postgres.execute(holding):
            break
        frozen.send_signal(signal.SIGCONT)
        store.head(b"s")
    assert store.commit([Batch(records={b"epoch": b"2"})]) == [None]
    head = store.head(b"s")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.stdout.readline() == "ConflictError\n" and store.head(b"s") == head


@pytest.mark.slow
def test_a_writer_stalled_in_the_middle_of_a_statement_is_removed(proxy, postgres_url, opened):
    stalled, store = opened(proxy.url), opened(postgres_url)
    proxy.trigger, proxy.fault = b"INSERT INTO repertory_appends", faults.stall_halfway
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(stalled.commit, [append(0, expect=[(b"epoch", ABSENT)])])
        proxy.struck.wait()
        try:
            assert store.commit([Batch(records={b"epoch": b"2"})]) == [None]
        finally:
            proxy.resume.set()
        assert isinstance(outcomes.result()[0], ConflictError)
    assert store.head(b"s") == 0
