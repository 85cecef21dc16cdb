"""Models over real sockets, through our own transport and through the official clients."""

import asyncio
import base64
import json
import resource
import socket
import struct
import subprocess
import sys
import time
import zlib
from email.utils import formatdate

import anthropic
import openai
import pytest
from aiohttp import web
from provider_kit import WIRES, ask, attempt, result, serving, user

from repertory.actors.models import Anthropic, OpenAIChat, OpenAIResponses, model_from
from repertory.actors.models.scripted import FunctionModel, ScriptedModel, call
from repertory.codecs.errors import (
    AuthError,
    DefinitionError,
    MalformedReplyError,
    ModelError,
    RateLimitError,
    TransportError,
)
from repertory.codecs.messages import Call, Message, Reply, Text, Usage
from repertory.runtime import http
from repertory.testing.strict_server import Drop, Stall, Status, StrictServer, reasoning
from repertory.testing.wire_replies import WRITERS, event_chunks

KEY = "sk-very-secret"
HELLO = Reply((Text("hello there"),), usage=Usage(3, 2))
each_wire = pytest.mark.parametrize("wire", WIRES)
each_transport = pytest.mark.parametrize("sdk", [False, True], ids=["ours", "sdk"])


def against(script, wire, sdk, check, **options):
    """Run `check(model, server)` on one loop, since an SDK client belongs to one."""

    async def run(server):
        if not sdk:
            return await check(server.model(wire, api_key=KEY, **options), server)
        if wire == "messages":
            client = anthropic.AsyncAnthropic(base_url=server.url.removesuffix("/v1"), api_key=KEY)
        else:
            client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY)
        async with client:
            await check(server.model(wire, base_url=None, api_key=None, client=client, **options), server)

    with StrictServer(script) as server:
        asyncio.run(run(server))


@each_wire
@each_transport
def test_a_turn_with_signed_reasoning_and_calls(wire, sdk):
    first = [reasoning("let me see"), reasoning("and so"), "On it", call("add", a=1), call("add", "")]

    async def check(model, server):
        for deltas in (None, []):
            reply = await attempt(model, deltas=deltas)
            said = Message("assistant", reply.parts)
            assert (said.text, said.calls[0].arguments) == ("On it", '{"a":1}')
            history = [[user("hi")], [said, *[result(c.id) for c in said.calls]]]
            assert await attempt(model, history, deltas) == HELLO
            assert (
                server.requests[-1].body.count(b'"signature"' if wire != "responses" else b'content":"res')
                == 2
            )
        assert "".join(text for kind, text in deltas if kind == "reasoning") == "let me seeand so"
        assert [text for kind, text in deltas if kind == "text"] == ["On ", "it", "hello ", "there"]
        sent = server.requests[-1]
        assert sent.json["novel"] == 1
        assert KEY in sent.headers["x-api-key" if wire == "messages" and not sdk else "authorization"]
        with StrictServer(["fine"]) as other:
            await attempt(other.model(wire), history)
            assert b"let me see" not in other.requests[0].body

    against([first, HELLO] * 2, wire, sdk, check, settings={"novel": 1})


@each_wire
@each_transport
def test_each_failure_is_typed_and_tried_once(wire, sdk):
    cases = [
        (Status(429, headers={"Retry-After": "7"}), None, RateLimitError, "429"),
        (Status(500), [], TransportError, "500"),
        (Status(401, f"bad key {KEY}"), None, AuthError, r"bad key \[redacted\]"),
        (Status(200, b"<html>"), None, MalformedReplyError, "not JSON"),
        (Drop(), None, TransportError, "(?i)connect"),
        (Drop("a b c d", after=3), dropped := [], MalformedReplyError, "stopped"),
        (Drop(call("f", a=1), after=2, clean=True), [], MalformedReplyError, "stopped"),
    ]

    async def check(model, server):
        for count, (_, deltas, kind, cause) in enumerate(cases, 1):
            with pytest.raises(kind, match=cause) as caught:
                await attempt(model, deltas=deltas)
            assert len(server.requests) == count
            assert caught.value.details.get("retry_after") == (7 if count == 1 else None)
        assert [text for _, text in dropped] == ["a ", "b ", "c "]

    against([case[0] for case in cases], wire, sdk, check)


@each_transport
def test_silence_times_out(sdk):
    async def check(model, _):
        for deltas in (None, []):
            with pytest.raises(TransportError, match=r"(?i)timed out|timeout"):
                await attempt(model, deltas=deltas)

    against([Stall(), Stall("a b", after=1)], "chat", sdk, check, timeout=0.05)


@each_wire
@pytest.mark.parametrize("stop", ["length", "refusal"])
def test_stop_reasons(wire, stop):
    reply = Reply((Text("no way"),), stop)
    with StrictServer([reply, reply]) as server:
        assert ask(server.model(wire)) == ask(server.model(wire), deltas=[]) == reply


