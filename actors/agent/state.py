"""An agent's state, and what each of its facts does to it."""

import msgspec

from repertory.actors import state as shared
from repertory.actors.state import CallState, ExecutionsState
from repertory.codecs import agent as facts
from repertory.codecs.commands import Outcome, Submit
from repertory.codecs.context import CARRIED, CONVERSATION, SUMMARY, Item, Manifest
from repertory.codecs.facts import ChildEnded, Retried, Started
from repertory.codecs.messages import Call, Message, Text
from repertory.runtime.behaviour import Applier

_SMALL_REQUEST = 500  # tokens; below about this, a template's fixed overhead would swamp the ratio


class Extent(msgspec.Struct):
    """The part of a shelf that is on offer."""

    start: int = 0
    stop: int = 0


class Turn(msgspec.Struct, gc=False):
    """How far the current execution has come."""

    input_at: int | None = None
    exchange_at: int | None = None
    model_calls: int = 0
    tool_calls: int = 0
    corrections: int = 0
    asking: bool = False  # the last manifest has no reply yet
    failures: int = 0  # of the model call in hand
    failing_since: float = 0.0
    retry_at: float | None = None
    cause: str = ""
    had_last_word: bool = False  # the conversation ends in a reply of the model's
    reply: Message | None = None  # the one whose calls are open
    redact: dict[str, tuple[str, ...]] = {}
    answers: dict[str, Outcome] = {}  # from children, by call id


class AgentState(ExecutionsState, kw_only=True):
    turn: Turn = msgspec.field(default_factory=Turn)
    shelves: dict[str, Extent] = {}
    manifest: Manifest | None = None
    ratio: float = 1.0  # tokens that the provider counts for each one estimated
    windows: dict[str, int] = {}  # learned from overflows, by model
    reasoning_from: int = 0
    summarised: int = 0
    carried_at: int = 0
    carried_required: list[int] = []
    carried_before: dict[int, int] = {}  # conversation position: the carried items up to here precede it

    def extent(self, shelf: str) -> Extent:
        return self.shelves.get(shelf) or Extent()


def input_message(submit: Submit) -> Message:
    if submit.parts:
        return Message("user", submit.parts)
    text = submit.input if type(submit.input) is str else msgspec.json.encode(submit.input).decode()
    return Message("user", (Text(text),))


def shelved_by(state: AgentState, fact: object) -> tuple[str, Item] | None:
    """The item that a fact is about to put on a shelf. Shelves hold nothing else."""
    if isinstance(fact, facts.InputEntered):
        return CONVERSATION, Item((input_message(state.execution.submit),))
    if isinstance(fact, facts.Corrected):
        return CONVERSATION, Item((fact.message,))
    if isinstance(fact, facts.Replied):
        return None if Call in map(type, fact.message.parts) else (CONVERSATION, Item((fact.message,)))
    if isinstance(fact, facts.ResultsEntered):
        assert state.turn.reply is not None
        return CONVERSATION, Item((state.turn.reply, *fact.messages), "exchange", redact=state.turn.redact)
    if isinstance(fact, facts.Shelved):
        return fact.shelf, fact.item
    return (SUMMARY, fact.item) if isinstance(fact, facts.Summarised) else None


def _grow(state: AgentState, shelf: str) -> int:
    extent = state.shelves.get(shelf) or state.shelves.setdefault(shelf, Extent())
    extent.stop += 1
    return extent.stop - 1


def _started(state: AgentState, fact: Started) -> None:
    failed = state.failed
    shared.APPLIERS[Started](state, fact)
    if failed is not None and failed.id == state.execution.submit.resumes:  # its parent was retried
        _resume(state, fact)
    else:
        state.turn = Turn()


def _resume(state: AgentState, fact: Retried | Started) -> None:
    state.turn = Turn(state.turn.input_at, state.turn.exchange_at, had_last_word=state.turn.had_last_word)


def _input_entered(state: AgentState, fact: facts.InputEntered) -> None:
    state.turn.input_at = _grow(state, CONVERSATION)


