import itertools
import random
from dataclasses import dataclass

import pytest
from together_kit import WAIT, Stuck, agent, body, children_of, paying, texts, transfer

from repertory import (
    ActorSystem,
    Agent,
    File,
    Filters,
    Handoff,
    HandoffPolicy,
    HandoffRunner,
    Persistence,
    errors,
    tool,
)
from repertory.context import Compaction
from repertory.events import AssistantMessage, HandedOff, TextDelta
from repertory.runtime.stores import MemoryStore
from repertory.testing import ScriptedModel, call
from repertory.testing.strict_server import StrictServer, reasoning

NOTE = "[triage handed the conversation to billing] Take over."


def scripted(name, *replies, **options):
    replies = iter(replies)
    return agent(name, lambda messages: next(replies), **options)


def desk(*agents, policy=None, **options):
    """Every agent can hand off to every other."""
    edges = [Handoff(a, b, policy=policy) for a, b in itertools.permutations(agents, 2)]
    return HandoffRunner("desk", agents[0], edges, **options)


def lookup(key: str) -> str:
    return f"value of {key}"


def said(ref):
    return [(message.role, message.text) for message in ref.transcript().get()]


def test_the_target_answers_and_stays_active_over_turns_and_restarts(tmp_path):
    triage, billing = (
        scripted("triage", "hello", transfer("billing")),
        scripted("billing", "refunded", "soon"),
    )
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        assert system.ref("desk/a").ask("hi").get().agent == "triage"
        result = system.ref("desk/a").ask("refund 7").get()
    assert (result.agent, result.output) == ("billing", "refunded")
    assert (result.usage.model_calls, result.usage.tool_calls) == (2, 0)
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        ref = system.ref("desk/a")
        assert ref.ask("when?").get().agent == "billing"
        assert texts(billing) == ["hi", "hello", "refund 7", NOTE, "refunded", "when?"]
        assert [text for _, text in said(ref)] == ["hi", "hello", "refund 7", "refunded", "when?", "soon"]
        own = system.ref(children_of(ref)[1])
        assert [text for _, text in said(own)] == [NOTE, "refunded", "when?", "soon"]
        assert all(each.exact for each in own.model_calls().get())
    with ActorSystem(tmp_path, []) as system:
        later = system.ref("desk/a").result(result.execution_id).get()
        assert (later.agent, later.output) == ("billing", "refunded")
    with Persistence(tmp_path) as stored:
        assert stored.export("desk/a")[-1] == {"role": "assistant", "content": "soon"}


def test_the_output_has_the_type_of_the_agent_that_answered(tmp_path):
    @dataclass
    class Refund:
        cents: int

    billing = scripted("billing", '{"cents": 5}', output_type=Refund)
    with ActorSystem(tmp_path, [desk(scripted("triage", transfer("billing")), billing)]) as system:
        assert system.ref("desk/a").ask("refund").get().output == Refund(5)


def test_an_agent_asked_at_its_own_address_has_no_transfer_tools(tmp_path):
    triage = scripted("triage", transfer("billing"), "alone")
    with ActorSystem(tmp_path, [desk(triage, scripted("billing"))]) as system:
        assert system.ref("triage/a").ask("hi").get().output == "alone"
    assert "tools" not in body(triage)


@pytest.mark.parametrize(
    ("policy", "include", "expected"),
    [
        ({}, {}, "history exchange request"),
        ({}, {"include_knowledge": True}, "knowledge history exchange request"),
        ({}, {"include_history": False, "include_knowledge": None}, "exchange request"),
        ({}, {"include_tool_exchanges": False}, "history request"),
        ({"knowledge": "required", "history": "forbidden"}, {}, "knowledge exchange request"),
        ({"request": "forbidden", "tool_exchanges": "opt_in"}, {}, "history"),
    ],
)
def test_the_policy_and_the_model_choose_what_crosses(tmp_path, policy, include, expected):
    replies = [call("lookup", key="=exchange"), "ok", transfer("billing", **include)]
    triage, billing = scripted("triage", *replies, tools=[lookup]), scripted("billing", "done")
    with ActorSystem(tmp_path, [desk(triage, billing, policy=HandoffPolicy(**policy))]) as system:
        ref = system.ref("desk/a")
        ref.add_knowledge("=knowledge")
        ref.tell("=history")
        ref.ask("=request").get()
        journal = system.ref(children_of(ref)[0]).journal().get()
    assert [text.partition("=")[2] for text in texts(billing) if "=" in text] == expected.split()
    sent = repr([entry.fact for entry in journal if entry.type == "sent"])
    assert {word for word in ("knowledge", "history", "exchange", "request") if f"={word}" in sent} == set(
        expected.split()
    )


