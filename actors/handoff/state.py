"""A handoff runner's state, and what each of its facts does to it."""

import msgspec

from repertory.actors import state as shared
from repertory.actors.agent.state import Extent
from repertory.actors.state import ExecutionsState
from repertory.codecs.agent import Cleared, Shelved
from repertory.codecs.commands import Outcome
from repertory.codecs.context import Edit
from repertory.codecs.facts import ChildAsked, ChildEnded, Retried, Started
from repertory.codecs.handoff import Activated, EditOwed, HandedOver
from repertory.runtime.behaviour import Applier


class Turn(msgspec.Struct):
    """How far the current execution has come."""

    first: str = ""  # the agent that was given the request
    request_at: int | None = None  # in the conversation of `first`, known once it has handed over
    hops: int = 0
    last_hop: HandedOver | None = None
    answer: Outcome | None = None  # from the active agent
    resumes: str = ""  # the active agent's failed execution, after a retry


class RunnerState(ExecutionsState, kw_only=True):
    active: str = ""
    turn: Turn = msgspec.field(default_factory=Turn)
    owed: dict[str, list[Edit]] = {}  # for every agent that has been active
    conversation: Extent = msgspec.field(default_factory=Extent)  # inputs and answers, for `transcript`


def _started(state: RunnerState, fact: Started) -> None:
    failed = state.failed
    shared.APPLIERS[Started](state, fact)
    if failed is not None and failed.id == state.execution.submit.resumes:  # its parent was retried
        _resume(state, fact)
    else:
        state.turn = Turn()


def _resume(state: RunnerState, fact: Retried | Started) -> None:
    turn = state.turn
    turn.hops = 0
    if turn.answer is not None and turn.answer.failure is not None:
        turn.resumes, turn.answer = turn.answer.execution_id, None


def _activated(state: RunnerState, fact: Activated) -> None:
    state.active = fact.agent
    state.owed.setdefault(fact.agent, [])


def _handed_over(state: RunnerState, fact: HandedOver) -> None:
    turn = state.turn
    assert turn.answer is not None and turn.answer.transfer is not None
    if turn.last_hop is None:
        turn.request_at = turn.answer.transfer.input_at
    state.active, turn.hops, turn.last_hop, turn.answer = fact.target, turn.hops + 1, fact, None
    state.owed.setdefault(fact.target, [])


def _edit_owed(state: RunnerState, fact: EditOwed) -> None:
    for agent in fact.agents:
        if fact.edit.clear:
            state.owed[agent] = [edit for edit in state.owed[agent] if edit.shelf != fact.edit.shelf]
        state.owed[agent].append(fact.edit)


def _child_asked(state: RunnerState, fact: ChildAsked) -> None:
    state.owed[state.active] = []
    state.turn.first, state.turn.resumes = state.turn.first or state.active, ""


def _child_ended(state: RunnerState, fact: ChildEnded) -> None:
    state.turn.answer = fact.outcome


def _shelved(state: RunnerState, fact: Shelved) -> None:
    state.conversation.stop += 1


def _cleared(state: RunnerState, fact: Cleared) -> None:
    state.conversation.start = state.conversation.stop


APPLIERS: dict[type, Applier] = {
    **shared.APPLIERS,
    Started: _started,
    Retried: shared.extend(Retried, _resume),
    ChildAsked: shared.extend(ChildAsked, _child_asked),
    ChildEnded: shared.extend(ChildEnded, _child_ended),
    Activated: _activated,
    HandedOver: _handed_over,
    EditOwed: _edit_owed,
    Shelved: _shelved,
    Cleared: _cleared,
}
