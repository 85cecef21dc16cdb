"""The runner's turn. It keeps one child for each agent.

where the turn is             what is owed                               until
----------------------------  -----------------------------------------  -----------------
no agent has been asked       ask the active one, with its owed edits    at once
the agent is at work          stand as it does                           it ends
it ended with a transfer      check the edge and hops; ask the target    at once
it answered, or failed        end in the same way
"""

from collections.abc import Awaitable, Sequence

from repertory.actors import children
from repertory.actors.agent.state import input_message
from repertory.actors.agent.transfer import forbids
from repertory.actors.definition import Services
from repertory.actors.executions import Executions
from repertory.actors.filters import screening
from repertory.actors.handoff.definition import HandoffRunner
from repertory.actors.handoff.state import APPLIERS, RunnerState
from repertory.actors.state import RUNNING
from repertory.codecs import errors
from repertory.codecs.agent import Cleared, Shelved
from repertory.codecs.commands import Create, Standing, Submit
from repertory.codecs.context import CARRIED, CONVERSATION, KNOWLEDGE, Edit, Item
from repertory.codecs.events import Event, HandedOff
from repertory.codecs.handoff import Activated, EditOwed, HandedOver, Seat, Transfer
from repertory.codecs.messages import Message
from repertory.runtime.step import Step
from repertory.runtime.world import World


def _hop_events(address: str, execution_id: str, fact: HandedOver) -> list[Event]:
    return [HandedOff(address, execution_id, fact.source, fact.target, fact.responsibility)]


class RunnerBehaviour(Executions[RunnerState, HandoffRunner]):
    kind = "handoff runner"
    state_type = RunnerState
    appliers = APPLIERS
    events = {HandedOver: _hop_events}

    def __init__(self, services: Services, definition: HandoffRunner | None = None) -> None:
        super().__init__(services, definition)
        agents = definition.uses() if definition else ()
        # The request is stored here first, and may reach any of the agents.
        self._filters = {"": services.filters, **{agent.name: agent.filters for agent in agents}}

    def screen(self, world: World, submit: Submit) -> Awaitable[Submit] | None:
        return screening(world, submit, self._filters)

    def answerer(self, state: RunnerState) -> str:
        return state.active

    def work(self, step: Step[RunnerState], definition: HandoffRunner) -> Standing | None:
        state = step.state
        if state.execution.children:
            return children.standing(state.execution.children.values())
        answer = state.turn.answer
        if answer is None:
            return self._begin_turn(step, definition)
        if answer.transfer is not None:
            return self._hop(step, definition, answer.transfer)
        if answer.failure is None:
            _shelve(step, Item((Message("assistant", input_message(Submit(answer.output)).parts),)))
        self.end(step, answer.output, answer.failure, answer.standing.reason)
        return None

    def _begin_turn(self, step: Step[RunnerState], runner: HandoffRunner) -> Standing | None:
        state, submit = step.state, step.state.execution.submit
        if submit.only_edits:
            _edit(step, runner, submit.edits)
            self.end(step)
            return None
        if state.active and state.active not in runner.offers:
            return Standing(
                "blocked", f"{state.active} is active, but {runner.name} no longer has that agent"
            )
        if not state.turn.first:
            _edit(step, runner, submit.edits)
            _shelve(step, Item((input_message(submit),)))
        return self._ask(step, runner)

    def _hop(self, step: Step[RunnerState], runner: HandoffRunner, transfer: Transfer) -> Standing:
        source = step.state.active
        offer = runner.offers.get(source, {}).get(transfer.target)
        if offer is None:
            return Standing("blocked", f"{runner.name} has no handoff from {source} to {transfer.target}")
        if step.state.turn.hops >= runner.max_hops:
            raise errors.ExecutionLimitError(f"the turn reached max_hops={runner.max_hops} without an answer")
        step.emit(HandedOver(source, transfer.target, transfer.responsibility))
        # The source went by the policy that it was given, which a deploy may since have tightened.
        items = tuple([item for item in transfer.items if not forbids(offer.policy, item)])
        return self._ask(step, runner, Edit(CARRIED, items, clear=True))

    def _ask(self, step: Step[RunnerState], runner: HandoffRunner, *carried: Edit) -> Standing:
        state, own = step.state, step.state.execution.submit
        agent, turn, hop = state.active, state.turn, state.turn.last_hop
        seat = Seat(
            tuple(runner.offers[agent].values()), bool(hop), turn.request_at if agent == turn.first else None
        )
        edits = (*state.owed[agent], *carried)
        if hop is None:
            submit = Submit(
                own.input, own.parts, edits, screened=own.screened, seat=seat, resumes=turn.resumes
            )
        else:
            note = f"[{hop.source} handed the conversation to {hop.target}] {hop.responsibility}"
            submit = Submit(note, edits=edits, screened=("", agent), seat=seat, resumes=turn.resumes)
        children.ask(step, agent, agent, submit, member=agent)
        return RUNNING

    def _create(self, step: Step[RunnerState], create: Create) -> None:
        self.require_definition(step)
        if step.position or self.definition is None:
            raise errors.RefusedError(f"{step.address} already exists; history can only start a new address")
        _edit(step, self.definition, [Edit(KNOWLEDGE, create.knowledge), Edit(CONVERSATION, create.history)])
        step.reply()

    handlers = {**Executions.handlers, Create: _create}


def _edit(step: Step[RunnerState], runner: HandoffRunner, edits: Sequence[Edit]) -> None:
    """A clear is for every agent, and new items are for the active one. Clearing it all starts afresh."""
    state = step.state
    if not state.active or {CONVERSATION, KNOWLEDGE} <= {edit.shelf for edit in edits if edit.clear}:
        step.emit(Activated(runner.main.name))
    for edit in edits:
        if edit.clear:
            step.emit(EditOwed(tuple(state.owed), Edit(edit.shelf, clear=True)))
        if edit.items:
            step.emit(EditOwed((state.active,), Edit(edit.shelf, edit.items)))
        if edit.shelf == CONVERSATION:
            if edit.clear:
                step.emit(Cleared(CONVERSATION))
            for item in edit.items:
                _shelve(step, item)


def _shelve(step: Step[RunnerState], item: Item) -> None:
    step.append(CONVERSATION, step.state.conversation.stop, item)
    step.emit(Shelved(CONVERSATION, item))
