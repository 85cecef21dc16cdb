"""Effects: work that runs outside an actor after a commit, and whose result is its next message."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context, copy_context
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from repertory.runtime.blocking import watched
from repertory.runtime.mailbox import Letter
from repertory.runtime.world import World

if TYPE_CHECKING:
    from repertory.runtime.actor import Actor


class Pool:
    """A bound on effects of one sort. Freed slots go to waiting actors in turn."""

    __slots__ = ("held_until", "limit", "used", "waiters")

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = 0
        self.waiters: dict[Actor, None] = {}
        self.held_until = 0.0  # a provider's Retry-After, which binds all its callers

    def reserve(self, actor: "Actor", force: bool = False) -> bool:
        if self in actor.slots:
            return True
        if self.limit is not None and self.used >= self.limit and not force:
            self.waiters[actor] = None
            actor.waits_for_slot = True
            return False
        self.used += 1
        actor.slots.append(self)
        return True

    def release(self) -> None:
        self.used -= 1
        while self.waiters and self.limit is not None and self.used < self.limit:
            actor = next(iter(self.waiters))
            del self.waiters[actor]
            if actor.actor_ref.is_alive():
                self.used += 1
                actor.slots.append(self)
                actor.actor_ref.tell(Letter())


class Effect:
    """It counts as running from the step that starts it until its result has been committed."""

    def __init__(
        self,
        actor: "Actor",
        key: str,
        work: "Callable[[Effect], Awaitable[Any]]",
        pools: Sequence[Pool],
        context: Context,
        lingers: bool,
    ) -> None:
        self.actor = actor
        self.key = key
        self.pools = pools
        self.lingers = lingers  # a closing system gives it the grace period
        self._work = work
        self._context = context
        self.cancelled = self._interruptible = False
        self.void = False  # its actor has been erased, so its result is dropped
        self.progress: Any = None  # what it has produced so far, for the actor to keep if it cancels it
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        shell = self.actor.shell
        shell.running.add(self)
        if shell.instrument is not None:
            self._work = shell.instrument(self, self._work)
        self._task = shell.loop.create_task(self._perform(), context=self._context.copy())

    def cancel(self) -> None:
        """A coroutine is cancelled. A thread cannot be: it sees the flag, and its result comes late."""
        self.cancelled = True
        if self._interruptible and self._task is not None:
            self._task.cancel()

    def see_through(self) -> None:
        """It has a result that is worth recording, so `cancel` no longer interrupts it."""
        self._interruptible = False

    def abandon(self) -> "asyncio.Task[None] | None":
        self.cancelled = True
        if self._task is not None:
            self._task.cancel()
        return self._task

    async def call(self, function: Callable[[], Any], name: str = "A call") -> Any:
        """Run a tool or action. On a thread it holds its slot until it returns, cancelled or not."""
        if is_async(function):
            return await watched(function(), name)
        self._interruptible = False
        try:
            value = await self.actor.shell.world.in_thread("call", partial(copy_context().run, function))
        finally:
            self._interruptible = True
        return await watched(value, name) if inspect.isawaitable(value) else value

    def raise_if_interrupted(self, error: BaseException) -> None:
        """Tell what users' code raised by itself from what our cancelling made it raise."""
        # A `TaskGroup` that fails can leave its task marked as cancelling, so that alone is no proof.
        stopped = self.cancelled or isinstance(error, asyncio.CancelledError)
        if self._task is None or (stopped and self._task.cancelling()):
            raise error if isinstance(error, GeneratorExit) else asyncio.CancelledError from error

    async def _perform(self) -> None:
        actor, message = self.actor, None
        try:
            if not self.cancelled:
                self._interruptible = True
                message = await actor.shell.world.perform(actor.address, self.key, self._work(self))
        except asyncio.CancelledError:
            pass  # no result: the actor finds the effect gone, as it would after a crash
        except Exception as error:
            message = error
        self._task = None
        del self._work  # it may refer back to this effect, and then only the collector would free them
        actor.shell.running.discard(self)
        if not actor.shell.stopped:
            for pool in self.pools:
                pool.release()
            actor.actor_ref.tell(Letter(message, effect=self))


async def run_callback(world: World, function: Callable[..., Any], *args: Any) -> Any:
    """Run a hook, filter or the like: a coroutine function here, any other on a thread."""
    if is_async(function):
        return await function(*args)
    value = await world.in_thread("callback", partial(copy_context().run, function, *args))
    return await value if inspect.isawaitable(value) else value


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
