"""Whatever a history holds, its request is one that a provider accepts."""

import json
from collections.abc import Iterator
from functools import cache

import msgspec
import pytest
from anthropic.types import message_create_params
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from provider_kit import WIRES, fields, render, result, user
from pydantic import TypeAdapter, ValidationError

from repertory.codecs.messages import Call, File, Message, Opaque, Reply, Setup, Text, ToolSpec
from repertory.codecs.values import canonical_json
from repertory.codecs.wire import wire_named
from repertory.testing.strict import request_fault
from repertory.testing.strict_server import reasoning
from repertory.testing.wire_replies import WRITERS

each_wire = pytest.mark.parametrize("wire", WIRES)
PNG, PDF = File(b"\x89PNG", "image/png"), File(b"%PDF", "application/pdf", "a.pdf")
TOOL = ToolSpec("add", "Add.", {"type": "object", "properties": {"a": {"type": "integer"}}})


class Answer(msgspec.Struct):
    why: str
    answer: int


@cache
def signed(wire, text="so"):
    whole, _ = WRITERS[wire](Reply((reasoning(text),)), "m", "s")
    return wire_named(wire).reply(json.dumps(whole).encode(), "p").parts[0]


@cache
def sdk_type(wire):
    chat, responses = completion_create_params, response_create_params
    kinds = {
        "chat": chat.CompletionCreateParamsStreaming | chat.CompletionCreateParamsNonStreaming,
        "responses": responses.ResponseCreateParamsStreaming | responses.ResponseCreateParamsNonStreaming,
        "messages": message_create_params.MessageCreateParams,
    }
    return TypeAdapter(kinds[wire])


def drained(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: drained(item) for key, item in value.items()}
    return [drained(item) for item in value] if isinstance(value, list | Iterator) else value


@each_wire
@pytest.mark.parametrize("stream", [False, True])
def test_requests_fit_the_official_types(wire, stream):
    thought = () if wire == "chat" else (signed(wire),)  # in Chat, reasoning is other vendors' addition
    calls = Message("assistant", (*thought, Text("one"), Call("a", "add", '{"a":1}'), Call("b", "add", "[")))
    history = [
        [Message("user", (Text("look"), PNG, PDF))],
        [calls, Message("tool", (Text("here"), PNG, PDF), "a"), result("b", is_error=True)],
        [Message("assistant", (Text("two"),))],
        [user("more")],
    ]
    setup = {"instructions": "Be brief.", "tools": (TOOL,), "max_output_tokens": 99}
    body = json.loads(
        render(wire, history, stream=stream, output_schema=msgspec.json.schema(Answer), **setup)
    )
    assert drained(sdk_type(wire).validate_python(body)) == body  # an unknown key would be dropped
    body["input" if wire == "responses" else "messages"][-1]["role"] = "nobody"
    with pytest.raises(ValidationError):
        drained(sdk_type(wire).validate_python(body))


TEXTS = st.sampled_from(["", " \n", "hi", "\0", '"}]}', '"role":"assistant"}']).map(Text)
CONTENT = TEXTS | st.sampled_from([PNG, PDF, File(b"\xff", "text/plain"), File(b"", "audio/wav")])
ARGUMENTS = st.sampled_from(
    ["", " ", '{"a":', "[]", "{'a': 1}", '{"a":NaN}', '{"a":"\\ud800"}', ' {"a": 1}\n']
)
CALLS = st.builds(
    Call, st.sampled_from(["", "a.b:0", "é" * 99, "ok"]), st.sampled_from(["", "a b", "f"]), ARGUMENTS
)


@st.composite
def histories(draw, wire):
    blocks = st.sampled_from([signed(wire), Opaque("other", '{"foreign":1}')])
    groups = []
    for turn in range(draw(st.integers(1, 4))):
        if draw(st.booleans()):
            groups.append([Message("user", tuple(draw(st.lists(CONTENT, max_size=2))))])
            continue
        parts = [
            Call(f"{part.id}{turn}{index}", part.name, part.arguments) if isinstance(part, Call) else part
            for index, part in enumerate(draw(st.lists(CONTENT | CALLS | blocks, max_size=4)))
        ]
        said = Message("assistant", tuple(parts))
        results = [Message("tool", tuple(draw(st.lists(CONTENT, max_size=2))), c.id) for c in said.calls]
        groups.append([said, *results])
    return groups


@each_wire
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_history_is_accepted(wire, data):
    body = render(wire, data.draw(histories(wire)), instructions="Be brief.")
    assert request_fault(wire, body, "s") is None
    assert b"foreign" not in body


