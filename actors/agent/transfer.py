"""The source's side of a handoff: the tools that its model sees, and the material that crosses."""

from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from repertory.actors.agent.memo import memo_of
from repertory.actors.agent.shelves import NotInMemory
from repertory.actors.agent.state import AgentState
from repertory.actors.agent.tools import arguments_in
from repertory.actors.state import CallState
from repertory.codecs.addresses import name_of
from repertory.codecs.context import CARRIED, CONVERSATION, Item, Span
from repertory.codecs.errors import InputError
from repertory.codecs.facts import CallEnded
from repertory.codecs.handoff import HandoffPolicy, Offer, Seat, Transfer
from repertory.codecs.messages import Message, Opaque, ToolSpec
from repertory.runtime.effects import Effect
from repertory.runtime.step import Step

_CHOICES = {
    "request": "the user's current request",
    "history": "the earlier messages",
    "tool_exchanges": "tool calls and their results",
    "knowledge": "your background knowledge",
}
_POLICY_FIELD = {"message": "history", "summary": "history", "exchange": "tool_exchanges"}
_ALONE = "A transfer must be the only call in its reply, so none of these calls was run."


@lru_cache(maxsize=1024)
def spec_of(offer: Offer) -> ToolSpec:
    properties: dict[str, Any] = {
        "responsibility": {"type": "string", "description": f"What {offer.target} is to take care of."}
    }
    for category, default in _selectable(offer.policy).items():
        description = f"Whether to pass on {_CHOICES[category]}."
        properties[f"include_{category}"] = {
            "type": "boolean",
            "description": description,
            "default": default,
        }
    schema = {"type": "object", "properties": properties, "required": ["responsibility"]}
    return ToolSpec(offer.tool, offer.description, {**schema, "additionalProperties": False})


def requested(step: Step[AgentState], seat: Seat) -> Transfer | None:
    """The transfer that the open reply asks for. One that cannot be made is answered with an error.

    Raises `NotInMemory` after starting the effect that reads what it lacks.
    """
    offers, calls = {offer.tool: offer for offer in seat.offers}, step.state.execution.calls.values()
    unanswered = [call for call in calls if call.phase != "done"]
    if not any(call.name in offers for call in unanswered):
        return None
    if len(calls) > 1:
        for call in unanswered:
            step.emit(CallEnded(call.id, error=_ALONE))
        return None
    [call] = unanswered
    offer = offers[call.name]
    try:
        responsibility, categories = _parse(call, offer.policy)
    except InputError as error:
        step.emit(CallEnded(call.id, error=f"Invalid arguments for {call.name}: {error}"))
        return None
    items = _crossing(list(_last_seen(step, seat, call.id)), offer, categories)
    step.emit(CallEnded(call.id, f"Handing over to {offer.target}."))
    return Transfer(offer.target, responsibility, items, step.state.turn.input_at or 0)


def forbids(policy: HandoffPolicy, item: Item) -> bool:
    """A summary is history that may quote tool exchanges."""
    quoted = item.category == "summary" and policy.tool_exchanges == "forbidden"
    return quoted or getattr(policy, _policy_field(item)) == "forbidden"


def _policy_field(item: Item) -> str:
    return _POLICY_FIELD.get(item.category, item.category)


def _selectable(policy: HandoffPolicy) -> dict[str, bool]:
    return {name: rule == "opt_out" for name, rule in policy.rules.items() if rule in ("opt_in", "opt_out")}


def _parse(call: CallState, policy: HandoffPolicy) -> tuple[str, list[str]]:
    arguments = arguments_in(call.arguments)
    responsibility = arguments.pop("responsibility", None)
    if type(responsibility) is not str or not responsibility.strip():
        raise InputError("responsibility must be a text that says what the agent is to take care of")
    categories = [name for name, rule in policy.rules.items() if rule == "required"]
    for name, default in _selectable(policy).items():
        chosen = arguments.pop(f"include_{name}", None)
        if not isinstance(chosen, bool | None):
            raise InputError(f"include_{name} must be true or false")
        if default if chosen is None else chosen:
            categories.append(name)
    if arguments:
        raise InputError(f"there is no parameter {min(arguments)!r}")
    return responsibility, categories


def _last_seen(step: Step[AgentState], seat: Seat, key: str) -> Iterator[Item]:
    """The items of the last manifest, each with its provenance, and only this turn's request as such."""
    request_at = seat.request_at if seat.handed else step.state.turn.input_at
    for place, item in _read(step, key):
        if place.shelf == CONVERSATION and place.start == request_at:
            item = replace(item, category="request")
        elif item.category == "request" and not seat.handed:
            item = replace(item, category="message")
        yield item if place.shelf == CARRIED else replace(item, origin=step.address, sources=(place,))


def _read(step: Step[AgentState], key: str) -> Iterator[tuple[Span, Item]]:
    manifest, shelves, shell = step.state.manifest, memo_of(step).shelves, step.shell
    assert manifest is not None
    for span in manifest.spans:
        shelves.shelf(span.shelf)  # so that what an effect reads stays in this cache
    try:
        items = shelves.view(shelves.reader, manifest.added).items(manifest.spans)
    except NotInMemory:
        view = shelves.view(shell.reader, manifest.added)

        async def fill_cache(effect: Effect) -> None:
            await shell.world.in_thread("read", lambda: view.items(manifest.spans))

        if key not in step.effects:
            step.run(key, fill_cache)
        raise
    places = (Span(span.shelf, at, at + 1) for span in manifest.spans for at in range(span.start, span.stop))
    return zip(places, items, strict=True)


def _crossing(seen: list[Item], offer: Offer, categories: Collection[str]) -> tuple[Item, ...]:
    """The target's own items stay behind. They only mark where the others belong in its conversation."""
    crossing, before = [], None
    for item in reversed(seen):
        if name_of(item.origin) == offer.target:
            before = item.sources[0].start if item.sources[0].shelf == CONVERSATION else before
        elif _policy_field(item) in categories and not forbids(offer.policy, item):
            messages = tuple(map(_without_opaque_blocks, item.messages))
            crossing.append(
                replace(item, messages=messages, required=item.category == "request", before=before)
            )
    return tuple(reversed(crossing))


def _without_opaque_blocks(message: Message) -> Message:
    return replace(message, parts=tuple([part for part in message.parts if type(part) is not Opaque]))
