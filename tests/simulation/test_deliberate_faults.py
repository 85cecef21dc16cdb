"""The checks can fail: the product is broken on purpose, and each time the named check catches it."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace
from scenarios_agents import (
    refund,
    scenario_a_few_operations,
    scenario_a_gated_refund,
    scenario_a_tool_sends_mail,
)

from repertory import Agent, tool
from repertory.actors import calls, executions
from repertory.actors.agent import tool_calls
from repertory.codecs.facts import CallEnded
from repertory.runtime import step as step_module
from repertory.runtime.actor import Actor
from repertory.runtime.effects import Effect, Pool
from repertory.runtime.step import Step
from repertory.testing import ScriptedModel, Violation, call, crash_everywhere, ledger, simulate


def caught_by(explore, scenario, *arguments):
    with pytest.raises(Violation) as caught:
        explore(scenario, *arguments)
    return caught.value.check


def test_an_effect_before_its_commit(monkeypatch):
    run, start = Step.run, Effect.start

    def run_at_once(step, key, *arguments, **options):
        run(step, key, *arguments, **options)
        if key.startswith("call"):
            start(step.starting.pop())

    monkeypatch.setattr(Step, "run", run_at_once)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.UNRECORDED


def test_no_dropping_of_repeats(monkeypatch):
    receive = Actor.on_receive

    def take_as_new(actor, letter):
        letter.fresh = True
        receive(actor, letter)

    monkeypatch.setattr(Actor, "on_receive", take_as_new)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.TWICE


def test_an_acknowledgement_before_the_commit(monkeypatch):
    def reply_at_once(step, value=None):
        if (future := step.letter.future) is not None:
            future.fail(value) if isinstance(value, BaseException) else future.set(value)

    monkeypatch.setattr(Step, "reply", reply_at_once)
    assert caught_by(simulate, scenario_a_few_operations, 50) == ledger.LOST


def test_a_stale_result_accepted(monkeypatch):
    def take_any(step, finished):
        current, result = step.state.current, finished.result
        if isinstance(result, CallEnded) and current and result.call_id in current.calls:
            return step.emit(result)
        return on_finished(step, finished)

    async def scenario(sim):
        """A call times out and is answered by hand while its sibling waits; then it returns."""

        @tool(timeout=1)
        async def stubborn():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
            return "late"

        sim.resolves = False
        model = ScriptedModel([[call("stubborn"), call("refund", order="7")], "done"])
        await sim.open([Agent("shop", model, tools=[stubborn, refund])], [])
        result = await sim.ref("shop/a").ask("go")
        await sim.ref("shop/a").resolve(result.pending[0].call_id, "failed")

    simulate(scenario, 2, faults=[])
    on_finished = calls.on_finished
    monkeypatch.setattr(calls, "on_finished", take_any)
    assert caught_by(crash_everywhere, scenario) == ledger.STALE


@pytest.mark.parametrize("field", ["queue", "outbox", "ratio"])
def test_a_snapshot_missing_a_field(monkeypatch, field):
    whole = step_module.builtins_of
    monkeypatch.setattr(
        step_module, "builtins_of", lambda state: {k: v for k, v in whole(state).items() if k != field}
    )
    assert caught_by(simulate, scenario_a_few_operations, 200) == ledger.SNAPSHOT


def test_a_call_run_again_after_a_crash(monkeypatch):
    monkeypatch.setattr(calls, "_reconcile", calls._start)
    monkeypatch.setattr(refund, "reconcile", print)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.RERUN


def test_a_call_left_without_its_result(monkeypatch):
    whole = tool_calls.result_messages
    monkeypatch.setattr(tool_calls, "result_messages", lambda *arguments: whole(*arguments)[:1])
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.INVALID


def test_the_newest_message_started_first(monkeypatch):
    def newest_first(self, step):
        if step.state.current is None and step.state.queue:
            step.emit(executions.facts.Started(list(step.state.queue)[-1]))

    monkeypatch.setattr(executions.Executions, "_begin", newest_first)
    assert caught_by(simulate, scenario_a_few_operations, 200) == ledger.ORDER


def test_state_changed_without_a_fact(monkeypatch):
    emit = Step.emit

    def emit_and_meddle(step, fact):
        emit(step, fact)
        step.state.ratio = 2.0

    monkeypatch.setattr(Step, "emit", emit_and_meddle)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) in (ledger.REBUILD, ledger.SNAPSHOT)


def test_work_that_is_not_resumed(monkeypatch):
    reindex = step_module.reindex

    def never_unfinished(address, shard, old, new):
        return reindex(address, shard, *[each and replace(each, unfinished=False) for each in (old, new)])

    monkeypatch.setattr(step_module, "reindex", never_unfinished)
    assert caught_by(simulate, scenario_a_tool_sends_mail, 200) == ledger.STUCK


def test_a_slot_that_is_never_freed(monkeypatch):
    monkeypatch.setattr(Pool, "release", lambda pool: None)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.LEAK


def test_an_actor_that_throws(monkeypatch):
    monkeypatch.setattr(tool_calls, "result_messages", lambda *arguments: 1 / 0)
    assert caught_by(crash_everywhere, scenario_a_gated_refund) == ledger.THREW