@each_wire
def test_the_strict_check_refuses_each_fault(wire):
    said = Message("assistant", (signed(wire), Call("a", "add", '{"a":1}')))
    good = render(wire, [[user("hi")], [said, result("a")]])
    not_an_object = good.replace(b'{"a":1}', b"[]").replace(rb"{\"a\":1}", b"[]")
    assert request_fault(wire, good) is None
    assert "no result" in request_fault(wire, render(wire, [[user("hi")], [said]]))
    assert "no result" in request_fault(wire, render(wire, [[said], [user("hi")], [result("a")]]))
    assert "answers no call" in request_fault(wire, render(wire, [[user("hi")], [result("a")]]))
    assert "answers no call" in request_fault(wire, render(wire, [[said, result("a"), result("a")]]))
    assert "repeated" in request_fault(wire, render(wire, [[said, result("a")]] * 2))
    assert "not a JSON object" in request_fault(wire, not_an_object)
    assert "altered" in request_fault(wire, good.replace(b'"so"', b'"no"'))
    assert "another provider" in request_fault(wire, good, "someone else")
    assert "malformed" in request_fault(wire, good[:-1])


@each_wire
def test_settings_pass_through_but_cannot_take_over(wire):
    given = dict.fromkeys(["messages", "input", "tools", "stream", "model", "tool_choice"], "mine")
    body = fields(wire, settings={"temperature": 0, **given})
    assert body["temperature"] == 0
    assert "mine" not in body.values()


@each_wire
def test_a_stored_setup_gives_the_same_bytes_with_fields_in_declared_order(wire):
    schema = msgspec.json.schema(Answer)
    setup = Setup(
        wire, "p", "m", tools=(TOOL,), output_schema=schema, settings={"z": 1, "a": {"y": 1, "b": 2}}
    )
    stored = msgspec.json.decode(canonical_json(setup), type=Setup)
    body = wire_named(wire).frame(setup, False)([])
    assert body == wire_named(wire).frame(stored, False)([])
    assert body.index(b'"why":') < body.index(b'"answer":')


def holding(schema, required=("a",), **more):
    return {"type": "object", "properties": {"a": schema}, "required": list(required), **more}


NODE = {"$ref": "#/$defs/Node"}


@pytest.mark.parametrize(
    ("schema", "at_openai", "at_anthropic"),
    [
        (msgspec.json.schema(Answer), True, True),
        (holding({"type": "array", "items": holding({"enum": ["x"]})}), True, True),
        (holding({"type": "string"}, required=()), False, True),
        (holding({"type": "integer", "minimum": 1}), True, False),
        ({**NODE, "$defs": {"Node": holding({"anyOf": [NODE, {"type": "null"}]})}}, True, False),
        (holding({"type": "object", "additionalProperties": {"type": "integer"}}), False, False),
        (holding({"type": "string"}, additionalProperties=True), False, False),
        (holding({}), False, False),
    ],
)
def test_a_schema_is_strict_only_where_it_can_be(schema, at_openai, at_anthropic):
    before = json.dumps(schema)
    chat = fields("chat", output_schema=schema)["response_format"]["json_schema"]
    assert fields("responses", output_schema=schema)["text"]["format"] == {"type": "json_schema", **chat}
    assert (chat["strict"], chat["schema"]["type"]) == (at_openai, "object")
    assert (chat["schema"].get("additionalProperties") is False) == at_openai
    messages = fields("messages", output_schema=schema)
    assert ("output_config" in messages, "system" in messages) == (at_anthropic, not at_anthropic)
    assert json.dumps(schema) == before


def test_cache_markers_end_the_prompt_and_the_history():
    history = [[user("one")], [Message("assistant", (Call("a", "add", "{}"),)), result("a")]]
    body = render("messages", history, instructions="Be brief.", tools=(TOOL,))
    request = json.loads(body)
    assert body.count(b"cache_control") == 2
    assert "cache_control" in request["system"][-1].keys() & request["messages"][-1]["content"][-1].keys()
    assert b"cache_control" not in render("messages", history, instructions="x", options={"cache": False})


def test_anthropic_gets_alternating_turns_and_room_to_think():
    said = [Message("assistant", (signed("messages"), Text("a")))]
    roles = [message["role"] for message in json.loads(render("messages", [said, said]))["messages"]]
    assert roles == ["user", "assistant", "user", "assistant"]
    assert fields("messages", settings={"thinking": {"budget_tokens": 20_000}})["max_tokens"] > 20_000


def test_responses_is_stateless_and_asks_only_reasoning_models_for_their_reasoning():
    body = fields("responses", model="gpt-5-mini")
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert "include" not in fields("responses", model="gpt-4.1")
