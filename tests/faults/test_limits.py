"""Each limit admits what is at it, and refuses what is past it with a typed error and nothing stored."""

import asyncio

import pytest

from repertory import ActorSystem, File, Limits, errors, tool
from repertory.testing import FunctionModel, call
from tests.agent.rig import ALICE, PATIENCE, calling, facts

MOST = 16 * 1024 * 1024


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = []
    value.append(value)
    return value


def never_answers(rig):
    return rig.agent(model=FunctionModel(lambda _: asyncio.Event().wait()))


@pytest.mark.parametrize(
    ("send", "error", "cause"),
    [
        (lambda ref: ref.tell("x" * (MOST + 1)), errors.LimitError, "the message"),
        (lambda ref: ref.tell("é" * (MOST // 2 + 1)), errors.LimitError, "the message"),
        (lambda ref: ref.tell(["x", File(bytes(MOST), "image/png")]), errors.LimitError, "files"),
        (lambda ref: ref.tell("hi", context="x" * (MOST + 1)), errors.LimitError, "the context"),
        (lambda ref: ref.tell("hi", context=nested(101)), errors.LimitError, "nested"),
        (lambda ref: ref.tell("hi", context=nested(100_000)), errors.LimitError, "nested"),
        (lambda ref: ref.tell("hi", context=cycle()), errors.LimitError, "nested"),
        (lambda ref: ref.tell("hi", context=2**64), errors.LimitError, "64 bits"),
        (lambda ref: ref.tell("hi", key="é" * 129), errors.LimitError, "258 bytes"),
        (lambda ref: ref.resolve("call", "succeeded", "x" * (MOST + 1)), errors.LimitError, "limit"),
        (lambda ref: ref.tell("hi", context=float("nan")), errors.InputError, "nan"),
        (lambda ref: ref.tell("hi", context=object()), errors.InputError, "not JSON"),
        (lambda ref: ref.tell("hi", key=7), errors.InputError, "the key"),
        (lambda ref: ref.tell("hi", after=-1), errors.InputError, "after"),
        (lambda ref: ref.tell("hi", deadline=float("inf")), errors.InputError, "deadline"),
        (lambda ref: ref.tell("hi", if_busy="wait"), errors.InputError, "if_busy"),
        (lambda ref: ref.tell({"text": "hi"}), errors.InputError, "takes text"),
    ],
)
def test_a_bad_input_is_refused_by_the_call_itself(rig, send, error, cause):
    with rig.open(rig.agent()) as system:
        with pytest.raises(error, match=cause):
            send(system.ref(ALICE))
        assert system.ref(ALICE).journal().get(PATIENCE) == []


def test_addresses(rig):
    with rig.open(rig.agent()) as system:
        with pytest.raises(errors.LimitError, match="257 bytes"):
            system.ref("desk/" + "x" * 257)
        for address in "desk", "desk/", "/alice", "desk/a\0b", "~desk/alice":
            with pytest.raises(errors.InputError):
                system.ref(address)
        with pytest.raises(errors.NotFoundError, match="this system has: desk"):
            system.ref("dsek/alice").ask("hi")


def test_what_is_at_the_limits_is_stored_and_read_back(rig):
    @tool(requires_approval=True, max_result_chars=5)
    def fetch(value):
        return [value[0], "x"] if isinstance(value, list) else "x" * MOST

    agent = rig.agent(fetch, name="n" * 64)
    address, context = f"{agent.name}/{'é' * 128}", nested(100)
    with rig.open(agent, limits=Limits(snapshot_every=1)) as system:
        message = calling(("fetch", {"value": nested(99)}), ("fetch", {"value": 0}))
        result = system.ref(address).ask(message, key="k" * 256, context=context).get(PATIENCE)
        system.ref(address).tell("x" * MOST, after=3600).get(PATIENCE)
    with rig.open(agent) as system:
        ref = system.ref(address)
        for pending in result.pending:
            result = ref.approve(pending.call_id).get(PATIENCE)
        assert (result.status, result.context) == ("completed", context)
        assert [fact.value for fact in facts(ref, "call_ended")] == [[nested(98), "x"], "x" * MOST]
        assert len(facts(ref, "accepted")[1].submit.input) == MOST


@pytest.mark.parametrize("make", [lambda: "x" * (MOST + 1), lambda: nested(101), cycle])
def test_a_result_past_a_limit_fails_the_execution_and_is_not_stored(rig, make):
    agent = rig.agent(tool(make, name="fetch"))
    with rig.open(agent) as system, pytest.raises(errors.CallFailedError, match="cannot be kept") as caught:
        system.ref(ALICE).ask(calling("fetch")).get(PATIENCE)
    assert caught.value.details["cause"] == "LimitError"
    assert (rig.store / "data.mdb").stat().st_size < MOST / 4
    rig.still_answers(agent)


def test_a_huge_exception_is_cut(rig):
    def fetch():
        raise ValueError("x" * MOST)

    with rig.open(rig.agent(fetch)) as system, pytest.raises(errors.CallFailedError, match="xxx"):
        system.ref(ALICE).ask(calling("fetch")).get(PATIENCE)
    assert (rig.store / "data.mdb").stat().st_size < MOST / 4


def test_what_is_no_store_is_refused():
    with pytest.raises(errors.InputError, match="not NoneType"):
        ActorSystem(None, []).start()


def test_arguments_nested_past_the_limit_go_back_to_the_model(rig):
    rig.script.append(call("fetch", '{"value":' + "[" * 50_000 + "]" * 50_000 + "}"))
    with rig.open(rig.agent(tool(lambda value: "ran", name="fetch"))) as system:
        assert system.ref(ALICE).ask("go").get(PATIENCE).output.startswith("Error: Invalid arguments")


def test_a_full_address_refuses_only_new_inputs(rig):
    agent = rig.agent(tool(rig.effect("refund"), requires_approval=True))
    with rig.open(agent, limits=Limits(max_pending=3)) as system:
        alice = system.ref(ALICE)
        pending = alice.ask(calling("refund")).get(PATIENCE).pending[0]
        queued = [alice.tell(text, key=text).get(PATIENCE) for text in "abc"]
        before = alice.journal().get()
        for refused in alice.tell("d"), alice.tell("d", after=60):
            with pytest.raises(errors.OverloadedError, match="3 messages waiting"):
                refused.get(PATIENCE)
        assert alice.tell("c", key="c").get(PATIENCE) == queued[2] and alice.journal().get() == before
        assert system.ref("desk/bob").ask("hi").get(PATIENCE).output == "echo: hi"
        assert alice.approve(pending.call_id).get(PATIENCE).output == "refund done"
        assert alice.result(queued[2]).get(PATIENCE).output == "echo: c"
    rig.still_answers(agent)


def test_a_full_backlog_refuses_until_there_is_room(rig):
    with rig.open(never_answers(rig), limits=Limits(max_backlog=3)) as system:
        for address in ALICE, ALICE, "desk/bob":
            system.ref(address).tell("hi").get(PATIENCE)
        with pytest.raises(errors.OverloadedError, match="3 unfinished"):
            system.ref("desk/carol").tell("hi").get(PATIENCE)
        assert system.ref("desk/carol").journal().get() == []
        assert system.ref("desk/bob").cancel().get(PATIENCE)
        system.ref("desk/carol").tell("hi").get(PATIENCE)


@pytest.mark.parametrize("addresses", [1, 4, 200])
def test_a_burst_cannot_overshoot_the_backlog(rig, addresses):
    async def main():
        async with rig.open(never_answers(rig), limits=Limits(max_backlog=20)) as system:
            sent = []
            for number in range(200):
                sent.append(system.ref(f"desk/{number % addresses}").tell("hi"))
                if number % 10 == 0:
                    await asyncio.sleep(0)
            return await asyncio.gather(*sent, return_exceptions=True)

    assert [type(each) for each in asyncio.run(main())] == [str] * 20 + [errors.OverloadedError] * 180


@pytest.mark.parametrize("limit", ["max_pending", "max_backlog", "max_threads", "snapshot_every"])
def test_a_limit_that_would_stop_everything_is_refused(limit):
    with pytest.raises(errors.InputError, match=limit):
        Limits(**{limit: 0})
