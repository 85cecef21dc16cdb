"""One attempt at a model call: an effect that sends a manifest's request and filters the reply."""

from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from repertory.actors.agent.planning import Prepared
from repertory.actors.agent.shelves import Shelves, rebuild
from repertory.actors.filters import Filter, filtered
from repertory.actors.models import Model, ModelRequest
from repertory.codecs import errors
from repertory.codecs.context import Manifest
from repertory.codecs.errors import Failure, ModelError, failure_of
from repertory.codecs.events import ReasoningDelta, TextDelta
from repertory.codecs.messages import Call, Message, Opaque, Part, Reply, Text, ToolSpec, Usage
from repertory.codecs.text import clean_text
from repertory.codecs.wire.base import OnDelta
from repertory.runtime.effects import Effect
from repertory.runtime.reader import Reader
from repertory.runtime.world import World


class Answered(msgspec.Struct, gc=False):
    call_id: str
    result: Reply | Failure
    offered: Sequence[ToolSpec] = ()
    usage: Usage | None = None  # of a reply that is not kept


class Audience(msgspec.Struct, gc=False):
    root: str
    execution_id: str
    attempt: int


async def send(
    model: Model,
    filters: Sequence[Filter],
    manifest: Manifest,
    prepared: Prepared | None,
    shelves: Shelves,
    audience: Audience,
    effect: Effect,
) -> Answered:
    shell = effect.actor.shell
    if prepared is not None and prepared.manifest is manifest:
        setup, body = prepared.setup.setup, prepared.body
    else:
        setup, body = await shell.world.in_thread("read", partial(rebuild, shelves, shell.reader, manifest))
    on_delta: OnDelta | None = None
    if manifest.stream:
        on_delta = (lambda kind, text: None) if filters else _publisher(effect, manifest, audience)
    messages = partial(_messages, shelves, shell.reader, manifest)
    try:
        reply = await model.complete(ModelRequest(body, setup, on_delta, shell.http, messages))
        reply = Reply(tuple(map(_storable, reply.parts)), reply.stop, reply.usage)
    except errors.StoreError:  # `messages` may have to read
        raise
    except BaseException as error:
        effect.raise_if_interrupted(error)
        return Answered(manifest.call_id, failure_of(error, f"model {model.name}", ModelError))
    try:
        if manifest.summary_until is not None:  # no caller sees it, and its sources have been filtered
            _check_summary(reply)
        elif filters:
            reply = await _filter_reply(shell.world, filters, reply)
            if manifest.stream and (text := Message("assistant", reply.parts).text):
                _publisher(effect, manifest, audience)("text", text)
    except errors.RepertoryError as error:
        return Answered(manifest.call_id, error.failure(), usage=replace(reply.usage, model_calls=1))
    return Answered(manifest.call_id, reply, setup.tools)


def _messages(shelves: Shelves, reader: Reader, manifest: Manifest) -> list[Message]:
    return shelves.view(reader, manifest.added).messages(manifest.spans)


def _check_summary(reply: Reply) -> None:
    """It would stand in for all that it was made from."""
    if reply.stop == "refusal" or not Message("assistant", reply.parts).text.strip():
        raise errors.MalformedReplyError(f"the model wrote no summary; it stopped with {reply.stop!r}")


def _publisher(effect: Effect, manifest: Manifest, audience: Audience) -> OnDelta:
    root, execution_id, attempt = audience.root, audience.execution_id, audience.attempt
    publish, address, call_id = effect.actor.shell.feeds.publish, effect.actor.address, manifest.call_id
    effect.progress = streamed = []

    def on_delta(kind: str, text: str) -> None:
        if kind == "text":
            streamed.append(text)
            publish(root, TextDelta(address, execution_id, text, call_id, attempt))
        else:
            publish(root, ReasoningDelta(address, execution_id, text, call_id, attempt))

    return on_delta


def _storable(part: Part) -> Part:
    if isinstance(part, Text):
        return Text(clean_text(part.text))
    if isinstance(part, Call):
        return Call("", clean_text(part.name), clean_text(part.arguments))
    if isinstance(part, Opaque):
        return Opaque(part.provider, clean_text(part.json), clean_text(part.text))
    raise TypeError(f"a reply cannot hold {type(part).__name__}")


async def _filter_reply(world: World, filters: Sequence[Filter], reply: Reply) -> Reply:
    """The text is filtered whole. Signed reasoning cannot be edited, so it is kept or dropped."""
    text = Message("assistant", reply.parts).text
    kept: Text | None = Text(await filtered(world, filters, text)) if text else None
    parts: list[Part] = []
    for part in reply.parts:
        if isinstance(part, Text):
            if kept is not None:
                parts.append(kept)
            kept = None
        elif not (isinstance(part, Opaque) and part.text and await _changes(world, filters, part.text)):
            parts.append(part)
    return replace(reply, parts=tuple(parts))


async def _changes(world: World, filters: Sequence[Filter], text: str) -> bool:
    try:
        return await filtered(world, filters, text) != text
    except errors.FilteredError:
        return True
