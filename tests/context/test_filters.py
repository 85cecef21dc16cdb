"""What a filter removed reaches neither the model, the caller, the transcript nor the disk."""

import pytest
from feature_kit import WAIT, all_wires, ask, results, said

from repertory import Agent, File, Filters, ToolError, tool
from repertory.errors import CallbackError, CallFailedError, FilteredError
from repertory.events import ReasoningDelta, TextDelta
from repertory.testing import ScriptedModel, call
from repertory.testing.strict_server import reasoning

SECRET = "4111-1111"


def mask(text):
    return text.replace(SECRET, "[card]")


async def block(text):
    if SECRET in text:
        raise FilteredError("a card number")
    return text


def tagging(tag):
    return Filters(*[[lambda text: f"{text} {tag}"]] * 3)


def test_the_systems_run_before_the_agents_before_the_tools_and_once(host):
    look = tool(lambda: "found", name="look", filters=[lambda text: f"{text} tool"])
    agent = Agent("chat", ScriptedModel([call("look"), "bye"]), tools=[look], filters=tagging("agent"))
    ref = host.open(agent, filters=tagging("system"))
    assert ask(ref, "hi").output == "bye system agent"
    texts = [text for _, text in said(host.restart())]
    assert texts == ["hi system agent", "", "found system agent tool", "bye system agent"]


@all_wires
@pytest.mark.parametrize("streamed", [False, True])
def test_what_is_masked_is_nowhere(host, wire, streamed):
    def look(how: str):
        if how == "error":
            raise ToolError(f"no card {SECRET}")
        return {"card": SECRET}

    first = [
        reasoning(f"I saw {SECRET}"),
        f"Looking for {SECRET}",
        call("look", how=""),
        call("look", how="error"),
    ]
    server = host.serve([first, ["It is 4111", "-1111 indeed"]])
    ref = host.open(Agent("chat", server.model(wire), tools=[look], filters=Filters([mask], [mask], [mask])))
    message = [f"Find {SECRET}", File(b"png", "image/png")]
    events = list(ref.stream(message, key="k")) if streamed else []
    assert ask(ref, message, key="k").output == "It is [card] indeed"
    assert results(ref) == ['{"card":"[card]"}', "Error: no card [card]"]
    assert not any(isinstance(event, ReasoningDelta) for event in events)
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    assert deltas == (["Looking for [card]", "It is [card] indeed"] if streamed else [])
    assert "4111-" not in repr([events, said(ref), ref.journal().get(WAIT)])
    host.goes_on()
    disk = host.disk()
    assert b"Find [card]" in disk
    assert not any(SECRET.encode() in each for each in (disk, *(r.body for r in server.requests)))


def test_blocks(host):
    ran = []
    look = tool(lambda: ran.append(1) or SECRET, name="look")
    server = host.serve([call("look"), f"It is {SECRET}"])
    ref = host.open(Agent("chat", server.model(), tools=[look], filters=Filters([block], [block], [block])))
    with pytest.raises(FilteredError, match="a card number"):
        ref.tell(SECRET).get(WAIT)
    assert ref.journal().get(WAIT) == []
    with pytest.raises(FilteredError):
        for event in ref.stream("Look"):
            assert not isinstance(event, TextDelta)
    assert ran == [1]
    assert results(ref) == ["Error: The tool ran, but its result was withheld: a card number"]
    host.goes_on()
    assert SECRET.encode() not in host.disk()


@pytest.mark.parametrize("place", ["input", "output", "tool_result"])
def test_a_filter_that_breaks_lets_nothing_through(host, place):
    def broken(text):
        raise ValueError(text)

    look = tool(lambda: SECRET, name="look")
    model = ScriptedModel([SECRET if place == "output" else call("look")])
    ref = host.open(Agent("chat", model, tools=[look], filters=Filters(**{place: [broken]})))
    with pytest.raises(CallbackError, match="filter broken raised ValueError"):
        ask(ref, SECRET if place == "input" else "hi")
    assert SECRET.encode() not in host.disk()


def test_a_tools_exception_is_filtered_too(host):
    def look():
        raise KeyError(SECRET)

    ref = host.open(
        Agent("chat", ScriptedModel([call("look")]), tools=[look], filters=Filters(tool_result=[mask]))
    )
    with pytest.raises(CallFailedError, match=r"\[card\]"):
        ask(ref, "hi")
    assert SECRET.encode() not in host.disk()