def _manifest(state: AgentState, fact: Manifest) -> None:
    state.manifest, state.turn.asking = fact, True


def _answered(state: AgentState) -> None:
    turn = state.turn
    turn.asking, turn.failures, turn.retry_at = False, 0, None


def _replied(state: AgentState, fact: facts.Replied) -> None:
    turn, execution = state.turn, state.execution
    _answered(state)
    turn.model_calls += 1
    execution.usage += fact.usage
    if fact.usage.input_tokens and state.manifest is not None:
        ratio = (fact.usage.input_tokens + _SMALL_REQUEST) / (state.manifest.tokens + _SMALL_REQUEST)
        state.ratio = min(max(ratio, 0.7), 4.0)
    for part in fact.message.parts:
        if type(part) is Call:
            execution.calls[part.id] = CallState(part.id, part.name, part.arguments)
    if execution.calls:
        turn.reply, turn.redact = fact.message, fact.redact
        turn.tool_calls += len(execution.calls)
        turn.corrections += fact.message.incomplete
    else:
        turn.had_last_word = True
        _grow(state, CONVERSATION)


def _results_entered(state: AgentState, fact: facts.ResultsEntered) -> None:
    state.turn.exchange_at, state.turn.reply, state.turn.answers = _grow(state, CONVERSATION), None, {}
    state.execution.calls = {}


def _corrected(state: AgentState, fact: facts.Corrected) -> None:
    state.turn.corrections += 1
    state.turn.had_last_word = False
    _grow(state, CONVERSATION)


def _model_failed(state: AgentState, fact: facts.ModelFailed) -> None:
    turn = state.turn
    if fact.usage is not None:
        state.execution.usage += fact.usage
    if fact.retry_at is None:
        turn.asking = False
        return
    if not turn.failures:
        turn.failing_since = fact.at
    turn.failures, turn.retry_at, turn.cause = turn.failures + fact.tries, fact.retry_at, fact.failure.message


def _window_learned(state: AgentState, fact: facts.WindowLearned) -> None:
    state.windows[fact.model], state.ratio = fact.window, fact.ratio


def _reasoning_dropped(state: AgentState, fact: facts.ReasoningDropped) -> None:
    state.reasoning_from = state.extent(CONVERSATION).stop


def _shelved(state: AgentState, fact: facts.Shelved) -> None:
    position = _grow(state, fact.shelf)
    if fact.shelf == CARRIED:
        state.carried_at = state.extent(CONVERSATION).stop
        if fact.item.required:
            state.carried_required.append(position)
        if fact.item.before is not None:
            state.carried_before[fact.item.before] = position + 1


def _cleared(state: AgentState, fact: facts.Cleared) -> None:
    extent = state.extent(fact.shelf)
    extent.start = extent.stop
    if fact.shelf == CARRIED:
        state.carried_required, state.carried_before = [], {}


def _summarised(state: AgentState, fact: facts.Summarised) -> None:
    _answered(state)
    state.execution.usage += fact.usage
    position = _grow(state, SUMMARY)
    state.shelves[SUMMARY].start, state.summarised = position, fact.until


def _child_ended(state: AgentState, fact: ChildEnded) -> None:
    state.turn.answers[fact.request] = fact.outcome


APPLIERS: dict[type, Applier] = {
    **shared.APPLIERS,
    Started: _started,
    Retried: shared.extend(Retried, _resume),
    ChildEnded: shared.extend(ChildEnded, _child_ended),
    facts.InputEntered: _input_entered,
    Manifest: _manifest,
    facts.Replied: _replied,
    facts.ResultsEntered: _results_entered,
    facts.Corrected: _corrected,
    facts.ModelFailed: _model_failed,
    facts.WindowLearned: _window_learned,
    facts.ReasoningDropped: _reasoning_dropped,
    facts.Shelved: _shelved,
    facts.Cleared: _cleared,
    facts.Summarised: _summarised,
}
