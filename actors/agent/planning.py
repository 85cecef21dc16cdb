"""From an agent's state to the manifest and body of its next model call."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from repertory.actors.agent import summaries
from repertory.actors.agent.budget import SMALLEST_WINDOW, Window
from repertory.actors.agent.definition import Agent
from repertory.actors.agent.policies import DefaultPolicy
from repertory.actors.agent.policy import Candidates, ContextRequest, Plan, Summarise, chosen_runs, left_out
from repertory.actors.agent.setups import SealedSetup, Setups
from repertory.actors.agent.shelves import NotInMemory, Shelves
from repertory.actors.agent.state import AgentState
from repertory.actors.models import Model
from repertory.codecs.context import ADDED, CARRIED, CONVERSATION, KNOWLEDGE, SUMMARY, Item, Manifest, Span
from repertory.codecs.errors import BudgetError, PlanError
from repertory.codecs.messages import Message, Text, ToolSpec
from repertory.codecs.values import digest, plain

_DEFAULT_POLICY = DefaultPolicy()


class Prepared(msgspec.Struct, gc=False):
    manifest: Manifest
    setup: SealedSetup
    body: bytes


class Choice(msgspec.Struct):
    spans: tuple[Span, ...]
    tokens: int
    omitted: tuple[Span, ...]


class Draft(msgspec.Struct):
    """All that planning needs of the state, copied so that it can go to a thread."""

    call_id: str
    extents: dict[str, tuple[int, int]]
    required: set[tuple[str, int]]
    input_at: int
    carried_at: int
    carried_before: dict[int, int]
    reasoning_from: int
    previous: Manifest | None
    ratio: float
    learned_window: int | None
    stream: bool
    context: Any
    tools: tuple[ToolSpec, ...]
    instructions: str = ""
    settings: dict[str, Any] | None = None
    added: Sequence[Item] = ()


class Planner:
    """For one agent and one of its models."""

    def __init__(self, agent: Agent[Any], model: Model, name: str) -> None:
        self.model, self.name = model, name
        self.window = Window(name, model, agent.context_window, agent.max_output_tokens)
        self.setups = Setups(agent, model)
        self._policy = agent.context_policy or _DEFAULT_POLICY

    def draft(self, state: AgentState, call_id: str, tools: tuple[ToolSpec, ...]) -> Draft:
        turn, submit, previous = state.turn, state.execution.submit, state.manifest
        assert turn.input_at is not None
        extents = {name: (extent.start, extent.stop) for name, extent in state.shelves.items()}
        start, stop = extents[CONVERSATION]
        extents[CONVERSATION] = (max(start, state.summarised), stop)
        required = {(CONVERSATION, turn.input_at), (CONVERSATION, stop - 1)}
        if turn.exchange_at is not None:
            required.add((CONVERSATION, turn.exchange_at))
        if state.carried_at == turn.input_at:  # only in the execution that the handoff started
            required.update((CARRIED, position) for position in state.carried_required)
        if submit.seat is not None and submit.seat.request_at is not None:
            required.add((CONVERSATION, submit.seat.request_at))
        if previous is not None and previous.summary_until is not None:
            previous = None
        learned = state.windows.get(self.window.key)
        return Draft(
            call_id,
            extents,
            required,
            turn.input_at,
            state.carried_at,
            dict(state.carried_before),
            state.reasoning_from,
            previous,
            state.ratio,
            learned,
            submit.stream,
            submit.context,
            tools,
        )

    def prepare(self, draft: Draft, shelves: Shelves, may_block: bool) -> Prepared:
        """Raises `NotInMemory` if it would have to block and may not."""
        window = self.window
        if window.unread and may_block:
            window.read()
        if not window.unread:
            return self._prepare(draft, shelves, window.budget(draft.learned_window, draft.ratio))
        prepared = self._prepare(draft, shelves, SMALLEST_WINDOW)
        if prepared.manifest.omitted or prepared.manifest.tokens > SMALLEST_WINDOW or draft.learned_window:
            raise NotInMemory
        return prepared

    def _prepare(self, draft: Draft, shelves: Shelves, allowed: float) -> Prepared:
        setup = self.setups.get(draft.instructions, draft.tools, draft.settings)
        required = draft.required
        if draft.added:
            required = required | {(ADDED, at) for at, item in enumerate(draft.added) if item.required}
        whole = self._only_choice(draft, shelves, allowed - setup.tokens)
        needed = 0
        for shelf, at in sorted(required, reverse=True):  # a set's order would vary the reads
            needed += shelves.tokens(shelf, at, at + 1)
        if whole is not None:
            return self._prepared(draft, shelves, setup, whole, needed, allowed)
        request = _request(draft, shelves, required, allowed, max(allowed - setup.tokens, needed))
        plan = self._policy.plan(request)
        if isinstance(plan, Summarise):
            self._check_size(draft, setup.tokens + needed, setup.tokens + needed, allowed)
            return self._summary(draft, shelves, request, plan)
        if not isinstance(plan, Plan):
            raise PlanError(f"a policy returns a Plan, not {plan!r:.80}")
        if plan.tools is not None:
            setup = self.setups.get(draft.instructions, _narrowed(draft.tools, plan.tools), draft.settings)
        runs = chosen_runs(request, plan)
        spans = _in_order(runs, draft)
        tokens = sum([shelves.tokens(span.shelf, span.start, span.stop) for span in spans])
        self._check_size(draft, setup.tokens + tokens, setup.tokens + needed, allowed)
        return self._prepared(
            draft, shelves, setup, Choice(spans, tokens, left_out(request, runs)), needed, allowed
        )

    def _only_choice(self, draft: Draft, shelves: Shelves, room: float) -> Choice | None:
        """The usual call has nothing but a conversation that fits, so the default policy is not asked."""
        if self._policy is not _DEFAULT_POLICY or draft.added or len(draft.extents) > 1:
            return None
        start, stop = draft.extents[CONVERSATION]
        if (draft.previous and draft.previous.omitted) or len(
            shelves.shelf(CONVERSATION).items
        ) < stop - start:
            return None
        tokens = shelves.tokens(CONVERSATION, start, stop)
        return Choice((Span(CONVERSATION, start, stop),), tokens, ()) if tokens <= room else None

    def _prepared(
        self, draft: Draft, shelves: Shelves, setup: SealedSetup, choice: Choice, needed: int, allowed: float
    ) -> Prepared:
        body = setup.frame(draft.stream)(shelves.fragments(choice.spans, setup.setup, draft.reasoning_from))
        manifest = Manifest(
            draft.call_id,
            self.name,
            setup.digest,
            choice.spans,
            digest(body),
            setup.tokens + choice.tokens,
            setup.tokens + needed,
            int(allowed) if allowed < math.inf else None,
            choice.omitted,
            tuple(draft.added),
            draft.stream,
            draft.reasoning_from,
        )
        return Prepared(manifest, setup, body)

    def _check_size(self, draft: Draft, tokens: int, required: int, allowed: float) -> None:
        if tokens <= allowed:
            return
        if tokens > required:
            raise PlanError(f"the plan takes about {tokens:,} tokens, and the budget is {int(allowed):,}")
        # A learned window or ratio is a guess, and no ground for refusing: the provider can judge.
        certain = self.window.budget(None, min(draft.ratio, 1.0))
        if required > certain:
            raise BudgetError(
                f"the instructions, tools, current input and latest tool exchange take about {required:,} "
                f"tokens, and the context window leaves {max(int(certain), 0):,}"
            )

    def _summary(self, draft: Draft, shelves: Shelves, request: ContextRequest, plan: Summarise) -> Prepared:
        current = min(at for shelf, at in draft.required if shelf == CONVERSATION)
        if type(plan.until) is not int or not request.conversation.start < plan.until <= current:
            raise PlanError(f"only what precedes the current input can be summarised, not up to {plan.until}")
        asking = Item((Message("user", (Text(plain(str(plan.instructions), "the instructions")),)),))
        shelves = shelves.view(shelves.reader, [asking])
        setup = self.setups.get("", (), draft.settings, typed=False)
        fixed = setup.tokens + shelves.tokens(ADDED, 0, 1)
        spans, until = summaries.sources(request, plan.until, request.budget - fixed)
        spans.append(Span(ADDED, 0, 1))
        body = setup.frame(False)(shelves.fragments(spans, setup.setup, until))
        tokens = setup.tokens + sum(shelves.tokens(span.shelf, span.start, span.stop) for span in spans)
        allowed = int(request.budget) if request.budget < math.inf else None
        manifest = Manifest(
            draft.call_id, self.name, setup.digest, tuple(spans), digest(body), tokens, fixed, allowed,
            added=(asking,), reasoning_from=until, summary_until=until,
        )  # fmt: skip
        return Prepared(manifest, setup, body)


def _request(
    draft: Draft, shelves: Shelves, required: set[tuple[str, int]], allowed: float, room: float
) -> ContextRequest:
    extent, none = draft.extents.get, (0, 0)
    return ContextRequest(
        Candidates(shelves, required, CONVERSATION, *extent(CONVERSATION, none)),
        Candidates(shelves, required, KNOWLEDGE, *extent(KNOWLEDGE, none)),
        Candidates(shelves, required, SUMMARY, *extent(SUMMARY, none)),
        Candidates(shelves, required, CARRIED, *extent(CARRIED, none)),
        Candidates(shelves, required, ADDED, 0, len(draft.added)),
        draft.tools,
        allowed,
        room,
        draft.previous,
        msgspec.to_builtins(draft.context),
        required,
    )


def _narrowed(tools: tuple[ToolSpec, ...], names: Collection[str]) -> tuple[ToolSpec, ...]:
    if unknown := set(names) - {each.name for each in tools}:
        raise PlanError(f"the plan names tool {min(unknown)!r}, which was not offered")
    return tuple(each for each in tools if each.name in names)


def _in_order(runs: dict[str, list[tuple[int, int]]], draft: Draft) -> tuple[Span, ...]:
    """Knowledge, the summary, then the conversation, with carried material where it arrived.

    What hooks added goes just before the current input, so that it leaves the cached prefix alone.
    """
    if len(runs) == 1:
        return tuple([Span(CONVERSATION, start, stop) for start, stop in runs[CONVERSATION]])
    carried_at = draft.carried_at if CARRIED in runs else 0
    added_at = draft.input_at if ADDED in runs else carried_at
    order: list[tuple[str, float, float]] = [(KNOWLEDGE, 0, math.inf), (SUMMARY, 0, math.inf)]
    own = carried = 0
    for own_stop, carried_stop in sorted(draft.carried_before.items()) if CARRIED in runs else ():
        order += [(CONVERSATION, own, own_stop), (CARRIED, carried, carried_stop)]
        own, carried = own_stop, carried_stop
    order += [
        (CONVERSATION, own, carried_at),
        (CARRIED, carried, math.inf),
        (CONVERSATION, carried_at, added_at),
        (ADDED, 0, math.inf),
        (CONVERSATION, added_at, math.inf),
    ]
    clipped = ((name, max(a, low), min(b, high)) for name, low, high in order for a, b in runs.get(name, ()))
    return tuple(Span(name, int(start), int(stop)) for name, start, stop in clipped if start < stop)
