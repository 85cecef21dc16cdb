"""Listings of addresses. Each page is read from an index, whatever the size of the store."""

import heapq
from collections.abc import Iterator
from typing import Any

import msgspec

from repertory.actors.definition import Services
from repertory.actors.executions import unfinished_outcome
from repertory.actors.kinds import KINDS
from repertory.actors.state import ExecutionsState
from repertory.codecs import layout
from repertory.codecs.addresses import CHILD, SHARDS
from repertory.codecs.commands import Outcome
from repertory.codecs.errors import InputError, NotFoundError
from repertory.codecs.layout import Header
from repertory.queries.redaction import shown
from repertory.queries.views import AddressDetail, AddressInfo, Waiting
from repertory.runtime.reader import Reader

STATUSES = (
    "idle",
    "running",
    "suspended",
    "resolution_required",
    "waiting",
    "retrying",
    "blocked",
    "closed",
    "purging",
    "pending",
    "held",
    "failed",
)
_FIRST_PAGE = 64
_PAST_ALL = b"\xff"  # no UTF-8 text has this byte


def addresses(
    reader: Reader, prefix: str, status: str | None, kind: str | None, after: str | None
) -> Iterator[AddressInfo]:
    if status is not None and status not in STATUSES:
        raise InputError(f"a status is one of {', '.join(STATUSES)}; not {status!r:.80}")
    if kind is not None and kind not in KINDS:
        raise InputError(f"a kind is one of {', '.join(KINDS)}; not {kind!r:.80}")
    start = b"" if after is None else after.encode(errors="replace") + b"\0"
    for narrowed in [prefix] if kind is None or "/" in prefix else _names_of_kind(reader, prefix, kind):
        for address, header in _headers(reader, narrowed, status, start):
            if status in (None, header.status, *header.labels) and kind in (None, header.kind):
                yield describe(address, header)


def describe(address: str, header: Header) -> AddressInfo:
    flags = [label in header.labels for label in ("pending", "held", "failed")]
    return AddressInfo(address, header.kind, header.status, header.reason, header.updated, header.due, *flags)


def names(reader: Reader, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each definition's name, with the kind of its first address. It takes one read for each name."""
    start = b""
    while found := next(_scan(reader, layout.HEADERS, prefix, start, page=1), None):
        name = found[0].partition("/")[0]
        yield name, reader.open(found[1], f"the header of {found[0]}").kind
        start = f"{name}/".encode() + _PAST_ALL


def pending(reader: Reader, prefix: str, after: str | None) -> Iterator[list[Waiting]]:
    """Children report what is pending to their parents, so the hosts' addresses have it all, once."""
    for info in addresses(reader, prefix, "pending", None, after):
        state = state_of(reader, info.address)
        if state is not None and state.current is not None and state.current.standing.pending:
            current = state.current
            yield [Waiting(info.address, current.id, info.updated, each) for each in current.standing.pending]


def detail(reader: Reader, address: str) -> AddressDetail:
    header = reader.header(address)
    if header is None:
        raise NotFoundError(f"the store has nothing at {address}")
    state, head, _ = reader.fold(address, KINDS[header.kind])
    own = {
        name: shown(getattr(state, name))
        for name in state.__struct_fields__
        if name not in ExecutionsState.__struct_fields__
    }
    return AddressDetail(
        describe(address, header),
        state.root,
        head,
        state.current and standing_of(address, header, state, state.current.id),
        list(state.queue),
        {name: state.alarms[name] for name in state.scheduled},
        {to: len(mails) for to, mails in state.outbox.items()},
        state.closed,
        msgspec.to_builtins(own),
    )


def state_of(reader: Reader, address: str) -> Any:
    header = reader.header(address)
    return header and reader.fold(address, KINDS[header.kind])[0]


def standing_of(address: str, header: Header, state: Any, execution_id: str) -> Outcome | None:
    agent = KINDS[header.kind](Services()).answerer(state)
    return unfinished_outcome(address, state, execution_id, agent, header.held)


def _names_of_kind(reader: Reader, prefix: str, kind: str) -> Iterator[str]:
    return (f"{name}/" for name, found in names(reader, prefix) if found == kind)


def _headers(reader: Reader, prefix: str, status: str | None, start: bytes) -> Iterator[tuple[str, Header]]:
    if status in (None, "idle"):
        for address, data in _scan(reader, layout.HEADERS, prefix, start):
            yield address, reader.open(data, f"the header of {address}")
        return
    indexes = [layout.label_prefix(status or "")]
    if status == "running":
        indexes = [layout.unfinished_prefix(shard) for shard in range(SHARDS)]
    page = max(_FIRST_PAGE // len(indexes), 4)
    for address, _ in heapq.merge(*[_scan(reader, index, prefix, start, page) for index in indexes]):
        if header := reader.header(address):
            yield address, header


def _scan(
    reader: Reader, index: bytes, prefix: str, start: bytes, page: int = _FIRST_PAGE
) -> Iterator[tuple[str, bytes]]:
    """Children sort last, and are listed only under a prefix that names them."""
    for row in reader.rows(index + prefix.encode(errors="replace"), index + start, page):
        address = row.key[len(index) :].decode()
        if address[0] == CHILD and not prefix:
            return
        yield address, row.value