def test_the_tool_offers_only_what_the_model_may_choose(tmp_path):
    triage = scripted("triage", "hi")
    edge = Handoff(
        triage, scripted("billing", description="Refunds."), policy=HandoffPolicy(history="forbidden")
    )
    with ActorSystem(tmp_path, [HandoffRunner("desk", triage, [edge])]) as system:
        system.ref("desk/a").ask("hi").get()
    [offered] = [each["function"] for each in body(triage)["tools"]]
    assert offered["name"] == "transfer_to_billing" and offered["description"].endswith("Refunds.")
    assert set(offered["parameters"]["properties"]) == {
        "responsibility",
        "include_tool_exchanges",
        "include_knowledge",
    }


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        ([transfer("billing"), call("note")], "must be the only call"),
        ([transfer("billing"), transfer("billing")], "must be the only call"),
        ([transfer("billing"), call("invented")], "must be the only call"),
        (call("transfer_to_billing"), "responsibility must be"),
        (call("transfer_to_billing", '{"responsibility":'), "not valid JSON"),
        (transfer("billing", include_history="yes"), "true or false"),
        (transfer("billing", include_request=False), "no parameter 'include_request'"),
        (transfer("nobody"), "There is no tool"),
    ],
)
def test_a_bad_transfer_goes_back_to_the_model_and_nothing_runs(tmp_path, reply, complaint):
    ran = []
    triage = scripted("triage", reply, transfer("billing"), tools=[tool(lambda: ran.append(1), name="note")])
    with ActorSystem(tmp_path, [desk(triage, scripted("billing", "done"))]) as system:
        assert system.ref("desk/a").ask("hi").get().output == "done"
    assert complaint in texts(triage)[2] and not ran


def test_only_what_the_source_last_saw_can_cross_and_the_target_chooses_from_it(tmp_path):
    def triage_says(messages):
        return transfer("billing") if messages[-1].text.startswith("go") else "ok"

    triage, billing = (
        agent("triage", triage_says, context_window=1500),
        scripted("billing", transfer("small")),
    )
    small = scripted("small", "done", context_window=400)
    relay = Handoff(billing, small)
    with ActorSystem(tmp_path, [HandoffRunner("desk", triage, [Handoff(triage, billing), relay])]) as system:
        ref = system.ref("desk/a")
        for number in range(30):
            ref.tell(f"{number} " + "word " * 60)
        assert ref.ask("go on").get().agent == "small"
    assert texts(billing)[:-1] == texts(triage) and not texts(triage)[0].startswith("0 ")
    assert len(texts(small)) < len(texts(billing)) and "go on" in texts(small)


@pytest.mark.parametrize(("rule", "crosses"), [("opt_out", True), ("forbidden", False)])
def test_a_summary_stays_behind_when_tool_exchanges_are_forbidden(tmp_path, rule, crosses):
    def triage_says(messages):
        last = messages[-1].text
        return "SUMMED UP" if last.startswith("Summarise") else transfer("billing") if last == "go" else "ok"

    triage = agent("triage", triage_says, context_window=1200, context_policy=Compaction())
    billing = scripted("billing", "done")
    with ActorSystem(tmp_path, [desk(triage, billing, policy=HandoffPolicy(tool_exchanges=rule))]) as system:
        for _ in range(20):
            system.ref("desk/a").tell("word " * 60)
        system.ref("desk/a").ask("go").get()
    assert "SUMMED UP" in texts(triage)[0] and ("SUMMED UP" in texts(billing)[0]) == crosses


