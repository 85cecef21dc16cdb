"""What providers do to an agent: odd replies, reasoning, files, fallbacks and limits."""

import base64
import json

import pytest
from feature_kit import WAIT, all_wires, ask, completed, results, said

from repertory import Agent, File, tool
from repertory.codecs.messages import Reply, Text, Usage
from repertory.errors import (
    AuthError,
    ContextLengthError,
    ExecutionLimitError,
    InputError,
    MalformedReplyError,
    ModelError,
    ModelRefusalError,
    OutputError,
)
from repertory.testing import FunctionModel, call
from repertory.testing.strict_server import Drop, Status, reasoning

STALE = Status(400, "messages.1.content.0: Invalid `signature` in `thinking` block")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(ran):
    def note(a: int = 0):
        ran.append(a)
        return "noted"

    return note


@pytest.mark.parametrize("fields", [{"id": "x"}, {"index": 0, "id": "x"}, {"index": 0}, {}], ids=str)
def test_two_streamed_calls_that_the_server_numbers_badly(host, note, ran, fields):
    def chunk(delta, finish=None):
        return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n"

    calls = [{**fields, "function": {"name": "note", "arguments": f'{{"a": {a}}}'}} for a in (1, 2)]
    body = "".join(
        [*(chunk({"tool_calls": [each]}) for each in calls), chunk({}, "tool_calls"), "data: [DONE]\n\n"]
    )
    server = host.serve([Status(200, body.encode(), {"Content-Type": "text/event-stream"}), "Both."])
    ref = host.open(Agent("chat", server.model(), tools=[note]))
    assert list(ref.stream("Go"))[-1].result.output == "Both."
    assert sorted(ran) == [1, 2]
    host.goes_on()


@all_wires
def test_malformed_arguments(host, wire, note, ran):
    server = host.serve([[call("note", raw) for raw in ("", '{"a":', "[]", "{'a': 1}")], "Sorry."])
    ref = host.open(Agent("chat", server.model(wire), tools=[note]))
    assert list(ref.stream("Go"))[-1].result.output == "Sorry."
    assert ran == [0]
    assert [text.startswith("Error: Invalid arguments") for text in results(ref)] == [False, True, True, True]
    host.goes_on()


@all_wires
@pytest.mark.parametrize(
    ("answer", "error", "cause"),
    [
        (
            Reply((call("note", a=1), call("note", '{"a":')), "length"),
            OutputError,
            "cut off by the token limit",
        ),
        (Drop(call("note", a=1), after=2, clean=True), MalformedReplyError, "stream"),
    ],
    ids=["cut off", "just stops"],
)
def test_an_unfinished_reply_runs_nothing_and_is_tried_a_few_times(
    host, wire, note, ran, answer, error, cause
):
    server = host.serve(lambda request: answer)
    ref = host.open(Agent("chat", server.model(wire), tools=[note]))
    with pytest.raises(error, match=cause):
        list(ref.stream("Go"))
    assert (ran, len(server.requests)) == ([], 3)
    host.goes_on()


@all_wires
def test_signed_reasoning_goes_back_unchanged_after_a_restart(host, wire, note):
    server = host.serve([[reasoning("First é."), reasoning("Second."), call("note")], "Done."])
    ref = host.open(Agent("chat", server.model(wire), tools=[tool(note, requires_approval=True)]))
    [pending] = ask(ref, "Go").pending
    assert host.restart().approve(pending.call_id).get(WAIT).output == "Done."
    body = server.requests[1].body.decode()
    assert body.index("First é.") < body.index("Second.") < body.index("noted")
    host.goes_on()


@all_wires
@pytest.mark.parametrize("then", ["chat", "responses", "messages"])
def test_a_fallback_or_a_new_provider_gets_none_of_the_firsts_reasoning(host, wire, then, note, ran):
    first = host.serve([[reasoning("Private."), call("note")], Status(401), "Back."])
    second = host.serve([[reasoning("Mine."), "Stood in."], "Moved."])
    ref = host.open(Agent("chat", [first.model(wire), second.model(then)], tools=[note]))
    assert [ask(ref, "Go").output, ask(ref, "Again").output] == ["Stood in.", "Back."]
    assert ask(host.open(Agent("chat", second.model(then))), "Once more").output == "Moved."
    assert ran == [0]
    assert not any(b"Private." in request.body for request in second.requests)
    assert b"Mine." not in first.requests[-1].body
    host.goes_on()


