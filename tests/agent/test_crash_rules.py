"""What follows a real SIGKILL, a cancellation or a deadline."""

import asyncio
import math
import os
import signal
import threading

import pytest

from repertory import NOT_PERFORMED, ToolContext, ToolError, errors, tool
from repertory.testing.strict_server import Stall
from tests.agent.rig import ALICE, PATIENCE, calling, die, exit_code, facts, fork, until

CHARGE = calling(charge={"cents": 5})


def killed_in_charge(rig, **options):
    """An agent whose first charge has had its effect, and then killed its process."""

    def charge(ctx: ToolContext, cents: int):
        rig.ledger.write(ctx.idempotency_key)
        return "charged" if len(rig.ledger.read()) > 1 else die()

    agent = rig.agent(tool(charge, **options))
    rig.killed(agent, lambda alice: alice.tell(CHARGE, key="k"))
    return agent


def rejoin(system):
    return system.ref(ALICE).ask(CHARGE, key="k").get(PATIENCE)


def test_a_model_call_is_sent_again_from_its_manifest(rig):
    rig.script.append(Stall())
    host = fork(lambda: rig.open(rig.agent(instructions="Old.")).start().ref(ALICE).ask("hi", "k").get())
    until(lambda: not rig.script)
    os.kill(host, signal.SIGKILL)
    exit_code(host)
    with rig.open(rig.agent(instructions="New.")) as system:
        assert system.ref(ALICE).ask("hi", key="k").get(PATIENCE).usage.model_calls == 1
    first, second = rig.server.requests
    assert first.body == second.body


def test_an_idempotent_tool_runs_again_under_the_same_key(rig):
    with rig.open(killed_in_charge(rig, idempotent=True)) as system:
        result = rejoin(system)
    first, second = rig.ledger.read()
    assert (result.output, result.usage.tool_calls, first) == ("charged", 1, second)


def declined():
    raise ToolError("declined")


@pytest.mark.parametrize(
    ("finding", "output", "runs"),
    [(lambda: "found", "found", 1), (lambda: NOT_PERFORMED, "charged", 2), (declined, "Error: declined", 1)],
)
def test_reconcile_is_asked_what_happened(rig, finding, output, runs):
    asked = []

    async def reconcile(ctx: ToolContext, cents: int):
        asked.append((ctx.idempotency_key, cents))
        return finding()

    with rig.open(killed_in_charge(rig, reconcile=reconcile)) as system:
        assert rejoin(system).output == output
    assert rig.ledger.read() == [asked[0][0]] * runs and [cents for _, cents in asked] == [5]


@pytest.mark.parametrize(("reconcile", "why"), [(lambda: None, "None"), (lambda: 1 / 0, "ZeroDivisionError")])
def test_a_reconcile_that_cannot_tell_leaves_it_to_a_person(rig, reconcile, why):
    with rig.open(killed_in_charge(rig, reconcile=reconcile)) as system:
        result = rejoin(system)
    assert result.status == "resolution_required" and why in result.reason
    assert len(rig.ledger.read()) == 1


@pytest.mark.parametrize(
    ("outcome", "value", "output", "runs"),
    [
        ("succeeded", {"receipt": 1}, '{"receipt":1}', 1),
        ("failed", "no funds", "Error: The call failed: no funds", 1),
        ("not_performed", None, "charged", 2),
    ],
)
def test_any_other_tool_waits_to_be_resolved(rig, outcome, value, output, runs):
    agent = killed_in_charge(rig)
    with rig.open(agent) as system:
        (pending,) = rejoin(system).pending
    assert (pending.needs, pending.arguments) == ("resolution", {"cents": 5})
    with rig.open(agent) as system:
        with pytest.raises(errors.RefusedError):
            system.ref(ALICE).approve(pending.call_id).get(PATIENCE)
        for _ in range(2):
            assert system.ref(ALICE).resolve(pending.call_id, outcome, value).get(PATIENCE).output == output
    assert len(rig.ledger.read()) == runs
    rig.still_answers(agent)