def test_provenance_and_files_survive_several_hops(tmp_path):
    a, b, c = scripted("a", transfer("b")), scripted("b", transfer("c")), scripted("c", "done")
    picture = File(b"\x89PNG", "image/png")
    with ActorSystem(tmp_path, [desk(a, b, c)]) as system:
        ref = system.ref("desk/a")
        ref.ask(["look", picture]).get()
        at_a, at_b, at_c = children_of(ref)
        carried = [e.fact.item for e in system.ref(at_c).journal().get() if e.type == "shelved"]
    assert [(i.origin, i.category, i.sources[0].start) for i in carried] == [
        (at_a, "request", 0),
        (at_b, "message", 0),
    ]
    assert c.model.requests[0].messages[0].parts[1] == picture


def test_the_request_still_crosses_after_control_came_back_to_its_holder(tmp_path):
    a = scripted("a", "hello", transfer("b"), transfer("c"))
    b, c = scripted("b", transfer("a")), scripted("c", "done")
    with ActorSystem(tmp_path, [desk(a, b, c, policy=HandoffPolicy(history="forbidden"))]) as system:
        system.ref("desk/a").tell("hi")
        system.ref("desk/a").ask("the request").get()
    assert texts(a).count("the request") == 1
    assert texts(c)[0] == "the request" and "hi" not in texts(c)


def test_an_earlier_request_is_history_at_the_next_hop(tmp_path):
    a, b, c = scripted("a", transfer("b")), scripted("b", "ok", transfer("c")), scripted("c", "done")
    edges = [Handoff(a, b), Handoff(b, c, policy=HandoffPolicy(history="forbidden"))]
    with ActorSystem(tmp_path, [HandoffRunner("desk", a, edges)]) as system:
        system.ref("desk/a").tell("first")
        system.ref("desk/a").ask("second").get()
    assert texts(c)[:-1] == ["second"]


@pytest.mark.parametrize("name", ["triage", "billing", "other"])
def test_a_history_forked_into_a_runner_belongs_to_its_main_agent(tmp_path, name):
    def answer(messages):
        return call("lookup", key="k") if len(messages) == 1 else "ok" if len(messages) == 3 else next(moves)

    moves = iter([transfer("billing"), transfer("triage"), "back"])
    triage, billing, other = (agent(each, answer, tools=[lookup]) for each in ("triage", "billing", "other"))
    with ActorSystem(tmp_path, [desk(triage, billing), other]) as system:
        system.ref(f"{name}/old").ask("hi").get()
        assert system.ref(f"{name}/old").fork("desk/a").get().ask("go").get().output == "back"
    assert texts(billing).count("value of k") == texts(triage).count("value of k") == 1


def test_a_redacted_argument_stays_hidden_in_listings_after_it_has_crossed(tmp_path):
    checked = tool(lambda pin: "ok", name="check", redact=["pin"])
    triage = scripted("triage", call("check", pin="S3CRET"), transfer("billing"), tools=[checked])
    billing = scripted("billing", "done")
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        system.ref("desk/a").ask("hi").get()
        addresses = ["desk/a", *children_of(system.ref("desk/a"))]
    assert b"S3CRET" in billing.model.requests[0].body
    with Persistence(tmp_path) as stored:
        for address in addresses:
            [execution] = stored.executions(address)
            timeline = stored.timeline(address, execution.outcome.execution_id)
            shown = repr([execution, timeline, stored.address(address), stored.children(address)])
            assert "[redacted]" in shown and "S3CRET" not in shown


def test_purging_a_runner_erases_its_agents_too(tmp_path):
    triage = scripted("triage", transfer("billing"), "new")
    with ActorSystem(tmp_path, [desk(triage, scripted("billing", "done"))]) as system:
        ref = system.ref("desk/a")
        ref.ask("refund").get()
        agents = children_of(ref)
        assert ref.purge().get() and [system.ref(each).journal().get() for each in agents] == [[], []]
        assert ref.ask("hi").get().agent == "triage" and texts(triage) == ["hi"]


class RemoteStore(MemoryStore):
    """One that may not be read from the event loop."""

    local = False


