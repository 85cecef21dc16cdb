"""Which process a store belongs to: the owner's lock file, and what a forked child must leave alone."""

import fcntl
import os
import socket
import threading
from contextlib import suppress

from repertory.codecs.errors import OwnershipError, StoreError


def this_process() -> str:
    return f"pid {os.getpid()} on {socket.gethostname()}"


def owned(store: object, owner: str) -> OwnershipError:
    return OwnershipError(
        f"{store!r} is owned by {owner or 'another process'}. Stop that owner, or open the store read-only."
    )


def forked(where: object) -> OwnershipError:
    return OwnershipError(
        f"The store in {where} was opened before this process was forked, and cannot be used here. "
        "Open it after the fork, or start the process with `spawn`."
    )


def abandon(handle: object) -> None:
    """Keep a forked child from closing what it inherited, even at exit, by a reference that is never
    dropped. Closing could free the parent's locks, or wait for a thread that the child does not have."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))


class OwnerFile:
    """The kernel frees the lock when the process dies.

    It is an `flock`, because a POSIX lock is lost when any code in the process reads and closes the file.
    """

    def __init__(self, path: str, store: object) -> None:
        with _guard:
            try:
                self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise StoreError(f"{store!r} cannot be claimed: {error}") from error
            _held.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            owner = os.pread(self._descriptor, 300, 0).decode(errors="replace").strip()
            self.release()
            if isinstance(error, BlockingIOError):
                raise owned(store, owner) from None
            raise StoreError(f"{store!r} cannot be claimed: {error}") from error
        with suppress(OSError):  # the name is a courtesy, and a full disk must not keep the owner out
            os.pwrite(self._descriptor, this_process().ljust(300).encode(), 0)

    def release(self) -> None:
        with _guard:
            if self in _held:
                _held.remove(self)
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a child forked just now may share it still
                os.close(self._descriptor)


_held: set[OwnerFile] = set()
_guard = threading.Lock()


def _let_go_in_child() -> None:
    """A child's copy of a descriptor would keep the lock after the parent died."""
    while _held:
        os.close(_held.pop()._descriptor)
    _guard.release()


os.register_at_fork(before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_let_go_in_child)
