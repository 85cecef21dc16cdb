"""Reading replies: recordings of llama.cpp, the faults of other servers, and arbitrary damage."""

import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from provider_kit import WIRES, ask, read_stream, render, result, sse

from repertory.actors.models.scripted import call
from repertory.codecs.errors import (
    ContextLengthError,
    MalformedReplyError,
    ModelError,
    RateLimitError,
    TransportError,
)
from repertory.codecs.messages import Call, Message, Opaque, Reply, Text, Usage
from repertory.codecs.wire import wire_named
from repertory.testing.strict_server import Status, StrictServer, reasoning
from repertory.testing.wire_replies import WRITERS, event_chunks

SAMPLES = Path(__file__).parent / "samples"
each_wire = pytest.mark.parametrize("wire", WIRES)


def gist(reply):
    message = Message("assistant", reply.parts)
    thought = "".join(part.text for part in reply.parts if isinstance(part, Opaque))
    return thought, message.text, [(c.name, json.loads(c.arguments)) for c in message.calls]


EXPECTED = {
    "text": ("", "The capital of France is Paris.", []),
    "reasoning": ("Two plus three makes five.\n", "It is five.", []),
    "tool_call": ("", "", [("get_weather", {"city": "Paris"})]),
}


@each_wire
@pytest.mark.parametrize("case", EXPECTED)
def test_recordings_read_alike_whole_and_split_at_any_byte(wire, case):
    whole = wire_named(wire).reply((SAMPLES / wire / f"{case}.response.json").read_bytes(), "p")
    data = (SAMPLES / wire / f"{case}_stream.response.sse").read_bytes()
    reply, deltas = expected = read_stream(wire, data)
    assert gist(whole) == gist(reply) == EXPECTED[case]
    assert (whole.stop, reply.stop) == ("end", "end")
    assert whole.usage.input_tokens == reply.usage.input_tokens > reply.usage.cached_tokens > 0
    assert whole.usage.output_tokens == reply.usage.output_tokens > 0
    shown = ["".join(text for kind, text in deltas if kind == wanted) for wanted in ("reasoning", "text")]
    assert tuple(shown) == EXPECTED[case][:2]
    for cut in range(len(data)):
        assert read_stream(wire, data[:cut], data[cut:]) == expected


@each_wire
def test_recorded_tool_result_and_overflows(wire):
    reply = wire_named(wire).reply((SAMPLES / wire / "tool_result.response.json").read_bytes(), "p")
    assert "17" in gist(reply)[1]
    for case in ("overflow", "overflow_stream"):
        error = wire_named(wire).error(400, (SAMPLES / wire / f"{case}.response.json").read_bytes())
        assert type(error) is ContextLengthError
        assert error.details == {"status": 400, "window": 4096, "tokens": 4220}


@each_wire
@pytest.mark.parametrize(("case", "limit"), [("max_tokens", 3), ("tool_call_truncated", 19)])
def test_recorded_cut_off_replies_say_length_whatever_the_server_says(wire, case, limit):
    with StrictServer([Status(200, (SAMPLES / wire / f"{case}.response.json").read_bytes())]) as server:
        assert ask(server.model(wire), max_output_tokens=limit).stop == "length"


def written(wire, text="é 日本 🙂"):
    parts = (reasoning("so then"), Text(text), Call("c1", "add", '{"a":1}'))
    return WRITERS[wire](Reply(parts, usage=Usage(9, 5, 2, 1)), "m", "s")


@each_wire
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_any_line_ending_comments_and_splits_inside_characters(wire, newline):
    whole, events = written(wire)
    texts = [json.dumps(event, ensure_ascii=False, indent=0).replace("\n", "\ndata:") for event in events]
    data = ("\ufeff" + "".join(f"data: {text}\n: keep-alive\nid: 1\n\n\n" for text in texts)).encode()
    data = data.replace(b"\n", newline)
    reply, _ = read_stream(wire, *[data[i : i + 1] for i in range(len(data))])
    assert reply == wire_named(wire).reply(json.dumps(whole).encode(), "p")
    assert reply.usage == Usage(9, 5, 2, 1)


