"""Knowledge, clears, and what is made for one call."""

import pytest
from feature_kit import WAIT, all_wires, ask, said, seen, turns

from repertory import Agent, tool
from repertory.errors import CallbackError, DefinitionError, InputError
from repertory.testing import FunctionModel, ScriptedModel, call


def plainly(model):
    return [text.removeprefix("Background knowledge:\n") for text in seen(model)]


@pytest.mark.parametrize(
    ("clear", "left"),
    [("clear_knowledge", ["hi", "ok"]), ("clear_transcript", ["first", "second"]), ("reset_context", [])],
)
def test_knowledge_outlives_restarts_and_clears_erase_nothing(host, clear, left):
    model = FunctionModel(lambda request: "ok")
    ref = host.open(Agent("chat", model))
    ref.create(knowledge=["first"]).get(WAIT)
    for _ in range(2):
        ref.add_knowledge("second", {"page": 2}, key="once").get(WAIT)
    ref = host.restart()
    ask(ref, "hi")
    assert plainly(model) == ["first", "second", "hi"]
    assert said(ref) == [("user", "hi"), ("assistant", "ok")]
    journal = ref.journal().get(WAIT)
    getattr(ref, clear)().get(WAIT)
    ref = host.restart()
    ask(ref, "next")
    assert plainly(model) == [*left, "next"]
    assert ref.journal().get(WAIT)[: len(journal)] == journal
    assert [each.request for each in ref.model_calls().get(WAIT)] == [each.body for each in model.requests]


def test_edits_wait_for_the_execution_ahead(host):
    gated = tool(lambda: "paid", name="pay", requires_approval=True)
    model = ScriptedModel([call("pay"), "Paid.", "ok"])
    ref = host.open(Agent("chat", model, tools=[gated]))
    [pending] = ask(ref, "Pay").pending
    ref.clear_transcript().get(WAIT)
    ref.add_knowledge("new").get(WAIT)
    ref = host.restart()
    ref.approve(pending.call_id).get(WAIT)
    assert plainly(model) == ["Pay", "", "paid"]
    ask(ref, "next")
    assert plainly(model) == ["new", "next"]


def test_knowledge_must_be_text(host):
    with pytest.raises(InputError, match="knowledge is a text"):
        host.open(Agent("chat", ScriptedModel([]))).add_knowledge(b"bytes")


@all_wires
def test_hooks_and_instructions_shape_one_call_which_can_be_rebuilt(host, wire):
    def of_system(ctx, llm):
        llm.settings |= {"temperature": 1, "top_p": 0.5}

    async def of_agent(ctx, llm):
        llm.settings["temperature"] -= 0.75
        llm.add(f"passage on {llm.input} from {ctx.deps}")

    server = host.serve(["ok", "ok"])
    agent = Agent(
        "chat",
        server.model(wire),
        instructions=lambda ctx: f"Serve {ctx.context}.",
        before_llm_input=[of_agent],
    )
    ref = host.open(agent, deps="index", before_llm_input=[of_system])
    ask(ref, "cats", context="Ada")
    ask(ref, "dogs", context="Bo")
    second = server.requests[1]
    assert (second.json["temperature"], second.json["top_p"]) == (0.25, 0.5)
    assert b"Serve Bo." in second.body
    assert second.body.index(b'"ok"') < second.body.index(b"passage on dogs from index")
    assert b"passage on cats" not in second.body
    assert [text for _, text in said(ref)] == ["cats", "ok", "dogs", "ok"]
    ref = host.open(Agent("chat", server.model(wire)))
    assert [each.request for each in ref.model_calls().get(WAIT)] == [each.body for each in server.requests]
    host.goes_on()


def test_added_candidates_compete_by_priority(host):
    def hook(ctx, llm):
        for priority in (1, 3, 2):
            llm.add(f"P{priority}".ljust(1200, "."), priority=priority)
        llm.add("P0", required=True)

    model = FunctionModel(lambda request: "ok")
    ref = host.open(Agent("chat", model, context_window=2000, before_llm_input=[hook]))
    ref.create(turns(50)).get(WAIT)
    shown = set()
    for _ in range(12):
        ask(ref, "now".ljust(200, "."))
        shown.add(" ".join(text[:2] for text in plainly(model) if text[0] == "P"))
    assert shown == {"P3 P2 P0", "P1 P3 P2 P0"}  # the lowest only while there is room to spare


@pytest.mark.parametrize(
    ("parts", "error", "cause"),
    [
        ({"before_llm_input": [lambda ctx, llm: 1 / 0]}, CallbackError, "hook raised ZeroDivisionError"),
        ({"before_llm_input": [lambda ctx, llm: llm.settings.update(model="x")]}, DefinitionError, "'model'"),
        ({"instructions": lambda ctx: None}, CallbackError, "returned NoneType"),
    ],
)
def test_a_hook_that_fails_is_named_and_the_conversation_goes_on(host, parts, error, cause):
    server = host.serve([])
    with pytest.raises(error, match=cause):
        ask(host.open(Agent("chat", server.model(), **parts)), "hi")
    host.open(Agent("chat", server.model()))
    host.goes_on()
