"""States that ask agents and other workflows."""

from dataclasses import dataclass

import pytest
from workflow_kit import WAIT, Gates, Notes, agent, completed, notes, says, until

from repertory import END, ActorSystem, Persistence, errors, tool
from repertory.events import AssistantMessage
from repertory.testing import call
from repertory.workflow import Ask


def outputs(state, replies):
    return {"log": [reply.error.code if reply.error else str(reply.output) for reply in replies]}


def asking(child, messages, name="flow", **options):
    options.setdefault("join", outputs)
    flow = notes(name).ask_state("ask", lambda: [Ask(child, m) for m in messages], uses=[child], **options)
    return flow.transition("ask", END)


def gated(gates):
    async def answer(messages):
        text = await gates.through(messages[-1].text)
        return errors.AuthError(text) if text.startswith("bad") else text

    return agent("gated", answer)


def ended(ref):
    return sum(entry.type == "child_ended" for entry in ref.journal().get(WAIT))


def test_children_run_within_a_bound_and_join_in_the_order_asked(tmp_path):
    gates = Gates()
    flow = asking(
        gated(gates), "abcd", max_concurrency=2, on_reply=lambda s, reply: {"log": [reply.output * 2]}
    )
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        asked = ref.ask({})
        for done, name in enumerate("bcda"):
            until(lambda name=name: name in gates.entered)
            assert sum(entry.type == "child_asked" for entry in ref.journal().get(WAIT)) == min(done + 2, 4)
            gates.open(name)
            until(lambda done=done: ended(ref) > done)
        result = asked.get(WAIT)
    assert result.output.log == ["bb", "cc", "dd", "aa", "a", "b", "c", "d"]
    assert result.usage.model_calls == 4


def test_one_ask_gives_one_typed_reply_and_none_joins_at_once(tmp_path):
    @dataclass
    class Total:
        value: int

    adder = agent("adder", lambda messages: '{"value": 4}', output_type=Total)
    flow = notes().ask_state(
        "one",
        lambda: Ask("adder", "2+2", tag={"why": "sum"}),
        uses=[adder],
        join=lambda state, reply: {"count": reply.output.value, "log": [reply.tag["why"]]},
    )
    flow.ask_state("none", lambda state: [], join=lambda state, replies: {"log": [repr(replies)]})
    with ActorSystem(tmp_path, [flow.transition("one", "none").transition("none", END)]) as system:
        events = list(system.ref("flow/1").stream({}))
    assert events[-1].result.output == Notes(4, ["sum", "[]"])
    assert [event.text for event in events if isinstance(event, AssistantMessage)] == ['{"value": 4}']


def test_the_first_failure_by_position_is_raised_and_nothing_more_starts(tmp_path):
    gates = Gates()
    with ActorSystem(tmp_path, [asking(gated(gates), ["bad0", "bad1", "c"], max_concurrency=2)]) as system:
        asked = system.ref("flow/1").ask({})
        gates.open("bad1")
        until(lambda: ended(system.ref("flow/1")))
        gates.open("bad0")
        with pytest.raises(errors.AuthError, match="bad0"):
            asked.get(WAIT)
    assert "c" not in gates.entered


def test_errors_can_be_kept_or_taken_by_a_transition(tmp_path):
    gates = Gates()
    gates.open("a", "bad")
    child = gated(gates)
    keeps = asking(child, ["bad", "a", "slow"], "keeps", on_error="keep", timeout=1)
    recovers = asking(child, ["bad"], "recovers")
    recovers.transition("ask", END, on_failure=True, action=lambda state, error: {"log": [error.code]})
    with ActorSystem(tmp_path, [keeps, recovers]) as system:
        assert system.ref("recovers/1").ask({}).get(WAIT).output.log == ["model_auth"]
        assert system.ref("keeps/1").ask({}).get(WAIT).output.log == ["model_auth", "a", "deadline"]


