"""What a resident agent keeps beside its state, and how facts reach its shelves."""

from typing import Any

import msgspec

from repertory.actors.agent.definition import Agent
from repertory.actors.agent.planning import Prepared
from repertory.actors.agent.shelves import Shelves
from repertory.actors.agent.state import AgentState, shelved_by
from repertory.codecs.record import Record
from repertory.runtime.step import Step


class Memo(msgspec.Struct, gc=False):
    shelves: Shelves
    prepared: Prepared | None = None


def memo_of(step: Step[AgentState]) -> Memo:
    actor = step.actor
    if actor.memo is None:
        agent: Agent[Any] | None = actor.behaviour.definition  # type: ignore[attr-defined]
        reader = step.shell.reader if step.shell.store.local else None
        actor.memo = Memo(
            Shelves(step.address, reader, agent.estimate) if agent else Shelves(step.address, reader)
        )
    memo: Memo = actor.memo
    return memo


def record(step: Step[AgentState], fact: Record) -> None:
    """Emit a fact, and shelve the item that it makes."""
    if placed := shelved_by(step.state, fact):
        shelf, item = placed
        position = step.state.extent(shelf).stop
        step.append(shelf, position, item)
        memo_of(step).shelves.shelf(shelf).put(position, item)
    step.emit(fact)
