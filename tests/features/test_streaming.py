"""`ref.stream` and `ref.events`."""

import asyncio
import gc
import threading
from itertools import islice

import pytest
from feature_kit import WAIT, all_wires, ask, said, until

from repertory import ActorSystem, Agent, tool
from repertory.errors import AuthError, CancelledError
from repertory.events import AssistantMessage, Finished, TextDelta
from repertory.testing import FunctionModel, ScriptedModel, call
from repertory.testing.strict_server import Drop, Stall, Status, reasoning


def add(a: int, b: int):
    return a + b


def kinds(events):
    return [type(event).__name__ for event in events]


def shown(events):
    """The text that a reader who follows the documented rule ends up with."""
    text, source = "", None
    for event in events:
        if isinstance(event, TextDelta):
            text = (text if source == (event.model_call, event.attempt) else "") + event.text
            source = event.model_call, event.attempt
    return text


@all_wires
def test_the_events_of_a_tool_turn(host, wire):
    server = host.serve([[reasoning("Easy sum."), call("add", a=1, b=2)], "It is 3."])
    ref = host.open(Agent("chat", server.model(wire), tools=[add]))
    events = list(ref.stream("Add"))
    assert kinds(events) == [
        *["ReasoningDelta"] * 2,
        "ToolCall",
        "ToolResult",
        *["TextDelta"] * 3,
        "AssistantMessage",
        "Finished",
    ]
    assert (events[2].tool, events[2].arguments) == ("add", {"a": 1, "b": 2})
    assert (events[3].call_id, events[3].result) == (events[2].call_id, 3)
    assert shown(events) == events[-1].result.output == "It is 3."
    assert {event.execution_id for event in events} == {events[-1].result.execution_id}
    assert all(request.json["stream"] for request in server.requests)
    host.goes_on()


def test_deltas_are_not_stored(host):
    ref = host.open(Agent("chat", FunctionModel(lambda request: "word " * 300)))
    ask(ref, "Plainly")
    facts = len(ref.journal().get(WAIT))
    assert len(list(ref.stream("Streamed"))) == 302
    assert len(ref.journal().get(WAIT)) < 2 * facts


def test_a_stream_ends_at_an_approval_and_the_same_key_joins(host):
    gated = tool(add, requires_approval=True)
    ref = host.open(Agent("chat", ScriptedModel([call("add", a=1, b=2), "3"]), tools=[gated]))
    events = list(ref.stream("Add", key="k"))
    assert kinds(events) == ["ToolCall", "ApprovalNeeded", "Finished"]
    assert events[-1].result.pending == [events[1].pending]
    assert list(ref.stream("Behind it", deadline=WAIT))[-1].result.status == "queued"
    host.restart().approve(events[1].pending.call_id).get(WAIT)
    [last] = host.restart().stream("Add", key="k")
    assert last.result.output == "3"


@all_wires
def test_a_retried_attempt_can_be_told_apart(host, wire):
    server = host.serve([Drop("wrong start here", after=2), "Right answer."])
    ref = host.open(Agent("chat", server.model(wire)))
    events = list(ref.stream("Go"))
    assert [event.attempt for event in events if isinstance(event, TextDelta)][-3:] == [1, 2, 2]
    assert shown(events) == "Right answer."
    assert said(ref) == [("user", "Go"), ("assistant", "Right answer.")]
    host.goes_on()


@all_wires
def test_a_cancelled_stream_keeps_what_had_come(host, wire):
    server = host.serve([Stall("1 2 3 4 5 6 7 8 9 10", after=3)])
    ref = host.open(Agent("chat", server.model(wire)))
    stream = ref.stream("Count")
    assert shown(islice(stream, 3)) == "1 2 3 "
    ref.cancel().get(WAIT)
    with pytest.raises(CancelledError):
        list(stream)
    last = host.restart().transcript().get(WAIT)[-1]
    assert (last.text, last.incomplete) == ("1 2 3 ", True)
    host.goes_on()


def test_a_failure_is_raised_by_a_stream_and_is_an_event_among_events(host):
    ref = host.open(Agent("chat", host.serve([Status(401)]).model()))
    with pytest.raises(AuthError):
        list(ref.stream("Go"))
    assert isinstance(next(ref.events(after=0)).result.error, AuthError)


def test_events_rejoin_from_any_position_across_executions_and_restarts(host):
    model = ScriptedModel([["Adding.", call("add", a=1, b=2), call("add", a=3, b=4)], "3, 7", "Bye.", "Hi."])
    ref = host.open(Agent("chat", model, tools=[add]))
    live = [event for text in ("Add", "Bye") for event in ref.stream(text) if event.position]
    assert len(live) == 9
    ref = host.restart()
    for index, after in enumerate([0, *(event.position for event in live[:-1])]):
        again = list(islice(ref.events(after=after), len(live) - index))
        assert [(type(e), e.position, e.execution_id) for e in again] == [
            (type(e), e.position, e.execution_id) for e in live[index:]
        ]
    following = ref.events(after=live[-1].position)
    ask(ref, "Hi")
    assert (next(following).text, next(following).result.output) == ("Hi.", "Hi.")
    host.close()
    assert list(following) == []


def test_a_reader_that_falls_far_behind_loses_only_deltas(host):
    model = ScriptedModel([["word " * 12_000, call("add", a=1, b=2)], "word " * 12_000])
    ref = host.open(Agent("chat", model, tools=[add]))
    stream, everything = ref.stream("Talk", key="k"), ref.events(after=0)
    assert ask(ref, "Talk", key="k").status == "completed"
    committed = ["AssistantMessage", "ToolCall", "ToolResult", "AssistantMessage", "Finished"]
    events = list(stream)
    assert len(events) < 11_000
    assert kinds(event for event in events if not isinstance(event, TextDelta)) == committed
    assert kinds(islice((event for event in everything if event.position), 5)) == committed


def test_a_reader_that_fails_or_vanishes_changes_nothing(host):
    server = host.serve([Stall("one two three", after=1), "Unread."])
    ref = host.open(Agent("chat", server.model()))
    with pytest.raises(ZeroDivisionError):
        for _ in ref.stream("Count"):
            raise ZeroDivisionError
    ref.stream("Never read")
    gc.collect()
    server.release()
    until(lambda: len(said(ref)) == 4)
    assert [text for _, text in said(ref)] == ["Count", "one two three", "Never read", "Unread."]


def test_streams_at_one_address_get_only_their_own_events(host):
    ref = host.open(Agent("chat", FunctionModel(lambda request: f"Re {request.messages[-1].text}")))
    got = {}
    threads = [
        threading.Thread(target=lambda text=text: got.update({text: shown(ref.stream(text))}))
        for text in "abcd"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(WAIT)
    assert got == {text: f"Re {text}" for text in "abcd"}


def test_async_for_with_a_childs_events(tmp_path):
    child = Agent("child", ScriptedModel(["From below."]))
    parent = Agent("parent", ScriptedModel([call("child", input="Go"), "Done."]), tools=[child.as_tool()])

    async def main():
        async with ActorSystem(tmp_path, [parent]) as system:
            return [event async for event in system.ref("parent/one").stream("Go")]

    events = asyncio.run(main())
    whole = [(e.address == "parent/one", e.text) for e in events if isinstance(e, AssistantMessage)]
    assert whole == [(False, "From below."), (True, "Done.")]
    assert [type(event) for event in events].index(Finished) == len(events) - 1
