"""Sends between actors, and to the host: a fact first, then an effect that repeats until it is taken.

Only the oldest mail for each receiver is in flight, which keeps each pair's order.
"""

import logging
from functools import partial
from typing import Any

import msgspec

from repertory.codecs.commands import Delivered, Mail, Notice, Sent, Submit
from repertory.codecs.errors import (
    ClosedError,
    CorruptError,
    Failure,
    FormatError,
    OverloadedError,
    RepertoryError,
    StoreError,
)
from repertory.codecs.layout import Born
from repertory.runtime.behaviour import Applier, State
from repertory.runtime.effects import Effect
from repertory.runtime.step import Step

log = logging.getLogger("repertory")

HOST = "host"  # not an address: it has no slash
_PASSING = (StoreError, OverloadedError, ClosedError)


class Receipt(msgspec.Struct, gc=False):
    """A refusal with `try_again` lasts until someone mends its cause, and the mail is kept."""

    to: str
    refusal: Failure | None = None
    try_again: bool = False


def send(step: Step[Any], to: str, mail: Mail) -> None:
    step.emit(Sent(to, mail))


def deliver(step: Step[Any]) -> None:
    """Start each delivery that is owed."""
    retries = step.actor.delivery_retries
    for to, mails in step.state.outbox.items():
        if to == HOST and step.shell.on_notice is None:
            continue  # it stays owed to the next system that listens
        key = f"send {to}"
        if key in step.effects or (to in retries and not step.past(retries[to][1])):
            continue
        mail = mails[0]
        step.scope = mail.parent.execution_id if type(mail) is Submit and mail.parent else ""
        step.run(key, partial(_deliver, to, mail), lingers=True)


def on_receipt(step: Step[Any], receipt: Receipt) -> None:
    retries = step.actor.delivery_retries
    failures, _ = retries.pop(receipt.to, (0, 0.0))
    if receipt.try_again:
        delay = min(0.1 * 2 ** min(failures, 12), 60.0) * step.shell.world.random.uniform(0.5, 1)
        retries[receipt.to] = (failures + 1, step.now + delay)
    else:
        step.emit(Delivered(receipt.to, receipt.refusal))


async def _deliver(to: str, mail: Mail, effect: Effect) -> Receipt:
    shell = effect.actor.shell
    if type(mail) is Notice:
        assert shell.on_notice is not None
        try:
            await shell.on_notice(effect, mail)
        except BaseException as error:
            effect.raise_if_interrupted(error)
            log.exception("on_result failed for %s and will be called again", effect.actor.address)
            return Receipt(to, try_again=True)
        return Receipt(to)
    try:
        await shell.route(to, mail)
    except (CorruptError, FormatError) as damage:
        return Receipt(to, damage.failure(), try_again=True)
    except _PASSING:
        return Receipt(to, try_again=True)
    except RepertoryError as refusal:
        return Receipt(to, refusal.failure())
    return Receipt(to)


def _born(state: State, fact: Born) -> None:
    state.incarnation, state.root = fact.incarnation, fact.root


def _sent(state: State, fact: Sent) -> None:
    state.outbox.setdefault(fact.to, []).append(fact.mail)


def _delivered(state: State, fact: Delivered) -> None:
    del state.outbox[fact.to][0]
    if not state.outbox[fact.to]:
        del state.outbox[fact.to]


APPLIERS: dict[type, Applier] = {Born: _born, Sent: _sent, Delivered: _delivered}
