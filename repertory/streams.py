"""Events for `for` and `async for`, made from the same commits that settle every future."""

import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from repertory.actors.kinds import KINDS
from repertory.codecs import facts
from repertory.codecs.commands import Outcome, Submit, Watch
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import ClosedError
from repertory.codecs.events import ApprovalNeeded, Event, ToolResult
from repertory.codecs.lifecycle import Purging
from repertory.host import Host
from repertory.result import Result
from repertory.runtime.feeds import OVERFLOW, Commit, Feed
from repertory.runtime.future import Future

T = TypeVar("T")
Pump = Generator[Event | Future[Any], Any, None]  # yields events, and futures whose values it needs

_PAGE = 500
_PURGED = object()  # positions start again after it, so no reader can go on
EVENT_BITS = 20  # a position is a fact's place in the journal, then the event's place in that fact


class Finished(Event, Generic[T], tag="finished"):
    """The last event of a stream: the execution has ended or come to rest."""

    result: Result[T]
    position: int | None = None


def _tool_result(address: str, execution_id: str, fact: facts.CallEnded) -> list[Event]:
    error = fact.failure.message if fact.failure else fact.error
    return [ToolResult(address, execution_id, fact.call_id, builtins_of(fact.value), error)]


def _gated(address: str, execution_id: str, fact: facts.CallGated) -> list[Event]:
    pending = replace(fact.pending, arguments=builtins_of(fact.pending.arguments))
    return [ApprovalNeeded(address, execution_id, pending)]


def _decided(address: str, execution_id: str, fact: facts.Decided) -> list[Event]:
    decision = fact.decision
    if fact.request or decision.verdict in ("approved", "not_performed"):
        return []
    error = None if decision.verdict == "succeeded" else f"{decision.verdict}: {decision.reason}"
    return [ToolResult(address, execution_id, decision.call_id, builtins_of(decision.value), error)]


_EVENTS: dict[type, Callable[[str, str, Any], list[Event]]] = {
    facts.CallEnded: _tool_result,
    facts.Decided: _decided,
    facts.CallGated: _gated,
    **{fact: events for kind in KINDS.values() for fact, events in kind.events.items()},
}


class Stream(Generic[T]):
    """To stop reading, or never to start, changes nothing for the execution."""

    def __init__(
        self, host: Host, address: str, submit: Submit | None = None, after: int | None = None
    ) -> None:
        reader = _Reader(host, address)
        self.close = weakref.finalize(self, host._listen(address, reader.feed))
        self._pump = reader.all_after(after) if submit is None else reader.one_execution(submit)
        self._waiting: Future[Any] | None = None

    def __iter__(self) -> Iterator[Event]:
        return self

    def __aiter__(self) -> AsyncIterator[Event]:
        return self

    def __next__(self) -> Event:
        while isinstance(item := self._step(), Future):
            item.wait()
        if item is None:
            raise StopIteration
        return item

    async def __anext__(self) -> Event:
        while isinstance(item := self._step(), Future):
            await item.settled()
        if item is None:
            raise StopAsyncIteration
        return item

    def _step(self) -> Event | Future[Any] | None:
        """A wait that is interrupted, by a timeout around `anext` say, can be taken up again."""
        waiting = self._waiting
        if waiting is not None and not waiting.done():
            return waiting
        try:
            item = self._pump.send(waiting and waiting.get())
        except StopIteration:
            self.close()
            return None
        except BaseException:
            self.close()
            raise
        self._waiting = item if isinstance(item, Future) else None
        return item


