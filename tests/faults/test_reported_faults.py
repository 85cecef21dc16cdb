"""Kinds of fault that users of agent frameworks have met. Each case ends with a restart and an answer."""

import asyncio
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from repertory import ActorSystem, Limits, Persistence, ToolContext, ToolError, errors, tool
from repertory.runtime.stores import LmdbStore
from repertory.testing.strict_server import Stall, Status
from tests.agent.rig import ALICE, PATIENCE, calling, die, exit_code, facts, fork, said, until

UNKNOWN = "Error: The call was interrupted. Whether it took effect is unknown."
NOT_RUN = "Error: The call was not run, because the work was stopped first."


def gated(rig, name):
    return tool(rig.effect(name), requires_approval=True)


def suspend(rig, agent, message, **options):
    with rig.open(agent) as system:
        result = system.ref(ALICE).ask(message, **options).get(PATIENCE)
    assert result.status == "suspended"
    return result


def at_once(function, items):
    barrier = threading.Barrier(len(items))

    def run(item):
        barrier.wait(PATIENCE)
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))


def test_a_server_error_after_a_charge_repeats_only_the_model_call(rig):
    agent = rig.agent(rig.effect("charge"))
    rig.script += [None, Status(500)]
    with rig.open(agent) as system:
        result = system.ref(ALICE).ask(calling("charge")).get(PATIENCE)
    assert (result.output, result.usage.model_calls) == ("charge done", 2)
    _, refused, repeated = rig.server.requests
    assert refused.body == repeated.body
    rig.still_answers(agent)
    assert rig.ledger.read() == ["charge"]


def test_a_kill_inside_one_call_leaves_that_call_alone_unknown(rig):
    def charge():
        until(lambda: rig.journal_has("call_ended"))
        rig.ledger.write("charge")
        die()

    agent, message = rig.agent(charge, rig.effect("notify")), calling("charge", "notify")
    rig.killed(agent, lambda alice: alice.tell(message, key="k"))
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        result = alice.ask(message, key="k").get(PATIENCE)
        assert result.status == "resolution_required"
        assert [(each.tool, each.needs) for each in result.pending] == [("charge", "resolution")]
        result = alice.resolve(result.pending[0].call_id, "succeeded", result="paid").get(PATIENCE)
        assert result.output == "paid | notify done"
    rig.still_answers(agent)
    assert rig.ledger.read() == ["notify", "charge"]


def test_a_kill_right_after_tell_settles_loses_nothing(rig):
    agent = rig.agent()
    rig.script.append(Stall("echo: hello"))
    rig.killed(agent, lambda alice: (alice.tell("hello").get(PATIENCE), die()))
    rig.script.clear()
    rig.server.release()
    rig.still_answers(agent)
    with rig.open(agent) as system:
        assert said(system.ref(ALICE), "assistant") == ["echo: hello", "echo: one more"]


class DyingStore(LmdbStore):
    """Kills its process just before, or just after, one commit."""

    def __init__(self, path, moment):
        super().__init__(path)
        self.moments = iter(range(moment, -1, -1))

    def commit(self, batches, staged=None):
        next(self.moments) or die()
        outcomes = super().commit(batches, staged)
        next(self.moments) or die()
        return outcomes


def test_a_kill_around_each_commit_leaves_the_message_handled_once(rig):
    agent, message = rig.agent(rig.effect("charge")), calling("charge")

    def host():
        with ActorSystem(DyingStore(rig.store, moment), [agent]) as system:
            execution_id = system.ref(ALICE).tell(message, key="k").get(PATIENCE)
            rig.ledger.write("acknowledged")
            system.ref(ALICE).result(execution_id).get(PATIENCE)

    for moment in count():
        rig.store = rig.store.with_name(f"store-{moment}")
        rig.ledger.path.write_text("")
        code = exit_code(fork(host))
        with rig.open(agent) as system:
            alice = system.ref(ALICE)
            assert facts(alice, "accepted") or "acknowledged" not in rig.ledger.read()
            result = alice.ask(message, key="k").get(PATIENCE)
            if result.status == "resolution_required":
                outcome = "succeeded" if "charge" in rig.ledger.read() else "not_performed"
                result = alice.resolve(result.pending[0].call_id, outcome, "charge done").get(PATIENCE)
            assert (result.output, said(alice, "user")) == ("charge done", [message])
        rig.still_answers(agent)
        assert rig.ledger.read().count("charge") == 1
        if code != -signal.SIGKILL:
            break
    assert code == 0 and moment >= 10  # opening, and the four commits of a turn


