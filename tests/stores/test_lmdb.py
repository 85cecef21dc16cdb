import os
import random
import shutil
import stat

import lmdb
import pytest

from repertory.codecs.errors import CorruptError
from repertory.runtime.stores import Batch, LmdbStore, open_store

KEYS = [b"key-%04d" % number for number in range(600)]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "store"
    store = LmdbStore(folder)
    store.commit([Batch(records={key: key[::-1] * 9}) for key in KEYS])
    store.commit([Batch(appends=[(b"journal", n, [b"item-%04d" % n])]) for n in range(300)])
    store.close()
    return folder


def read_everything(folder):
    store = open_store(folder, readonly=True)
    try:
        return [store.get(key) for key in KEYS], store.head(b"journal"), store.read(b"journal")
    finally:
        store.close()


def test_files_are_private(tmp_path, opened):
    (tmp_path / "made").mkdir(0o755)
    for folder in tmp_path / "made", tmp_path / "new":
        opened(folder).claim()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}


def test_opening_and_claiming_change_no_data(folder, opened):
    before = (folder / "data.mdb").read_bytes()
    store = opened(folder)
    store.claim()
    store.close()
    assert (folder / "data.mdb").read_bytes() == before


def test_another_name_for_the_folder_shares_the_environment(folder, tmp_path, opened):
    (tmp_path / "link").symlink_to(folder)
    assert opened(folder).get(KEYS[0]) == opened(tmp_path / "link").get(KEYS[0])


@pytest.mark.parametrize("length", [0, 100, 4096, 4300, 8192, 40_000])
def test_a_truncated_file_is_named_and_left_alone(folder, length):
    data = folder / "data.mdb"
    data.write_bytes(kept := data.read_bytes()[:length])
    with pytest.raises(CorruptError, match=str(data)):
        open_store(folder)
    assert data.read_bytes() == kept


def test_a_file_that_lacks_only_free_pages_is_healthy(tmp_path):
    store = LmdbStore(tmp_path)
    for size in 1, 1, 1, 1, 1_000_000, 1, 1, 1, 1:  # the large value's pages are last, and then free
        store.commit([Batch(records={b"k": b"x" * size})])
    store.close()
    data = tmp_path / "data.mdb"
    with lmdb.open(str(tmp_path), readonly=True) as environment:
        used = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    os.truncate(data, used - 100_000)
    store = LmdbStore(tmp_path)
    assert store.get(b"k").value == b"x"
    store.close()


def test_truncation_while_open_is_an_error(folder, run):
    code = """
        store = open_store(where)
        os.truncate(where + "/data.mdb", 0)
        for attempt in lambda: store.get(b"key-0001"), lambda: store.commit([]), lambda: open_store(where):
            try:
                attempt()
            except CorruptError as error:
                print(error)
    """
    assert ["data.mdb" in line for line in run(folder, code)] == [True] * 3


def test_a_deleted_data_file_is_not_a_new_store(folder):
    (folder / "data.mdb").unlink()
    with pytest.raises(CorruptError, match="missing"):
        open_store(folder)


@pytest.mark.parametrize("text", [b"key-0123", b"3210-yek", b"item-0299", b"journal"])
def test_a_changed_key_or_value_is_never_returned_or_missed(folder, text):
    data = folder / "data.mdb"
    data.write_bytes(data.read_bytes().replace(text, b"X" + text[1:]))
    with pytest.raises(CorruptError, match=str(data)):
        read_everything(folder)


def test_random_damage_is_reported_or_harmless(folder, tmp_path):
    healthy, original = read_everything(folder), (folder / "data.mdb").read_bytes()
    dice, reported = random.Random(1), 0
    for _ in range(60):
        at, size = dice.randrange(8192, len(original.rstrip(b"\0"))), dice.choice([1, 8, 512])
        (folder / "data.mdb").write_bytes(original[:at] + dice.randbytes(size) + original[at + size :])
        try:
            assert read_everything(folder) == healthy
        except CorruptError:
            reported += 1
    assert reported > 10


@pytest.mark.parametrize("room", [0, 100, 500_000])
def test_a_full_disk_is_typed_and_passes(folder, run, room):
    code = f"""
        store = open_store(where)
        store.claim()
        limit = os.path.getsize(where + "/data.mdb") + {room}
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        append = lambda head: store.commit([Batch(appends=[(b"s", head, [bytes(9000)])])])
        try:
            for head in range(1000):
                assert append(head) == [None]
        except StoreFullError:
            print(store.head(b"s") == head)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        print(append(head), len(store.read(b"s")) == head + 1)
    """
    assert run(folder, code) == ["True", "[None] True"]


def test_it_opens_under_a_limit_on_address_space(folder, opened, run):
    opened(folder).commit([Batch(records={b"k": b"v"})])
    code = """
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        store = open_store(where)
        print(store.commit([Batch(records={b"big": bytes(20 << 20)})]), store.get(b"k").value)
    """
    assert run(folder, code) == ["[None] b'v'"]


def test_a_killed_reader_does_not_make_the_file_grow_for_ever(folder, opened, spawn):
    store = opened(folder)
    reader = spawn(folder, "dump = open_store(where, readonly=True).dump(); next(dump); print(); input()")
    reader.stdout.readline()
    reader.kill()
    reader.wait()
    sizes = []
    for _ in range(2):
        for _ in range(140):
            store.commit([Batch(records={b"k": b"v"})])
        sizes.append((folder / "data.mdb").stat().st_size)
    assert sizes[1] < sizes[0] * 1.1


@pytest.mark.slow
def test_it_grows_to_a_gigabyte_under_a_reader(tmp_path, opened, spawn):
    folder = tmp_path / "store"
    store = opened(folder)
    reader = spawn(
        folder,
        """
        store = open_store(where, readonly=True)
        print("open")
        while (head := store.head(b"s")) < 1024:
            assert not head or store.read(b"s", head - 1, head) == [bytes([(head - 1) % 256]) * (1 << 20)]
            time.sleep(0.01)
        print(head)
        """,
    )
    assert reader.stdout.readline() == "open\n"
    try:
        for first in range(0, 1024, 16):
            heads = range(first, first + 16)
            store.commit([Batch(appends=[(b"s", n, [bytes([n % 256]) * (1 << 20)])]) for n in heads])
        assert reader.stdout.readline() == "1024\n"
    finally:
        shutil.rmtree(folder)


def test_a_new_owner_sees_the_last_commit_of_a_killed_one(tmp_path, run):
    """With the lock table kept alive by a reader, LMDB hides that commit until the next write."""
    code = """
        for attempt in range(25):
            ready, tell = os.pipe()
            if not (child := os.fork()):
                store = open_store(where)
                for head in range(store.head(b"s"), 10**9):
                    store.commit([Batch(appends=[(b"s", head, [b"x"])])])
                    os.write(tell, b".")
            os.read(ready, 1)
            store = open_store(where)
            time.sleep(attempt / 10_000)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            store.claim()
            print(store.commit([Batch(appends=[(b"s", store.head(b"s"), [b"y"])])]))
            store.close()
    """
    assert run(tmp_path, code) == ["[None]"] * 25


def test_staged_is_called_before_the_commit_lands(tmp_path, opened):
    store, seen = opened(tmp_path), []
    store.commit([Batch(appends=[(b"s", 0, [b"x"])])], staged=lambda: seen.append(store.head(b"s")))
    assert seen == [0] and store.head(b"s") == 1