def test_retry_keeps_good_replies_and_failed_children_go_on_where_they_stopped(tmp_path):
    done, broken = [], [True]

    def charge(what: str) -> str:
        done.append(what)
        return what

    def answer(messages):
        if messages[-1].role == "user":
            return call("charge", what=messages[-1].text)
        return errors.AuthError("no credit") if broken and messages[-1].text == "b" else messages[-1].text

    payer = agent("payer", answer, tools=[charge])
    inner = notes("inner").state("first", lambda: done.append("inner"))
    inner.state("second", lambda: {"count": 1 // (not broken)}).transition("first", "second")
    asks = [Ask(payer, "a"), Ask(payer, "b"), Ask(inner.transition("second", END), {})]
    flow = notes().ask_state("ask", lambda: asks, uses=[payer, inner], join=outputs).transition("ask", END)
    with ActorSystem(tmp_path, [flow]) as system, pytest.raises(errors.AuthError) as raised:
        system.ref("flow/1").ask({}).get(WAIT)
    broken.clear()
    with ActorSystem(tmp_path, [flow]) as system:
        output = system.ref("flow/1").retry(raised.value.execution_id).get(WAIT).output
    assert output.log == ["a", "b", str(Notes(1))]
    assert sorted(done) == ["a", "b", "inner"]


def test_retry_does_not_repeat_the_work_of_a_sibling_that_was_cancelled(tmp_path):
    done, broken = [], [True]
    fails = notes("fails").state("a", lambda: {"count": 1 // (not broken)}).transition("a", END)
    waits = notes("waits").wait_state("b", lambda: done.append("notice")).transition("b", END, on="go")
    flow = notes().ask_state("ask", lambda: [Ask(fails, {}), Ask(waits, {})], uses=[fails, waits])
    with ActorSystem(tmp_path, [flow.transition("ask", END)]) as system:
        ref = system.ref("flow/1")
        with pytest.raises(errors.CallFailedError) as raised:
            ref.ask({}).get(WAIT)
        broken.clear()
        assert ref.retry(raised.value.execution_id).get(WAIT).status == "waiting"
        assert ref.signal("go").get(WAIT).status == "completed"
    assert done == ["notice"]


def test_retry_does_not_show_on_reply_a_kept_failure_twice(tmp_path):
    broken, child = [True], agent("child", lambda messages: errors.AuthError("no"))
    flow = asking(
        child,
        ["a"],
        on_error="keep",
        on_reply=lambda state, reply: {"log": [reply.error.code]},
        join=lambda: {"count": 1 // (not broken)},
    )
    with ActorSystem(tmp_path, [flow]) as system:
        with pytest.raises(errors.CallbackError) as raised:
            system.ref("flow/1").ask({}).get(WAIT)
        broken.clear()
        assert system.ref("flow/1").retry(raised.value.execution_id).get(WAIT).output == Notes(
            1, ["model_auth"]
        )


def test_a_member_keeps_its_history_for_one_run(tmp_path):
    worker = agent("worker", lambda messages: "".join(m.text for m in messages if m.role == "user"))

    def more(state, reply):
        yield {"count": state.count + 1}
        if state.count < 2:
            yield Ask(worker, "bc"[state.count], member=reply.member)

    flow = notes().ask_state("pool", lambda: [Ask(worker, "a", member="w")], on_reply=more, join=outputs)
    flow.ask_state("again", lambda: [Ask(worker, "d", member="w"), Ask(worker, "e")], join=outputs)
    with ActorSystem(tmp_path, [worker, flow.transition("pool", "again").transition("again", END)]) as system:
        for _ in range(2):
            assert system.ref("flow/1").ask({}).get(WAIT).output.log == ["a", "ab", "abc", "abcd", "e"]


def test_asking_again_for_ever_is_stopped(tmp_path):
    echo = agent("echo", lambda messages: "x")
    flow = notes(max_steps=3).ask_state("ask", lambda: Ask(echo, "x"), on_reply=lambda: Ask(echo, "x"))
    with ActorSystem(tmp_path, [echo, flow.transition("ask", END)]) as system:
        with pytest.raises(errors.ExecutionLimitError):
            system.ref("flow/1").ask({}).get(WAIT)
        assert len(echo.model.requests) == 3


@pytest.mark.parametrize(
    ("ask", "error", "said"),
    [
        (lambda: Ask("nobody", "hi"), errors.NotFoundError, "nobody"),
        (lambda: Ask("echo", 7), errors.InputError, "takes text"),
        (lambda: "echo", errors.CallbackError, "must return Asks"),
        (lambda: [{"cuont": 1}], errors.CallbackError, "no field"),
        (lambda: Ask("flow", {}), errors.ExecutionLimitError, "nested"),
    ],
)
def test_a_bad_ask_fails_the_run(tmp_path, ask, error, said):
    flow = notes().ask_state("ask", ask, uses=[agent("echo", str)]).transition("ask", END)
    with ActorSystem(tmp_path, [flow]) as system, pytest.raises(error, match=said):
        system.ref("flow/1").ask({}).get(WAIT)


@pytest.mark.parametrize("how", ["until", "event", "timer", "cancel"])
def test_leaving_early_cancels_the_children(tmp_path, how):
    gates = Gates()
    flow = asking(
        gated(gates), "ab", on_reply=lambda: {"count": 1}, until=lambda state: state.count and how == "until"
    )
    flow.transition("ask", END, on="stop", action=says("event"))
    flow.transition(
        "ask", END, after=lambda s: 0 if s.count and how == "timer" else 999, action=says("timer")
    )
    with ActorSystem(tmp_path, [flow]) as system:
        ref = system.ref("flow/1")
        execution_id = ref.tell({}).get(WAIT)
        until(lambda: len(gates.entered) == 2)
        gates.open("b")
        until(lambda: ended(ref))
        if how in ("event", "cancel"):
            (ref.signal("stop") if how == "event" else ref.cancel()).get(WAIT)
        assert until(lambda: gates.cancelled) == ["a"]
        if how != "cancel":
            assert completed(ref, execution_id).output.log == ["b" if how == "until" else how]


def test_a_childs_gated_call_is_approved_at_the_parent_after_a_restart(tmp_path):
    paid = []

    @tool(requires_approval=True)
    def pay() -> str:
        paid.append(1)
        return "paid"

    payer = agent("payer", lambda m: m[-1].text if m[-1].role == "tool" else call("pay"), tools=[pay])
    flow = asking(asking(payer, ["go"], "inner"), [{}])
    with ActorSystem(tmp_path, [flow]) as system:
        result = system.ref("flow/1").ask({}).get(WAIT)
    assert (result.status, result.state, paid) == ("suspended", "ask", [])
    with ActorSystem(tmp_path, [flow]) as system:
        output = system.ref("flow/1").approve(result.pending[0].call_id).get(WAIT).output
    assert (output.log, paid, len(payer.model.requests)) == ([str(Notes(0, ["paid"]))], [1], 2)


def waiter():
    flow = notes("waiter").wait_state("wait")
    return flow.transition("wait", END, on="go", guard=lambda s, n: n > 0, action=lambda s, n: {"count": n})


@pytest.mark.parametrize("depth", [1, 3])
def test_a_waiting_child_is_signalled_at_the_hosts_address(tmp_path, depth):
    flow = waiter()
    for level in range(depth):
        flow = asking(flow, [{}], f"level{level}", join=lambda state, got: {"count": got[0].output.count})
    with ActorSystem(tmp_path, [flow]) as system:
        result = system.ref(flow, "1").ask({}).get(WAIT)
    assert (result.status, result.reason) == ("waiting", "wait waits for go")
    with ActorSystem(tmp_path, [flow]) as system:
        ref, key = system.ref(flow, "1"), "k" * 256
        for event, said in [("go", "no guard"), ("stop", "takes go")]:
            with pytest.raises(errors.RefusedError, match=said):
                ref.signal(event, 0, key=key).get(WAIT)
            assert ref.result(result.execution_id).get(WAIT).wait == result.wait
        for _ in range(2):
            assert ref.signal("go", 7, key=key, wait=result.wait).get(WAIT).output.count == 7


def test_among_several_waiting_children_the_wait_says_which(tmp_path):
    with ActorSystem(tmp_path, [asking(waiter(), [{}, {}])]) as system:
        ref = system.ref("flow/1")
        first = ref.ask({}).get(WAIT)
        with pytest.raises(errors.RefusedError, match="say which"):
            ref.signal("go", 1).get(WAIT)
        second = ref.signal("go", 1, wait=first.wait).get(WAIT)
        with pytest.raises(errors.RefusedError, match="is over"):
            ref.signal("go", 1, wait=first.wait).get(WAIT)
        assert ref.signal("go", 2, wait=second.wait).get(WAIT).output.log == [str(Notes(1)), str(Notes(2))]


def test_asks_queued_at_a_waiting_member_do_not_hang_the_caller(tmp_path):
    child = waiter()
    flow = notes().ask_state("ask", lambda: [Ask(child, {}, member="one")] * 2, uses=[child], join=outputs)
    with ActorSystem(tmp_path, [flow.transition("ask", END)]) as system:
        ref = system.ref("flow/1")
        assert ref.ask({}).get(WAIT).status == "waiting"
        assert ref.signal("go", 1).get(WAIT).status == "waiting"
        assert ref.signal("go", 2).get(WAIT).output.log == [str(Notes(1)), str(Notes(2))]


def test_the_journal_grows_in_step_with_the_number_of_children(tmp_path):
    child = notes("child").state("a").transition("a", END)
    flows = [asking(child, [{}] * count, f"of{count}", max_concurrency=8) for count in (50, 100)]
    with ActorSystem(tmp_path, flows) as system, Persistence(tmp_path) as stored:
        assert [len(system.ref(flow, "1").ask({}).get(WAIT).output.log) for flow in flows] == [50, 100]
        small, large = (len(repr(stored.journal(f"{flow.name}/1"))) for flow in flows)
    assert large < 2.1 * small
