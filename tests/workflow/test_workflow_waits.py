"""Signals, timers, and deploys under a waiting instance."""

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from workflow_kit import WAIT, Gates, Notes, completed, notes, says, until

from repertory import END, ActorSystem, Limits, Persistence, Workflow, errors
from repertory.testing import simulate


def rounds(notices, **options):
    """Notify, then wait; three times."""
    flow = notes(**options).wait_state("wait", lambda state, wait: notices.append(wait))
    flow.state("count", lambda state: {"count": state.count + 1})
    flow.transition("wait", "count", on="reply", action=lambda state, text: {"log": [text]})
    return flow.transition("count", "wait", guard=lambda state: state.count < 3).transition("count", END)


def test_a_loop_of_notify_then_wait_with_a_restart_between_rounds(tmp_path):
    notices, waits = [], []
    with ActorSystem(tmp_path, [rounds(notices)]) as system:
        result = system.ref("flow/1").ask({}).get(WAIT)
    for text in "abc":
        waits.append(result.wait)
        with ActorSystem(tmp_path, [rounds(notices)]) as system:
            result = system.ref("flow/1").signal("reply", text, key=text).get(WAIT)
            assert system.ref("flow/1").signal("reply", text, key=text).get(WAIT).wait == result.wait
    assert result.output == Notes(3, ["a", "b", "c"])
    assert notices == waits
    assert len(set(notices)) == 3


def test_a_double_click_does_not_answer_the_next_round(tmp_path):
    async def main():
        async with ActorSystem(tmp_path, [rounds([])]) as system:
            ref = system.ref("flow/1")
            shown = await ref.ask({})
            first, second = ref.signal("reply", "yes"), ref.signal("reply", "yes")
            with pytest.raises(errors.RefusedError, match="still at work"):
                await second
            assert (await first).fields["count"] == 1
            with pytest.raises(errors.RefusedError, match="is over"):
                await ref.signal("reply", "yes", wait=shown.wait)
            assert (await ref.result(shown.execution_id)).fields == {"count": 1, "log": ["yes"]}

    asyncio.run(main())


def test_a_waiting_instance_shows_where_it_is(tmp_path):
    told = []
    with ActorSystem(tmp_path, [rounds([])], on_result=told.append) as system:
        result = system.ref("flow/1").ask({"log": ["hi"]}).get(WAIT)
        for each in (result, until(lambda: told)[0], system.ref("flow/1").status().get(WAIT).current):
            assert (each.status, each.state, each.fields) == ("waiting", "wait", {"count": 0, "log": ["hi"]})
    with pytest.raises(errors.NoOutputError, match="wait waits for reply"):
        _ = result.output


@dataclass
class Vote:
    stars: int


def test_a_refused_signal_leaves_the_instance_unharmed(tmp_path):
    def enough(state, vote: Vote):
        return 10 / vote.stars < 3

    flow = notes().wait_state("wait")
    flow.transition("wait", END, on="vote", guard=enough, action=lambda state, vote: {"count": vote.stars})
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        with pytest.raises(errors.RefusedError, match="no run"):
            ref.signal("vote").get(WAIT)
        assert ref.journal().get(WAIT) == []
        ref.ask({}).get(WAIT)
        before = ref.journal().get(WAIT)
        for event, payload, error, said in [
            ("veto", None, errors.RefusedError, "takes vote"),
            ("vote", {"stars": 1}, errors.RefusedError, "no guard"),
            ("vote", {"stars": 0}, errors.CallbackError, "ZeroDivisionError"),
            ("vote", {"stars": "all"}, errors.InputError, "stars"),
        ]:
            with pytest.raises(error, match=said):
                ref.signal(event, payload, key="k").get(WAIT)
        assert ref.journal().get(WAIT) == before
        assert ref.signal("vote", {"stars": 5}, key="k").get(WAIT).output.count == 5
        assert ref.signal("vote", {"stars": 5}, key="k").get(WAIT).output.count == 5
        with pytest.raises(errors.KeyConflictError):
            ref.signal("vote", {"stars": 4}, key="k").get(WAIT)


def test_a_signal_right_behind_the_message_finds_the_first_wait(tmp_path):
    async def main():
        async with ActorSystem(tmp_path, [notes().wait_state("a").transition("a", END, on="go")]) as system:
            system.ref("flow/1").tell({})
            assert (await system.ref("flow/1").signal("go")).status == "completed"

    asyncio.run(main())


