"""Import and export."""

import json

import pytest
from feature_kit import WAIT, all_wires, ask, exchange, said
from openai.types.chat import ChatCompletionMessage

from repertory import Agent
from repertory.errors import InputError, LimitError, RefusedError
from repertory.testing import ScriptedModel, call

HI = {"role": "user", "content": "Héllo\u2028世界"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
PAPER = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERg=="}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "See"}, PICTURE, PAPER]},
    *exchange("one", "two"),
    {"role": "assistant", "content": "First."},
    {"role": "assistant", "content": "Second."},
    HI,
    *exchange("again", ""),  # the same ids
    *exchange("odd", ids=["functions.look:0"]),
]
ASKING, ANSWER = exchange("one")


@pytest.fixture
def ref(host):
    return host.open(Agent("chat", ScriptedModel([])))


@all_wires
def test_an_import_is_sent_validly_and_exported_unchanged(host, wire):
    server = host.serve(["Fine."])
    host.open(Agent("chat", server.model(wire))).create(HISTORY).get(WAIT)
    ref = host.restart()
    assert ref.export().get(WAIT) == HISTORY
    assert [role for role, _ in said(ref)] == [each["role"] for each in HISTORY]
    assert {entry.type for entry in ref.journal().get(WAIT)} == {"born", "shelved"}
    assert ask(ref, "Go on").output == "Fine."
    assert all(text in server.requests[0].body for text in (b"aGk=", b"JVBERg==", b"Second.", b"again"))
    host.goes_on()


def test_objects_json_and_json_lines_give_the_same(host, ref):
    lines = [json.dumps(each, ensure_ascii=False) for each in HISTORY]
    forms = [
        iter(HISTORY),
        [ChatCompletionMessage(**each) if each["role"] == "assistant" else each for each in HISTORY],
        json.dumps(HISTORY, indent=2),
        json.dumps({"model": "any", "messages": HISTORY}),
        "\n".join(lines),
        ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
    ]
    for number, form in enumerate(forms):
        other = host.system.ref(f"chat/{number}")
        other.create(form).get(WAIT)
        assert other.export().get(WAIT) == HISTORY


def user_with(part):
    return [{"role": "user", "content": [part]}]


FAULTS = [
    ([{"role": "system", "content": "Be brief."}, HI], "message 1 .* as the agent's instructions"),
    ([HI, {"role": "function", "content": "x"}], "message 2 .* role 'function'"),
    ([HI, {"content": "x"}], "message 2 .* `role`"),
    ([HI, {"role": "user"}], "message 2 .* no content"),
    ([HI, {"role": "user", "content": 7}], r"message 2 .* `\$.content`"),
    ([HI, "hello"], "message 2 .* not an object"),
    ([HI, {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}], "message 2 .* id of a call"),
    ([HI, ASKING, {"role": "tool", "content": "x"}], "message 3 .* tool_call_id"),
    ([HI, ANSWER], "message 2 .* 'c0', which was never made"),
    ([HI, ASKING, ANSWER, ANSWER], "message 4 .* already has a result"),
    ([HI, ASKING, HI], "message 3 .* 'c0' of message 2 has no result"),
    ([HI, ASKING], "ends, but call 'c0' of message 2 has no result"),
    ([HI, *exchange("a", "b", ids=["c", "c"])], "message 2 .* two of its calls"),
    (user_with({"type": "input_audio"}), "'input_audio' is not supported"),
    (user_with({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}), "not fetched"),
    (user_with({"type": "image_url", "image_url": {"url": "data:image/png;base64,a"}}), "damaged"),
    (user_with({"type": "image_url", "image_url": {"url": "data:image/tiff;base64,aGk="}}), "image/tiff"),
    (f"{json.dumps(HI)}\n\n{json.dumps(ANSWER)}", r"message 2 of the history \(line 3\)"),
    (f'{json.dumps(HI)}\n{{"role": ', "line 2"),
    (json.dumps([HI]).encode("utf-16"), "not UTF-8"),
    ("[" * 100_000, "neither JSON"),
    (b"", "empty"),
    (HI, "a list of messages"),
]


def test_a_fault_refuses_the_whole_import_and_names_its_place(ref):
    for history, message in FAULTS:
        with pytest.raises(InputError, match=message):
            ref.create(history)
    assert ref.journal().get(WAIT) == []


def test_size_limits(ref):
    with pytest.raises(LimitError, match="message 2"):
        ref.create([HI, {"role": "user", "content": "x" * (2**24 + 1)}])
    with pytest.raises(LimitError, match="message 5"):
        ref.create([{"role": "user", "content": "x" * 2**24}] * 5)


def test_a_lone_surrogate_is_replaced_and_an_address_is_created_once(ref):
    ref.create('[{"role": "user", "content": "a\\ud800\\u0000"}]').get(WAIT)
    with pytest.raises(RefusedError, match="already exists"):
        ref.create([HI]).get(WAIT)
    assert said(ref) == [("user", "a\ufffd\0")]


def test_a_live_conversation_can_be_imported_even_while_a_call_waits(host):
    def look():
        return {"found": 1}

    model = ScriptedModel([call("look", '{"a":'), call("look"), "Done.", ["Again.", call("look")]])
    ref = host.open(Agent("chat", model, tools=[look]), approval=lambda ctx, call: ctx.context)
    ask(ref, "Look", context="allow")
    assert ask(ref, "Once more", context="ask").status == "suspended"
    exported, copy = ref.export().get(WAIT), host.system.ref("chat/copy")
    copy.create(json.dumps(exported)).get(WAIT)
    assert copy.export().get(WAIT) == exported
    assert said(copy)[:7] == said(ref)[:7]
