"""A call on its way to a host, and whether it may be sent again when that host is lost."""

import os
import pickle
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from repertory.codecs.addresses import check_address, shard_of
from repertory.codecs.commands import Cancel, Decide, Inspect, Signal, Submit, Watch
from repertory.codecs.errors import Failure, InputError, RepertoryError
from repertory.codecs.record import Record
from repertory.runtime.feeds import OVERFLOW, Commit, Feed
from repertory.runtime.future import Future

Request = tuple[int, bytes, bool]  # the call's number, what it asks, and whether its id is new
Answer = tuple[int, bytes]


class Call:
    """Has one answer."""

    number = 0
    own_id = False  # made here, so that no host can have seen it before it is first sent
    sent = False  # to some host, which may have acted on it
    taken = False  # by the present host
    stranded_since: float | None = None

    def __init__(self, address: str, request: tuple[Any, ...], future: Future[Any]) -> None:
        self.address, self.shard = address, shard_of(address) if address else 0
        self.request, self.future = pickle.dumps(request), future
        self.repeatable = True
        self.lasts = self.is_input = False

    def answer(self, value: Any) -> None:
        if type(value) is Raised:
            self.fail(value.failure.error(value.execution_id))
        else:
            self.future.set(value)

    def fail(self, error: RepertoryError) -> None:
        self.future.fail(error)


class Send(Call):
    def __init__(
        self, address: str, command: Record, follow: bool, future: Future[Any], waiting: Sequence[str] = ()
    ) -> None:
        named = _identified(command)
        super().__init__(address, ("send", address, named, follow, waiting), future)
        self.repeatable, self.own_id = _repeatable(named), named is not command
        self.lasts, self.is_input = follow, type(named) is Submit


class Query(Call):
    def __init__(self, name: str, arguments: tuple[Any, ...], future: Future[Any]) -> None:
        super().__init__(address_in(arguments), ("query", name, arguments), future)


class Listen(Call):
    """Has an answer for each thing that happens at the address."""

    def __init__(self, address: str, feed: Feed) -> None:
        super().__init__(address, ("listen", address), Future())
        self.feed, self.lasts = feed, True

    def answer(self, value: Any) -> None:
        if type(value) is not Commit:
            return self.feed.push(value)
        if self.feed.first is None and value.address == self.address:
            self.feed.first = value.start
        self.feed.push(value, len(value.facts))

    def fail(self, error: RepertoryError) -> None:
        super().fail(error)
        self.feed.push(error)

    def interrupted(self) -> None:
        """Commits may have been missed, so the reader is sent to the journal."""
        if self.feed.first is None:
            self.feed.first = 0
        self.feed.push(OVERFLOW)


class Raised:
    def __init__(self, failure: Failure, execution_id: str | None) -> None:
        self.failure, self.execution_id = failure, execution_id


def address_in(arguments: tuple[Any, ...]) -> str:
    """Any host can read, but a read of an address must keep its place among the calls to that address."""
    try:
        return check_address(arguments[0]) if arguments else ""
    except InputError:
        return ""


def _identified(command: Record) -> Record:
    """With an id by which the receiver drops a repeat."""
    if type(command) is Submit and command.key is None and not command.execution_id:
        return replace(command, execution_id=f"exec_{os.urandom(12).hex()}")
    if type(command) is Signal and command.key is None:
        return replace(command, key=os.urandom(12).hex())
    return command


def _repeatable(command: Record) -> bool:
    if type(command) is Cancel:  # a bare one would hit whatever runs by then
        return bool(command.execution_id)
    if type(command) is Decide:  # the run that this started may be the one that was lost
        return command.verdict != "not_performed" or command.round is not None
    return type(command) in (Submit, Signal, Watch, Inspect)
