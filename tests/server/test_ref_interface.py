"""Every test here runs on a local ref and on a connected one."""

import asyncio
import inspect
import json
from itertools import takewhile

import pytest
from http_kit import TOKEN, WAIT, Order, Price

import repertory
from repertory import File, Ref, errors, events


@pytest.fixture(scope="module", params=["local", "connected"])
def host(request, system, url, _shop):
    if request.param == "local":
        yield system
    else:
        with repertory.connect(url, TOKEN, _shop.definitions) as connection:
            yield connection


@pytest.fixture
def ref(host, name, shop):
    return host.ref(f"support/{name}")


def test_it_is_a_ref_with_the_same_signatures(ref):
    def parameters(method):
        return inspect.signature(method).parameters

    assert isinstance(ref, Ref)
    for name, method in inspect.getmembers(Ref, inspect.isfunction):
        assert name[0] == "_" or parameters(getattr(type(ref), name)) == parameters(method)


def test_ask(ref):
    result = ref.ask("héllo\n世界", context={"tenant": 2**63}).get(WAIT)
    assert (result.status, result.output, result.agent) == ("completed", "echo héllo\n世界", "support")
    assert (result.address, result.context, result.usage.model_calls) == (ref.address, {"tenant": 2**63}, 1)
    assert ref.result(result.execution_id).get(WAIT).output == result.output


@pytest.mark.parametrize("identity", ["a/b//c/", "..", "../../ask", "50% + ?#&=", "%2F", "é 世"])
def test_an_id_may_hold_anything(host, identity):
    ref = host.ref(f"support/{identity}")
    assert ref.ask("hi").get(WAIT).address == f"support/{identity}"
    assert list(ref.stream("hi"))[-1].address == f"support/{identity}"


def test_await_from_any_loop(ref):
    async def main():
        results = await asyncio.gather(*(ref.ask(str(n)) for n in range(5)))
        return [result.output for result in results], [event async for event in ref.stream("hi")]

    outputs, streamed = asyncio.run(main())
    assert outputs == [f"echo {n}" for n in range(5)]
    assert streamed[-1].result.output == "echo hi"


@pytest.mark.slow
def test_one_threads_messages_stay_in_order(ref):
    sends = [ref.tell] * 30 + [ref.ask] * 9 + [ref.stream]
    for n in range(299):
        sends[n % len(sends)](str(n))
    ref.ask("299").get(WAIT)
    said = [message.text for message in ref.transcript().get(WAIT) if message.role == "user"]
    assert said == [str(n) for n in range(300)]


def test_a_key_joins_and_other_content_conflicts(ref):
    execution_id = ref.tell("hi", key="k").get(WAIT)
    assert ref.ask("hi", key="k").get(WAIT).execution_id == execution_id
    with pytest.raises(errors.KeyConflictError) as conflict:
        ref.ask("other", key="k").get(WAIT)
    assert conflict.value.execution_id == execution_id


def test_typed_output(host, shop, name):
    assert host.ref(shop.pricer, name).ask("?").get(WAIT).output == Price(5)


def test_files(ref):
    image = File(b"\xff\x00" * 400_000, "image/png", "a.png")
    assert ref.ask(["look", image]).get(WAIT).output == "look 800000 b'\\xff\\x00'"
    assert image in ref.transcript().get(WAIT)[0].message.parts
    accepted = next(entry.fact for entry in ref.journal().get(WAIT) if entry.type == "accepted")
    assert image in accepted.submit.parts


def test_approve_with_edited_arguments(ref):
    result = ref.ask("refund").get(WAIT)
    [call] = result.pending
    assert (result.status, call.tool, call.arguments) == ("suspended", "refund", {"cents": 5})
    with pytest.raises(errors.NoOutputError):
        _ = result.output
    assert "refunded 3" in ref.approve(call.call_id, by="ann", arguments={"cents": 3}).get(WAIT).output
    assert [entry.fact.decision.by for entry in ref.journal().get(WAIT) if entry.type == "decided"] == ["ann"]
    with pytest.raises(errors.RefusedError):
        ref.reject(call.call_id).get(WAIT)


def test_reject_a_childs_call(ref, host):
    [call] = ref.ask("delegate").get(WAIT).pending
    child = host.ref(call.address)
    assert child.transcript().get(WAIT)[0].text == "refund"
    with pytest.raises(errors.InputError, match="child"):
        child.approve(call.call_id)
    assert "too much" in ref.reject(call.call_id, "too much").get(WAIT).output


def test_resolve(ref):
    result = ref.ask("ship").get(WAIT)
    assert result.status == "resolution_required"
    with pytest.raises(errors.RefusedError):
        ref.resolve(result.pending[0].call_id, "failed", round=2).get(WAIT)
    for number in (1, 2):
        again = ref.resolve(result.pending[0].call_id, "not_performed", round=number).get(WAIT)
        assert again.pending[0].round == number + 1
    assert ref.resolve(result.pending[0].call_id, "succeeded", result="sent").get(WAIT).output == "done: sent"


def test_a_failure_keeps_its_type_and_can_be_retried(ref, shop):
    with pytest.raises(errors.AuthError, match="no credit") as failure:
        ref.ask("fail").get(WAIT)
    assert failure.value.details == {"status": 402}
    with pytest.raises(errors.AuthError) as streamed:
        list(ref.stream("fail"))
    shop.go.set()
    assert ref.retry(streamed.value.execution_id).get(WAIT).output == "echo fail"


def test_cancel_overtakes_a_waiting_ask(ref, shop):
    asked = ref.ask("hold")
    assert shop.holding.wait(WAIT)
    with pytest.raises(errors.WaitTimeoutError):
        asked.get(0)
    with pytest.raises(errors.BusyError):
        ref.tell("hi", if_busy="reject").get(WAIT)
    assert ref.cancel().get(WAIT) is True
    with pytest.raises(errors.CancelledError):
        asked.get(WAIT)
    assert ref.cancel().get(WAIT) is False


