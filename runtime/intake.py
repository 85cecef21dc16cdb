"""What comes before a mailbox: the bounds on new inputs, and their filters."""

import asyncio
from collections.abc import Awaitable
from contextvars import Context
from typing import TYPE_CHECKING, Any

from repertory.codecs.commands import Cancel, Create, Signal, Submit
from repertory.codecs.errors import ClosedError, OverloadedError, RepertoryError
from repertory.codecs.lifecycle import Close, Purge
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter

if TYPE_CHECKING:
    from repertory.runtime.shell import Shell

# What these mean depends on the inputs before them. Decisions, reports and reads wait for no filter.
_IN_ORDER = (Submit, Create, Cancel, Signal, Close, Purge)


class Intake:
    """Inputs are screened side by side, and enter the mailbox in the order in which they came."""

    def __init__(self, shell: "Shell") -> None:
        self._shell = shell
        self._last: dict[str, asyncio.Task[None]] = {}  # by address
        self.waiting: dict[Future[Any], asyncio.Task[None]] = {}  # the letters not yet in a mailbox

    def take(self, address: str, letter: Letter, inside: bool) -> None:
        """Post a letter, now or in its turn, or raise a refusal. `inside` is for one that a tool sent."""
        shell, message, screening = self._shell, letter.message, None
        if type(message) is Submit:
            if message.parent is None:  # a child's input is work already admitted
                self._check_room(address, inside)
            screening = shell.behaviour_of(address, None).screen(shell.world, message)
        elif type(message) is Create:
            self._check_room(address, inside)
        earlier = self._last.get(address) if letter.ordered else None
        if screening is None and (earlier is None or type(message) not in _IN_ORDER):
            return shell.post(address, letter)
        assert letter.future is not None
        posting = self._post_in_turn(address, letter, screening, earlier)
        task = shell.loop.create_task(posting, context=(letter.context or Context()).copy())
        self.waiting[letter.future] = task
        if letter.ordered:
            self._last[address] = task

    def _check_room(self, address: str, inside: bool) -> None:
        shell, limits = self._shell, self._shell.limits
        if shell.closing and not inside:
            raise ClosedError("the system is closing and takes no new message")
        actor = shell.actors.get(address)
        if actor is not None and len(actor.actor_inbox.letters) >= limits.max_pending:
            raise OverloadedError(f"{address} has {limits.max_pending:,} messages waiting")
        if shell.backlog + len(self.waiting) >= limits.max_backlog:
            raise OverloadedError(f"the system has {limits.max_backlog:,} unfinished messages")

    async def _post_in_turn(
        self,
        address: str,
        letter: Letter,
        screening: Awaitable[Submit] | None,
        earlier: "asyncio.Task[None] | None",
    ) -> None:
        future = letter.future
        assert future is not None
        try:
            try:
                if screening is not None:
                    letter.message = await screening
            finally:
                if earlier is not None:
                    await earlier
            if not self._shell.stopped:  # which has told the sender
                self._shell.post(address, letter)
        except RepertoryError as refusal:
            future.fail(refusal)
        finally:
            del self.waiting[future]
            if self._last.get(address) is asyncio.current_task():
                del self._last[address]