def test_retry_after_in_each_form():
    forms = [
        ({"Retry-After": "2", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": formatdate(time.time() + 1000, usegmt=True)}, pytest.approx(1000, abs=120)),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        *[({"Retry-After": text}, None) for text in ("soon", "-1", "nan", "inf", "")],
    ]
    with StrictServer([Status(503, headers=headers) for headers, _ in forms]) as server:
        for _, seconds in forms:
            with pytest.raises(TransportError) as caught:
                ask(server.model())
            assert caught.value.details.get("retry_after") == seconds


def test_a_redirect_is_not_followed():
    with StrictServer(["x"]) as target:
        moved = Status(307, headers={"Location": f"{target.url}/chat/completions"})
        with StrictServer([moved]) as server, pytest.raises(ModelError, match="redirect"):
            ask(server.model())
        assert target.requests == []


def test_a_server_that_will_not_stream_still_gives_its_text():
    with StrictServer([Status(200, WRITERS["chat"](HELLO, "m", "s")[0])]) as server:
        assert ask(server.model(), deltas=(deltas := [])) == HELLO
    assert deltas == [("text", "hello there")]


def test_large_requests_go_out_and_replies_are_bounded(monkeypatch):
    monkeypatch.setattr(http, "MAX_RESPONSE_BYTES", 1000)
    with StrictServer(lambda _: "word " * 500) as server:
        for deltas in (None, []):
            with pytest.raises(MalformedReplyError, match="over 1,000 bytes"):
                ask(server.model(), [[user("x" * 2_000_000)]], deltas)
        assert server.faults == []


def test_a_server_that_never_reads_and_one_that_is_not_there():
    with socket.create_server(("127.0.0.1", 0)) as deaf, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for server, size, cause in ((deaf, 16_000_000, "timed out"), (closed, 1, "Cannot connect")):
            url = f"http://me:hunter2222@127.0.0.1:{server.getsockname()[1]}"
            with pytest.raises(TransportError, match=cause) as caught:
                ask(OpenAIChat("m", base_url=url, api_key=KEY, timeout=0.1), [[user("x" * size)]])
            assert "hunter2222" not in str(caught.value)


def test_proxy_variables(monkeypatch):
    with StrictServer(["proxied"]) as proxy, StrictServer(["direct"]) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1").replace("//", "//me:secret@"))
        assert ask(server.model()).parts == (Text("proxied"),)
        assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6c2VjcmV0"
        monkeypatch.setenv("NO_PROXY", "example.invalid, 127.0.0.1")
        assert ask(server.model()).parts == (Text("direct"),)


def test_connections_are_capped_and_waiting_for_one_is_no_timeout(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))

    async def run(server):
        pool = http.Http()
        holder = asyncio.create_task(attempt(server.model(), deltas=(deltas := []), http=pool))
        while not deltas:
            await asyncio.sleep(0.005)
        waiter = asyncio.create_task(attempt(server.model(timeout=0.5), http=pool))
        await asyncio.sleep(0.6)
        assert (len(server.requests), waiter.done()) == (1, False)
        holder.cancel()
        assert await waiter == HELLO
        await pool.close()

    with StrictServer([Stall("a b", after=1), HELLO]) as server:
        asyncio.run(run(server))


def aws_frame(event):
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    pairs = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in pairs.items())
    prelude = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


CLOUDS = {
    "azure": lambda url: openai.AsyncAzureOpenAI(azure_endpoint=url, api_key=KEY, api_version="2024-10-21"),
    "bedrock": lambda url: anthropic.AsyncAnthropicBedrock(base_url=url, api_key=KEY, aws_region="r"),
    "vertex": lambda url: anthropic.AsyncAnthropicVertex(
        base_url=url, access_token=KEY, project_id="p", region="r"
    ),
}


@pytest.mark.parametrize(
    ("cloud", "route"),
    [("azure", "/deployments/m/"), ("bedrock", "/model/m/invoke"), ("vertex", "/models/m:")],
)
def test_cloud_clients_route_and_sign(cloud, route):
    kind = OpenAIChat if cloud == "azure" else Anthropic
    whole, events = WRITERS[kind.wire](
        Reply((reasoning("so"), Text("a b"), Call("c", "f", '{"a":1}'))), "m", "s"
    )
    seen = []

    async def handle(request):
        seen.append((request.path, str(request.headers), body := await request.json()))
        if request.path.endswith("response-stream"):
            frames = b"".join(map(aws_frame, events))
            return web.Response(body=frames, content_type="application/vnd.amazon.eventstream")
        if body.get("stream"):
            return web.Response(
                body=b"".join(event_chunks(kind.wire, events)), content_type="text/event-stream"
            )
        return web.json_response(whole)

    async def run():
        async with serving(handle) as url, CLOUDS[cloud](url) as client:
            model, deltas = kind("m", client=client), []
            plain, streamed = await attempt(model), await attempt(model, deltas=deltas)
            assert plain.parts[1:] == streamed.parts[1:] == (Text("a b"), Call("c", "f", '{"a":1}'))
            assert json.loads(plain.parts[0].json) == json.loads(streamed.parts[0].json)
            assert [text for _, text in deltas] == ["so", "a ", "b"]

    asyncio.run(run())
    for path, headers, body in seen:
        assert route in path and KEY in headers and len(body["messages"]) == 1
        assert cloud == "azure" or ("model" not in body and "anthropic_version" in body)