@pytest.mark.parametrize(("seed", "remote"), [(0, False), (1, False), (2, True)])
def test_whoever_is_active_sees_everything_once_and_in_order(tmp_path, seed, remote):
    chance, clock, spoken = random.Random(seed), itertools.count(), []

    def stamp():
        spoken.append(f"#{next(clock)}")
        return spoken[-1]

    def member(name):
        def answer(messages):
            assert ["#" + m.text.partition("#")[2] for m in messages if "#" in m.text] == spoken
            other = chance.choice([each for each in "abc" if each != name])
            move = chance.choice(["answer", "tool", "transfer"])
            return (
                stamp() if move == "answer" else call("tick") if move == "tool" else transfer(other, stamp())
            )

        return agent(name, answer, tools=[tool(stamp, name="tick")], max_model_calls=50)

    runner, store = desk(*map(member, "abc")), RemoteStore() if remote else tmp_path
    for _ in range(3):
        with ActorSystem(store, [runner]) as system:
            for _ in range(5):
                assert system.ref("desk/a").ask(stamp()).get().output == spoken[-1]


def test_a_transfer_reads_a_remote_store_off_the_loop_after_a_restart():
    stuck, store = Stuck(), RemoteStore()
    with ActorSystem(store, [desk(agent("triage", stuck.wait), scripted("billing"))], grace=0) as system:
        turn = system.ref("desk/a").tell("refund 7").get()
        assert stuck.entered.wait(WAIT)
    billing = scripted("billing", "done")
    with ActorSystem(store, [desk(scripted("triage", transfer("billing")), billing)]) as system:
        assert system.ref("desk/a").result(turn).get(WAIT).output == "done"
    assert texts(billing) == ["refund 7", NOTE]


@pytest.mark.parametrize(
    ("first", "second"), [("messages", "responses"), ("responses", "chat"), ("chat", "messages")]
)
def test_another_provider_gets_no_opaque_blocks_and_the_first_gets_its_own_back(tmp_path, first, second):
    def thinking(reply):
        return [reasoning("private thought"), reply]

    ours = map(thinking, [call("lookup", key="k"), "hello", transfer("billing"), "back", "bye"])
    theirs = [[reasoning("other thought"), each] for each in (call("lookup", key="j"), transfer("triage"))]
    with StrictServer(ours) as one, StrictServer(theirs) as two:
        triage = Agent("triage", model=one.model(first), tools=[lookup])
        runner = desk(triage, Agent("billing", model=two.model(second), tools=[lookup]))
        for message, answer in [("hi", "hello"), ("refund", "back"), ("thanks", "bye")]:
            with ActorSystem(tmp_path, [runner]) as system:
                assert system.ref("desk/a").ask(message).get().output == answer
    assert one.faults == two.faults == []
    assert b"value of k" in two.requests[0].body and b"private thought" not in two.requests[-1].body
    last = one.requests[-1].body
    assert last.count(b"value of k") == last.count(b"value of j") == 1
    assert b"private thought" in last and b"other thought" not in last


def test_hops_are_bounded_and_a_retry_takes_the_next_one(tmp_path):
    hops = itertools.count(1)
    a = agent("a", lambda messages: transfer("b") if next(hops) <= 21 else "done")
    b = agent("b", lambda messages: transfer("a") if next(hops) <= 21 else "done")
    with ActorSystem(tmp_path, [desk(a, b)]) as system:
        ref = system.ref("desk/a")
        with pytest.raises(errors.ExecutionLimitError, match="max_hops=20") as caught:
            ref.ask("hi").get()
        assert sum(entry.type == "handed_over" for entry in ref.journal().get()) == 20
        result = ref.retry(caught.value.execution_id).get()
    assert (result.agent, result.output, result.usage.model_calls) == ("b", "done", 22)


