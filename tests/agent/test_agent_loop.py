"""The loop, approval, and errors of the model."""

import asyncio
import json
import resource
import threading

import pytest

from repertory import Persistence, ToolContext, ToolError, errors, tool
from repertory.codecs.messages import Call, Reply, Text, Usage
from repertory.testing import call
from repertory.testing.strict_server import Drop, Status
from tests.agent.rig import ALICE, PATIENCE, calling, die, exit_code, facts, fork, said, until


def test_a_turn_is_journaled_in_order_and_its_requests_are_rebuilt(rig):
    def weigh():
        with Persistence(rig.store) as stored:
            reply = stored.transcript(ALICE)[-1]
        return {"stored": [reply.text, len(reply.calls)]}

    agent = rig.agent(weigh, instructions="Be brief.", settings={"temperature": 0})
    rig.script += [Reply((Text("Weighing."), call("weigh")), usage=Usage(10, 1))]
    rig.script += [Reply((Text("Light."),), usage=Usage(20, 2))]
    with rig.open(agent) as system:
        result = system.ref(ALICE).ask("How heavy?").get(PATIENCE)
    assert (result.status, result.output, result.agent) == ("completed", "Light.", "desk")
    assert result.usage == Usage(30, 3, model_calls=2, tool_calls=1)
    with Persistence(rig.store) as stored:
        journal, calls = stored.journal(ALICE), stored.model_calls(ALICE)
    assert " ".join(entry.type for entry in journal) == (
        "born accepted started input_entered manifest replied call_started call_ended "
        "results_entered manifest replied ended"
    )
    assert journal[7].fact.value == {"stored": ["Weighing.", 1]}
    assert journal[8].fact.messages[0].text == '{"stored":["Weighing.",1]}'
    assert [each.request for each in calls] == [request.body for request in rig.server.requests]
    assert (calls[0].setup.settings, calls[0].setup.tools[0].name) == ({"temperature": 0}, "weigh")


def test_a_providers_call_ids_need_not_be_unique(rig):
    def key(ctx: ToolContext):
        return ctx.idempotency_key

    rig.script += [[Call("same", "key", "{}")] * 2] * 2
    with rig.open(rig.agent(key)) as system:
        system.ref(ALICE).ask("go").get(PATIENCE)
        assert len(set(said(system.ref(ALICE), "tool"))) == 4


def test_a_key_joins_its_execution_also_after_a_restart(rig):
    with rig.open(rig.agent()) as system:
        first = system.ref(ALICE).tell("hi", key="k").get(PATIENCE)
    with rig.open(rig.agent()) as system:
        alice = system.ref(ALICE)
        assert [alice.ask("hi", key="k").get(PATIENCE).execution_id for _ in range(2)] == [first] * 2
        for other in alice.ask("bye", key="k"), alice.ask("hi", key="k", context=1):
            with pytest.raises(errors.KeyConflictError):
                other.get(PATIENCE)
        assert said(alice, "user") == ["hi"]
        with pytest.raises(errors.NotFoundError):
            alice.result("exec_none").get(PATIENCE)


def test_ten_model_calls_are_counted_across_restarts(rig):
    @tool(idempotent=True)
    def again():
        rig.ledger.write("again")
        if len(rig.ledger.read()) == 4:
            die()

    agent = rig.agent(again)
    rig.script += [call("again")] * 10
    rig.killed(agent, lambda alice: alice.tell("loop", key="k"))
    with rig.open(agent) as system, pytest.raises(errors.ExecutionLimitError, match="max_model_calls=10"):
        system.ref(ALICE).ask("loop", key="k").get(PATIENCE)
    assert len(rig.server.requests) == 10
    rig.still_answers(agent)


def test_calls_run_side_by_side_and_enter_in_call_order(rig):
    together = threading.Barrier(2)

    def slow():
        together.wait(PATIENCE)
        until(lambda: rig.journal_has("call_ended"))
        return "slow"

    async def quick():
        await asyncio.to_thread(together.wait, PATIENCE)
        return "quick"

    with rig.open(rig.agent(slow, quick)) as system:
        assert system.ref(ALICE).ask(calling("slow", "quick")).get(PATIENCE).output == "slow | quick"
        assert [fact.value for fact in facts(system.ref(ALICE), "call_ended")] == ["quick", "slow"]


@pytest.mark.parametrize(
    ("made", "told"),
    [
        (call("pay", cents="many"), "cents: Expected `int`"),
        (call("pay"), "missing: cents"),
        (call("pay", cents=1, tip=1), "no parameter 'tip'"),
        (call("pay", '{"cents":'), "not valid JSON"),
        (call("steal"), "There is no tool 'steal'. The tools are: pay."),
        (call("pay", cents=1), "Error: the till is shut"),
    ],
)
def test_mistakes_go_back_to_the_model(rig, made, told):
    def pay(cents: int):
        raise ToolError("the till is shut")

    rig.script.append(made)
    with rig.open(rig.agent(pay)) as system:
        assert told in system.ref(ALICE).ask("pay").get(PATIENCE).output


