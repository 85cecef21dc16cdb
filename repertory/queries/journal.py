"""One address's journal, read as executions, children and usage."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from repertory.actors.kinds import KINDS
from repertory.codecs import facts, layout
from repertory.codecs.commands import Delivered, Outcome, Sent
from repertory.codecs.envelope import sealed_at
from repertory.codecs.errors import NotFoundError
from repertory.codecs.layout import JOURNAL
from repertory.codecs.messages import File, Text, Usage
from repertory.queries.addresses import standing_of
from repertory.queries.redaction import Redactor, shown
from repertory.queries.views import ChildInfo, ExecutionInfo, JournalEntry
from repertory.runtime.reader import Reader

_PAGE = 256


def entries(reader: Reader, address: str, start: int, stop: int | None = None) -> Iterator[JournalEntry]:
    head, stream = reader.head(address), layout.stream_key(address, JOURNAL)
    stop = head if stop is None else min(stop, head)
    for page in range(start, stop, _PAGE):
        for position, data in enumerate(reader.store.read(stream, page, min(page + _PAGE, stop)), page):
            fact = reader.open(data, f"journal record {position} of {address}")
            yield JournalEntry(position, sealed_at(data), fact)


def backwards(reader: Reader, address: str, before: int | None) -> Iterator[JournalEntry]:
    head = reader.head(address)
    for stop in range(head if before is None else min(before, head), 0, -64):
        yield from reversed(list(entries(reader, address, max(stop - 64, 0), stop)))


def walk(reader: Reader, address: str, after: int | None, newest_first: bool) -> Iterator[JournalEntry]:
    if newest_first:
        return backwards(reader, address, after)
    return entries(reader, address, 0 if after is None else max(after + 1, 0))


class Journal:
    """An address as it stood when this was made. Its owner may be adding to it meanwhile."""

    def __init__(self, reader: Reader, address: str) -> None:
        self._reader, self._address = reader, address
        self._header = reader.header(address)
        self._state, self._head = None, 0
        if self._header is not None:
            self._state, self._head, _ = reader.fold(address, KINDS[self._header.kind])

    def executions(self, after: int | None, newest_first: bool) -> Iterator[ExecutionInfo]:
        for entry in walk(self._reader, self._address, after, newest_first):
            if type(entry.fact) is facts.Accepted and entry.position < self._head:
                yield self._describe(entry)

    def execution(self, execution_id: str) -> ExecutionInfo:
        return self._describe(self._bounds(execution_id)[0])

    def outcome(self, execution_id: str) -> Outcome | None:
        return self._outcome(execution_id, self._ended(execution_id))

    def timeline(self, execution_id: str) -> Iterator[JournalEntry]:
        """The facts of one execution, without the mail that carried them or those of its neighbours."""
        accepted, stop = self._bounds(execution_id)
        current, redactor = False, Redactor()
        for entry in entries(self._reader, self._address, accepted.position, stop):
            fact, own = entry.fact, current
            if isinstance(fact, facts.Started | facts.Retried):
                own = current = fact.execution_id == execution_id
            elif isinstance(fact, facts.Accepted | facts.Queued):
                own = fact.execution_id == execution_id
            elif isinstance(fact, facts.Ended):
                own = fact.outcome.execution_id == execution_id
                current = current and not own
            if own and not isinstance(fact, Sent | Delivered):
                yield replace(entry, fact=redactor.fact(fact))

    def usage(self) -> Usage:
        # A retried execution ends again with all that it has used, and no other starts in between.
        total, last, counted = Usage(), Usage(), ""
        for entry in entries(self._reader, self._address, 0, self._head):
            if type(entry.fact) is facts.Started:
                total, last, counted = total + last, Usage(), entry.fact.execution_id
            elif type(entry.fact) is facts.Ended and entry.fact.outcome.execution_id == counted:
                last = entry.fact.outcome.usage
        current = self._state and self._state.current
        return total + (current.usage if current else last)

    def _describe(self, accepted: JournalEntry) -> ExecutionInfo:
        execution_id, submit = accepted.fact.execution_id, accepted.fact.submit
        ended = self._ended(execution_id)
        outcome = self._outcome(execution_id, ended)
        if outcome is None:
            raise NotFoundError(f"{self._address} was purged while it was being read")
        given = " ".join(map(_part, submit.parts)) if submit.parts else submit.input
        parent = submit.parent.address if submit.parent else ""
        at = ended.at if ended else None
        return ExecutionInfo(accepted.position, accepted.at, at, given, submit.key, parent, outcome)

    def _outcome(self, execution_id: str, ended: JournalEntry | None) -> Outcome | None:
        return shown(ended.fact.outcome) if ended else self._unfinished(execution_id)

    def _unfinished(self, execution_id: str) -> Outcome | None:
        if self._header is None:
            return None
        return standing_of(self._address, self._header, self._state, execution_id)

    def _ended(self, execution_id: str) -> JournalEntry | None:
        if self._unfinished(execution_id) or not execution_id.startswith("exec_"):
            return None
        pointer = self._reader.record(
            layout.own_key(self._address, execution_id), f"the end of {execution_id}"
        )
        found = pointer and entries(self._reader, self._address, pointer.position, pointer.position + 1)
        return next(found, None) if found else None

    def _bounds(self, execution_id: str) -> tuple[JournalEntry, int]:
        ended = self._ended(execution_id)
        stop = ended.position + 1 if ended else self._head
        if ended or self._unfinished(execution_id):
            for entry in backwards(self._reader, self._address, stop):
                if type(entry.fact) is facts.Accepted and entry.fact.execution_id == execution_id:
                    return entry, stop
        raise NotFoundError(f"{self._address} has no execution {execution_id!r}")


def children(reader: Reader, among: Iterator[JournalEntry]) -> Iterator[ChildInfo]:
    for entry in among:
        if type(asked := entry.fact) is facts.ChildAsked:
            outcome = Journal(reader, asked.address).outcome(asked.execution_id)
            yield ChildInfo(
                entry.position, entry.at, asked.request, asked.address, asked.execution_id, outcome
            )


def _part(part: Text | File) -> Any:
    return part.text if isinstance(part, Text) else f"[{part.name or part.media_type}]"
