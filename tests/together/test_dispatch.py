import asyncio
from dataclasses import dataclass

import pytest
from together_kit import WAIT, Stuck, agent, behind_triage, paying

from repertory import ActorSystem, File, errors, tool
from repertory.patterns import Dispatch
from repertory.testing import call


def outputs(result):
    return [answer.output for answer in result.output]


def shouting(name="shout"):
    def answer(messages):
        text = messages[-1].text
        return errors.AuthError(text) if text.startswith("bad") else text.upper()

    return agent(name, answer)


def test_children_run_side_by_side_within_the_bound_and_answer_in_input_order(tmp_path):
    running, peak, full = set(), [], asyncio.Barrier(5)

    async def answer(messages):
        [message] = messages
        running.add(message.text)
        peak.append(len(running))
        await full.wait()
        await asyncio.sleep(-int(message.text) % 5 / 1000)
        running.remove(message.text)
        return message.text

    inputs = [str(number) for number in range(40)]
    with ActorSystem(tmp_path, [Dispatch("fan", agent("echo", answer), max_concurrency=5)]) as system:
        assert outputs(system.ref("fan/a").ask(inputs).get(WAIT)) == inputs
        assert system.ref("fan/a").ask([]).get().output == []
    assert max(peak) == 5


def test_pairs_go_to_any_kind_of_definition_and_keep_their_types(tmp_path):
    @dataclass
    class Price:
        cents: int

    desk = behind_triage(agent("pricer", lambda messages: '{"cents": 5}', output_type=Price))
    inner, shout = Dispatch("inner", desk), shouting()
    with ActorSystem(tmp_path, [Dispatch("fan", [shout, desk, inner])]) as system:
        result = system.ref("fan/a").ask([(shout, "a"), ("desk", "b"), (inner, ["c"])]).get()
    first, second, third = result.output
    assert (first.agent, first.output, second.agent, second.output) == ("shout", "A", "pricer", Price(5))
    assert [each.output for each in third.output] == [Price(5)]
    with ActorSystem(tmp_path, []) as system:
        stored = system.ref("fan/a").result(result.execution_id).get().output
    assert stored[1] == {"agent": "pricer", "output": {"cents": 5}}


def test_an_input_can_hold_files(tmp_path):
    reader, pdf = shouting(), File(b"%PDF\xff", "application/pdf", "a.pdf")
    with ActorSystem(tmp_path, [Dispatch("fan", reader, max_concurrency=1)]) as system:
        assert outputs(system.ref("fan/a").ask(["plain", ["see", pdf]]).get()) == ["PLAIN", "SEE"]
    assert reader.model.requests[1].messages[0].parts[1] == pdf


def test_the_first_error_by_position_is_raised_though_a_later_one_came_sooner(tmp_path):
    async def answer(messages):
        while messages[-1].text == "first" and not await one_has_ended():
            await asyncio.sleep(0.002)
        return errors.AuthError(messages[-1].text)

    async def one_has_ended():
        return any(entry.type == "child_ended" for entry in await system.ref("fan/a").journal())

    with ActorSystem(tmp_path, [Dispatch("fan", agent("w", answer))]) as system:
        run = system.ref("fan/a").ask(["first", "second"])
        with pytest.raises(errors.AuthError, match="first"):
            run.get(WAIT)


def test_a_failure_waits_for_a_later_call_whose_outcome_is_unknown(tmp_path):
    def answer(messages):
        last = messages[-1]
        return (
            errors.AuthError("no key") if last.text == "bad" else last.text if last.call_id else call("wire")
        )

    async def wire():
        await asyncio.Event().wait()

    with ActorSystem(
        tmp_path, [Dispatch("fan", agent("w", answer, tools=[tool(wire, timeout=0.01)]))]
    ) as system:
        [pending] = system.ref("fan/a").ask(["bad", "good"]).get(WAIT).pending
        with pytest.raises(errors.AuthError):
            system.ref("fan/a").resolve(pending.call_id, "succeeded", result="sent").get(WAIT)


def test_each_outcome_can_be_kept(tmp_path):
    with ActorSystem(tmp_path, [Dispatch("fan", shouting(), on_error="keep")]) as system:
        good, bad = system.ref("fan/a").ask(["good", "bad key"]).get().output
    assert (good.error, good.output) == (None, "GOOD") and isinstance(bad.error, errors.AuthError)
    with pytest.raises(errors.AuthError, match="bad key"):
        _ = bad.output


def test_a_child_that_takes_too_long_is_cancelled(tmp_path):
    fan = Dispatch("fan", agent("slow", Stuck().wait), on_error="keep", timeout=0.05)
    with ActorSystem(tmp_path, [fan]) as system:
        [answer] = system.ref("fan/a").ask(["x"]).get(WAIT).output
    assert isinstance(answer.error, errors.DeadlineError)


def test_a_retry_runs_only_what_failed_or_never_started(tmp_path):
    replies = iter(["A", errors.AuthError("no key"), "B", "C"])
    fan = Dispatch("fan", agent("w", lambda messages: next(replies)), max_concurrency=1)
    with ActorSystem(tmp_path, [fan]) as system, pytest.raises(errors.AuthError) as caught:
        system.ref("fan/a").ask(["a", "b", "c"]).get()
    with ActorSystem(tmp_path, [fan]) as system:
        result = system.ref("fan/a").retry(caught.value.execution_id).get()
    assert (outputs(result), result.usage.model_calls) == (["A", "B", "C"], 3)


def test_after_a_restart_midway_the_rest_finish_in_the_other_order(tmp_path):
    paid = []
    fan = Dispatch("fan", paying("payer", paid))
    with ActorSystem(tmp_path, [fan]) as system:
        calls = {p.arguments["what"]: p.call_id for p in system.ref("fan/a").ask(list("abc")).get().pending}
    for what in "cba":
        with ActorSystem(tmp_path, [fan]) as system:
            result = system.ref("fan/a").approve(calls[what]).get()
    assert (paid, outputs(result)) == (list("cba"), ["paid a", "paid b", "paid c"])


@pytest.mark.slow
def test_what_is_stored_is_linear_in_the_number_of_children(tmp_path):
    def stored(count):
        with ActorSystem(tmp_path, [Dispatch("fan", shouting())]) as system:
            ref = system.ref(f"fan/{count}")
            assert len(ref.ask([f"{n:0100}" for n in range(count)]).get().output) == count
            return sum(len(repr(entry.fact)) for entry in ref.journal().get())

    assert stored(1000) < 11 * stored(100)


@pytest.mark.parametrize(
    ("address", "message", "complaint"),
    [
        ("one/a", "text", "a list of inputs"),
        ("one/a", ["fine", 7], "input 1: an agent takes text"),
        ("many/a", ["ab"], "not an .agent, input. pair"),
        ("many/a", [("nobody", "x")], "no agent 'nobody'; it has: shout"),
    ],
)
def test_a_bad_input_is_refused_before_any_child_starts(tmp_path, address, message, complaint):
    shout = shouting()
    with ActorSystem(tmp_path, [Dispatch("one", shout), Dispatch("many", [shout])]) as system:
        with pytest.raises(errors.InputError, match=complaint):
            system.ref(address).ask(message)
        assert system.ref(address).journal().get() == []


@pytest.mark.parametrize(
    "options", [{"agents": []}, {"agents": "shout"}, {"max_concurrency": 0}, {"on_error": "skip"}]
)
def test_a_bad_definition_is_refused(options):
    with pytest.raises(errors.DefinitionError):
        Dispatch("fan", **{"agents": shouting(), **options})