def test_early_events_are_kept_in_order_through_a_restart_and_within_a_bound(tmp_path):
    flow = notes(early=["paid"]).wait_state("order").wait_state("pay").transition("order", "pay", on="order")
    flow.transition("pay", "pay", on="paid", guard=lambda s, n: n > 0, action=lambda s, n: {"log": [str(n)]})
    flow.transition("pay", END, on="close")
    with ActorSystem(tmp_path, [flow], limits=Limits(max_pending=4)) as system:
        ref = system.ref("flow/1")
        ref.ask({}).get(WAIT)
        assert [ref.signal("paid", n).get(WAIT).state for n in (1, -1, "junk", 2)] == ["order"] * 4
        with pytest.raises(errors.OverloadedError):
            ref.signal("paid", 3).get(WAIT)
        with pytest.raises(errors.RefusedError):
            ref.signal("close").get(WAIT)
    with ActorSystem(tmp_path, [flow]) as system:
        assert system.ref("flow/1").signal("order").get(WAIT).fields["log"] == ["1", "2"]


def test_an_early_answer_to_a_wait_whose_action_still_runs(tmp_path):
    gates, waits = Gates(), []

    async def notify(state, wait):
        waits.append(wait)
        await gates.through("notify")

    flow = notes(early=["done"]).wait_state("wait", notify).transition("wait", "wait", on="done")
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        ref.tell({})
        answers = [ref.signal("done", wait=until(lambda: waits)[0]) for _ in range(2)]
        ref.status().get(WAIT)
        gates.open("notify")
        assert [answer.get(WAIT).wait for answer in answers] == waits[1:] * 2


def test_a_guarded_automatic_transition_skips_the_wait(tmp_path):
    flow = notes().wait_state("a").transition("a", END, guard=lambda s: s.count).transition("a", END, on="go")
    with ActorSystem(tmp_path, [flow]) as system:
        statuses = [system.ref(f"flow/{n}").ask({"count": n}).get(WAIT).status for n in (0, 1)]
    assert statuses == ["waiting", "completed"]


def test_a_second_ask_is_a_new_run_that_queues_behind_the_first(tmp_path):
    with ActorSystem(tmp_path, [notes().wait_state("a").transition("a", END, on="go")]) as system:
        ref = system.ref("flow/1")
        ref.ask({"count": 1, "log": ["first"]}).get(WAIT)
        assert ref.ask({"count": 2}).get(WAIT).status == "queued"
        assert [ref.signal("go").get(WAIT).output for _ in range(2)] == [Notes(1, ["first"]), Notes(2)]


def test_a_timer_fires_for_an_evicted_instance_and_after_downtime(tmp_path):
    flow = notes().wait_state("a").transition("a", END, after=0.2, action=says("late"))
    flow.transition("a", END, on="go")
    with ActorSystem(tmp_path, [flow], limits=Limits(max_idle=0)) as system, Persistence(tmp_path) as stored:
        system.ref("flow/evicted").tell({}).get(WAIT)
        until(lambda: stored.history("flow/evicted")[-1].state == END)
        execution_id = system.ref("flow/down").tell({}).get(WAIT)
    with ActorSystem(tmp_path, [flow]) as system, Persistence(tmp_path) as stored:
        until(lambda: stored.history("flow/down")[-1].state == END)
        assert completed(system.ref("flow/down"), execution_id).output.log == ["late"]


def test_timers_in_virtual_time():
    day = 86400
    flow = notes().wait_state("a").transition("a", END, on="go", action=says("in time"))
    flow.transition("a", END, after=timedelta(days=3), action=says("expired"))
    flow.transition("a", END, after=day, guard=lambda state: state.count == 1, action=says("hurried"))
    flow.transition("a", END, after=lambda state: state.count * day or 9 * day, action=says("own"))

    async def scenario(sim):
        await sim.open([flow])
        asked = [await sim.ref(f"flow/{count}").ask({"count": count}) for count in range(4, -1, -1)]
        await asyncio.sleep(2.5 * day)
        await sim.ref("flow/4").signal("go")
        await sim.open([flow], resume=False)  # no timer runs, as if the host were down
        await asyncio.sleep(day)
        with pytest.raises(errors.RefusedError):
            await sim.ref("flow/0").signal("go")
        await sim.open([flow])
        logs = [(await sim.ref(each.address).result(each.execution_id)).output.log for each in asked]
        assert logs == [["in time"], ["expired"], ["own"], ["hurried"], ["expired"]]

    simulate(scenario, 2, faults=())