def test_a_failure_keeps_the_target_active_and_a_retry_repeats_nothing(tmp_path):
    ran = []
    triage, note = scripted("triage", transfer("billing")), tool(lambda: ran.append(1), name="note")
    billing = scripted("billing", call("note"), errors.AuthError("no key"), "done", tools=[note])
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system, pytest.raises(errors.AuthError) as caught:
        system.ref("desk/a").ask("refund").get()
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        result = system.ref("desk/a").retry(caught.value.execution_id).get()
        assert said(system.ref("desk/a")) == [("user", "refund"), ("assistant", "done")]
    assert (result.agent, result.usage.model_calls, result.usage.tool_calls) == ("billing", 3, 1)
    assert texts(billing) == texts(billing, -2) and ran == [1]


def test_cancelling_reaches_the_target_which_stays_active(tmp_path):
    stuck = Stuck()
    billing = agent("billing", lambda messages: "yes" if messages[-1].text == "there?" else stuck.wait())
    with ActorSystem(tmp_path, [desk(scripted("triage", transfer("billing")), billing)]) as system:
        ref = system.ref("desk/a")
        turn = ref.ask("refund")
        assert stuck.entered.wait(WAIT) and ref.cancel().get() and stuck.cancelled.wait(WAIT)
        with pytest.raises(errors.CancelledError):
            turn.get()
        assert ref.ask("there?").get().agent == "billing"
    assert texts(billing) == ["refund", NOTE, "there?"]


@pytest.mark.parametrize("remedy", ["rollback", "cancel"])
def test_a_missing_edge_blocks_with_a_reason(tmp_path, remedy):
    gated = tool(lambda: "ok", name="check", requires_approval=True)
    triage = scripted("triage", call("check"), transfer("billing"), "myself", tools=[gated])
    billing = scripted("billing", "done")
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        waiting = system.ref("desk/a").ask("refund").get()
    with ActorSystem(tmp_path, [HandoffRunner("desk", triage)]) as system:
        ref = system.ref("desk/a")
        blocked = ref.approve(waiting.pending[0].call_id).get()
        assert (blocked.status, blocked.reason) == ("blocked", "desk has no handoff from triage to billing")
        if remedy == "cancel":
            ref.cancel()
            assert ref.ask("well?").get().output == "myself"
            return
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        assert system.ref("desk/a").result(waiting.execution_id).get().output == "done"


def test_a_policy_tightened_during_a_turn_is_obeyed(tmp_path):
    gated = tool(lambda: "secret", name="check", requires_approval=True)
    triage = scripted("triage", call("check"), transfer("billing"), tools=[gated])
    billing = scripted("billing", "done")
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        waiting = system.ref("desk/a").ask("refund").get()
    with ActorSystem(
        tmp_path, [desk(triage, billing, policy=HandoffPolicy(tool_exchanges="forbidden"))]
    ) as system:
        system.ref("desk/a").approve(waiting.pending[0].call_id).get()
    assert texts(billing) == ["refund", NOTE]


def test_a_deploy_never_changes_the_active_agent(tmp_path):
    triage, billing = (
        scripted("triage", transfer("billing"), "afresh"),
        scripted("billing", "done", "still me"),
    )
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        system.ref("desk/a").ask("refund").get()
        system.ref("desk/b").create(history=[{"role": "user", "content": "old"}]).get()
    with ActorSystem(tmp_path, [HandoffRunner("desk", triage)]) as system:
        ref = system.ref("desk/a")
        blocked = ref.ask("and?").get()
        assert blocked.status == "blocked" and "billing is active" in blocked.reason
        ref.cancel()
        ref.reset_context()
        assert ref.ask("hello").get().output == "afresh" and texts(triage) == ["hello"]


def test_knowledge_and_history_go_to_the_active_agent_and_clears_to_all(tmp_path):
    triage = scripted("triage", transfer("billing"), "back", "new")
    billing = scripted("billing", "done", "noted", transfer("triage"))
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        ref = system.ref("desk/a")
        ref.create(history=[{"role": "user", "content": "old"}], knowledge=["for triage"]).get()
        with pytest.raises(errors.RefusedError, match="already exists"):
            ref.create().get()
        assert said(ref) == [("user", "old")]
        ref.ask("refund").get()
        assert texts(billing) == ["old", "refund", NOTE] and "for triage" in texts(triage)[0]
        ref.add_knowledge("for billing")
        ref.clear_transcript().get()
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        ref = system.ref("desk/a")
        ref.ask("again").get()
        assert texts(billing) == ["Background knowledge:\nfor billing", "again"]
        assert said(ref) == [("user", "again"), ("assistant", "noted")]
        ref.clear_knowledge()
        ref.ask("back").get()
        assert texts(triage)[:-1] == ["again", "noted", "back"]


