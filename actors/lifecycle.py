"""Closing, releasing and purging, which are the same for every kind of actor.

A purge begins with a fact, so it goes on after a crash:

    root          halt, then wait until none of its mail is in flight
    descendants   the same, until a pass over the index finds none that is new
    descendants   erased: nobody is left to send what would bring one back
    root          erased, and the index with it
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from repertory.codecs import layout
from repertory.codecs.commands import Cancel
from repertory.codecs.errors import CancelledError, Failure, NotFoundError, RefusedError, RepertoryError
from repertory.codecs.lifecycle import Close, Closed, Purge, Purging, Release, Released
from repertory.runtime.effects import Effect
from repertory.runtime.future import Future
from repertory.runtime.mailbox import Letter
from repertory.runtime.outbox import HOST
from repertory.runtime.shell import Shell
from repertory.runtime.step import Step

# Each names an effect, and the topic on which callers wait for it.
_PURGE, _RELEASE = "purge", "release"

_AT_ONCE = 256
_RETRY_SECONDS = 5.0


class Halt(msgspec.Struct):
    """From a root that is being purged. Answered when none of the descendant's mail is in flight."""


class Erase(msgspec.Struct):
    pass


class Swept(msgspec.Struct):
    """A root has been through its descendants."""

    topic: str
    failure: Failure | None = None


def close(step: Step[Any], message: Close) -> None:
    if not step.state.closed:
        step.emit(Closed())
    step.reply()


def show(step: Step[Any]) -> None:
    """What listings say of an actor that is held or closed."""
    if step.held:
        step.status, step.reason, step.unfinished, step.backlog = "blocked", step.held, False, 0
        step.labels = held_labels(step.labels)
    elif step.state.current is None:
        step.status, step.labels = "closed", ("closed",)


def held_labels(labels: tuple[str, ...]) -> tuple[str, ...]:
    return ("blocked", "held", "pending") if "pending" in labels else ("blocked", "held")


# Releasing. The root comes last, so that a release cut short can be asked for again.


def _release(step: Step[Any], message: Release) -> None:
    if not step.held:
        return step.reply(False)
    step.wait(_RELEASE)
    if step.state.root:
        _released(step, Swept(_RELEASE))
    elif _RELEASE not in step.effects:
        step.run(_RELEASE, partial(_sweep, _RELEASE, _release_descendants), lingers=True)


def _released(step: Step[Any], swept: Swept) -> None:
    if swept.failure is None:
        step.emit(Released())
        step.held = ""
    step.settle(_RELEASE, swept.failure.error() if swept.failure else True)


async def _release_descendants(effect: Effect) -> None:
    shell, found = effect.actor.shell, await _descendants(effect)

    def read_held() -> list[str]:
        return [address for address in found if (header := shell.reader.header(address)) and header.held]

    held = await shell.world.in_thread("read", read_held)
    # What was cancelled while it was held must end before it is released, or it would run meanwhile.
    senders = [effect.actor.address, *held]
    while senders:
        owed = await shell.world.in_thread("read", partial(_cancels_owed, shell, senders))
        for child, cancel in owed:
            with suppress(NotFoundError):  # its message is still in the same outbox
                await _send_all(effect, [child], cancel)
        senders = [child for child, _ in owed]
    await _send_all(effect, held, Release())


def _cancels_owed(shell: Shell, senders: list[str]) -> list[tuple[str, Cancel]]:
    owed = []
    for sender in senders:
        if header := shell.reader.header(sender):
            outbox = shell.reader.fold(sender, type(shell.behaviour_of(sender, header.kind)))[0].outbox
            owed += [(to, mail) for to, mails in outbox.items() for mail in mails if type(mail) is Cancel]
    return owed


# Purging


def _purge(step: Step[Any], purge: Purge) -> None:
    if not step.position or (purge.idle_for is not None and not _idle_since(step, step.now - purge.idle_for)):
        return step.reply(False)
    _halt(step, Halt())


def _idle_since(step: Step[Any], moment: float) -> bool:
    state = step.state
    busy = step.facts or step.effects or step.held or state.current or state.scheduled or state.outbox
    return not busy and step.header is not None and step.header.updated <= moment


def _halt(step: Step[Any], message: Halt) -> None:
    if not step.position:  # erased before a crash
        return step.reply()
    step.emit(Purging())
    for key in step.effects:
        if not _is_mail(key):
            step.cancel(key)
    for topic in list(step.waiters):
        step.settle(topic, CancelledError(f"{step.address} was purged"))
    step.wait(_PURGE)


def while_purging(step: Step[Any], message: Any) -> None:
    """Takes every message. What running calls come to is dropped."""
    if type(message) is Erase or (message == Swept(_PURGE)):
        step.erased = True
        step.reply()
        step.settle(_PURGE, True)
    elif type(message) in (Purge, Halt):
        step.reply(True) if step.erased else step.wait(_PURGE)
    elif type(message) is Swept and message.topic == _PURGE and message.failure:
        step.actor.delivery_retries[_PURGE] = (0, step.now + _RETRY_SECONDS)
        step.settle(_PURGE, message.failure.error())
    else:
        step.reply(RefusedError(f"{step.address} is being purged"))


def purge_on(step: Step[Any]) -> None:
    """`advance`, for an actor that is being purged."""
    step.status, step.labels, step.unfinished, step.held = "purging", ("purging",), not step.state.root, ""
    if step.actor.dormant or _PURGE in step.effects or any(map(_is_mail, step.effects)):
        return
    if step.state.root:
        step.settle(_PURGE, True)
    elif step.past(step.actor.delivery_retries.get(_PURGE, (0, 0.0))[1]):
        step.run(_PURGE, partial(_sweep, _PURGE, _erase_descendants), lingers=True)


def _is_mail(effect_key: str) -> bool:
    """Not a notice, since `on_result` may be what waits for the purge."""
    return effect_key.startswith("send ") and effect_key != f"send {HOST}"


async def _erase_descendants(effect: Effect) -> None:
    halted: dict[str, None] = {}
    while new := [address for address in await _descendants(effect) if address not in halted]:
        await _send_all(effect, new, Halt())
        halted.update(dict.fromkeys(new))
    await _send_all(effect, list(halted), Erase())


# Reaching descendants, which all live on their root's shard


async def _sweep(topic: str, work: Callable[[Effect], Awaitable[None]], effect: Effect) -> Swept:
    try:
        await work(effect)
    except RepertoryError as error:
        return Swept(topic, error.failure())
    return Swept(topic)


async def _descendants(effect: Effect) -> list[str]:
    shell, prefix = effect.actor.shell, layout.own_key(effect.actor.address, layout.DESCENDANT)
    return await shell.world.in_thread(
        "read", lambda: [row.key[len(prefix) :].decode() for row in shell.reader.rows(prefix)]
    )


async def _send_all(effect: Effect, addresses: list[str], message: Any) -> None:
    for start in range(0, len(addresses), _AT_ONCE):
        answers = {address: Future[Any]() for address in addresses[start : start + _AT_ONCE]}
        for address, answer in answers.items():
            effect.actor.shell.send(address, Letter(message, answer))
        for answer in answers.values():
            await answer


HANDLERS: Mapping[type, Callable[[Step[Any], Any], None]] = {
    Release: _release,
    Swept: _released,
    Purge: _purge,
    Halt: _halt,
    Erase: lambda step, message: step.reply(),  # it has been, already
}