@pytest.mark.parametrize("how", ["cancel", "kill"])
@pytest.mark.parametrize(
    ("when", "effects", "results"),
    [
        ("before", [], [NOT_RUN, NOT_RUN]),
        ("during the first", ["first"], [UNKNOWN, NOT_RUN]),
        ("between", ["first"], ["first done", NOT_RUN]),
        ("during the second", ["first", "second"], ["first done", UNKNOWN]),
    ],
)
def test_stopping_around_two_tools_leaves_an_honest_history(rig, how, when, effects, results):
    def step(name, waits_for_approval):
        async def function():
            rig.ledger.write(name)
            if when == f"during the {name}":
                await asyncio.Event().wait()
            return f"{name} done"

        return tool(function, name=name, alone=True, requires_approval=waits_for_approval)

    def reach_the_moment(alice):
        asked = alice.ask(calling("first", "second"))
        if when.startswith("during"):
            until(lambda: rig.ledger.read() == effects)
        else:
            assert asked.get(PATIENCE).status == "suspended"

    agent = rig.agent(step("first", when == "before"), step("second", when == "between"))
    if how == "kill":
        rig.killed(agent, lambda alice: (reach_the_moment(alice), die()))
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        if how == "cancel":
            reach_the_moment(alice)
            assert alice.cancel().get(PATIENCE)
            hi = alice.ask("hi").get(PATIENCE)
        else:
            hi = alice.ask("hi").get(PATIENCE)
            assert hi.status == "queued"  # accepted, behind what waits for a person
            assert alice.cancel().get(PATIENCE)
        assert alice.result(hi.execution_id).get(PATIENCE).output == "echo: hi"
        assert said(alice, "tool") == results
    rig.still_answers(agent)
    assert rig.ledger.read() == effects


def test_an_approval_after_a_cancellation_is_refused(rig):
    agent = rig.agent(gated(rig, "refund"))
    call_id = suspend(rig, agent, calling("refund")).pending[0].call_id
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        assert alice.cancel().get(PATIENCE)
        assert alice.ask("hi").get(PATIENCE).output == "echo: hi"
        with pytest.raises(errors.RefusedError, match=call_id):
            alice.approve(call_id).get(PATIENCE)
    rig.still_answers(agent)
    assert rig.ledger.read() == []


def test_three_gated_calls_are_decided_each_on_its_own(rig):
    agent = rig.agent(*(gated(rig, name) for name in ("first", "second", "third")))
    first, second, third = suspend(rig, agent, calling("first", "second", "third")).pending

    def decide_two(alice):
        assert alice.approve(third.call_id).get(PATIENCE).pending == [first, second]
        assert alice.reject(first.call_id, "too much").get(PATIENCE).pending == [second]
        die()

    rig.killed(agent, decide_two)
    with rig.open(agent) as system:
        output = system.ref(ALICE).approve(second.call_id).get(PATIENCE).output
    assert output == "Error: The call was rejected and did not run: too much | second done | third done"
    rig.still_answers(agent)
    assert rig.ledger.read() == ["third", "second"]