def test_what_was_sent_with_an_input_that_expired_is_not_lost(tmp_path):
    triage = scripted("triage", "hello")
    runner = HandoffRunner("desk", triage)
    with ActorSystem(tmp_path, [runner]) as system:
        ref = system.ref("desk/a")
        ref.add_knowledge("a fact")
        with pytest.raises(errors.DeadlineError):
            ref.ask("too late", deadline=1e-5).get()
        ref.ask("hi").get()
    assert texts(triage)[0] == "Background knowledge:\na fact"


def test_input_filters_run_once_and_before_anything_is_stored(tmp_path):
    seen = []

    def hiding(word):
        def hide(text):
            seen.append(word)
            return text.replace(word, "*")

        return Filters(input=[hide])

    triage = scripted("triage", transfer("billing"), filters=hiding("ALPHA"))
    billing = scripted("billing", "done", filters=hiding("BRAVO"))
    with ActorSystem(tmp_path, [desk(triage, billing)], filters=hiding("CHARLIE")) as system:
        system.ref("desk/a").ask("ALPHA BRAVO CHARLIE").get()
    assert seen == ["CHARLIE", "ALPHA", "BRAVO"] and texts(billing)[0] == "* * *"
    stored = b"".join(file.read_bytes() for file in tmp_path.iterdir() if file.stat().st_size < 2**28)
    assert b"* * *" in stored and b"BRAVO" not in stored


def test_the_stream_shows_the_hop_between_the_agents_words(tmp_path):
    triage, billing = (
        scripted("triage", ["One moment.", transfer("billing")]),
        scripted("billing", "All done"),
    )
    with ActorSystem(tmp_path, [desk(triage, billing)]) as system:
        events = list(system.ref("desk/a").stream("refund"))
    shown = [e.text if isinstance(e, AssistantMessage) else (e.source, e.target, e.responsibility)
             for e in events if isinstance(e, AssistantMessage | HandedOff)]  # fmt: skip
    assert shown == ["One moment.", ("triage", "billing", "Take over."), "All done"]
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "One moment.All done"
    assert events[-1].result.agent == "billing"


def test_a_suspended_turn_names_its_agent_and_holds_back_the_next(tmp_path):
    with ActorSystem(
        tmp_path, [desk(scripted("triage", transfer("billing")), paying("billing", []))]
    ) as system:
        ref = system.ref("desk/a")
        waiting = ref.ask("refund").get()
        assert (waiting.status, waiting.agent, waiting.usage.model_calls) == ("suspended", "billing", 2)
        assert ref.ask("hello?").get().status == "queued"


A, B = Agent("a", model=ScriptedModel([])), Agent("b", model=ScriptedModel([]))


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: HandoffRunner("r", A, [Handoff(A, B), Handoff(A, B, "again")]), "two handoffs from a to b"),
        (lambda: Handoff(A, A), "to itself"),
        (lambda: Handoff("a", B), "from one Agent"),
        (lambda: Handoff(A, B, policy={"history": "forbidden"}), "HandoffPolicy"),
        (lambda: HandoffPolicy(history="maybe"), "history is one of"),
        (lambda: HandoffRunner("r", A, [(A, B)]), "list of Handoff"),
        (lambda: HandoffRunner("r", A, max_hops=21), "1 to 20"),
        (lambda: Handoff(A, Agent("x" * 60, model=A.model)), "1 to 64"),
        (lambda: Handoff(Agent("c", A.model, tools=[tool(lookup, name="transfer_to_b")]), B), "already has"),
        (
            lambda: ActorSystem("unused", [HandoffRunner("r", A, [Handoff(Agent("a", A.model), B)])]),
            "two diff",
        ),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(define, complaint):
    with pytest.raises(errors.DefinitionError, match=complaint):
        define()