def test_a_fallback_follows_three_passing_failures_and_may_share_a_name(host):
    server = host.serve(lambda request: "ok" if "spare" in request.headers["Authorization"] else Status(503))
    ref = host.open(Agent("chat", [server.model(), server.model(api_key="spare")]))
    assert ask(ref, "Go").output == "ok"
    assert len(server.requests) == 4


def test_a_fallback_takes_what_is_too_long_but_not_what_was_refused(host):
    first, second = (
        host.serve([ContextLengthError("long"), Reply((Text("No."),), "refusal")]),
        host.serve(["ok"]),
    )
    ref = host.open(Agent("chat", [first.model(), second.model()]))
    assert ask(ref, "Go").output == "ok"
    with pytest.raises(ModelRefusalError, match="No"):
        ask(ref, "Do harm")
    assert len(second.requests) == 1
    host.goes_on()


def test_when_every_model_fails_for_good_the_last_error_is_raised(host):
    server = host.serve([Status(404), Status(401)])
    with pytest.raises(AuthError):
        ask(host.open(Agent("chat", [server.model(name="gone"), server.model()])), "Go")
    host.goes_on()


@pytest.mark.slow
def test_a_broken_first_model_does_not_end_the_wait_for_the_second(host):
    broken, down = host.serve(lambda request: Status(401)), host.serve([*[Status(503)] * 3, "ok"])
    ref = host.open(Agent("chat", [broken.model(), down.model()]))
    result = ask(ref, "Go")
    assert result.status == "retrying"
    assert completed(ref, result.execution_id).output == "ok"


@all_wires
def test_stale_reasoning_is_dropped_once(host, wire):
    server = host.serve([[reasoning("Old."), "a"], STALE, [reasoning("New."), "b"], "c", STALE, STALE])
    ref = host.open(Agent("chat", server.model(wire)))
    assert [ask(ref, "1").output, ask(ref, "2").output, ask(host.restart(), "3").output] == ["a", "b", "c"]
    assert [b"Old." in request.body for request in server.requests] == [False, True, False, False]
    assert b"New." in server.requests[-1].body
    with pytest.raises(ModelError, match="signature"):
        ask(host.restart(), "4")
    host.goes_on()


@all_wires
def test_files_are_sent_and_stored_once(host, wire):
    image, paper = (
        File(b"\x89PNG" + b"pixels" * 2000, "image/png"),
        File(b"%PDF-1", "application/pdf", "a.pdf"),
    )
    server = host.serve(["Seen.", "Again."])
    ref = host.open(Agent("chat", server.model(wire)))
    ask(ref, ["Compare", image, paper])
    ask(host.restart(), image)
    assert [server.requests[1].body.count(base64.b64encode(each.data)) for each in (image, paper)] == [2, 1]
    host.goes_on()
    assert host.disk().count(image.data[:100]) == 1
    with pytest.raises(InputError, match="cannot be sent 'video/mp4'"):
        host.restart().ask(File(b"x", "video/mp4"))


@all_wires
def test_usage_adds_up_and_settings_pass_through(host, wire, note):
    usage = Usage(100, 20, cached_tokens=60, reasoning_tokens=5)
    server = host.serve([Reply((call("note"),), usage=usage), Reply((Text("ok"),), usage=usage)])
    model = server.model(wire, settings={"temperature": 1, "top_p": 0.5})
    result = ask(host.open(Agent("chat", model, tools=[note], settings={"temperature": 0})), "Go")
    assert result.usage == Usage(200, 40, 120, 10, model_calls=2, tool_calls=1)
    assert (server.requests[0].json["temperature"], server.requests[0].json["top_p"]) == (0, 0.5)
    assert (b"cache_control" in server.requests[0].body) == (wire == "messages")


@pytest.mark.parametrize(
    ("limit", "calls"),
    [({"max_model_calls": 2}, 4), ({"max_tool_calls": 5}, 4), ({"max_total_tokens": 250}, 6)],
)
def test_limits_end_an_execution_and_leave_a_valid_conversation(host, note, ran, limit, calls):
    server = host.serve(lambda request: Reply((call("note"), call("note")), usage=Usage(90, 10)))
    ref = host.open(Agent("chat", server.model("messages"), tools=[note], **limit))
    with pytest.raises(ExecutionLimitError, match=next(iter(limit))):
        ask(ref, "Go")
    assert len(ran) == calls
    host.goes_on()


def test_a_text_cut_off_by_the_limit_is_kept_and_says_so(host):
    ref = host.open(Agent("chat", FunctionModel(lambda request: Reply((Text("Once upon"),), "length"))))
    result = ask(ref, "A story")
    assert (result.output, said(ref)[-1][1]) == ("Once upon", "Once upon")
    assert "cut off" in result.reason