def test_a_call_is_decided_once(rig):
    agent = rig.agent(gated(rig, "refund"))
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        approved = alice.ask(calling("refund")).get(PATIENCE).pending[0].call_id
        outputs = at_once(lambda by: alice.approve(approved, by=by).get(PATIENCE).output, ["ann", "bo"])
        assert outputs == ["refund done"] * 2
        rejected = alice.ask(calling("refund")).get(PATIENCE).pending[0].call_id
        alice.reject(rejected).get(PATIENCE)
    with rig.open(agent) as system:
        with pytest.raises(errors.RefusedError, match="already decided: rejected"):
            system.ref(ALICE).approve(rejected).get(PATIENCE)
        with pytest.raises(errors.RefusedError, match="already decided: approved"):
            system.ref(ALICE).reject(approved).get(PATIENCE)
    rig.still_answers(agent)
    assert rig.ledger.read() == ["refund"]


def test_twenty_threads_get_twenty_whole_turns(rig):
    def shout(text: str):
        return text.upper()

    agent, words = rig.agent(shout), [f"word{number}" for number in range(20)]
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        outputs = at_once(lambda word: alice.ask(calling(shout={"text": word})).get(PATIENCE).output, words)
        assert outputs == [word.upper() for word in words]
        roles = [message.role for message in alice.transcript().get()]
        assert roles == ["user", "assistant", "tool", "assistant"] * 20
        assert said(alice, "user") == [fact.submit.input for fact in facts(alice, "accepted")]
        for asked, result in zip(said(alice, "user"), said(alice, "tool"), strict=True):
            assert f'"{result.lower()}"' in asked
    rig.still_answers(agent)


class Declined(Exception):
    def __init__(self, *, card):
        super().__init__(f"card {card} was declined")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("on_the_loop", [False, True])
@pytest.mark.parametrize(
    ("make", "readable"),
    [
        (lambda: Declined(card=7), "Declined: card 7 was declined"),
        (lambda: SystemExit(3), "SystemExit: 3"),
        (KeyboardInterrupt, "KeyboardInterrupt"),
        (asyncio.CancelledError, "CancelledError"),
        (StopIteration, "StopIteration"),
        (GeneratorExit, "GeneratorExit"),
        (Unprintable, "Unprintable"),
        (threading.Lock, "cannot be kept.*lock"),
    ],
)
def test_a_tool_that_misbehaves_fails_its_own_execution_readably(rig, on_the_loop, make, readable):
    def misbehave():
        if isinstance(made := make(), BaseException):
            raise made
        return made

    async def misbehave_on_the_loop():
        return misbehave()

    agent = rig.agent(tool(misbehave_on_the_loop if on_the_loop else misbehave, name="odd"))
    with rig.open(agent) as system:
        with pytest.raises(errors.CallFailedError, match=readable) as live:
            system.ref(ALICE).ask(calling("odd")).get(PATIENCE)
        assert system.ref("desk/bob").ask("hi").get(PATIENCE).output == "echo: hi"
    with rig.open(agent) as system, pytest.raises(errors.CallFailedError) as later:
        system.ref(ALICE).result(live.value.execution_id).get(PATIENCE)
    assert (str(later.value), later.value.details) == (str(live.value), live.value.details)
    rig.still_answers(agent)


def test_nul_is_kept_and_a_lone_surrogate_is_replaced(rig):
    odd, kept = "a\0b\ud800c", "a\0b\ufffdc"

    def result():
        return odd

    def nested():
        return {odd: [odd]}

    def refusal():
        raise ToolError(odd)

    def crash():
        raise ValueError(odd)

    agent = rig.agent(result, nested, refusal, crash)
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        answer = alice.ask(odd, context={odd: odd}).get(PATIENCE)
        assert (answer.output, answer.context) == (f"echo: {kept}", {kept: kept})
        body = rb'{"choices":[{"message":{"content":"a\u0000b\ud800c"},"finish_reason":"stop"}]}'
        rig.script.append(Status(200, body))
        assert alice.ask("say it").get(PATIENCE).output == kept
        output = alice.ask(calling("result", "refusal", "nested")).get(PATIENCE).output
        assert output == f'{kept} | Error: {kept} | {{"a\\u0000b\ufffdc":["a\\u0000b\ufffdc"]}}'
        with pytest.raises(errors.CallFailedError, match=kept):
            alice.ask(calling("crash")).get(PATIENCE)
        rig.script.append(Status(400, rb'{"error":{"message":"a\u0000b\ud800c"}}'))
        with pytest.raises(errors.ModelError, match="b\ufffdc"):
            alice.ask("refuse it").get(PATIENCE)
    rig.still_answers(agent)


