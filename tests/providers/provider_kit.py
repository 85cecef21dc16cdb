"""Shorthand for the tests of the provider layer."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from repertory.actors.models import ModelRequest
from repertory.codecs.messages import Message, Setup, Text
from repertory.codecs.wire import wire_named
from repertory.runtime.http import Http

WIRES = ["chat", "responses", "messages"]


def user(text):
    return Message("user", (Text(text),))


def result(call_id, text="done", **fields):
    return Message("tool", (Text(text),), call_id, **fields)


def render(wire, groups, provider="p", stream=False, model="m", **setup):
    codec = wire_named(wire)
    frame = codec.frame(Setup(wire, provider, model, **setup), stream)
    return frame([codec.fragment(group, provider) for group in groups])


def fields(wire, **setup):
    return json.loads(render(wire, [[user("hi")]], **setup))


def sse(*events):
    return b"".join(b"data: %b\n\n" % (e if isinstance(e, bytes) else json.dumps(e).encode()) for e in events)


def read_stream(wire, *chunks):
    deltas = []
    stream = wire_named(wire).stream("p", lambda kind, text: deltas.append((kind, text)))
    for chunk in chunks:
        stream.feed(chunk)
    return stream.finish(), deltas


async def attempt(model, groups=None, deltas=None, http=None, **options):
    """One call, streamed into the list `deltas` if that is given."""
    options |= {"settings": model.settings, "options": dict(model.options)}
    body = render(
        model.wire, groups or [[user("hi")]], model.provider, deltas is not None, model.name, **options
    )
    on_delta = None if deltas is None else lambda kind, text: deltas.append((kind, text))
    setup, pool = Setup(model.wire, model.provider, model.name, **options), http or Http()
    try:
        return await model.complete(ModelRequest(body, setup, on_delta, pool, list))
    finally:
        if http is None:
            await pool.close()


def ask(model, *arguments, **options):
    return asyncio.run(attempt(model, *arguments, **options))


@asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
