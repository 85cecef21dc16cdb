"""Jobs on a whole store: backup, moving, verifying, releasing and retention. Each blocks until it is done.

A `Store` object that is passed in stays open.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import timedelta
from itertools import islice
from typing import Any

from msgspec.structs import replace

from repertory.actors.lifecycle import held_labels
from repertory.codecs import layout
from repertory.codecs.addresses import CHILD, check_id, shard_of
from repertory.codecs.errors import CorruptError, InputError, NotFoundError
from repertory.codecs.layout import JOURNAL, Header
from repertory.codecs.values import seconds
from repertory.host import Host
from repertory.persistence import Persistence
from repertory.queries.views import AddressInfo
from repertory.ref import Ref
from repertory.replay import Replay, replay
from repertory.runtime.future import Future
from repertory.runtime.reader import Reader
from repertory.runtime.step import reindex
from repertory.runtime.stores import Batch, Store, open_store
from repertory.runtime.stores.copy import Copied, copy_store

__all__ = ["backup", "copy", "expire", "release_all", "verify"]

Where = str | os.PathLike[str] | Store
Progress = Callable[[str, Copied], None]

HELD = "held: this store is a backup, and the work may have been done since; release it to go on"
_PAGE = 500


def backup(source: Where, target: Where, progress: Progress | None = None) -> Copied:
    """Copy one consistent view of a store, whose owner may be running. The copy holds unfinished work."""
    with _opened(source, readonly=True) as reading, _opened(target) as writing:
        return copy_store(reading, writing, progress, _hold_unfinished)


def copy(source: Where, target: Where, progress: Progress | None = None) -> Copied:
    """Copy a store that has no owner, to move or compact it. Unfinished work goes on in the copy."""
    with _opened(source, readonly=True):  # so that a mistyped source is not created
        pass
    with _opened(source) as reading:
        reading.claim()
        with _opened(target) as writing:
            return copy_store(reading, writing, progress)


def verify(store: Where, prefix: str = "") -> Iterator[tuple[str, Replay | CorruptError]]:
    """Replay each address, children too unless a prefix leaves them out.

    Damage to one does not hide the others.
    """
    with _opened(store, readonly=True) as opened:
        reader, stored = Reader(opened), Persistence(opened)
        for row in reader.rows(layout.header_key(prefix and check_id(prefix, "prefix"))):
            address = row.key[len(layout.HEADERS) :].decode()
            try:
                yield address, replay(stored, address)
            except CorruptError as damage:
                if reader.store.get(row.key) is not None:  # or else it was purged meanwhile
                    yield address, damage
            except NotFoundError:
                pass


def release_all(system: Host, prefix: str = "", each: Callable[[str], None] | None = None) -> int:
    """Release all that a backup holds, and return the number of addresses. `each` is told of every one."""
    return _apply(system, prefix, "held", lambda ref, info: ref.release(), each)


def expire(
    system: Host, older_than: float | timedelta, prefix: str = "", each: Callable[[str], None] | None = None
) -> int:
    """Purge the addresses that have had nothing to do for so long, and return their number."""
    age = seconds(older_than, "older_than")
    if age is None:  # an unset retention must not erase everything
        raise InputError("older_than must be a timedelta or a number of seconds, not None")
    before = time.time() - age

    def purge(ref: Ref[Any], info: AddressInfo) -> Future[bool] | None:
        # The actor checks again, since a message may come after the listing.
        return ref.purge(idle_for=age) if has_expired(info, before) else None

    return _apply(system, prefix, None, purge, each)


def has_expired(info: AddressInfo, before: float) -> bool:
    return info.status in ("idle", "closed") and info.due is None and info.updated <= before


def pages(system: Host, prefix: str, status: str | None) -> Iterator[list[AddressInfo]]:
    after = None
    while page := system._query("addresses", prefix, status, None, after, _PAGE).get():
        yield page
        after = page[-1].address


def _apply(
    system: Host,
    prefix: str,
    status: str | None,
    act: Callable[[Ref[Any], AddressInfo], Future[bool] | None],
    each: Callable[[str], None] | None,
) -> int:
    count = 0
    for page in pages(system, prefix, status):
        answers = {info.address: act(Ref(system, info.address), info) for info in page}
        for address, answer in answers.items():
            if answer is not None and answer.get():
                count += 1
                if each is not None:
                    each(address)
    return count


def _opened(where: Where, readonly: bool = False) -> AbstractContextManager[Store]:
    store = open_store(where, readonly=readonly)
    return nullcontext(store) if store is where else closing(store)


def _hold_unfinished(store: Store) -> None:
    reader = Reader(store)
    rows = reader.rows(layout.HEADERS)
    while page := list(islice(rows, _PAGE)):
        holding: dict[str, Header] = {}
        for row in page:
            address = row.key[len(layout.HEADERS) :].decode()
            header = reader.open(row.value, f"the header of {address}")
            if _has_work(header):
                holding[address] = header
                if address[0] == CHILD:  # it is released through its root
                    root = reader.items(address, JOURNAL, 0, 1)[0].root
                    if (above := reader.header(root)) and above.status != "purging":
                        holding[root] = above
        if holding:
            store.commit([_hold(address, header) for address, header in holding.items()])


def _has_work(header: Header) -> bool:
    """A purge that was under way goes on: to finish it twice does no harm."""
    busy = header.status not in ("idle", "closed") or header.unfinished or header.due is not None
    return busy and header.status != "purging"


def _hold(address: str, old: Header) -> Batch:
    labels = held_labels(old.labels)
    new = replace(old, status="blocked", reason=HELD, labels=labels, unfinished=False, due=None, held=HELD)
    return Batch(records=reindex(address, shard_of(address), old, new))
