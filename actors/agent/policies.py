"""The policies that come with Repertory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from repertory.actors.agent.policy import Candidate, Candidates, ContextRequest, Plan, Summarise
from repertory.codecs.context import CONVERSATION
from repertory.codecs.errors import DefinitionError

_KNOWLEDGE_SHARE = 0.4
_REFILL = 0.75  # after a drop, history fills this much of its room; the rest is for the turns to come
_HUGE = 0.6  # a tool exchange that takes this much of its allowance would hide all that came before it
_LARGE = 0.125  # an item this large is passed over when it does not fit; a smaller one ends the run
_MOST_PASSED_OVER = 16


class DefaultPolicy:
    """Keeps all that fits. Past that it drops history in large steps, so that prompt caches hit."""

    def plan(self, request: ContextRequest) -> Plan:
        kept = _kept(request)
        spare = request.room - _tokens(kept, request.room)
        if not request.added:
            return Plan(kept) if spare >= 0 else self._refill(request)
        offered = sorted(request.added, key=lambda each: (-each.priority, each.sequence))
        optional = [each for each in offered if not each.required]
        needed = [each for each in offered if each.required]
        share = (request.room - _sum(request.required)) * _KNOWLEDGE_SHARE
        if spare - _sum(needed) >= _sum(_fill(optional, share)):
            return Plan([*kept, *needed, *_fill(optional, spare - _sum(needed))])
        return self._refill(request, optional)

    def _refill(self, request: ContextRequest, added: Sequence[Candidate] = ()) -> Plan:
        required = request.required
        spare = request.room - _sum(required)
        share = spare * _KNOWLEDGE_SHARE

        def knowledge(allowance: float) -> list[Candidate]:
            first = _fill(added, allowance)
            return first + _newest(request.knowledge, allowance - _sum(first))

        history = chain(request.summary, request.conversation, request.carried)
        recent = _newest(history, (spare - _sum(knowledge(share))) * _REFILL)
        # Some providers refuse a conversation that opens with the assistant.
        floor = min(each.sequence for each in required if each.shelf == CONVERSATION)
        opening = min([floor, *(e.sequence for e in recent if e.shelf == CONVERSATION and e.role == "user")])
        recent = [each for each in recent if each.shelf != CONVERSATION or each.sequence >= opening]
        return Plan([*required, *recent, *knowledge(max(share, spare * _REFILL - _sum(recent)))])


@dataclass(frozen=True)
class Compaction(DefaultPolicy):
    """When the conversation outgrows the window, the agent's model summarises its older part."""

    keep: float = 0.4
    """The share of the room left to recent messages, word for word."""
    instructions: str = (
        "Summarise the conversation so far for the assistant that will carry it on. Keep names, numbers, "
        "decisions, results of tools and open requests. Be brief, and reply with the summary alone."
    )

    def __post_init__(self) -> None:
        if not 0 <= self.keep < 1:
            raise DefinitionError(f"keep is a share of the window, from 0 up to 1, not {self.keep}")

    def plan(self, request: ContextRequest) -> Plan | Summarise:  # type: ignore[override]
        conversation = request.conversation
        others = _tokens([request.added, request.knowledge, request.carried], request.room)
        room = request.room - min(others, request.room * _KNOWLEDGE_SHARE)
        if _tokens([request.summary, conversation], room) > room:
            current = min(each.sequence for each in request.required if each.shelf == CONVERSATION)
            until = min(conversation.within(room * self.keep).start, current)
            while until < current and conversation.at(until).role != "user":
                until += 1
            if until > conversation.start:
                return Summarise(until, self.instructions)
        return super().plan(request)


def _kept(request: ContextRequest) -> list[Candidates]:
    """What the last call saw and all that has come since; or everything, if that call is no guide."""
    stored = [shelf for shelf in request.shelves[1:] if shelf.start < shelf.stop]
    last = request.previous
    if last is None or not last.omitted or last.budget is None or request.budget > last.budget * 1.25:
        return stored
    if last.required_tokens - (request.budget - request.room) > request.room * _REFILL * _HUGE:
        return stored
    starts = {shelf.shelf: shelf.start for shelf in request.shelves}
    if any(span.start < starts[span.shelf] for span in last.spans):  # a clear has made room
        return stored
    kept = []
    for shelf in stored:
        at = shelf.start
        for gap in last.omitted:
            if gap.shelf == shelf.shelf:
                kept.append(shelf.between(at, gap.start))
                at = gap.stop
        kept.append(shelf.between(at, shelf.stop))
    return kept


def _tokens(runs: Iterable[Candidates], limit: float) -> float:
    total = 0
    for run in runs:
        total += run.tokens_up_to(limit - total)
    return total


def _sum(candidates: Iterable[Candidate]) -> int:
    return sum(each.tokens for each in candidates)


def _fill(candidates: Iterable[Candidate], allowance: float) -> list[Candidate]:
    chosen = []
    for each in candidates:
        if each.tokens <= allowance:
            allowance -= each.tokens
            chosen.append(each)
    return chosen


def _newest(candidates: Iterable[Candidate], allowance: float) -> list[Candidate]:
    chosen, left, passed_over = [], allowance, 0
    for each in candidates:
        if each.required:
            continue
        if each.tokens <= left and (each.category != "exchange" or each.tokens <= allowance * _HUGE):
            chosen.append(each)
            left -= each.tokens
        elif each.tokens > allowance * _LARGE and passed_over < _MOST_PASSED_OVER:
            passed_over += 1
        else:
            break
    return chosen