class _Reader:
    def __init__(self, host: Host, address: str) -> None:
        self.feed = Feed()
        self._host, self._address = host, address
        self._items: deque[Any] = deque()
        self._next: int | None = None  # the journal position of the first fact not yet seen
        self._current: dict[str, str] = {}  # the execution under way, by address

    def one_execution(self, submit: Submit) -> Pump:
        return self._follow(self._host._send(self._address, submit, False, None))

    def all_after(self, after: int | None) -> Pump:
        # Ask for the head now, not when reading begins.
        head = self._host._query("head", self._address)
        return self._everything(head, after)

    def _follow(self, accepted: Future[str]) -> Pump:
        execution_id = yield accepted
        # It may rest behind another execution, or have ended long ago; then no fact will say so.
        outcome: Future[Outcome] = self._host._send(self._address, Watch(execution_id), True, None)
        feed = self.feed
        outcome.on_done(lambda: feed.push(outcome))
        while True:
            for event in (yield from self._take()):
                if event is OVERFLOW and outcome.done():
                    feed.push(outcome)  # it may have been dropped; it follows what has come since
                if event is outcome:
                    event = self._finished(outcome.get())
                if isinstance(event, Finished) and event.execution_id == execution_id:
                    if error := event.result.error:
                        raise error
                    if event.result.state and event.result.outcome.fields is None:  # the journal has none
                        watched = yield outcome
                        if watched.standing == event.result.outcome.standing:
                            event = replace(event, result=Result(watched, self._host.definitions))
                    yield event
                    return
                if isinstance(event, Event) and event.execution_id == execution_id:
                    yield event
                elif isinstance(event, _OfChild) and event.during == execution_id:
                    yield event.event

    def _everything(self, head: Future[int], after: int | None) -> Pump:
        if after is None:  # the feed has all that follows the head
            self._next = yield head
        else:
            self._next = after >> EVENT_BITS
            self._items.append(OVERFLOW)
        try:
            while True:
                for event in (yield from self._take()):
                    if event is _PURGED:
                        return
                    position = getattr(event, "position", None)
                    if isinstance(event, _OfChild):
                        yield event.event
                    elif isinstance(event, Event) and (position is None or position > (after or 0)):
                        yield event
        except ClosedError:
            return

    def _take(self) -> Generator[Future[Any], Any, list[Any]]:
        """The events of the next item in the feed, or of the next page that the feed has dropped."""
        while not self._items:
            taken = self.feed.take()
            if isinstance(taken, Future):
                yield taken
            else:
                self._items.extend(taken)
        item = self._items.popleft()
        if isinstance(item, BaseException):
            raise item
        if item is OVERFLOW:
            return (yield from self._catch_up())
        if type(item) is Commit:
            return (yield from self._events(item))
        if isinstance(item, Event) and item.address != self._address:
            return [_OfChild((yield from self._execution_at(self._address, self._next)), item)]
        return [item]

    def _catch_up(self) -> Generator[Future[Any], Any, list[Any]]:
        start = self.feed.first if self._next is None else self._next
        if start is None:
            return [OVERFLOW]
        entries = yield self._host._query("journal", self._address, start - 1, _PAGE)
        if not entries:
            return [OVERFLOW]
        self._items.appendleft(OVERFLOW)
        page = Commit(self._address, entries[0].position, [entry.fact for entry in entries])
        return (yield from self._events(page))

    def _events(self, commit: Commit) -> Generator[Future[Any], Any, list[Any]]:
        address, own = commit.address, commit.address == self._address
        events: list[Any] = []
        for position, fact in enumerate(commit.facts, commit.start):
            if own and position < (self._next or 0):
                continue
            made: list[Any] = []
            if isinstance(fact, facts.Started | facts.Retried):
                self._current[address] = fact.execution_id
            elif isinstance(fact, facts.Ended | facts.Stood):
                if own and fact.outcome.standing.status != "running":
                    made = [self._finished(fact.outcome)]
                elif not own and fact.outcome.ended:
                    self._current.pop(address, None)
            elif own and isinstance(fact, Purging):
                events.append(_PURGED)
            elif type(fact) in _EVENTS:
                made = _EVENTS[type(fact)](address, (yield from self._execution_at(address, position)), fact)
            if own:
                self._next = position + 1
                events += [replace(e, position=(position << EVENT_BITS) + n) for n, e in enumerate(made, 1)]
            elif made:
                during = yield from self._execution_at(self._address, self._next)
                events += [_OfChild(during, event) for event in made]
        return events

    def _execution_at(self, address: str, position: int | None) -> Generator[Future[Any], Any, str]:
        if address not in self._current:
            self._current[address] = yield self._host._query("execution_at", address, position)
        return self._current[address]

    def _finished(self, outcome: Outcome) -> Finished[Any]:
        return Finished(outcome.address, outcome.execution_id, Result(outcome, self._host.definitions))


class _OfChild:
    """A descendant's event, and the execution at the stream's own address that it belongs to."""

    def __init__(self, during: str, event: Event) -> None:
        self.during, self.event = during, event
