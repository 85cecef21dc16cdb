"""The promises under simulated faults, in brief. `long.py` runs the same scenarios at length."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from long import scenarios
from scenarios_agents import echo, scenario_a_gated_refund, scenario_a_tool_sends_mail

from repertory import Agent, Filters, ToolContext, errors, tool
from repertory.testing import FAULTS, FunctionModel, ScriptedModel, call, crash_everywhere, simulate


@pytest.mark.parametrize("name", scenarios())
def test_a_few_seeds(name):
    scenario = scenarios()[name]
    simulate(scenario, max(int(12 * getattr(scenario, "weight", 1)), 2))


def test_a_crash_or_a_failed_commit_at_every_point():
    report = crash_everywhere(scenario_a_gated_refund)
    assert report.checked["calls"] == report.schedules > 50


@pytest.mark.slow
def test_every_fault_at_every_point():
    assert crash_everywhere(scenario_a_tool_sends_mail, faults=FAULTS).faults.keys() == set(FAULTS)


@pytest.mark.slow
def test_two_crashes_at_every_pair_of_points():
    report = crash_everywhere(scenario_a_gated_refund, faults=["crash"], depth=2)
    assert report.checked["calls"] == report.schedules > 300


@pytest.mark.slow
def test_the_long_profile_in_small():
    command = [
        sys.executable,
        Path(__file__).with_name("long.py"),
        "600",
        "--first-seed=100",
        "--processes=2",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "600 schedules passed, 0 failed" in done.stdout, done.stdout + done.stderr


def outage_under_load(addresses, each):
    async def scenario(sim):
        notices, began = {}, sim.now

        def on_result(result):
            notices[result.key] = result

        await sim.open([Agent("echo", FunctionModel(echo, max_concurrency=4))], on_result=on_result)

        async def customer(ref):
            for number in range(each):
                await asyncio.sleep(sim.random.uniform(0, 2 * 1300 / each))
                await ref.tell(f"message {number}")

        refs = [sim.ref(f"echo/{number}") for number in range(addresses)]
        load = asyncio.gather(*map(customer, refs))
        await asyncio.sleep(60)
        sim.outage(20 * 60)
        await asyncio.sleep(10 * 60)
        await sim.crash()
        await load
        await sim.settle()
        assert sim.now > began + 21 * 60
        assert {result.status for result in notices.values()} == {"retrying", "completed"}
        for ref in refs:
            expected = [f"message {number}" for number in range(each)]
            assert [message.text for message in await ref.transcript()] == [
                text for text in expected for _ in "qa"
            ]
            ended = [r for r in notices.values() if r.address == ref.address and r.status == "completed"]
            assert [result.output for result in ended] == expected

    return scenario


def test_an_outage_of_twenty_minutes_fails_nothing():
    simulate(outage_under_load(10, 5), 2)


@pytest.mark.slow
def test_an_outage_of_twenty_minutes_under_more_load():
    assert simulate(outage_under_load(100, 10), 2).checked["messages"] == 2000


def test_a_close_with_grace_leaves_no_unknown_outcome():
    @tool
    async def work(ctx: ToolContext):
        await asyncio.sleep(1)

    async def scenario(sim):
        sim.resolves = False
        model = FunctionModel(lambda request: "done" if request.messages[-1].role == "tool" else call("work"))
        await sim.open([Agent("worker", model, tools=[work])])
        answers = [sim.ref(f"worker/{number % 2}").ask("go") for number in range(4)]
        while not all(answer.done() for answer in answers):
            await asyncio.sleep(sim.random.choice((0.01, 0.1, 1)))
            await sim.restart(grace=20)
        assert [(await answer).status for answer in answers] == ["completed"] * 4

    simulate(scenario, 10, faults=["evict", "stall", "commit_fails", "commit_in_doubt"])


def test_a_failed_read_neither_blocks_nor_fails_an_execution():
    async def scenario(sim):
        async def slow_echo(request):
            await asyncio.sleep(1)
            return echo(request)

        await sim.open([Agent("echo", FunctionModel(slow_echo))])
        answer = sim.ref("echo/a").ask("hi")
        await asyncio.sleep(0.5)
        await sim.crash()
        assert (await answer).output == "hi"

    crash_everywhere(scenario, faults=["read_fails"], seeds=range(6))


def test_a_result_that_is_being_filtered_when_its_execution_is_cancelled_is_kept():
    async def scenario(sim):
        async def slow_filter(text):
            await asyncio.sleep(1)
            return text

        def charge():
            return "charged"

        model, filters = ScriptedModel([call("charge")]), Filters(tool_result=[slow_filter])
        await sim.open([Agent("shop", model, tools=[charge], filters=filters)])
        await sim.ref("shop/a").tell("buy")
        await asyncio.sleep(0.5)
        await sim.ref("shop/a").cancel()
        await sim.settle()
        assert (await sim.ref("shop/a").journal())[-1].fact.result.value == "charged"

    simulate(scenario, 2, faults=[])


def test_a_commit_that_stays_in_doubt_tells_its_caller_and_is_taken_up_if_it_landed():
    answered = set()

    async def scenario(sim):
        await sim.open([Agent("echo", FunctionModel(echo))])
        ref = sim.ref("echo/a", retries=False)
        await ref.ask("one")
        sim.outage(60, of="store")
        with pytest.raises(errors.StoreError, match="may or may not"):
            await ref.tell("two")
        await asyncio.sleep(70)
        answered.add(tuple(message.text for message in await ref.transcript()))

    simulate(scenario, 8, faults=[])
    assert answered == {("one", "one"), ("one", "one", "two", "two")}


def test_a_stream_misses_no_event_across_a_crash():
    async def scenario(sim):
        await sim.open([Agent("echo", FunctionModel(echo))])
        events = [event async for event in sim.ref("echo/a").stream("hi")]
        assert [type(each).__name__ for each in events if hasattr(each, "text")][-1] == "AssistantMessage"

    crash_everywhere(scenario, faults=["crash"], seeds=range(8))


def test_without_resume_a_message_wakes_the_children_that_its_address_waits_for():
    async def scenario(sim):
        async def slow(request):
            await asyncio.sleep(1)
            return "found"

        helper = Agent("helper", FunctionModel(slow))
        lead = Agent(
            "lead", ScriptedModel([call("helper", input="look"), "one", "two"]), tools=[helper.as_tool()]
        )
        await sim.open([lead])
        await sim.ref("lead/a").tell("first")
        await asyncio.sleep(0.5)
        await sim.open([lead], resume=False)
        assert (await sim.ref("lead/a").ask("second")).output == "two"

    simulate(scenario, 2, faults=[])


def test_a_repeated_not_performed_does_not_answer_for_a_later_run():
    async def scenario(sim):
        sim.resolves, runs = False, []

        async def charge():
            runs.append(sim.now)
            await asyncio.sleep(1)

        await sim.open([Agent("shop", ScriptedModel([call("charge"), "done"]), tools=[charge])])
        ref = sim.ref("shop/a")
        answer = ref.ask("buy")
        await asyncio.sleep(0.5)
        await sim.crash()
        [pending] = (await answer).pending
        named = ref.resolve(pending.call_id, "not_performed", round=pending.round)
        await asyncio.sleep(0.5)
        await sim.crash()  # the ref sends its answer again
        assert [each.round for each in (await named).pending] == [pending.round + 1]
        with pytest.raises(errors.RefusedError):
            await ref.resolve(pending.call_id, "not_performed")
        assert len(runs) == 2

    simulate(scenario, 2, faults=[])
