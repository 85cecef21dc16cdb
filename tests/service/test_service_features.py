"""What a multi-tenant service needs: context, notices, retries, interruptions, outages and deploys."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from repertory import Agent, Persistence, ToolContext, ToolError, errors, tool
from repertory.codecs.messages import Reply, Text
from repertory.testing import FunctionModel, ScriptedModel, call
from repertory.testing.strict_server import Stall, Status, StrictServer
from tests.agent.rig import ALICE, PATIENCE, calling, die, ended, facts, said, until

ACME = {"tenant": "acme"}


def gated(rig):
    return tool(rig.effect("refund"), requires_approval=True)


def test_context_reaches_every_callback_child_and_follow_up(rig):
    seen = []

    def note(place):
        return lambda ctx, *_: seen.append((place, ctx.context)) or ""

    def predicate(ctx: ToolContext):
        return note("predicate")(ctx)

    @tool(requires_approval=predicate)
    def look(ctx: ToolContext, follow_up: bool = False):
        note(f"tool at {ctx.address[0]}")(ctx)
        ctx.context["tenant"] = "changed"
        if follow_up:
            ctx.tell("desk/later", calling("look"), after=0.01)

    child = rig.agent(look, name="child")
    agent = rig.agent(
        look, child.as_tool(), instructions=note("instructions"), before_llm_input=[note("hook")]
    )
    with rig.open(agent) as system:
        message = calling(look={"follow_up": True}, child={"input": calling("look")})
        assert system.ref(ALICE).ask(message, context=ACME).get(PATIENCE).context == ACME
        until(lambda: facts(system.ref("desk/later"), "ended"))
    places = [place for place, _ in seen]
    assert set(places) == {"predicate", "instructions", "hook", "tool at d", "tool at ~"}
    assert places.count("tool at d") == 2 and all(context == ACME for _, context in seen)


def test_on_result_is_told_of_each_rest_and_end_but_not_of_children(rig):
    told, child = [], rig.agent(gated(rig), name="child")
    with rig.open(rig.agent(child.as_tool()), on_result=told.append) as system:
        alice = system.ref(ALICE)
        first = alice.tell(calling(child={"input": calling("refund")}), context=ACME).get(PATIENCE)
        alice.approve(until(lambda: told)[0].pending[0].call_id).get(PATIENCE)
        rig.script.append(Status(401))
        second = alice.tell("hi", context=ACME, after=0.01).get(PATIENCE)
        until(lambda: len(told) == 3)
    expected = [(first, "suspended"), (first, "completed"), (second, "failed")]
    assert [(each.execution_id, each.status) for each in told] == expected
    assert all((each.address, each.context) == (ALICE, ACME) for each in told)
    assert len({each.key for each in told}) == 3 and isinstance(told[2].error, errors.AuthError)


def test_on_result_is_repeated_under_one_key_after_a_failure_or_a_kill(rig):
    def fail_then_die(result):
        rig.ledger.write(result.key)
        return die() if len(rig.ledger.read()) == 2 else 1 / 0

    async def succeed(result):
        rig.ledger.write(result.key)
        outputs.append(result.output)

    outputs = []
    rig.killed(rig.agent(), lambda alice: alice.tell("hi"), on_result=fail_then_die)
    with rig.open(rig.agent(), on_result=succeed):
        until(lambda: outputs)
    with rig.open(rig.agent(), on_result=succeed) as system:
        system.ref(ALICE).status().get(PATIENCE)
    assert outputs == ["echo: hi"] and rig.ledger.read() == rig.ledger.read()[:1] * 3


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, SystemExit])
def test_whatever_on_result_raises_is_logged_and_backed_off(rig, caplog, error):
    def fail_once(result):
        rig.ledger.write(result.key)
        if len(rig.ledger.read()) == 1:
            raise error

    with rig.open(rig.agent(), on_result=fail_once) as system:
        system.ref(ALICE).tell("hi")
        until(lambda: facts(system.ref(ALICE), "delivered"))
    assert len(rig.ledger.read()) == 2 and "will be called again" in caplog.text


def test_on_result_may_answer_the_address_that_it_is_told_of(rig):
    def approve_all(result):
        for pending in result.pending:
            rig.ledger.write(system.ref(result.address).approve(pending.call_id).get(PATIENCE).output)

    with rig.open(rig.agent(gated(rig)), on_result=approve_all) as system:
        system.ref(ALICE).tell(calling("refund"))
        until(lambda: rig.ledger.read() == ["refund", "refund done"])


def test_on_result_is_told_what_recovery_finds(rig):
    agent, told = rig.agent(die), []
    rig.killed(agent, lambda alice: alice.tell(calling("die")))
    with rig.open(agent, on_result=told.append):
        assert until(lambda: told)[0].status == "resolution_required"


def test_status_shows_what_runs_what_it_waits_for_and_what_is_queued(rig):
    with rig.open(rig.agent(gated(rig))) as system:
        alice = system.ref(ALICE)
        assert alice.status().get(PATIENCE).status == "idle" and alice.journal().get() == []
        waiting, behind = alice.ask(calling("refund")).get(PATIENCE), alice.ask("hi").get(PATIENCE)
        later = alice.tell("later", after=timedelta(days=1)).get(PATIENCE)
        status = alice.status().get(PATIENCE)
    assert (status.status, status.current.pending) == ("suspended", waiting.pending)
    assert (behind.status, status.queued, list(status.scheduled)) == (
        "queued",
        [behind.execution_id],
        [later],
    )


def test_retry_goes_on_from_the_last_commit(rig):
    agent = rig.agent(rig.effect("charge"))
    rig.script += [None, Status(401)]
    with rig.open(agent) as system, pytest.raises(errors.AuthError) as caught:
        system.ref(ALICE).ask(calling("charge")).get(PATIENCE)
    failed = caught.value.execution_id
    with rig.open(agent) as system:
        alice = system.ref(ALICE)
        for result in alice.retry(failed), alice.retry(failed), alice.result(failed):
            assert (result.get(PATIENCE).output, result.get().usage.tool_calls) == ("charge done", 1)
        assert said(alice, "user") == [calling("charge")]
    assert rig.ledger.read() == ["charge"]


@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
@pytest.mark.parametrize("unusable", [Reply((Text("No."),), "refusal"), Reply((), "length")])
def test_retry_after_an_unusable_reply_asks_the_model_afresh(rig, wire, unusable):
    with StrictServer([unusable, "Yes."]) as server, rig.open(rig.agent(model=server.model(wire))) as system:
        with pytest.raises((errors.ModelRefusalError, errors.OutputError)) as caught:
            system.ref(ALICE).ask("hi").get(PATIENCE)
        assert system.ref(ALICE).retry(caught.value.execution_id).get(PATIENCE).output == "Yes."
    sent = server.requests[-1].json
    assert (sent.get("messages") or sent["input"])[-1]["role"] == "user"  # or it would be a prefill


def test_retry_is_refused_once_the_conversation_has_moved_on(rig):
    rig.script.append(Status(400))
    with rig.open(rig.agent()) as system:
        alice = system.ref(ALICE)
        failed = alice.tell("a").get(PATIENCE)
        alice.ask("b").get(PATIENCE)
        with pytest.raises(errors.RefusedError, match="send its message again"):
            alice.retry(failed).get(PATIENCE)


def test_if_busy_rejects_or_interrupts_in_one_commit(rig):
    with rig.open(agent := rig.agent(gated(rig))) as system:
        alice = system.ref(ALICE)
        waiting = alice.ask(calling("refund"), if_busy="reject").get(PATIENCE)
        before = alice.journal().get()
        with pytest.raises(errors.BusyError):
            alice.tell("hi", if_busy="reject").get(PATIENCE)
        assert alice.journal().get() == before
        assert alice.ask("never mind", if_busy="interrupt").get(PATIENCE).output == "echo: never mind"
        accepted, *rest = alice.journal(after=before[-1].position).get()
        assert {"ended", "started"} <= {entry.type for entry in rest if entry.at == accepted.at}
        with pytest.raises(errors.CancelledError, match="interrupted"):
            alice.result(waiting.execution_id).get(PATIENCE)
        with pytest.raises(errors.RefusedError):
            alice.approve(waiting.pending[0].call_id).get(PATIENCE)
    rig.still_answers(agent)
    assert rig.ledger.read() == []


def test_a_follow_up_outlives_a_kill_and_can_be_cancelled(rig):
    def schedule(alice):
        alice.cancel(alice.tell("never", after=3600).get(PATIENCE))
        alice.tell("tomorrow", after=timedelta(days=1))
        alice.tell("soon", after=0.2).get(PATIENCE)
        die()

    rig.killed(rig.agent(), schedule)
    with rig.open(rig.agent()) as system:
        until(lambda: rig.journal_has("replied"))  # with nobody asking
        alice = system.ref(ALICE)
        assert said(alice, "user") == ["soon"] and len(alice.status().get(PATIENCE).scheduled) == 1
        times = {entry.type: entry.at for entry in alice.journal().get()}
        assert times["started"] >= times["accepted"] + 0.2


def test_ctx_tell_is_sent_once_and_only_with_a_result(rig):
    @tool(idempotent=True)
    def notify(ctx: ToolContext, text: str):
        ctx.tell("desk/bob", text)
        rig.ledger.write(text)
        if text == "refused":
            raise ToolError("no")
        return "sent" if len(rig.ledger.read()) > 1 else die()

    agent = rig.agent(notify)
    rig.killed(agent, lambda alice: alice.tell(calling(notify={"text": "first"})))
    with rig.open(agent) as system:
        for text in "refused", "last":
            system.ref(ALICE).ask(calling(notify={"text": text})).get(PATIENCE)
        until(lambda: "last" in said(system.ref("desk/bob"), "user"))
        assert said(system.ref("desk/bob"), "user") == ["first", "last"]


def test_an_outage_rests_through_a_restart_and_fails_nothing(rig):
    agent = rig.agent(max_model_calls=1)
    rig.script += [Status(503, "down for repairs")] * 3
    with rig.open(agent) as system:
        first, second = [system.ref(ALICE).ask(text) for text in "ab"]
        first, second = first.get(PATIENCE), second.get(PATIENCE)
    assert (first.status, second.status) == ("retrying", "queued") and "down for repairs" in first.reason
    with rig.open(agent) as system:
        until(lambda: rig.journal_has("ended", 2))  # with nobody asking
        assert ended(system.ref(ALICE), first.execution_id).usage.model_calls == 1
        assert said(system.ref(ALICE), "assistant") == ["echo: a", "echo: b"]


@pytest.mark.parametrize("shared", ["object", "string"])
def test_one_retry_after_holds_back_every_caller_of_that_model(rig, monkeypatch, shared):
    monkeypatch.setenv("OPENAI_BASE_URL", rig.server.url)
    model = rig.server.model() if shared == "object" else "openai:strict"
    agents = rig.agent(model=model), rig.agent(name="sales", model=model)
    rig.script.append(Status(429, headers={"Retry-After": "600"}))
    with rig.open(*agents, rig.agent(name="other", model=rig.server.model(name="other"))) as system:
        for address in ALICE, "desk/bob", "sales/bob":
            assert system.ref(address).ask("hi").get(PATIENCE).status == "retrying"
        assert len(rig.server.requests) == 1
        assert system.ref("other/bob").ask("hi").get(PATIENCE).output == "echo: hi"


@pytest.mark.parametrize("bounded", ["model", "tool"])
def test_max_concurrency(rig, bounded):
    running, peaks = [], []

    async def work():
        running.append(1)
        peaks.append(len(running))
        while len(peaks) < 2:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.005)
        running.pop()
        return "ok"

    if bounded == "model":
        agent = rig.agent(model=FunctionModel(lambda _: work(), max_concurrency=2))
    else:
        agent = rig.agent(tool(work, max_concurrency=2))
    with rig.open(agent) as system:
        asked = [system.ref(f"desk/{number}").ask(calling("work", "work")) for number in range(6)]
        assert all(each.get(PATIENCE).output.startswith("ok") for each in asked)
    assert max(peaks) == 2


def test_a_new_owner_waits_for_the_one_that_drains(rig):
    go = threading.Event()

    def slow():
        rig.ledger.write("slow")
        return go.wait(PATIENCE)

    agent = rig.agent(slow)
    old = rig.open(agent).start()
    execution_id = old.ref(ALICE).tell(calling("slow")).get(PATIENCE)
    until(rig.ledger.read)
    with pytest.raises(errors.OwnershipError):
        rig.open(agent, wait_for_owner=0.01).start()
    with ThreadPoolExecutor(2) as pool:
        opening = pool.submit(rig.open(agent, wait_for_owner=PATIENCE).start)
        pool.submit(old.close, grace=PATIENCE)
        go.set()
    new = opening.result()
    assert new.ref(ALICE).result(execution_id).get(PATIENCE).output == "true"
    new.close()
    assert rig.ledger.read() == ["slow"]


def test_models_swaps_all_or_some_definitions(rig):
    child = rig.agent(name="child")
    agent = rig.agent(child.as_tool())
    with rig.open(agent, models={"child": ScriptedModel(["swapped"])}) as system:
        assert system.ref(ALICE).ask(calling(child={"input": "hi"})).get(PATIENCE).output == "swapped"
    sent = len(rig.server.requests)
    with rig.open(agent, models=ScriptedModel([call("child", input="hi"), "inner", "outer"])) as system:
        assert system.ref(ALICE).ask("hi").get(PATIENCE).output == "outer"
    assert len(rig.server.requests) == sent
    with pytest.raises(errors.DefinitionError, match="'chlid'"):
        rig.open(agent, models={"chlid": "ollama:none"})


def test_resume_false_runs_nothing_until_it_is_asked_to(rig):
    rig.script.append(Stall())
    with rig.open(rig.agent()) as system:
        execution_id = system.ref(ALICE).tell("a").get(PATIENCE)
        until(lambda: not rig.script)
    with Persistence(rig.store) as stored:
        before = stored.journal(ALICE)
    with rig.open(rig.agent(), resume=False) as system:
        alice = system.ref(ALICE)
        assert alice.status().get(PATIENCE).status == alice.result(execution_id).get(PATIENCE).status
        system.ref("desk/bob").ask("hi").get(PATIENCE)
        assert alice.journal().get() == before and len(rig.server.requests) == 2
        assert alice.ask("b").get(PATIENCE).output == "echo: b"


def test_a_key_is_read_when_it_is_first_needed(rig, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", rig.server.url)
    with rig.open(Agent("desk", "openai:strict")) as system:
        monkeypatch.setenv("OPENAI_API_KEY", "set-late")
        system.ref(ALICE).ask("hi").get(PATIENCE)
    assert rig.server.requests[0].headers["Authorization"] == "Bearer set-late"