def test_an_idempotent_tool_that_always_kills_its_process_is_given_up(rig):
    agent = rig.agent(tool(die, name="charge", idempotent=True))
    for _ in range(20):
        rig.killed(agent, lambda alice: alice.tell(calling("charge"), key="k"))
    with rig.open(rig.agent(tool(rig.effect("charge"), idempotent=True))) as system:
        assert system.ref(ALICE).status().get(PATIENCE).status == "resolution_required"


@pytest.mark.parametrize("how", ["cancel", "deadline"])
def test_stopping_reaches_coroutines_and_threads(rig, how):
    async def coroutine():
        try:
            rig.ledger.write("started")
            await asyncio.Event().wait()
        finally:
            rig.ledger.write("coroutine stopped")

    def thread(ctx: ToolContext):
        rig.ledger.write("started")
        until(lambda: ctx.cancelled)
        return "late"

    with rig.open(agent := rig.agent(coroutine, thread)) as system:
        for attempt in range(8):  # a slow machine may meet the deadline before it has started the tools
            alice = system.ref(f"desk/{attempt}")
            deadline = 0.2 * 2**attempt if how == "deadline" else None
            asked = alice.ask(calling("coroutine", "thread"), deadline=deadline)
            if how == "cancel":
                until(lambda: len(rig.ledger.read()) == 2)
                assert alice.cancel().get(PATIENCE) is True
            with pytest.raises(errors.CancelledError) as caught:
                asked.get(PATIENCE)
            if rig.ledger.read().count("started") >= 2:
                break
        assert caught.value.code == {"cancel": "cancelled", "deadline": "deadline"}[how]
        until(lambda: "coroutine stopped" in rig.ledger.read())
        assert until(lambda: facts(alice, "late_result"))[0].result.value == "late"
        assert len(facts(alice, "call_unknown")) == 2
        assert alice.cancel().get(PATIENCE) is False
    rig.still_answers(agent, address=alice.address)
    assert b"late" not in rig.server.requests[-1].body


def test_cancel_ends_a_model_call_and_leaves_the_queue_alone(rig):
    rig.script.append(Stall())
    with rig.open(rig.agent()) as system:
        alice = system.ref(ALICE)
        first, second, third = [alice.tell(text).get(PATIENCE) for text in "abc"]
        until(lambda: not rig.script)
        assert alice.cancel(second).get(PATIENCE) and alice.cancel().get(PATIENCE)
        assert alice.result(third).get(PATIENCE).status == "completed"
        for cancelled in first, second:
            with pytest.raises(errors.CancelledError):
                alice.result(cancelled).get(PATIENCE)


def test_a_cancellation_outlives_a_kill(rig):
    def cancel(alice):
        alice.ask(CHARGE, key="k").get(PATIENCE)
        alice.cancel().get(PATIENCE)
        die()

    agent = rig.agent(tool(lambda cents: "charged", name="charge", requires_approval=True))
    rig.killed(agent, cancel)
    with rig.open(agent) as system, pytest.raises(errors.CancelledError):
        rejoin(system)


def test_a_deadline_outlives_a_kill_and_ends_a_queued_message_too(rig):
    def send(alice):
        alice.tell(calling("refund"), deadline=0.3)
        alice.tell("hi", deadline=0.1).get(PATIENCE)
        die()

    agent = rig.agent(tool(rig.effect("refund"), requires_approval=True))
    rig.killed(agent, send)
    with rig.open(agent) as system:
        until(lambda: rig.journal_has("ended", 2))  # with nobody asking
        assert [fact.outcome.failure.code for fact in facts(system.ref(ALICE), "ended")] == ["deadline"] * 2


def test_to_stop_waiting_stops_nothing_else(rig):
    go = threading.Event()

    def slow():
        return go.wait(PATIENCE)

    async def give_up(asked):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asked, 0.01)

    with rig.open(rig.agent(slow)) as system:
        asked = system.ref(ALICE).ask(calling("slow"))
        with pytest.raises(errors.WaitTimeoutError):
            asked.get(timeout=0.01)
        asyncio.run(give_up(asked))
        go.set()
        assert asked.get(math.inf).output == "true"
