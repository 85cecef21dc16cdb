"""What a policy is given, what it may return, and what the default chooses."""

import threading
from itertools import pairwise

import pytest
from feature_kit import WAIT, all_wires, ask, completed, exchange, said, seen, turns, until
from msgspec.structs import replace

from repertory import Agent
from repertory.context import Compaction, DefaultPolicy, Plan, Summarise
from repertory.errors import BudgetError, CallbackError, MalformedReplyError, PlanError
from repertory.testing import FunctionModel, ScriptedModel, call
from repertory.testing.strict_server import Stall


class Policy:
    def __init__(self, plan):
        self.plan = plan


def look():
    return "found"


def other():
    return "found"


def agreeable():
    return FunctionModel(lambda request: "ok")


def test_what_a_policy_is_given(host):
    given = []

    def plan(request):
        given.append((request, list(request.candidates), threading.current_thread().name))
        return Plan(request.shelves)

    model = ScriptedModel([call("look"), "ok"])
    ref = host.open(Agent("chat", model, tools=[look], context_window=900, context_policy=Policy(plan)))
    ref.create([*turns(1), *exchange("a", "b")], [("fact", {"source": "faq"})]).get(WAIT)
    ask(ref, "now", context={"tenant": 7})
    request, candidates, thread = given[1]
    assert [(c.category, c.role, c.sequence, c.required, len(c.messages)) for c in candidates] == [
        ("exchange", "assistant", 4, True, 2),
        ("message", "user", 3, True, 1),
        ("exchange", "assistant", 2, False, 3),
        ("message", "assistant", 1, False, 1),
        ("message", "user", 0, False, 1),
        ("knowledge", "user", 0, False, 1),
    ]
    assert (candidates[-1].metadata, candidates[-2].tokens) == ({"source": "faq"}, 54)
    assert ([each.name for each in request.tools], request.context) == (["look"], {"tenant": 7})
    assert request.room < request.budget
    assert (given[0][0].previous, request.previous) == (None, ref.model_calls().get(WAIT)[0].manifest)
    assert thread != "repertory"
    with pytest.raises(AttributeError):
        request.budget = 0


def edited(request, **changes):
    return Plan([*request.required, replace(request.conversation[1], **changes)])


BAD_PLANS = {
    "not offered": lambda r: edited(r, sequence=999),
    "edited": lambda r: edited(r, tokens=0),
    "split": lambda r: edited(r, messages=r.conversation[1].messages[:1]),
    "twice": lambda r: Plan([r.conversation[:2], r.conversation[1]]),
    "required": lambda r: Plan([r.conversation[1]]),
    "the budget is": lambda r: Plan([r.conversation]),
    "names tool 'drop'": lambda r: Plan(r.required, tools=["drop"]),
    "holds candidates": lambda r: Plan(["text"]),
    "returns a Plan": lambda r: r.required,
    "can be summarised": lambda r: Summarise(r.conversation.stop, "Sum up."),
}


def test_invalid_plans_are_refused_before_anything_is_sent(host):
    model, policy = agreeable(), Policy(lambda request: BAD_PLANS[request.context](request))
    host.open(Agent("chat", model, context_window=500, context_policy=policy))
    for number, cause in enumerate(BAD_PLANS):
        ref = host.system.ref(f"chat/{number}")
        ref.create([*turns(10), *exchange("a", "b")]).get(WAIT)
        with pytest.raises(PlanError, match=cause):
            ask(ref, "now", context=cause)
    with pytest.raises(CallbackError, match=r"policy.* KeyError"):
        ask(ref, "now", context="no such plan")
    assert model.requests == []


def test_a_policy_cannot_reach_what_was_cleared(host):
    policy = Policy(lambda request: Plan([*request.required, request.conversation.at(0)]))
    ref = host.open(Agent("chat", agreeable(), context_policy=policy))
    ref.create(turns(1)).get(WAIT)
    ref.clear_transcript()
    with pytest.raises(CallbackError, match="not among these candidates"):
        ask(ref, "now")


def test_a_tool_that_the_plan_left_out_is_not_offered_and_does_not_run(host):
    server = host.serve([call("other"), "ok"])
    policy = Policy(lambda request: Plan(request.shelves, tools=["look"]))
    ref = host.open(Agent("chat", server.model(), tools=[look, other], context_policy=policy))
    assert ask(ref, "now").usage.tool_calls == 0
    assert [each["function"]["name"] for each in server.requests[0].json["tools"]] == ["look"]
    assert "no tool 'other'" in said(ref)[2][1]


