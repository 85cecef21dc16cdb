import asyncio
import threading
from dataclasses import dataclass

import pytest
from together_kit import WAIT, agent, body, children_of, paying, texts

from repertory import ActorSystem, Agent, Filters, Limits, errors
from repertory.testing import call
from repertory.testing.strict_server import StrictServer


def boss(*helpers, asking=("job",), name="boss", **options):
    """Gives each input to its first helper, and answers with their results."""

    def answer(messages):
        if messages[-1].role == "user":
            return [call(helpers[0].name, input=each) for each in asking]
        return " & ".join(message.text for message in messages[-len(asking) :])

    return agent(name, answer, tools=helpers, **options)


def test_each_call_gets_a_fresh_child_that_sees_only_its_request(tmp_path):
    helper = agent("helper", lambda messages: f"did {messages[-1].text}", description="Does jobs.")
    lead = boss(helper.as_tool())
    with ActorSystem(tmp_path, [lead]) as system:
        ref = system.ref("boss/a")
        assert [ref.ask(text).get().output for text in ("one", "two")] == ["did job"] * 2
        first, _ = children_of(ref)
        with pytest.raises(errors.InputError, match="child's address"):
            system.ref(first).ask("psst")
    assert texts(helper) == ["job"]
    assert body(lead)["tools"][0]["function"]["description"] == "Does jobs."


def test_calls_run_side_by_side_on_no_threads_and_enter_in_call_order(tmp_path):
    jobs, arrived, threads = [str(n) for n in range(40)], asyncio.Barrier(40), []

    async def work(messages):
        await arrived.wait()
        threads.extend(each for each in threading.enumerate() if each.name == "repertory-call")
        return messages[-1].text

    before = set(threading.enumerate())
    lead = boss(agent("helper", work).as_tool(), asking=jobs)
    with ActorSystem(tmp_path, [lead], limits=Limits(max_threads=1)) as system:
        assert system.ref("boss/a").ask("go").get(WAIT).output == " & ".join(jobs)
    assert set(threads) <= before


@pytest.mark.parametrize("share", [True, False])
def test_knowledge_is_shared_only_on_request_and_only_what_is_not_cleared(tmp_path, share):
    helper = agent("helper", lambda messages: "ok")
    with ActorSystem(tmp_path, [boss(helper.as_tool(share_knowledge=share))]) as system:
        ref = system.ref("boss/a")
        ref.add_knowledge("old")
        ref.clear_knowledge()
        ref.add_knowledge("new")
        ref.ask("go").get()
    assert texts(helper) == ["Background knowledge:\nnew"] * share + ["job"]


def test_a_typed_answer_is_json_and_a_failure_is_an_error_that_the_model_reads(tmp_path):
    @dataclass
    class Price:
        cents: int

    def answer(messages):
        return '{"cents": 5}' if messages[-1].text == "good" else errors.AuthError("no key")

    lead = boss(agent("helper", answer, output_type=Price).as_tool(), asking=["good", "bad"])
    with ActorSystem(tmp_path, [lead]) as system:
        assert system.ref("boss/a").ask("go").get().output == '{"cents":5} & Error: helper failed: no key'


def test_a_delegation_can_need_approval_and_its_answer_is_filtered(tmp_path):
    helper = agent("helper", lambda messages: "the secret")
    hiding = Filters(tool_result=[lambda text: text.replace("secret", "*")])
    lead = boss(helper.as_tool(requires_approval=True, name="consult"), filters=hiding)
    with ActorSystem(tmp_path, [lead]) as system:
        ref = system.ref("boss/a")
        [pending] = ref.ask("go").get().pending
        assert (pending.tool, pending.arguments, helper.model.requests) == ("consult", {"input": "job"}, [])
        assert ref.approve(pending.call_id, arguments={"input": "other"}).get().output.endswith("\nthe *")
    assert texts(helper) == ["other"]


def test_the_approvals_of_several_children_are_answered_one_by_one(tmp_path):
    paid = []
    lead = boss(paying("payer", paid).as_tool(), asking=["a", "b", "c"])
    with ActorSystem(tmp_path, [lead]) as system:
        ref = system.ref("boss/x")
        calls = {each.arguments["what"]: each.call_id for each in ref.ask("go").get().pending}
        assert len(ref.approve(calls["c"]).get().pending) == 2
        assert [each.call_id for each in ref.reject(calls["a"], "no").get().pending] == [calls["b"]]
    with ActorSystem(tmp_path, [lead]) as system:
        ref = system.ref("boss/x")
        with pytest.raises(errors.RefusedError, match="already decided"):
            ref.approve(calls["a"]).get()
        output = ref.approve(calls["b"]).get().output
    assert paid == ["c", "b"] and output.endswith("no & paid b & paid c")


def test_depth_is_bounded(tmp_path):
    innermost = lead = agent("level0", lambda messages: "bottom")
    for level in range(1, 19):
        lead = boss(lead.as_tool(), name=f"level{level}")
    with ActorSystem(tmp_path, [lead]) as system:
        assert "nested more than 16 deep" in system.ref("level18/a").ask("go").get().output
        assert innermost.model.requests == []
        assert system.ref("level16/a").ask("go").get().output == "bottom"


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
def test_a_gated_call_in_a_child_is_approved_at_the_parent_after_a_restart(tmp_path, wire):
    paid = []
    script = [call("payer", input="pay"), call("pay", what="rent"), "it is paid", "all done", "hello"]
    with StrictServer(script) as server:
        payer = Agent("payer", model=server.model(wire), tools=paying("payer", paid).tools)
        lead = Agent("boss", model=server.model(wire), tools=[payer.as_tool()])
        with ActorSystem(tmp_path, [lead]) as system:
            [pending] = system.ref("boss/a").ask("go").get().pending
        with ActorSystem(tmp_path, [lead]) as system:
            assert system.ref("boss/a").approve(pending.call_id).get().output == "all done"
        with ActorSystem(tmp_path, [lead]) as system:
            assert system.ref("boss/a").ask("hi").get().output == "hello"
    assert (paid, server.faults, len(server.requests)) == (["rent"], [], 5)