# Deploys


@dataclass
class Owned:
    owner: str
    count: int = 0
    log: list[str] = field(default_factory=list)


def deployed(kind=Notes, state="review", **options):
    flow = Workflow("flow", kind, **options).wait_state(state)
    return flow.transition(state, END, on="go", action=lambda: {"count": 1})


@pytest.fixture
def waiting(tmp_path):
    with ActorSystem(tmp_path, [deployed(version="1")]) as system:
        return system.ref("flow/1").ask({"log": ["kept"]}).get(WAIT)


def test_a_waiting_instance_is_migrated_once_and_keeps_its_wait(tmp_path, waiting):
    calls = []

    def migrate(version, state, fields):
        calls.append((version, state))
        return "check", fields | {"owner": "nobody"}

    flow = deployed(Owned, "check", version="2", migrate=migrate)
    with ActorSystem(tmp_path, [flow]) as system:
        assert system.ref("flow/1").result(waiting.execution_id).get(WAIT).state == "check"
    with ActorSystem(tmp_path, [flow]) as system:
        result = system.ref("flow/1").signal("go", wait=waiting.wait).get(WAIT)
    assert (result.output, calls) == (Owned("nobody", 1, ["kept"]), [("1", "review")])


@pytest.mark.parametrize(
    ("flow", "said"),
    [
        (deployed(Owned), "`owner`"),
        (deployed(state="check"), "no state 'review'"),
        (deployed(version="2", migrate=lambda *_: 1 / 0), "migrate raised ZeroDivisionError"),
        (deployed(version="2", migrate=lambda version, state, fields: fields), "migrate must return"),
        (deployed(Owned, version="2", migrate=lambda version, state, fields: (state, fields)), "`owner`"),
    ],
)
def test_an_instance_that_does_not_fit_is_blocked_until_a_rollback(tmp_path, waiting, flow, said):
    with ActorSystem(tmp_path, [flow]) as system:
        with pytest.raises(errors.RefusedError, match=said):
            system.ref("flow/1").signal("go").get(WAIT)
        blocked = system.ref("flow/1").result(waiting.execution_id).get(WAIT)
        assert (blocked.status, blocked.fields) == ("blocked", waiting.fields)
        other = system.ref("flow/2")
        other.ask({"owner": "me"} if "owner" in said else {}).get(WAIT)
        assert other.signal("go").get(WAIT).status == "completed"
    with ActorSystem(tmp_path, [deployed(version="1")]) as system:
        assert system.ref("flow/1").signal("go", wait=waiting.wait).get(WAIT).output == Notes(1, ["kept"])


def test_an_instance_without_its_definition_is_blocked(tmp_path, waiting):
    with ActorSystem(tmp_path, []) as system, pytest.raises(errors.RefusedError, match="no workflow named"):
        system.ref("flow/1").signal("go").get(WAIT)


def test_a_state_that_no_longer_waits_is_entered_afresh(tmp_path, waiting):
    flow = notes().state("review", says("automatic")).transition("review", END)
    with ActorSystem(tmp_path, [flow]) as system:
        assert system.ref("flow/1").result(waiting.execution_id).get(WAIT).output.log == ["kept", "automatic"]


def test_a_run_that_failed_on_its_way_out_follows_renamed_states(tmp_path):
    def version(first, second, action, **options):
        flow = notes(**options).state(first, exit=action).state(second, says("arrived"))
        return flow.transition(first, second, action=says("moved")).transition(second, END)

    broken = version("a", "b", lambda: 1 / 0)
    with ActorSystem(tmp_path, [broken]) as system, pytest.raises(errors.CallFailedError) as raised:
        system.ref("flow/1").ask({}).get(WAIT)
    fixed = version(
        "A", "B", says("left"), version="2", migrate=lambda _, name, fields: (name.upper(), fields)
    )
    with ActorSystem(tmp_path, [fixed]) as system:
        output = system.ref("flow/1").retry(raised.value.execution_id).get(WAIT).output
    assert output.log == ["left", "moved", "arrived"]