@pytest.mark.parametrize(
    "define",
    [
        *[lambda text=text: model_from(text) for text in ("gpt-5", "openai:", "nobody:x", "", None)],
        *[lambda url=url: OpenAIChat("m", base_url=url) for url in ("host:80", "ftp://h", "http://h:x")],
        lambda: OpenAIChat("m", settings={"stream": True}),
        lambda: OpenAIChat("m", settings={"a": object()}),
        lambda: OpenAIChat("m", headers={"a": "b\r\nc: d"}),
        lambda: OpenAIChat("m", timeout=0),
        lambda: OpenAIChat("m", client=openai.OpenAI(api_key="k", base_url="http://127.0.0.1")),
        lambda: Anthropic("m", client=openai.AsyncOpenAI(api_key="k", base_url="http://127.0.0.1")),
    ],
)
def test_bad_definitions(define):
    with pytest.raises(DefinitionError):
        define()


@pytest.mark.parametrize(
    ("prefix", "url_variable", "key_variable"),
    [
        ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("openai-responses", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
        ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
        ("ollama", "OLLAMA_HOST", "OLLAMA_API_KEY"),
    ],
)
def test_variables_are_read_when_first_needed(monkeypatch, prefix, url_variable, key_variable):
    keyless, keyed = model_from(f"{prefix}:m:7b"), model_from(f"{prefix}:m:7b")
    with StrictServer([HELLO, HELLO]) as server:
        monkeypatch.setenv(url_variable, server.url.removeprefix("http://" if prefix == "ollama" else ""))
        assert ask(keyless) == HELLO
        monkeypatch.setenv(key_variable, f"{KEY}\n")
        assert ask(keyed) == HELLO
    assert [KEY in str(request.headers) for request in server.requests] == [False, True]
    assert "/v1/v1" not in server.requests[0].path
    assert server.requests[0].json["model"] == "m:7b"
    assert KEY not in f"{keyed!r} {keyed.provider} {keyed.options}"


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Anthropic])
def test_a_missing_key_names_its_variable(monkeypatch, kind):
    with StrictServer() as server:
        monkeypatch.setattr(kind, "vendor_url", server.url)
        with pytest.raises(AuthError, match=r"(OPENAI|ANTHROPIC)_API_KEY"):
            ask(kind("m"))
    assert server.requests == []


def test_providers_tell_services_apart_and_hold_no_secret():
    def at(url, name="m"):
        return OpenAIChat(name, base_url=url).provider

    assert OpenAIChat("a").provider == OpenAIChat("b").provider != OpenAIResponses("a").provider
    assert len({at("http://h/v1"), at("http://h:81/v1"), at("http://h/x/v1"), at("http://h/v1", "n")}) == 4
    assert "secret" not in at("https://secret:secret@h/secret/v1?key=secret")


def test_the_output_limit_goes_by_the_name_that_the_service_knows():
    with StrictServer(["a", "b"]) as server:
        ask(server.model(name="gpt-5-mini"), max_output_tokens=50)
        ask(server.model(name="llama"), max_output_tokens=50)
    assert [r.json.get("max_completion_tokens") for r in server.requests] == [50, None]
    assert [r.json.get("max_tokens") for r in server.requests] == [None, 50]


def test_scripted_models():
    model = ScriptedModel([["one two", call("f", name="x")], RateLimitError("wait"), HELLO])
    assert ask(model, deltas=(deltas := [])).parts == (Text("one two"), Call("", "f", '{"name":"x"}'))
    assert deltas == [("text", "one "), ("text", "two")]
    with pytest.raises(RateLimitError):
        ask(model)
    assert ask(model) == HELLO
    with pytest.raises(ModelError, match="ran out") as caught:
        ask(model)
    assert (caught.value.transient, len(model.requests)) == (False, 4)

    async def echo(request):
        return request.setup.instructions

    assert ask(FunctionModel(echo), instructions="hi").parts == (Text("hi"),)


def test_defining_a_model_imports_no_transport():
    code = (
        "import sys; from repertory.actors.models import model_from; from repertory.runtime.http import Http;"
        "Http(); model_from('openai:m').provider; assert not {'aiohttp', 'openai'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