def test_a_recorded_manifest_is_sent_again_without_its_policy_or_hooks(host):
    runs, server = [], host.serve([Stall(), "ok"])
    policy = Policy(lambda request: runs.append("policy") or Plan(request.shelves))

    def hook(ctx, llm):
        runs.append("hook")
        llm.add("for this call")

    ref = host.open(Agent("chat", server.model(), context_policy=policy, before_llm_input=[hook]))
    execution = ref.tell("now").get(WAIT)
    until(lambda: server.requests)
    assert completed(host.restart(), execution).output == "ok"
    assert runs == ["hook", "policy"]
    assert server.requests[0].body == server.requests[1].body


def test_candidates_are_read_only_as_far_as_they_are_chosen(host):
    measured, model = [], agreeable()
    agent = Agent("chat", model, context_window=1000, estimate=lambda text: measured.append(text) or 50)
    host.open(agent).create(turns(2500, 10)).get(WAIT)
    ask(host.restart(), "now")
    assert 10 < len(seen(model)) < 20
    assert len(measured) < 600


def test_the_default_keeps_all_that_fits_with_knowledge_first(host):
    model = agreeable()
    ref = host.open(Agent("chat", model, context_window=1150))
    ref.create(turns(10)).get(WAIT)
    ref.add_knowledge("the fact")
    ask(ref, "now")
    assert seen(model) == ["Background knowledge:\nthe fact", *[m["content"] for m in turns(10)], "now"]


@pytest.mark.parametrize(
    ("facts", "fact_size", "history", "knowledge_share", "history_share"),
    [
        (400, 180, 200, (0.38, 0.40), (0.42, 0.60)),
        (400, 180, 5, (0.68, 0.95), (0.05, 0.06)),
        (5, 180, 200, (0.02, 0.03), (0.70, 0.98)),
        (1, 14_000, 200, (0.35, 0.36), (0.45, 0.65)),
    ],
)
def test_the_defaults_shares(host, facts, fact_size, history, knowledge_share, history_share):
    model = agreeable()
    ref = host.open(Agent("chat", model, context_window=10_000))
    ref.create(turns(history), [f"{n}".ljust(fact_size, ".") for n in range(facts)]).get(WAIT)
    ask(ref, "now")
    known = [text for text in seen(model) if text.startswith("Background")]
    recent = seen(model)[len(known) : -1]
    assert recent == [each["content"] for each in turns(history)][-len(recent) :]
    assert recent[0].startswith("u")
    for texts, (low, high) in ((known, knowledge_share), (recent, history_share)):
        assert low <= sum(len(text) / 4 + 4 for text in texts) / 10_000 <= high


@pytest.mark.parametrize("retrieving", [False, True])
def test_the_prefix_stays_the_same_over_many_turns_and_a_restart(host, retrieving):
    hooks = [lambda ctx, llm: llm.add(f"about {llm.input}")] if retrieving else []
    model, requests = agreeable(), []
    ref = host.open(Agent("chat", model, context_window=4000, before_llm_input=hooks))
    ref.create(turns(100), ["the fact"]).get(WAIT)
    for turn in range(60):
        ref = host.restart() if turn == 30 else ref
        ask(ref, f"{turn}".ljust(200, "."))
        requests.append([text for text in seen(model) if "about" not in text])
        assert any("about" in text for text in seen(model)) == retrieving
    assert 1 <= sum(later[: len(earlier)] != earlier for earlier, later in pairwise(requests)) <= 5


def test_knowledge_that_was_dropped_returns_when_a_clear_makes_room(host):
    model = agreeable()
    ref = host.open(Agent("chat", model, context_window=2000))
    ref.create(turns(50), ["." * 200] * 25).get(WAIT)
    ask(ref, "now")
    assert sum("Background" in text for text in seen(model)) < 25
    ref.clear_transcript()
    ask(ref, "again")
    assert len(seen(model)) == 26


def test_a_long_last_reply_stays_in_view(host):
    model, essay = agreeable(), {"role": "assistant", "content": "essay " * 700}
    ref = host.open(Agent("chat", model, context_window=2000))
    ref.create([*turns(50)[:-1], essay]).get(WAIT)
    ask(ref, "Shorten that")
    assert seen(model)[-2] == essay["content"]


@all_wires
def test_parallel_calls_under_every_budget(host, wire):
    server = host.serve(lambda request: "ok" if b"found" in request.body else [call("look"), call("look")])
    history = [each for _ in range(4) for each in (*turns(1, 60), *exchange("a" * 90, "b", "c" * 30))]
    outcomes = []
    for window in (1, 40, 70, 100, 150, 220, 300, 450, 700, 5000):
        host.open(Agent("chat", server.model(wire), tools=[look], context_window=window))
        ref = host.system.ref(f"chat/{window}")
        ref.create(history).get(WAIT)
        try:
            outcomes.append(ask(ref, "now").output)
        except BudgetError:
            outcomes.append("too small")
    assert outcomes == sorted(outcomes, reverse=True)
    assert (outcomes[0], outcomes[4]) == ("too small", "ok")
    host.goes_on()


