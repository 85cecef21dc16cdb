"""A pykka actor that runs on an event loop. Every use of pykka's underscore hooks is in this file."""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, cast

import msgspec
import pykka

from repertory.runtime.future import Future

if TYPE_CHECKING:
    import threading

    from pykka._envelope import Envelope

    from repertory.runtime.effects import Effect


class Letter(msgspec.Struct):
    """A message, and what came with it. With no message it only makes the actor advance."""

    message: Any = None
    future: Future[Any] | None = None
    follow: bool = False  # the sender waits for the execution, not just for the commit
    context: Context | None = None
    effect: "Effect | None" = None  # the effect whose result this is
    fresh: bool = False  # its sender has just made up its id, so it repeats nothing
    deadlock: Exception | None = None  # its answer if it would have to wait
    ordered: bool = True  # False from an outbox, which keeps its own order


class Mailbox:
    """First in, first out. Inputs leave it at once for the durable queue, so none holds up a result."""

    __slots__ = ("letters", "on_put")

    def __init__(self) -> None:
        self.letters: deque[Letter] = deque()
        self.on_put: Callable[[], None] | None = None

    def put(self, envelope: "Envelope[Letter]", /) -> None:
        self.letters.append(envelope.message)
        if self.on_put is not None:
            self.on_put()

    def get(self) -> Any:
        return self.letters.popleft()

    def empty(self) -> bool:
        return not self.letters


class _Flag(msgspec.Struct, gc=False):
    raised: bool = False

    def set(self) -> None:
        self.raised = True

    def is_set(self) -> bool:
        return self.raised


class LoopActor(pykka.Actor):
    """It has no thread, and stays out of pykka's registry, which is one list for the whole process."""

    actor_inbox: Mailbox

    def __init__(self, name: str = "") -> None:
        # What pykka's own does, less a UUID and a `threading.Event`, which cost time and memory.
        self.actor_urn = f"urn:repertory:{name}"
        self.actor_inbox = self._create_actor_inbox()
        self.actor_stopped = cast("threading.Event", _Flag())
        self._actor_ref = pykka.ActorRef(self)
        self._start_actor_loop()

    def on_mail(self) -> None:
        raise NotImplementedError

    def retire(self) -> None:
        self.actor_stopped.set()
        self.actor_inbox.on_put = None  # breaks the cycle, so that eviction frees memory at once

    @staticmethod
    def _create_actor_inbox() -> Mailbox:
        return Mailbox()

    @staticmethod
    def _create_future() -> Future[Any]:
        return Future()

    def _start_actor_loop(self) -> None:
        self.actor_inbox.on_put = self.on_mail
