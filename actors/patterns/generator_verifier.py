"""`GeneratorVerifier`: one agent drafts and another reviews, until a draft is trusted or at a limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from repertory.actors.definition import Definition
from repertory.actors.workflow.asks import Ask, Reply
from repertory.actors.workflow.definition import Workflow
from repertory.codecs.errors import DefinitionError, RepertoryError
from repertory.codecs.values import plain
from repertory.codecs.workflow import END

_FENCE = "```"


@dataclass(frozen=True)
class Citation:
    source: str
    quote: str = ""


@dataclass(frozen=True)
class Draft:
    output: Any
    confidence: float = 0.0
    citations: Sequence[Citation] = ()


@dataclass(frozen=True)
class Review:
    approved: bool = False
    confidence: float = 0.0
    feedback: str = ""


@dataclass(frozen=True)
class Verified:
    """The last draft, and how far it may be believed."""

    output: Any
    confidence: float
    """The lower of the draft's own score and the review's."""
    citations: list[Citation]
    iterations: int
    review_notes: list[str]
    """The feedback of each review, oldest first."""
    trusted: bool
    """The review approved it, and its confidence meets the threshold."""


class LowConfidenceError(RepertoryError, code="low_confidence"):
    """No draft was trusted, and `raise_if_untrusted` is set."""

    @property
    def result(self) -> Verified:
        return msgspec.convert(self.details["result"], Verified)


def read_draft(reply: Any) -> Draft:
    """`{"output": ..., "confidence": 0.9, "citations": [{"source": ..., "quote": ...}]}`."""
    data = _object_in(reply)
    if data.get("output") is None:
        return Draft(reply)
    listed = data.get("citations")
    citations = map(_citation, listed) if isinstance(listed, list) else ()
    return Draft(data["output"], _score(data.get("confidence")), [each for each in citations if each])


def read_review(reply: Any) -> Review:
    """`{"approved": true, "confidence": 0.9, "feedback": "..."}`."""
    data = _object_in(reply)
    if "approved" not in data:
        return Review(feedback=_text(reply))
    return Review(data["approved"] is True, _score(data.get("confidence")), _text(data.get("feedback") or ""))


@dataclass
class _Cycles:
    input: Any
    output: Any = None
    citations: list[Citation] = field(default_factory=list)
    confidence: float = 0.0
    trusted: bool = False
    notes: list[str] = field(default_factory=list)


class GeneratorVerifier(Workflow[Verified]):
    """`ask` takes any JSON data as the input. Each run has its own two children, kept across its cycles."""

    def __init__(
        self,
        name: str,
        *,
        draft: Definition[Any],
        review: Definition[Any],
        draft_prompt: Callable[[Any, str | None], Any],
        review_prompt: Callable[[Any, Any, list[Citation]], Any],
        parse_draft: Callable[[Any], Draft] = read_draft,
        parse_review: Callable[[Any], Review] = read_review,
        threshold: float = 0.7,
        max_iterations: int = 3,
        raise_if_untrusted: bool = False,
        version: str = "",
    ) -> None:
        """The prompts are `draft_prompt(input, feedback)` and `review_prompt(input, draft, citations)`."""
        if not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
            raise DefinitionError(f"threshold of {name} must be from 0 to 1, not {threshold!r:.80}")
        if type(max_iterations) is not int:
            raise DefinitionError(f"max_iterations of {name} must be an integer, not {max_iterations!r:.80}")
        if not all(map(callable, (draft_prompt, review_prompt, parse_draft, parse_review))):
            raise DefinitionError(f"the prompts and parsers of {name} must be functions")
        self._parse_draft, self._parse_review = parse_draft, parse_review
        self._threshold, self._raises = threshold, raise_if_untrusted
        super().__init__(
            name,
            _Cycles,
            input=lambda message: {"input": message},
            output=self._conclude,
            output_type=Verified,
            filtered=["input"],
            append=["notes"],
            max_steps=2 * max(max_iterations, 1),
            version=version,
        )

        def ask_draft(state: _Cycles) -> Ask:
            prompt = draft_prompt(state.input, state.notes[-1] if state.notes else None)
            return Ask(draft, prompt, member="draft", filtered=True)

        def ask_review(state: _Cycles) -> Ask:
            prompt = review_prompt(state.input, state.output, state.citations)
            return Ask(review, prompt, member="review", filtered=True)

        def settled(state: _Cycles) -> bool:
            return state.trusted or len(state.notes) >= max_iterations

        self.ask_state("draft", ask_draft, uses=[draft], join=self._drafted)
        self.ask_state("review", ask_review, uses=[review], join=self._reviewed)
        self.transition("draft", "review")
        self.transition("review", END, guard=settled)
        self.transition("review", "draft")

    def _drafted(self, state: _Cycles, reply: Reply) -> dict[str, Any]:
        draft = self._parse_draft(reply.output)
        return {"output": draft.output, "citations": draft.citations, "confidence": _score(draft.confidence)}

    def _reviewed(self, state: _Cycles, reply: Reply) -> dict[str, Any]:
        review = self._parse_review(reply.output)
        confidence = min(state.confidence, _score(review.confidence))
        trusted = review.approved is True and confidence >= self._threshold
        return {"confidence": confidence, "trusted": trusted, "notes": [review.feedback]}

    def _conclude(self, state: _Cycles) -> Verified:
        cycles = len(state.notes)
        result = Verified(state.output, state.confidence, state.citations, cycles, state.notes, state.trusted)
        if self._raises and not result.trusted:
            message = (
                f"no draft was trusted in {cycles} cycles; the last has confidence {result.confidence:g}"
            )
            raise LowConfidenceError(message, result=msgspec.to_builtins(result))
        return result


def _object_in(reply: Any) -> dict[str, Any]:
    """The JSON object that a reply is, or holds in a code fence; empty if there is none."""
    if not isinstance(reply, str):  # from an agent with an `output_type`
        data = plain(reply, "the reply")
        return data if isinstance(data, dict) else {}
    inside = reply.partition(_FENCE)[2]
    for text in (reply, inside.rpartition(_FENCE)[0], inside.partition(_FENCE)[0]):
        try:
            found: dict[str, Any] = msgspec.json.decode(text.removeprefix("json"), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            continue
        return found
    return {}


def _citation(data: Any) -> Citation | None:
    try:
        citation = msgspec.convert(data, Citation)
    except msgspec.ValidationError:
        return None
    return citation if citation.source.strip() else None


def _score(value: Any) -> float:
    """Within 0..1. Whatever is not a number, NaN included, counts as 0."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(min(value, 1)) if is_number and value > 0 else 0.0


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(plain(value, "the review")).decode()