@each_wire
def test_a_stream_cut_at_any_byte_is_whole_or_an_error(wire):
    data = b"".join(event_chunks(wire, written(wire)[1]))
    whole, failures = read_stream(wire, data)[0], 0
    for cut in range(len(data)):
        try:
            assert read_stream(wire, data[:cut])[0].parts == whole.parts
        except MalformedReplyError as error:
            assert "stopped" in str(error)
            failures += 1
    assert failures > len(data) / 2


@each_wire
@pytest.mark.parametrize(
    ("damage", "seen"), [(rb"\u0000", "\0"), (rb"\ud83d", "\ufffd"), (b"\xff", "\ufffd")]
)
def test_nul_is_kept_and_broken_text_is_replaced(wire, damage, seen):
    whole, events = written(wire, "a@b")
    reply, deltas = read_stream(wire, sse(*events).replace(b"@", damage))
    assert reply == wire_named(wire).reply(json.dumps(whole).encode().replace(b"@", damage), "p")
    assert Text(f"a{seen}b") in reply.parts
    assert ("text", f"a{seen}b") in deltas


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def test_a_surrogate_pair_split_over_two_deltas_survives():
    reply, deltas = read_stream("chat", sse(chunk(content="a\ud83d"), chunk("stop", content="\ude42b")))
    assert reply.parts == (Text("a🙂b"),)
    assert deltas == [("text", "a"), ("text", "🙂b")]


def piece(arguments, name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize("second", ["f", "g"])
@pytest.mark.parametrize("indexes", [(0, 1), (0, 0), (None, None)])
@pytest.mark.parametrize("ids", [("x", "y"), (None, None), ("", ""), ("x", "x")])
@pytest.mark.parametrize("repeats_name", [False, True])
def test_two_streamed_calls_stay_two(second, indexes, ids, repeats_name):
    events = []
    for name, index, call_id, value in zip(("f", second), indexes, ids, (1, 2), strict=True):
        again = {"name": name, "id": call_id} if repeats_name else {}
        events.append(piece('{"a":', name, index=index, id=call_id))
        events += [piece(text, index=index, **again) for text in (f'{{"b":{value}}}', "}")]
    reply, _ = read_stream("chat", sse(*events, chunk("tool_calls")))
    assert gist(reply)[2] == [("f", {"a": {"b": 1}}), (second, {"a": {"b": 2}})]


@pytest.mark.parametrize(("one", "two"), [({"index": 0}, {"index": 1}), ({"id": "x"}, {"id": "y"})])
def test_interleaved_calls(one, two):
    events = [piece("", "f", **one), piece("", "g", **two), piece('{"a":1}', **one), piece("{}", **two)]
    assert gist(read_stream("chat", sse(*events, b"[DONE]"))[0])[2] == [("f", {"a": 1}), ("g", {})]


def test_a_name_repeated_after_the_arguments_is_not_a_second_call():
    for call_id in ("x", None):
        events = [piece("{}", "f", index=0, id="x"), piece("", "f", index=0, id=call_id), chunk("tool_calls")]
        assert gist(read_stream("chat", sse(*events))[0])[2] == [("f", {})]


@each_wire
@pytest.mark.parametrize("arguments", ['{"a":', "[]", "{'a': 1}"])
@pytest.mark.parametrize("deltas", [None, []])
def test_bad_arguments_are_kept_verbatim(wire, arguments, deltas):
    with StrictServer([call("f", arguments)]) as server:
        reply = ask(server.model(wire), deltas=deltas)
    assert (reply.parts[0].arguments, reply.stop) == (arguments, "end")


def test_a_gemini_signature_returns_on_its_own_call_whatever_the_id():
    signed = {"google": {"thought_signature": "abc"}}
    events = [piece("{}", "f", id="x"), piece("{}", "g", id="y", extra_content=signed), chunk("stop")]
    parts = [
        Call(p.name, p.name, p.arguments) if isinstance(p, Call) else p
        for p in read_stream("chat", sse(*events))[0].parts
    ]
    turn = [Message("assistant", tuple(parts)), result("f"), result("g")]

    def signatures(provider):
        calls = json.loads(render("chat", [turn], provider))["messages"][0]["tool_calls"]
        return [c.get("extra_content", {}).get("google", {}).get("thought_signature") for c in calls]

    assert signatures("p") == [None, "abc"]
    assert signatures("other") == [None, None]
    assert signatures("chat:generativelanguage.googleapis.com/x") == [
        "skip_thought_signature_validator",
        None,
    ]


@pytest.mark.parametrize(
    ("wire", "block"),
    [
        ("messages", {"type": "redacted_thinking", "data": "xyz"}),
        (
            "responses",
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "xyz", "new": 1},
        ),
    ],
)
def test_blocks_with_nothing_to_read_go_back_unchanged(wire, block):
    reply = wire_named(wire).reply(json.dumps({"content": [block], "output": [block]}).encode(), "p")
    assert msgspec.json.encode(block) in render(wire, [[Message("assistant", reply.parts)]])