def test_an_exception_fails_the_execution_but_keeps_its_siblings_result(rig):
    def broken():
        raise KeyError("order")

    def slow():
        until(lambda: rig.journal_has("call_ended"))
        return "slow done"

    with rig.open(agent := rig.agent(broken, slow)) as system:
        with pytest.raises(errors.CallFailedError, match="broken raised KeyError") as caught:
            system.ref(ALICE).ask(calling("broken", "slow")).get(PATIENCE)
        assert caught.value.code == "call_failed" and caught.value.execution_id
        assert said(system.ref(ALICE), "tool")[1] == "slow done"
    rig.still_answers(agent)


def test_a_failure_inside_a_task_group_is_a_failure_and_not_a_crash(rig):
    async def fail():
        raise KeyError("order")

    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    with (
        rig.open(rig.agent(fan_out)) as system,
        pytest.raises(errors.CallFailedError, match="fan_out raised"),
    ):
        system.ref(ALICE).ask(calling("fan_out")).get(PATIENCE)


def test_the_traceback_of_a_tool_is_logged(rig, caplog):
    def broken():
        return {}["order"]

    with rig.open(rig.agent(broken)) as system, pytest.raises(errors.CallFailedError):
        system.ref(ALICE).ask(calling("broken")).get(PATIENCE)
    assert 'return {}["order"]' in caplog.text


def test_a_tools_context(rig):
    def look(ctx: ToolContext):
        return [ctx.deps, ctx.context, ctx.address, ctx.execution_id, ctx.cancelled]

    with rig.open(rig.agent(look), deps="pool") as system:
        result = system.ref(ALICE).ask(calling("look"), context={"tenant": 7}).get(PATIENCE)
    assert json.loads(result.output) == ["pool", {"tenant": 7}, ALICE, result.execution_id, False]


def test_a_predicate_gates_some_calls_and_the_journal_says_who_decided(rig):
    @tool(requires_approval=lambda cents: cents > 100)
    def refund(order: str, cents: int):
        rig.ledger.write(order)
        return "refunded"

    orders = [("refund", {"order": order, "cents": cents}) for order, cents in [("a", 5), ("b", 500)]]
    with rig.open(rig.agent(refund)) as system:
        alice = system.ref(ALICE)
        result = alice.ask(calling(*orders)).get(PATIENCE)
        (pending,) = result.pending
        assert (result.status, pending.tool, pending.arguments) == ("suspended", *orders[1])
        with pytest.raises(errors.NoOutputError, match="refund needs approval"):
            _ = result.output
        with pytest.raises(errors.RefusedError, match="waiting for resolution"):
            alice.resolve(pending.call_id, "not_performed").get(PATIENCE)
        output = alice.reject(pending.call_id, "too old", by="ann").get(PATIENCE).output
        assert output == "refunded | Error: The call was rejected and did not run: too old"
        assert [fact.decision.by for fact in facts(alice, "decided")] == ["ann"]
    assert rig.ledger.read() == ["a"]


def test_a_predicate_that_raises_asks_a_person(rig):
    with rig.open(rig.agent(tool(rig.effect("refund"), requires_approval=lambda: 1 / 0))) as system:
        assert system.ref(ALICE).ask(calling("refund")).get(PATIENCE).status == "suspended"


@pytest.mark.parametrize("fault", [Status(429, headers={"Retry-After": "0"}), Status(503), Drop()])
def test_a_passing_fault_is_retried(rig, fault):
    rig.script.append(fault)
    with rig.open(rig.agent(max_model_calls=1)) as system:
        assert system.ref(ALICE).ask("hi").get(PATIENCE).output == "echo: hi"


@pytest.mark.parametrize(
    ("answers", "error"),
    [
        ([Status(401)], errors.AuthError),
        ([Status(400)], errors.ModelError),
        ([Status(400, {"error": {"code": "context_length_exceeded"}})], errors.ContextLengthError),
        ([Status(429)] * 3, errors.RateLimitError),
        ([Drop()] * 3, errors.TransportError),
    ],
)
def test_a_models_error_is_typed_the_same_after_a_restart(rig, answers, error):
    agent = rig.agent(retry_for=0 if len(answers) > 1 else 3600)
    rig.script += answers
    for _ in range(2):
        with rig.open(agent) as system, pytest.raises(errors.ModelError) as caught:
            system.ref(ALICE).ask("hi", key="k").get(PATIENCE)
        assert type(caught.value) is error
    assert len(rig.server.requests) == len(answers)
    with rig.open(agent) as system:
        assert system.ref(ALICE).ask("and now?").get(PATIENCE).output.endswith("and now?")


def test_calls_in_flight_stay_below_the_file_limit(rig):
    def host():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        with rig.open(rig.agent()) as system:
            refs = [system.ref(f"desk/{number}") for number in range(200)]
            for asked in [ref.ask("hi") for ref in refs]:
                assert asked.get(PATIENCE).output == "echo: hi"
            assert not any(facts(ref, "model_failed") for ref in refs)

    assert exit_code(fork(host)) == 0
