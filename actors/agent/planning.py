"""From an agent's state to the manifest and body of its next model call."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from repertory.actors.agent import budget
from repertory.actors.agent.definition import Agent
from repertory.actors.agent.policies import DefaultPolicy
from repertory.actors.agent.policy import Candidates, ContextRequest, Plan, Summarise, chosen_runs, left_out
from repertory.actors.agent.shelves import NotInMemory, Shelves
from repertory.actors.agent.state import AgentState
from repertory.actors.models import Model
from repertory.codecs.context import ADDED, CARRIED, CONVERSATION, KNOWLEDGE, SUMMARY, Item, Manifest, Span
from repertory.codecs.envelope import seal
from repertory.codecs.errors import BudgetError, InputError, PlanError
from repertory.codecs.messages import Message, Setup, Text, ToolSpec
from repertory.codecs.values import canonical_json, digest, plain
from repertory.codecs.wire import wire_named
from repertory.codecs.wire.base import Frame

_DEFAULT_POLICY = DefaultPolicy()
_SETUPS_KEPT = 64
_ROOM_FOR_A_REPLY = 4096  # at most, and only of a window that the host did not give


def knowledge_item(
    text: str, metadata: Mapping[str, Any] | None, priority: int = 0, required: bool = False
) -> Item:
    if not isinstance(text, str) or not isinstance(metadata, Mapping | None) or type(priority) is not int:
        raise InputError("knowledge is a text, with a dict of metadata and an integer priority")
    message = Message("user", (Text(f"Background knowledge:\n{plain(text, 'the knowledge')}"),))
    return Item(
        (message,), "knowledge", plain(dict(metadata or {}), "the metadata"), priority, bool(required)
    )


@dataclass
class LlmInput:
    """What a `before_llm_input` hook may change, for one model call."""

    input: str
    """The text of the message being answered."""
    settings: dict[str, Any]
    added: list[Item] = field(default_factory=list)

    def add(
        self,
        text: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
        required: bool = False,
    ) -> None:
        """Offer the policy one more candidate. It does not join the history."""
        self.added.append(knowledge_item(text, metadata, priority, required))


class SealedSetup:
    def __init__(self, setup: Setup, estimate: budget.Estimate) -> None:
        self.setup = setup
        self.blobs: dict[str, bytes] = {}
        sealed = seal(setup, self.blobs)
        self.digest = digest(sealed)
        self.blobs[self.digest] = sealed
        self.tokens = budget.setup_tokens(setup, estimate)
        self._frames: dict[bool, Frame] = {}

    def frame(self, stream: bool) -> Frame:
        if stream not in self._frames:
            self._frames[stream] = wire_named(self.setup.wire).frame(self.setup, stream)
        return self._frames[stream]


class Prepared(msgspec.Struct):
    manifest: Manifest
    setup: SealedSetup
    body: bytes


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

    def __init__(self, agent: Agent[Any], model: Model) -> None:
        self.agent, self.model = agent, model
        self.name = f"{model.name} {model.wire} {model.provider}"
        self.window_key = f"{self.name} {agent.context_window}"  # a new `context_window` starts afresh
        self.settings: dict[str, Any] = plain({**model.settings, **agent.settings}, "the model's settings")
        self._window = agent.context_window
        self._window_unread = self._window is None and model.provider != Model.provider and budget.has_table()
        self._setups: dict[Any, SealedSetup] = {}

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
        learned = state.windows.get(self.window_key)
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
        if self._window_unread and may_block:
            self._window, self._window_unread = budget.listed_window(self.model.name), False
        if not self._window_unread:
            return self._prepare(draft, shelves, self.budget(draft.learned_window, draft.ratio))
        prepared = self._prepare(draft, shelves, budget.SMALLEST_WINDOW)
        if (
            prepared.manifest.omitted
            or prepared.manifest.tokens > budget.SMALLEST_WINDOW
            or draft.learned_window
        ):
            raise NotInMemory
        return prepared

    def budget(self, learned: int | None, ratio: float) -> float:
        """In estimated tokens."""
        window = min(self._window or math.inf, learned or math.inf)
        reserved: float = 0
        if self.model.counts_output and window < math.inf:
            guessed = 0 if window == self.agent.context_window else min(window / 8, _ROOM_FOR_A_REPLY)
            reserved = self.agent.max_output_tokens or guessed
        return (window - reserved) / ratio

    def _prepare(self, draft: Draft, shelves: Shelves, allowed: float) -> Prepared:
        setup = self._setup(draft, draft.instructions, draft.tools)
        required = draft.required | {(ADDED, at) for at, item in enumerate(draft.added) if item.required}
        needed = sum([shelves.tokens(shelf, at, at + 1) for shelf, at in required])
        extents = {**draft.extents, ADDED: (0, len(draft.added))}
        conversation, knowledge, summary, carried, added = [
            Candidates(shelves, required, name, *extents.get(name, (0, 0)))
            for name in (CONVERSATION, KNOWLEDGE, SUMMARY, CARRIED, ADDED)
        ]
        room, context = max(allowed - setup.tokens, needed), msgspec.to_builtins(draft.context)
        request = ContextRequest(
            conversation,
            knowledge,
            summary,
            carried,
            added,
            draft.tools,
            allowed,
            room,
            draft.previous,
            context,
            required,
        )
        plan = (self.agent.context_policy or _DEFAULT_POLICY).plan(request)
        if isinstance(plan, Summarise):
            return self._summary(draft, shelves, request, plan)
        if not isinstance(plan, Plan):
            raise PlanError(f"a policy returns a Plan, not {plan!r:.80}")
        if plan.tools is not None:
            setup = self._setup(draft, draft.instructions, _narrowed(draft.tools, plan.tools))
        runs = chosen_runs(request, plan)
        spans = _in_order(runs, draft)
        tokens = setup.tokens + sum([shelves.tokens(span.shelf, span.start, span.stop) for span in spans])
        self._check_size(draft, tokens, setup.tokens + needed, allowed)
        body = setup.frame(draft.stream)(shelves.fragments(spans, setup.setup, draft.reasoning_from))
        manifest = Manifest(
            draft.call_id,
            self.name,
            setup.digest,
            spans,
            digest(body),
            tokens,
            setup.tokens + needed,
            int(allowed) if allowed < math.inf else None,
            left_out(request, runs),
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
        certain = self.budget(None, min(draft.ratio, 1.0))
        if required > certain:
            raise BudgetError(
                f"the instructions, tools, current input and latest tool exchange take about {required:,} "
                f"tokens, and the context window leaves {max(int(certain), 0):,}"
            )

    def _summary(self, draft: Draft, shelves: Shelves, request: ContextRequest, plan: Summarise) -> Prepared:
        """As much of the oldest part as fits one request. The policy will ask again for the rest."""
        old = request.conversation
        if not old.start < plan.until <= draft.input_at:
            raise PlanError(f"only what precedes the current input can be summarised, not up to {plan.until}")
        asking = Item((Message("user", (Text(plain(plan.instructions, "the instructions")),)),))
        shelves = shelves.view(shelves.reader, [asking])
        setup = self._setup(draft, "", (), typed=False)
        fixed = setup.tokens + shelves.tokens(ADDED, 0, 1)
        earlier = request.summary.within((request.budget - fixed) / 2)
        spans = [Span(SUMMARY, earlier.start, earlier.stop)] if earlier else []
        room = left = request.budget - fixed - earlier.tokens
        until = old.start
        while until < plan.until:
            tokens = shelves.tokens(CONVERSATION, until, until + 1)
            if tokens <= left:
                left -= tokens
                joins = bool(spans) and spans[-1].shelf == CONVERSATION and spans[-1].stop == until
                spans.append(Span(CONVERSATION, spans.pop().start if joins else until, until + 1))
            elif tokens <= room:  # anything larger would fit no request, and is passed over
                break
            until += 1
        spans.append(Span(ADDED, 0, 1))
        body = setup.frame(False)(shelves.fragments(spans, setup.setup, until))
        tokens = setup.tokens + sum(shelves.tokens(span.shelf, span.start, span.stop) for span in spans)
        allowed = int(request.budget) if request.budget < math.inf else None
        manifest = Manifest(
            draft.call_id, self.name, setup.digest, tuple(spans), digest(body), tokens, fixed, allowed,
            added=(asking,), reasoning_from=until, summary_until=until,
        )  # fmt: skip
        return Prepared(manifest, setup, body)

    def _setup(
        self, draft: Draft, instructions: str, tools: tuple[ToolSpec, ...], typed: bool = True
    ) -> SealedSetup:
        agent, model = self.agent, self.model
        # A setup keeps its tools alive, so their ids cannot be reused while it is here.
        key = (
            instructions,
            *map(id, tools),
            typed,
            draft.settings is not None and canonical_json(draft.settings),
        )
        sealed = self._setups.get(key)
        if sealed is None:
            schema = agent.typed_output.schema if typed and agent.typed_output else None
            settings = self.settings if draft.settings is None else draft.settings
            setup = Setup(
                model.wire, model.provider, model.name, instructions, tools, schema,
                agent.max_output_tokens, settings, dict(model.options),
            )  # fmt: skip
            if len(self._setups) >= _SETUPS_KEPT:
                self._setups = {}
            sealed = self._setups[key] = SealedSetup(setup, agent.estimate)
        return sealed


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