def test_an_approval_outlives_a_change_of_instructions(rig):
    refund = gated(rig, "refund")
    waiting = suspend(rig, rig.agent(refund, instructions="Be brief.", version="1"), calling("refund"))
    changed = rig.agent(refund, instructions="Be kind.", version="2")
    with rig.open(changed) as system:
        assert system.ref(ALICE).approve(waiting.pending[0].call_id).get(PATIENCE).output == "refund done"
    prompts = [request.json["messages"][0]["content"] for request in rig.server.requests]
    assert prompts == ["Be brief.", "Be kind."]
    rig.still_answers(changed)


@pytest.mark.parametrize(("deployed", "reason"), [("desk", "no tool 'refund'"), ("other", "named 'desk'")])
def test_a_deploy_without_the_tool_or_agent_blocks_until_a_rollback(rig, deployed, reason):
    agent = rig.agent(gated(rig, "refund"))
    waiting = suspend(rig, agent, calling("refund"))
    with rig.open(rig.agent(name=deployed)) as system:
        current = system.ref(ALICE).status().get(PATIENCE).current
        assert current.status == "blocked" and reason in current.reason
        assert system.ref(ALICE).approve(waiting.pending[0].call_id).get(PATIENCE).status == "blocked"
    with rig.open(agent):
        until(lambda: rig.journal_has("ended"))  # with nobody asking
    rig.still_answers(agent)
    assert rig.ledger.read() == ["refund"]


def test_get_on_the_systems_own_loop_is_an_error(rig):
    async def main():
        async with rig.open(rig.agent()) as system:
            asked = system.ref(ALICE).ask("hi")
            with pytest.raises(errors.DeadlockError, match="use await"):
                asked.get()
            return await asked

    assert asyncio.run(main()).output == "echo: hi"
    rig.still_answers(rig.agent())


@pytest.mark.parametrize("name", ["relay", "relay_async"])
@pytest.mark.parametrize("route", [[ALICE], ["desk/bob", ALICE]])
def test_a_cycle_of_asks_is_an_error_that_names_it(rig, name, route):
    def onward(to):
        return system.ref(to[0]).ask(calling((name, {"to": to[1:]})))

    def relay(to: list[str]):
        return onward(to).get().output

    async def relay_async(to: list[str]):
        return (await onward(to)).output

    agent, cycle = rig.agent(relay, relay_async), " -> ".join([[ALICE, *route][-2], *route[::-1]])
    with rig.open(agent) as system, pytest.raises(errors.CallFailedError, match=f"DeadlockError: {cycle}"):
        system.ref(ALICE).ask(calling((name, {"to": route}))).get(PATIENCE)
    rig.still_answers(agent)


def test_with_works_inside_a_running_loop(rig):
    async def cell():
        with rig.open(rig.agent()) as system:
            alice = system.ref(ALICE)
            return alice.ask("a").get(PATIENCE).output, (await alice.ask("b")).output

    assert asyncio.run(cell()) == ("echo: a", "echo: b")
    rig.still_answers(rig.agent())


def test_forked_workers_get_a_clear_error_and_harm_nothing(rig):
    def refused(use, error, match):
        def worker():
            with pytest.raises(error, match=match):
                use()

        return worker

    agent = rig.agent()
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        alice.ask("before").get(PATIENCE)
        workers = [
            lambda: (system.close(), gc.collect()),  # as leaving the `with` block would
            refused(lambda: alice.ask("hi"), errors.ClosedError, "fork"),
            refused(alice.transcript, errors.ClosedError, "fork"),
            refused(rig.open(agent).start, errors.OwnershipError, "fork"),
        ]
        assert [exit_code(pid) for pid in list(map(fork, workers))] == [0] * 4
        assert alice.ask("after").get(PATIENCE).output == "echo: after"
        assert said(alice, "user") == ["before", "after"]
    rig.still_answers(agent)


