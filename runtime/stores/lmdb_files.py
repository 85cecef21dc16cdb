"""The files of an LMDB store: made whole, checked before they are read, and opened once a process."""

import errno
import fcntl
import os
import resource
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import lmdb

from repertory.codecs.errors import CorruptError, StoreError, StoreFullError
from repertory.runtime.stores.ownership import abandon, forked

_MAX_READERS = 1024
_MARGIN = 132 << 10
_DAMAGE = (
    lmdb.BadTxnError,  # what a cursor reports after it has met a bad page
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.VersionMismatchError,
)


class Files:
    """An environment that every store on one folder shares, since LMDB allows a process only one."""

    def __init__(self, folder: Path) -> None:
        self.data = folder / "data.mdb"
        self.users = 0
        self.inherited = False
        self._file = self.data.open("rb", buffering=0)
        try:
            self._size = self._file.seek(0, os.SEEK_END)
            if not self._size:  # LMDB would take it for a new store
                raise damaged(self.data, "it is empty")
            self.environment = _map(folder)
            self._page_size: int = self.environment.stat()["psize"]
        except BaseException:
            self._file.close()
            raise

    def check(self) -> None:
        """Reading a mapped page past the end of the file would kill the process with SIGBUS."""
        if self.inherited:
            raise forked(self.data.parent)
        known = self._size
        self._size = max(known, size := os.lseek(self._file.fileno(), 0, os.SEEK_END))
        if size < known:
            raise damaged(self.data, "it was cut short while open")

    def keep_margin(self) -> None:
        """LMDB follows the 16-bit offsets and key sizes in a page unchecked. With a hole at the end of
        the file, a damaged one leads to zeros and fails a checksum, where it would be a SIGBUS."""
        if self._size >= _used(self.environment, self._page_size) + _MARGIN:
            return
        # The commit has landed, whatever happens here. The transaction keeps other writers out.
        with suppress(OSError, lmdb.Error), self.environment.begin(write=True):
            wanted = _used(self.environment, self._page_size) + 2 * _MARGIN
            if os.path.samestat(status := os.fstat(self._file.fileno()), self.data.stat()):
                os.truncate(self.data, max(wanted, status.st_size))

    def release(self) -> None:
        with _guard:
            self.users -= 1
            if not self.users and not self.inherited:
                del _open[_identity(self._file.fileno())]
                self.environment.close()
                self._file.close()


_open: dict[tuple[int, int], Files] = {}
_guard = threading.Lock()


def acquire(folder: Path, create: bool) -> Files:
    data = folder / "data.mdb"
    try:
        with _guard:
            if create and not data.exists():
                _create(folder)
            if not data.exists():
                raise StoreError(f"There is no store in {folder}.")
            identity = _identity(data)
            files = _open[identity] = _open.get(identity) or Files(folder)
            if files.inherited:
                raise forked(folder)
            files.users += 1
            return files
    except (lmdb.Error, OSError) as error:
        raise translate(error, data) from error


def damaged(data: Path, reason: object) -> CorruptError:
    return CorruptError(f"{data} is damaged: {reason}. Restore the store from a backup.")


def translate(error: Exception, data: Path) -> StoreError:
    if isinstance(error, _DAMAGE):
        return damaged(data, error)
    if isinstance(error, lmdb.MapFullError | lmdb.MapResizedError | lmdb.MemoryError):
        return StoreFullError(
            f"{data} has outgrown the address space that this process gave it. "
            f"Raise any limit (`ulimit -v`) and open the store again: {error}"
        )
    code = error.errno if isinstance(error, OSError) else getattr(error, "code", None)
    # LMDB reports a write that only partly fitted as EIO.
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (code == errno.EIO and _out_of_room(data)):
        return StoreFullError(f"There is no room to write {data}: {error}")
    return StoreError(f"{data} could not be used: {error}")


def _out_of_room(data: Path) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    with suppress(OSError):
        return shutil.disk_usage(data.parent).free < 16 << 20 or 0 <= limit <= data.stat().st_size
    return False


def _identity(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _create(folder: Path) -> None:
    """The data file gets its name only when it is whole, so an empty one always means damage."""
    data, draft = folder / "data.mdb", folder / "data.new"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    directory = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        if data.exists():
            return
        if (folder / "lock.mdb").exists():
            raise CorruptError(f"{data} is missing. Restore it, or delete the folder to start afresh.")
        if not any(folder.iterdir()):  # a folder that holds other things is not ours to change
            with suppress(PermissionError):
                folder.chmod(0o700)
        draft.unlink(missing_ok=True)
        with lmdb.open(str(draft), subdir=False, lock=False, mode=0o600) as environment:
            environment.sync(True)
        draft.rename(data)
        os.fsync(directory)
    finally:
        os.close(directory)
    with suppress(PermissionError):
        parent = os.open(folder.parent, os.O_RDONLY)
        try:
            os.fsync(parent)
        finally:
            os.close(parent)


def _map(folder: Path) -> lmdb.Environment:
    # Writable if it can be, even for a reader: an owner may come to share the environment.
    writable = os.access(folder / "data.mdb", os.W_OK)
    if writable:
        _reserve_lock_table(folder / "lock.mdb")
    try:
        environment = lmdb.open(
            str(folder),
            map_size=_map_size(folder),
            readonly=not writable,
            create=False,
            mode=0o600,
            max_readers=_MAX_READERS,
            readahead=False,
        )
    except (lmdb.InvalidParameterError, lmdb.MemoryError):
        _walk(folder / "data.mdb")  # a damaged header asks for an impossible map
        raise
    try:
        environment.reader_check()
        _check_length(environment, folder / "data.mdb")
    except BaseException:
        environment.close()
        raise
    return environment


def _reserve_lock_table(path: Path) -> None:
    """LMDB maps this file sparse, and touching a hole on a full disk is a SIGBUS."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        file.write(bytes(max(0, 64 * (_MAX_READERS + 4) - file.tell())))


def _map_size(folder: Path) -> int:
    """The map takes addresses, not memory or disk, so it is made too large ever to need resizing."""
    size = min(max(2 * shutil.disk_usage(folder).total, 1 << 36), 1 << 42)
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit != resource.RLIM_INFINITY:
        size = min(size, (folder / "data.mdb").stat().st_size + limit // 4)
    return size >> 20 << 20


def _used(environment: lmdb.Environment, page_size: int) -> int:
    return (environment.info()["last_pgno"] + 1) * page_size


def _check_length(environment: lmdb.Environment, data: Path) -> None:
    with environment.begin():  # keeps a running owner from reusing the pages that are walked
        needed = _used(environment, environment.stat()["psize"])
        if data.stat().st_size >= needed:
            return
        # A healthy file is short too if its last pages were freed before they were ever written.
        if problems := _walk(data):
            raise damaged(data, f"it was cut short ({problems[0]})")


def _walk(data: Path) -> list[str]:
    """What is wrong with the file's pages, found without the map. A bad header raises."""
    from lmdb.verify import VerifyError, verify

    try:
        return list(verify(str(data)))  # type: ignore[no-untyped-call]
    except VerifyError as error:
        raise damaged(data, error) from error


def _disown_in_child() -> None:
    _guard.release()
    for files in _open.values():
        files.inherited = True
        abandon(files)


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_disown_in_child)
