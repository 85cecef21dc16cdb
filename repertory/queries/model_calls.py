"""What a model was sent, what it was not, and what changed since the call before."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from repertory.actors.agent.budget import estimate_tokens, item_tokens, setup_tokens
from repertory.actors.agent.shelves import Shelves, rebuild
from repertory.codecs.agent import ModelFailed, Replied, Summarised
from repertory.codecs.context import ADDED, Manifest, Span
from repertory.codecs.errors import NotFoundError
from repertory.codecs.facts import Started
from repertory.codecs.messages import Call, File, Message, Part, Setup, Text
from repertory.codecs.values import digest
from repertory.queries.journal import backwards, entries
from repertory.queries.redaction import hide, shown
from repertory.queries.views import (
    Change,
    ContextItem,
    JournalEntry,
    ModelCall,
    ModelCallDetail,
    ModelCallInfo,
)
from repertory.runtime.reader import Reader

_OMITTED_SHOWN = 200


def manifests(among: Iterable[JournalEntry]) -> Iterator[JournalEntry]:
    return (entry for entry in among if type(entry.fact) is Manifest)


def rebuilt(reader: Reader, shelves: Shelves, entry: JournalEntry) -> ModelCall:
    setup, body = rebuild(shelves, reader, entry.fact)
    return ModelCall(entry.position, entry.at, entry.fact, setup, body, digest(body) == entry.fact.digest)


def find(reader: Reader, address: str, position: int | None) -> JournalEntry:
    """The model call at a position of the journal, or the last."""
    if position is None:
        among = backwards(reader, address, None)
    else:
        among = entries(reader, address, max(position, 0), position + 1)
    for entry in manifests(among):
        return entry
    if position is not None:
        raise NotFoundError(f"{address} has no model call at {position}")
    raise NotFoundError(f"{address} has no model call; a workflow's or a runner's are at its children")


def describe(reader: Reader, address: str, entry: JournalEntry) -> tuple[ModelCallInfo, str]:
    """A call, and the text of its reply. No body is rebuilt."""
    manifest: Manifest = entry.fact
    info = ModelCallInfo(
        entry.position,
        entry.at,
        manifest.call_id,
        manifest.model.rsplit(" ", 2)[0],
        manifest.tokens,
        manifest.budget,
        _count(manifest.spans),
        _count(manifest.omitted),
        manifest.summary_until is not None,
    )
    for later in entries(reader, address, entry.position + 1):
        fact, seconds = later.fact, later.at - entry.at
        if isinstance(fact, Manifest | Started):
            break
        if type(fact) is ModelFailed:
            info = replace(info, seconds=seconds, usage=fact.usage, failure=fact.failure)
        elif isinstance(fact, Replied | Summarised):
            reply = hide(fact.message, fact.redact) if isinstance(fact, Replied) else fact.item.messages[0]
            return replace(info, seconds=seconds, usage=fact.usage, failure=None), text_of(reply)
    return info, ""


def detail(reader: Reader, address: str, position: int | None) -> ModelCallDetail:
    entry, shelves = find(reader, address, position), Shelves(address, reader)
    manifest: Manifest = entry.fact
    call, (info, reply) = rebuilt(reader, shelves, entry), describe(reader, address, entry)
    before = next(manifests(backwards(reader, address, entry.position)), None)
    change = _change(reader, before, manifest, call.setup) if before else None
    new, view = set(_places(change.added if change else manifest.spans)), shelves.view(reader, manifest.added)

    def listed(place: tuple[str, int]) -> ContextItem:
        item = view.item(*place)
        text = "\n".join(f"{message.role}: {text_of(message)}" for message in shown(item).messages)
        return ContextItem(*place, item.category, item_tokens(item, estimate_tokens), text, place in new)

    newest = (
        (span.shelf, at)
        for span in reversed(manifest.omitted)
        for at in reversed(range(span.start, span.stop))
    )
    sent = [listed(place) for place in _places(manifest.spans)]
    omitted = [listed(place) for place in islice(newest, _OMITTED_SHOWN)][::-1]
    fixed = setup_tokens(call.setup, estimate_tokens)
    return ModelCallDetail(info, call.setup, fixed, sent, omitted, change, reply, call.exact)


def text_of(message: Message) -> str:
    return "\n".join(text for part in message.parts if (text := _part(part)))


def _part(part: Part) -> str:
    if isinstance(part, Text):
        return part.text
    if isinstance(part, Call):
        return f"{part.name}({part.arguments})"
    if isinstance(part, File):
        return f"[{part.name or part.media_type}, {len(part.data):,} bytes]"
    return "[reasoning]"


def _change(reader: Reader, before: JournalEntry, manifest: Manifest, setup: Setup) -> Change:
    earlier: Manifest = before.fact
    old: Setup = reader.open(reader.blob(earlier.setup), f"the setup of {earlier.call_id}")
    then, now = set(_places(earlier.spans)), set(_places(manifest.spans))
    # What hooks add lasts for one call, so there the same place may hold another item.
    same = {(s, at) for s, at in then & now if s != ADDED or earlier.added[at] == manifest.added[at]}
    fields = [name for name in setup.__struct_fields__ if getattr(setup, name) != getattr(old, name)]
    return Change(
        before.position, _spans(now - same), _spans(then - same), fields, manifest.tokens - earlier.tokens
    )


def _places(spans: Iterable[Span]) -> Iterator[tuple[str, int]]:
    return ((span.shelf, at) for span in spans for at in range(span.start, span.stop))


def _spans(places: set[tuple[str, int]]) -> list[Span]:
    spans: list[Span] = []
    for shelf, at in sorted(places):
        joins = bool(spans) and (spans[-1].shelf, spans[-1].stop) == (shelf, at)
        spans.append(Span(shelf, spans.pop().start if joins else at, at + 1))
    return spans


def _count(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)