def test_deadline(ref):
    with pytest.raises(errors.DeadlineError):
        ref.ask("hold", deadline=0.01).get(WAIT)


def test_status(ref):
    assert ref.status().get(WAIT).status == "idle"
    current = ref.ask("refund").get(WAIT)
    queued, later = ref.tell("next").get(WAIT), ref.tell("later", after=3600).get(WAIT)
    status = ref.status().get(WAIT)
    assert (status.status, status.queued, list(status.scheduled)) == ("suspended", [queued], [later])
    assert status.current.pending == current.pending


def test_workflow(host, shop, name):
    ref = host.ref(shop.order, name)
    waiting = ref.ask(Order("lamp")).get(WAIT)
    assert (waiting.status, waiting.state, waiting.fields["item"]) == ("waiting", "unpaid", "lamp")
    assert ref.signal("pay", 7, key="k", wait=waiting.wait).get(WAIT).output == Order("lamp", 7)
    assert ref.history(limit=1).get(WAIT)[0].state == "unpaid"
    assert any(isinstance(event, events.StateEntered) for event in ref.stream({"item": "desk"}))


def test_stream(ref):
    seen = list(ref.stream("one two"))
    assert "".join(event.text for event in seen if isinstance(event, events.TextDelta)) == "echo one two"
    assert [type(event) for event in seen[-2:]] == [events.AssistantMessage, events.Finished]
    kinds = [type(event) for event in ref.stream("refund")]
    assert kinds == [events.ToolCall, events.ApprovalNeeded, events.Finished]


def test_events_start_now_or_after_a_position(ref):
    ref.ask("before").get(WAIT)
    live = ref.events()
    ref.tell("first")
    ref.tell("fail")
    first, finished, failed = next(live), next(live), next(live)
    assert (first.text, finished.result.output) == ("echo first", "echo first")
    assert isinstance(failed.result.error, errors.AuthError)
    assert next(ref.events(after=first.position)).position == finished.position
    earlier = takewhile(lambda event: event.position < first.position, ref.events(after=0))
    assert next(earlier).text == "echo before"


def test_reading_in_pages(ref):
    for text in "abc":
        ref.ask(text).get(WAIT)
    journal = ref.journal().get(WAIT)
    assert ref.journal(after=2, limit=3).get(WAIT) == journal[3:6]
    assert [message.text for message in ref.transcript(after=1, limit=2).get(WAIT)] == ["b", "echo b"]
    call = ref.model_calls().get(WAIT)[-1]
    assert call.exact and isinstance(call.request, bytes)
    assert json.loads(call.request)["messages"] == ref.export().get(WAIT)[:-1]


def test_history_and_knowledge(ref):
    def sent():
        ref.ask("hi").get(WAIT)
        return ref.model_calls().get(WAIT)[-1].request.decode()

    history = [{"role": "user", "content": "OLD"}, {"role": "assistant", "content": "yes"}]
    assert ref.create(iter(history), ["FIRST", ("SECOND", {"page": 2})]).get(WAIT) is None
    assert ref.add_knowledge("THIRD", key="k").get(WAIT) == ref.add_knowledge("THIRD", key="k").get(WAIT)
    assert all(word in sent() for word in ("OLD", "FIRST", "SECOND", "THIRD"))
    ref.clear_knowledge()
    assert "OLD" in sent() and "FIRST" not in sent()
    ref.add_knowledge("FOURTH")
    ref.clear_transcript()
    assert "OLD" not in sent() and "FOURTH" in sent()
    ref.reset_context()
    assert "FOURTH" not in sent()


def test_fork_close_and_purge(ref):
    first = ref.ask("a").get(WAIT)
    ref.ask("b").get(WAIT)
    fork = ref.fork(f"{ref.address}/fork", after=first.execution_id).get(WAIT)
    assert type(fork) is type(ref)
    assert [message.text for message in fork.transcript().get(WAIT)] == ["a", "echo a"]
    assert ref.release().get(WAIT) is False
    assert ref.close().get(WAIT) is None
    with pytest.raises(errors.RefusedError):
        ref.ask("c").get(WAIT)
    assert ref.purge(idle_for=3600).get(WAIT) is False
    assert ref.purge().get(WAIT) is True
    assert ref.journal().get(WAIT) == []


@pytest.mark.parametrize(
    ("error", "attempt"),
    [
        (errors.InputError, lambda host, ref: host.ref("no-slash")),
        (errors.InputError, lambda host, ref: ref.ask({"not": "text"})),
        (errors.InputError, lambda host, ref: ref.ask("hi", context=float("nan"))),
        (errors.InputError, lambda host, ref: ref.ask("hi", if_busy="never")),
        (errors.InputError, lambda host, ref: ref.journal(limit=-1)),
        (errors.InputError, lambda host, ref: ref.journal(after=object())),
        (errors.InputError, lambda host, ref: next(ref.events(after=-1))),
        (errors.InputError, lambda host, ref: ref.create([{"role": "tool", "content": "x"}])),
        (errors.LimitError, lambda host, ref: ref.tell("hi", key="k" * 300)),
        (errors.NotFoundError, lambda host, ref: host.ref("nobody/1").ask("hi")),
        (errors.NotFoundError, lambda host, ref: ref.result("exec_none")),
        (errors.RefusedError, lambda host, ref: ref.signal("pay")),
    ],
    ids=lambda each: getattr(each, "code", ""),
)
def test_refusals(host, ref, error, attempt):
    with pytest.raises(error):
        attempt(host, ref).get(WAIT)
