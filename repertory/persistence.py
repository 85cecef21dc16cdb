"""Reading a store, with no definitions, also beside a running owner."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import msgspec

from repertory.actors.agent.shelves import Shelves, rebuild
from repertory.actors.agent.state import AgentState
from repertory.actors.kinds import KINDS
from repertory.codecs import facts, layout
from repertory.codecs.addresses import check_address
from repertory.codecs.context import CONVERSATION, Manifest
from repertory.codecs.envelope import sealed_at
from repertory.codecs.errors import InputError
from repertory.codecs.layout import JOURNAL
from repertory.codecs.messages import Call, Message, Setup
from repertory.codecs.values import digest
from repertory.runtime.reader import Reader
from repertory.runtime.stores import Store, open_store

_PAGE = 1024


class JournalEntry(msgspec.Struct, frozen=True):
    position: int
    at: float
    fact: Any

    @property
    def type(self) -> str:
        tag: str = self.fact.__struct_config__.tag
        return tag


class TranscriptMessage(msgspec.Struct, frozen=True):
    position: int
    """Shared by an assistant message and the results of its calls."""
    message: Message

    @property
    def role(self) -> str:
        return self.message.role

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def calls(self) -> list[Call]:
        return self.message.calls

    @property
    def incomplete(self) -> bool:
        return self.message.incomplete


class ModelCall(msgspec.Struct, frozen=True):
    position: int
    at: float
    manifest: Manifest
    setup: Setup
    request: bytes
    """The JSON body, rebuilt from the store."""
    exact: bool
    """False if this release renders the same input to other bytes than were sent."""


class Persistence:
    """Methods block. To page, pass the last item's `position` as `after`."""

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

    def head(self, address: str) -> int:
        """The number of facts in an address's journal."""
        return self._reader.head(check_address(address))

    def journal(self, address: str, after: int | None = None, limit: int | None = None) -> list[JournalEntry]:
        start = _start(after, limit)
        return list(self._entries(address, start, None if limit is None else start + limit))

    def transcript(
        self, address: str, after: int | None = None, limit: int | None = None
    ) -> list[TranscriptMessage]:
        """The conversation since it was last cleared. A reply whose calls are still open comes last."""
        start, state = _start(after, limit), self._state(address)
        if not isinstance(state, AgentState):
            return []
        extent = state.extent(CONVERSATION)
        start = max(start, extent.start)
        stop = extent.stop if limit is None else min(extent.stop, start + limit)
        found: list[TranscriptMessage] = []
        items = self._reader.items(address, CONVERSATION, start, stop) if start < stop else []
        for position, item in enumerate(items, start):
            if limit is not None and len(found) >= limit:
                return found
            found += [TranscriptMessage(position, message) for message in item.messages]
        if state.turn.reply is not None and start <= extent.stop and (limit is None or len(found) < limit):
            found.append(TranscriptMessage(extent.stop, state.turn.reply))
        return found

    def model_calls(
        self, address: str, after: int | None = None, limit: int | None = None
    ) -> list[ModelCall]:
        shelves, calls = Shelves(address, self._reader), []
        entries = self._entries(address, _start(after, limit), None)
        for entry in islice((each for each in entries if type(each.fact) is Manifest), limit):
            setup, body = rebuild(shelves, self._reader, entry.fact)
            calls.append(
                ModelCall(
                    entry.position, entry.at, entry.fact, setup, body, digest(body) == entry.fact.digest
                )
            )
        return calls

    def execution_at(self, address: str, position: int | None = None) -> str:
        """The execution that was started last before a position of the journal."""
        stop = self.head(address) if position is None else position
        for end in range(stop, 0, -64):
            for fact in reversed(self._reader.items(address, JOURNAL, max(end - 64, 0), end)):
                if isinstance(fact, facts.Started | facts.Retried):
                    return fact.execution_id
        return ""

    def _state(self, address: str) -> Any:
        header = self._reader.header(check_address(address))
        return header and self._reader.fold(address, KINDS[header.kind])[0]

    def _entries(self, address: str, start: int, stop: int | None) -> Iterator[JournalEntry]:
        head, stream = self.head(address), layout.stream_key(address, JOURNAL)
        stop = head if stop is None else min(stop, head)
        for page in range(start, stop, _PAGE):
            for position, data in enumerate(self._store.read(stream, page, min(page + _PAGE, stop)), page):
                fact = self._reader.open(data, f"journal record {position} of {address}")
                yield JournalEntry(position, sealed_at(data), fact)


def _start(after: int | None, limit: int | None) -> int:
    if not isinstance(after, int | None) or not isinstance(limit, int | None) or (limit or 0) < 0:
        raise InputError("after is a position and limit a count, zero or more")
    return 0 if after is None else max(after + 1, 0)