def test_the_phase_of_a_message_goes_back_and_a_bare_reference_to_reasoning_does_not():
    said = {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "hm"}]}
    body = json.dumps({"output": [{"type": "reasoning", "id": "rs_1", "summary": []}, said]}).encode()
    message = Message("assistant", wire_named("responses").reply(body, "p").parts)
    assert json.loads(render("responses", [[message]]))["input"] == [
        {"type": "message", "role": "assistant", "phase": "commentary", "content": "hm"}
    ]


@pytest.mark.parametrize(
    ("wire", "data", "kind"),
    [
        ("chat", sse(chunk(content="a"), {"error": {"code": 429, "message": "slow"}}), RateLimitError),
        ("chat", sse(chunk("error")), TransportError),
        ("chat", b'error: {"type":"exceed_context_size_error"}\n\n', ContextLengthError),
        ("chat", sse(b"[DONE]"), MalformedReplyError),
        ("messages", sse({"type": "error", "error": {"type": "overloaded_error"}}), TransportError),
        ("messages", sse({"type": "error", "error": {"type": "invalid_request_error"}}), ModelError),
        ("responses", sse({"type": "error", "code": "rate_limit_exceeded", "message": ""}), RateLimitError),
        (
            "responses",
            sse({"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}),
            ContextLengthError,
        ),
    ],
)
def test_errors_within_a_stream(wire, data, kind):
    with pytest.raises(ModelError) as caught:
        read_stream(wire, data)
    assert type(caught.value) is kind


@each_wire
@pytest.mark.parametrize("body", [b"", b"{}", b"[]", b"null", b"<html>", b'{"a":' * 50_000], ids=len)
def test_what_is_no_reply_is_malformed(wire, body):
    with pytest.raises(MalformedReplyError):
        wire_named(wire).reply(body, "p")
    with pytest.raises(MalformedReplyError):
        read_stream(wire, sse(body))


KEYS = [
    "error",
    "type",
    "text",
    "id",
    "index",
    "content",
    "delta",
    "message",
    "code",
    "arguments",
    "input",
    "signature",
    "status",
]
JUNK = st.recursive(
    st.sampled_from(
        [None, True, -1, 2**70, 1e308, float("nan"), "", "\ud800", "\0", "text", "reasoning", "7"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "\udc00"]), inner, max_size=3)
    ),
    max_leaves=4,
)


def slots(value):
    keys = (
        [*value, "error"] if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        if key != "error" or key in value:
            yield from slots(value[key])


@each_wire
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(changes=st.lists(st.tuples(st.integers(0, 10_000), JUNK), min_size=1, max_size=2))
def test_damage_gives_a_reply_that_can_be_stored_and_sent_or_a_model_error(wire, changes):
    whole, events = json.loads(json.dumps(written(wire)))
    for target in (whole, events):
        places = list(slots(target))
        for position, junk in changes:
            holder, key = places[position % len(places)]
            holder[key] = junk
    for read in (
        lambda: (wire_named(wire).reply(json.dumps(whole).encode(), "p"), []),
        lambda: read_stream(wire, sse(*events)),
    ):
        try:
            reply, deltas = read()
        except ModelError as error:
            assert type(error) is MalformedReplyError or "provider" in str(error)
            msgspec.msgpack.encode(error.failure())
        else:
            msgspec.msgpack.encode([reply, deltas])
            json.loads(render(wire, [[Message("assistant", reply.parts)]]))