@all_wires
@pytest.mark.parametrize("size", [7_000, 100_000])
def test_a_huge_result_does_not_hide_what_came_before(host, wire, size):
    server = host.serve(["ok"])
    ref = host.open(Agent("chat", server.model(wire), context_window=2000))
    ref.create([*turns(5), *exchange("#" * size), *turns(1, 10)]).get(WAIT)
    ask(ref, "now")
    assert b"u0 " + b"." * 100 in server.requests[0].body
    assert b"###" not in server.requests[0].body
    host.goes_on()


@pytest.mark.slow
def test_storage_follows_the_turns_and_the_prompt_is_stored_once(host):
    prompt, sizes = "PROMPT " + "rule " * 10_000, []
    ref = host.open(Agent("chat", FunctionModel(lambda request: "Yes."), instructions=prompt))
    for turn in range(400):
        ask(ref, f"{turn}".ljust(1000, "."))
        if turn in (199, 399):
            disk = host.disk()
            sizes.append(len(disk.replace(b"\0", b"")))
            ref = host.restart()
    assert 1.7 < sizes[1] / sizes[0] < 2.2
    assert disk.count(b"PROMPT ") == 1
    host.goes_on()


# Compaction


def summarising(request):
    if b"Summarise the conversation" in request.body:
        return f"SUMMARY-{request.body.count(b'SUMMARY-')}"
    return "ok"


@all_wires
def test_compaction_is_made_once_and_keeps_its_sources(host, wire):
    server = host.serve(summarising)
    ref = host.open(Agent("chat", server.model(wire), context_window=2000, context_policy=Compaction()))
    history = [*turns(5), *exchange("a", "b"), *turns(15)]
    ref.create(history).get(WAIT)
    assert ask(ref, "now").usage.model_calls == 2
    ref = host.restart()
    assert ask(ref, "again").usage.model_calls == 1
    assert b"SUMMARY-0" in server.requests[-1].body
    assert b"u0 " not in server.requests[-1].body
    [made] = [entry.fact for entry in ref.journal().get(WAIT) if entry.type == "summarised"]
    assert [(span.shelf, span.start, span.stop) for span in made.item.sources] == [
        ("conversation", 0, made.until)
    ]
    assert ref.export().get(WAIT)[: len(history)] == history
    host.goes_on()


def test_a_history_of_many_windows_is_summarised_in_steps(host):
    model = FunctionModel(summarising)
    ref = host.open(Agent("chat", model, context_window=1000, context_policy=Compaction()))
    ref.create(turns(50)).get(WAIT)
    ask(ref, "now")
    bodies = [request.body for request in model.requests]
    assert len(bodies) > 5
    assert all(any(f"u{turn} ".encode() in body for body in bodies) for turn in range(50))
    assert all(body.count(b"SUMMARY-") == 1 for body in bodies[1:])
    assert all(each.manifest.tokens <= each.manifest.budget for each in ref.model_calls().get(WAIT))
    ref.clear_transcript()
    ask(ref, "afresh")
    assert seen(model) == ["afresh"]


def test_an_empty_summary_never_stands_in_for_history(host):
    model = ScriptedModel(["", " ", "", "The gist.", "ok"])
    ref = host.open(Agent("chat", model, context_window=1000, context_policy=Compaction()))
    ref.create(turns(10)).get(WAIT)
    with pytest.raises(MalformedReplyError, match="no summary"):
        ask(ref, "now")
    assert ask(ref, "again").output == "ok"
    assert "The gist." in seen(model)[0]


def test_nothing_is_summarised_for_a_call_that_cannot_fit(host):
    ref = host.open(Agent("chat", ScriptedModel([]), context_window=40, context_policy=Compaction()))
    ref.create(turns(10)).get(WAIT)
    with pytest.raises(BudgetError):
        ask(ref, "word " * 100)


def test_a_policy_can_build_on_the_default(host):
    class Short(DefaultPolicy):
        def plan(self, request):
            return Plan([request.conversation[:3]]) if request.context else super().plan(request)

    model = agreeable()
    ref = host.open(Agent("chat", model, context_policy=Short()))
    ref.create(turns(3, 3)).get(WAIT)
    ask(ref, "now", context=True)
    assert seen(model) == ["u2 ", "a2 ", "now"]
    ask(ref, "again")
    assert len(seen(model)) == 9
