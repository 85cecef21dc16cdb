"""A host's end of a link: it carries out one router's calls in order, and keeps the answers for it."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from repertory.cluster.calls import Answer, Raised, Request
from repertory.codecs.errors import ActorError, RepertoryError, failure_of
from repertory.persistence import Persistence
from repertory.runtime.feeds import Feed
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter
from repertory.runtime.shell import Shell

_LONGEST_POLL = 10.0
_ABANDONED_AFTER = 60.0
_MOST_UNREAD_BYTES = 64 << 20  # a router that falls this far behind starts again, from the journal


class Session:
    """Used on the shell's loop. A call that is unanswered when it ends is the router's to repeat."""

    def __init__(self, shell: Shell, persistence: Persistence, number: int) -> None:
        self.number = number
        self.answers: list[Answer] = []
        self._shell, self._persistence = shell, persistence
        self._feeds: dict[int, tuple[str, Feed]] = {}
        self._unread_bytes = 0
        self._news = asyncio.Event()
        self._heard = shell.loop.time()
        self._ended = False

    @property
    def ended(self) -> bool:
        return self._ended or self._shell.stopped is not None

    @property
    def abandoned(self) -> bool:
        return self._shell.loop.time() > self._heard + _ABANDONED_AFTER

    def deliver(self, requests: list[Request]) -> None:
        shell = self._shell
        for number, request, fresh in requests:
            match pickle.loads(request):
                case "send", address, command, follow, waiting:
                    letter = Letter(command, self._future(number), follow, shell.context, fresh=fresh)
                    shell.send(address, letter, waiting)
                case "query", name, arguments:
                    shell.query(partial(self._read, name, arguments), self._future(number), name == "head")
                case "listen", address:
                    self._feeds[number] = address, _Relay(partial(self._relay, number))
                    shell.feeds.add(*self._feeds[number])
                case ("forget",):
                    self._forget(number)

    async def collect(self) -> list[Answer] | None:
        self._heard = self._shell.loop.time()
        if not (self.answers or self.ended):
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_POLL):
                    await self._news.wait()
        answers, self.answers, self._unread_bytes = self.answers, [], 0
        return answers or (None if self.ended else [])

    def end(self) -> None:
        self._ended = True
        self._news.set()
        for number in list(self._feeds):
            self._forget(number)

    def _read(self, name: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._persistence, name)(*arguments)

    def _forget(self, number: int) -> None:
        if number in self._feeds:
            self._shell.feeds.remove(*self._feeds.pop(number))

    def _future(self, number: int) -> Future[Any]:
        def settled() -> None:
            try:
                self._answer(number, future.get())
            except Exception as error:
                execution_id = error.execution_id if isinstance(error, RepertoryError) else None
                self._answer(number, Raised(failure_of(error, "the host", ActorError), execution_id))

        future: Future[Any] = Future()
        future.on_done(settled)
        return future

    def _relay(self, number: int, item: Any) -> None:
        if self._unread_bytes > _MOST_UNREAD_BYTES:
            self.end()
        self._answer(number, item)

    def _answer(self, number: int, value: Any) -> None:
        # A shell that has stopped fails all who wait, but its successor can answer them.
        if not self.ended:
            answer = pickle.dumps(value)
            self.answers.append((number, answer))
            self._unread_bytes += len(answer)
        self._news.set()


class _Relay(Feed):
    def __init__(self, forward: Callable[[Any], None]) -> None:
        self._forward = forward

    def push(self, item: Any, weight: int = 1) -> None:
        self._forward(item)
