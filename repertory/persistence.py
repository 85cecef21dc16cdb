"""Reading a store, with no definitions, also beside a running owner."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Self, TypeVar

from repertory.actors.agent import history
from repertory.actors.agent.shelves import Shelves
from repertory.codecs import facts
from repertory.codecs.addresses import check_address, check_id
from repertory.codecs.commands import Create
from repertory.codecs.errors import InputError, NotFoundError
from repertory.codecs.messages import Usage
from repertory.codecs.workflow import Graph, Visit
from repertory.queries import addresses, fork, journal, model_calls, workflows
from repertory.queries.journal import Journal
from repertory.queries.transcript import transcript
from repertory.queries.views import (
    AddressDetail,
    AddressInfo,
    ChildInfo,
    ExecutionInfo,
    JournalEntry,
    ModelCall,
    ModelCallDetail,
    ModelCallInfo,
    TranscriptMessage,
    Waiting,
)
from repertory.runtime.reader import Reader
from repertory.runtime.stores import Store, open_store

__all__ = ["JournalEntry", "ModelCall", "Persistence", "TranscriptMessage"]

T = TypeVar("T")


class Persistence:
    """Methods block. To page, pass the last item's `position`, or its `address`, as `after`."""

    def __init__(self, store: str | os.PathLike[str] | Store) -> None:
        self._store = open_store(store, readonly=True)
        self._borrowed = self._store is store
        self._reader = Reader(self._store)
        try:
            self._reader.check_format()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._borrowed:
            self._store.close()

    # The whole store

    def addresses(
        self,
        prefix: str = "",
        status: str | None = None,
        kind: str | None = None,
        after: str | None = None,
        limit: int | None = 100,
    ) -> list[AddressInfo]:
        """In order. `prefix` is like `support/` or `support/al`; children are listed under `~`."""
        _check_texts(prefix, after)
        return _page(addresses.addresses(self._reader, prefix, status, kind, after), limit)

    def definitions(self) -> dict[str, str]:
        """The name and kind of each definition that hosts have sent to."""
        return dict(addresses.names(self._reader))

    def pending(self, prefix: str = "", after: str | None = None, limit: int | None = 100) -> list[Waiting]:
        """All approvals and resolutions, children's among them. `limit` counts addresses."""
        _check_texts(prefix, after)
        return [
            each for page in _page(addresses.pending(self._reader, prefix, after), limit) for each in page
        ]

    # One address, with redacted parameters hidden

    def address(self, address: str) -> AddressDetail:
        return addresses.detail(self._reader, check_address(address))

    def executions(
        self, address: str, after: int | None = None, limit: int | None = 100, newest_first: bool = False
    ) -> list[ExecutionInfo]:
        return _page(self._journal(address).executions(_position(after), newest_first), limit)

    def execution(self, address: str, execution_id: str) -> ExecutionInfo:
        return self._journal(address).execution(check_id(execution_id, "an execution id", 64))

    def timeline(
        self, address: str, execution_id: str, after: int | None = None, limit: int | None = None
    ) -> list[JournalEntry]:
        """The facts of one execution."""
        start = _start(after)
        found = self._journal(address).timeline(check_id(execution_id, "an execution id", 64))
        return _page((entry for entry in found if entry.position >= start), limit)

    def children(
        self, address: str, execution_id: str | None = None, after: int | None = None, limit: int | None = 100
    ) -> list[ChildInfo]:
        """What an address, or one of its executions, asked of children."""
        if execution_id is None:
            among = self._walk(address, after)
        else:
            among = iter(self.timeline(address, execution_id, after))
        return _page(journal.children(self._reader, among), limit)

    def graph(self, address: str) -> Graph:
        """The graph that a workflow's instance followed last."""
        graph = workflows.graph(self._reader, check_address(address))
        if graph is None:
            raise NotFoundError(f"no workflow has run at {address}")
        return graph

    def usage(self, address: str) -> Usage:
        """Of all its executions, and of their children that have ended. This reads the whole journal."""
        return self._journal(address).usage()

    def manifests(
        self, address: str, after: int | None = None, limit: int | None = 100, newest_first: bool = False
    ) -> list[ModelCallInfo]:
        """The model calls, without their bodies."""
        among = self._walk(address, after, newest_first)
        found = _page(model_calls.manifests(among), limit)
        return [model_calls.describe(self._reader, address, entry)[0] for entry in found]

    def model_call(self, address: str, position: int | None = None) -> ModelCallDetail:
        """What one call, by default the last, sent and left out, and how it differs from the one before."""
        return model_calls.detail(self._reader, check_address(address), _position(position))

    # One address, exactly as stored

    def request(self, address: str, position: int | None = None) -> ModelCall:
        entry = model_calls.find(self._reader, check_address(address), _position(position))
        return model_calls.rebuilt(self._reader, Shelves(address, self._reader), entry)

    def model_calls(
        self, address: str, after: int | None = None, limit: int | None = None
    ) -> list[ModelCall]:
        among = self._walk(address, after)
        shelves = Shelves(address, self._reader)
        found = _page(model_calls.manifests(among), limit)
        return [model_calls.rebuilt(self._reader, shelves, entry) for entry in found]

    def journal(self, address: str, after: int | None = None, limit: int | None = None) -> list[JournalEntry]:
        start = _start(after)
        stop = None if _limit(limit) is None else start + (limit or 0)
        return list(journal.entries(self._reader, check_address(address), start, stop))

    def transcript(
        self, address: str, after: int | None = None, limit: int | None = None
    ) -> list[TranscriptMessage]:
        """The conversation since it was last cleared. A reply whose calls are still open comes last."""
        return transcript(self._reader, check_address(address), _start(after), _limit(limit))

    def history(self, address: str, after: int | None = None, limit: int | None = None) -> list[Visit]:
        """The states that a workflow instance has entered, in all its runs."""
        among = self._walk(address, after)
        return _page(workflows.visits(among), limit)

    def export(self, address: str) -> list[dict[str, Any]]:
        """The conversation in Chat Completions form, without a reply whose calls are still open."""
        messages = [each.message for each in self.transcript(address)]
        return history.to_chat(messages[:-1] if messages and messages[-1].calls else messages)

    def content(self, address: str, after: str | None = None) -> Create:
        """What a fork takes: the conversation and knowledge now, or after an execution that has ended."""
        named = None if after is None else check_id(after, "an execution id", 64)
        return fork.content(self._reader, check_address(address), named)

    def head(self, address: str) -> int:
        """The number of facts in an address's journal."""
        return self._reader.head(check_address(address))

    def execution_at(self, address: str, position: int | None = None) -> str:
        """The execution that was started last before a position of the journal."""
        for entry in self._walk(address, position, newest_first=True):
            if isinstance(entry.fact, facts.Started | facts.Retried):
                return entry.fact.execution_id
        return ""

    def _walk(self, address: str, after: int | None, newest_first: bool = False) -> Iterator[JournalEntry]:
        return journal.walk(self._reader, check_address(address), _position(after), newest_first)

    def _journal(self, address: str) -> Journal:
        return Journal(self._reader, check_address(address))


def _page(found: Iterable[T], limit: int | None) -> list[T]:
    return list(islice(found, _limit(limit)))


def _limit(limit: int | None) -> int | None:
    if not isinstance(limit, int | None) or not 0 <= (limit or 0) < 2**62:
        raise InputError(f"limit is a count, zero or more, not {limit!r:.80}")
    return limit


def _position(position: int | None) -> int | None:
    if not isinstance(position, int | None) or abs(position or 0) >= 2**62:
        raise InputError(f"a position is a whole number, not {position!r:.80}")
    return position


def _start(after: int | None) -> int:
    after = _position(after)
    return 0 if after is None else max(after + 1, 0)


def _check_texts(prefix: str, after: str | None) -> None:
    for what, text in (("prefix", prefix), ("after", after or "")):
        if text != "":
            check_id(text, what, 400)