def test_a_second_process_is_told_the_owner_and_can_read(rig):
    def own():
        with rig.open(agent) as system:
            system.ref(ALICE).ask("hi").get(PATIENCE)
            rig.ledger.write("open")
            signal.pause()

    agent = rig.agent()
    owner = fork(own)
    try:
        until(rig.ledger.read)
        with pytest.raises(errors.OwnershipError, match=f"pid {owner} "):
            rig.open(agent).start()
        with Persistence(rig.store) as stored:
            assert [message.text for message in stored.transcript(ALICE)] == ["hi", "echo: hi"]
    finally:
        os.kill(owner, signal.SIGKILL)
        exit_code(owner)
    rig.still_answers(agent)


@pytest.mark.slow
def test_the_store_grows_to_a_gigabyte_under_a_reader(rig):
    def fetch(number: int):
        return f"{number:016}" * (1_000_000)

    def read():
        until(lambda: "open" in rig.ledger.read())
        with Persistence(rig.store) as stored:
            for number in range(68):
                until(lambda: len(stored.transcript(f"desk/{number}")) == 4)  # noqa: B023
                results = [
                    each.fact for each in stored.journal(f"desk/{number}") if each.type == "call_ended"
                ]
                assert results[0].value == fetch(number)

    agent, reader = rig.agent(tool(fetch, max_result_chars=16)), fork(read)
    try:
        with rig.open(agent) as system:
            rig.ledger.write("open")
            for number in range(68):
                system.ref(f"desk/{number}").ask(calling(fetch={"number": number})).get(PATIENCE)
        assert exit_code(reader) == 0
        assert (rig.store / "data.mdb").stat().st_size > 1 << 30
        rig.still_answers(agent, address="desk/0")
    finally:
        (rig.store / "data.mdb").unlink()


@pytest.mark.parametrize(
    ("conversations", "limits"),
    [(500, Limits(max_idle=20)), pytest.param(10_000, Limits(), marks=pytest.mark.slow)],
)
def test_resources_level_off_over_many_conversations(rig, conversations, limits):
    def converse(start, stop):
        for first in range(start, stop, 10):
            for asked in [system.ref(f"desk/{n}").ask(f"I am {n}") for n in range(first, first + 10)]:
                asked.get(PATIENCE)
        rig.server.requests.clear()
        gc.collect()
        return sys.getallocatedblocks(), threading.active_count(), len(os.listdir("/dev/fd"))

    agent, half = rig.agent(), conversations // 2
    with rig.open(agent, limits=limits) as system:
        blocks, threads, descriptors = converse(0, half)
        more_blocks, more_threads, more_descriptors = converse(half, conversations)
    # Two blocks a conversation are the store's cache of stream heads, which stops at 20,000 entries.
    assert more_blocks - blocks < 2 * half + 2000
    assert more_threads <= threads and more_descriptors <= descriptors + 20  # both ends of ten connections
    rig.still_answers(agent, address="desk/0")
    assert rig.server.requests[-1].json["messages"][0]["content"] == "I am 0"


def test_each_tool_sees_the_context_of_its_own_request(rig):
    @tool(requires_approval=True)
    def whose(ctx: ToolContext):
        return ctx.context["tenant"]

    def send_both(alice):
        at_once(lambda name: alice.tell(calling("whose"), name, {"tenant": name}).get(PATIENCE), ["a", "b"])
        die()

    agent, outputs = rig.agent(whose), {}
    rig.killed(agent, send_both)
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        for accepted in facts(alice, "accepted"):
            pending = alice.result(accepted.execution_id).get(PATIENCE).pending[0]
            outputs[accepted.submit.key] = alice.approve(pending.call_id, by="c").get(PATIENCE).output
    assert outputs == {"a": "a", "b": "b"}
    rig.still_answers(agent)
