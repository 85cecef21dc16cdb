"""What a context policy is given and what it returns, and the check that no policy can skip."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, overload

import msgspec

from repertory.actors.agent.shelves import Shelves
from repertory.codecs.context import ADDED, Category, Manifest, Span
from repertory.codecs.errors import PlanError
from repertory.codecs.messages import Message, ToolSpec

_FIRST_STRIDE, _LONGEST_STRIDE = 32, 512


class Candidate(msgspec.Struct, frozen=True):
    """One message, an assistant message with all its results, or one item of knowledge."""

    shelf: str
    sequence: int
    category: Category
    role: str
    messages: tuple[Message, ...]
    tokens: int
    priority: int
    required: bool
    metadata: dict[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.messages)


class Candidates(Sequence[Candidate]):
    """A run of one shelf, newest first, read only as far as it is looked at. A slice is a run too."""

    __slots__ = ("_required", "_shelves", "shelf", "start", "stop")

    def __init__(
        self, shelves: Shelves, required: Collection[tuple[str, int]], shelf: str, start: int, stop: int
    ) -> None:
        self._shelves, self._required = shelves, required
        self.shelf, self.start, self.stop = shelf, start, max(start, stop)

    def __len__(self) -> int:
        return self.stop - self.start

    @overload
    def __getitem__(self, index: int) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> "Candidates": ...
    def __getitem__(self, index: int | slice) -> "Candidate | Candidates":
        chosen = range(self.stop - 1, self.start - 1, -1)[index]
        if isinstance(chosen, int):
            return self.at(chosen)
        if chosen.step != -1:
            raise ValueError("a slice of candidates takes no step")
        return self.between(chosen.stop + 1, chosen.start + 1)

    def __iter__(self) -> Iterator[Candidate]:
        return map(self.at, range(self.stop - 1, self.start - 1, -1))

    def at(self, sequence: int) -> Candidate:
        if not self.start <= sequence < self.stop:
            raise IndexError(f"{self.shelf} item {sequence} is not among these candidates")
        item = self._shelves.item(self.shelf, sequence)
        return Candidate(
            self.shelf,
            sequence,
            item.category,
            item.messages[0].role,
            item.messages,
            self._shelves.tokens(self.shelf, sequence, sequence + 1),
            item.priority,
            (self.shelf, sequence) in self._required,
            msgspec.to_builtins(item.metadata),
        )

    def between(self, start: int, stop: int) -> "Candidates":
        """The part with sequences from `start` up to but not including `stop`."""
        return Candidates(
            self._shelves, self._required, self.shelf, max(start, self.start), min(stop, self.stop)
        )

    @property
    def tokens(self) -> int:
        return self._shelves.tokens(self.shelf, self.start, self.stop)

    def tokens_up_to(self, limit: float) -> int:
        """`tokens`, except that it stops reading once they are past `limit`."""
        total, stop, stride = 0, self.stop, _FIRST_STRIDE
        while stop > self.start and total <= limit:
            total += self._shelves.tokens(self.shelf, max(stop - stride, self.start), stop)
            stop -= stride
            likely_to_fit = max(limit - total, 0) * (self.stop - stop) / max(total, 1)
            stride = int(min(likely_to_fit + 1, _LONGEST_STRIDE))
        return total

    def within(self, tokens: float) -> "Candidates":
        """The newest that together take at most `tokens`."""
        start = self.stop
        while (
            start > self.start
            and (tokens := tokens - self._shelves.tokens(self.shelf, start - 1, start)) >= 0
        ):
            start -= 1
        return self.between(start, self.stop)


@dataclass(frozen=True, slots=True)
class ContextRequest:
    conversation: Candidates
    """What has not been cleared or summarised."""
    knowledge: Candidates
    summary: Candidates
    carried: Candidates
    """What a handoff brought along."""
    added: Candidates
    """What hooks offer to this call alone."""
    tools: tuple[ToolSpec, ...]
    budget: float
    """Estimated tokens for the whole request; infinite while the window is unknown."""
    room: float
    """What the instructions and `tools` leave of `budget`."""
    previous: Manifest | None
    context: Any
    _required: Collection[tuple[str, int]]

    @property
    def shelves(self) -> tuple[Candidates, ...]:
        return (self.added, self.conversation, self.carried, self.summary, self.knowledge)

    @property
    def candidates(self) -> Iterator[Candidate]:
        """All of them, lazily: shelf by shelf, and in each the newest first."""
        return (candidate for shelf in self.shelves for candidate in shelf)

    @property
    def required(self) -> list[Candidate]:
        """What every plan must hold: the current input and the latest tool exchange among them."""
        shelves = {each.shelf: each for each in self.shelves}
        return [shelves[shelf].at(sequence) for shelf, sequence in sorted(self._required)]


@dataclass(frozen=True, slots=True)
class Plan:
    items: Iterable[Candidate | Candidates]
    """In any order. They are sent in the order in which they happened, knowledge first."""
    tools: Collection[str] | None = None
    """Names, to offer only some of the tools."""


@dataclass(frozen=True, slots=True)
class Summarise:
    """In place of a plan: have the model summarise the conversation before `until`, then plan again."""

    until: int
    instructions: str


class ContextPolicy(Protocol):
    def plan(self, request: ContextRequest) -> Plan | Summarise:
        """Choose what one model call sees. It runs on a thread, so it may block."""


def chosen_runs(request: ContextRequest, plan: Plan) -> dict[str, list[tuple[int, int]]]:
    """A plan as merged runs for each shelf, or a `PlanError`."""
    shelves = {each.shelf: each for each in request.shelves}
    runs: dict[str, list[tuple[int, int]]] = {}
    for item in plan.items:
        if isinstance(item, Candidates):
            if not item:
                continue
            start, stop, own = item.start, item.stop, item._shelves is request.added._shelves
        elif isinstance(item, Candidate):
            start, stop, own = item.sequence, item.sequence + 1, True
        else:
            raise PlanError(f"a plan holds candidates of its request, not {item!r:.80}")
        offered = shelves.get(item.shelf)
        if not own or offered is None or start < offered.start or stop > offered.stop:
            raise PlanError(f"the plan holds {item.shelf} item {start}, which was not offered")
        if isinstance(item, Candidate) and item != offered.at(start):
            raise PlanError(f"the plan holds {item.shelf} item {start} edited or split")
        runs.setdefault(item.shelf, []).append((start, stop))
    merged = {shelf: _merge(shelf, found) for shelf, found in runs.items()}
    for shelf, sequence in request._required:
        if not any(start <= sequence < stop for start, stop in merged.get(shelf, ())):
            raise PlanError(f"the plan leaves out {shelf} item {sequence}, which is required")
    return merged


def left_out(request: ContextRequest, runs: dict[str, list[tuple[int, int]]]) -> tuple[Span, ...]:
    gaps = []
    for offered in request.shelves:
        if offered.start < offered.stop and offered.shelf != ADDED:
            at = offered.start
            for start, stop in (*runs.get(offered.shelf, ()), (offered.stop, offered.stop)):
                if at < start:
                    gaps.append(Span(offered.shelf, at, start))
                at = stop
    return tuple(gaps)


def _merge(shelf: str, runs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs.sort()
    merged = runs[:1]
    for start, stop in runs[1:]:
        if start < merged[-1][1]:
            raise PlanError(f"the plan holds {shelf} item {start} twice")
        if start == merged[-1][1]:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return merged
