"""Aliases, timeouts, caps, redaction, running alone, and the options of approval."""

import asyncio
import logging
import threading

import pytest
from feature_kit import WAIT, ask, completed, results, until

from repertory import Agent, tool
from repertory.errors import DefinitionError, InputError, OutcomeUnknownError, RefusedError
from repertory.testing import call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(cents: int, card: str = ""):
        paid.append(cents)
        return "paid"

    return pay


@pytest.fixture
def start(host):
    """Open an agent whose model makes these calls, then says "Done."; the same model after each deploy."""

    def start(calls, *tools, **options):
        server = host.servers[0] if host.servers else host.serve([calls, "Done."])
        return host.open(Agent("chat", server.model(), tools=tools), **options)

    return start


def test_a_waiting_call_follows_its_tool_to_a_new_name(host, start, pay, paid):
    [pending] = ask(start(call("pay", cents=5), tool(pay, requires_approval=True)), "Pay").pending
    ref = start(None, tool(pay, name="charge", aliases=["pay"], requires_approval=True))
    assert ref.approve(pending.call_id).get(WAIT).output == "Done."
    assert paid == [5]
    assert [each["function"]["name"] for each in host.servers[0].requests[-1].json["tools"]] == ["charge"]
    host.goes_on()


def test_an_idempotent_tools_timeout_goes_to_the_model(host, start):
    @tool(idempotent=True, timeout=0.05)
    async def hang():
        await asyncio.Event().wait()

    ref = start(call("hang"), hang)
    assert ask(ref, "Go").output == "Done."
    assert results(ref) == ["Error: hang timed out."]
    host.goes_on()


def test_any_other_timeout_is_unknown_until_its_late_result(host, start):
    release = threading.Event()
    ref = start(call("slow"), tool(lambda: release.wait(WAIT) and "late", name="slow", timeout=0.05))
    result = ask(ref, "Go")
    assert result.status == "resolution_required"
    release.set()
    assert completed(ref, result.execution_id).output == "Done."
    assert results(ref) == ["late"]
    host.goes_on()


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_tool_may_say_that_it_does_not_know(host, start, idempotent):
    def unsure():
        raise OutcomeUnknownError("the bank hung up")

    ref = start(call("unsure"), tool(unsure, idempotent=idempotent))
    result = ask(ref, "Go")
    if not idempotent:
        assert "the bank hung up" in result.pending[0].reason
        ref = host.restart()
        result = ref.resolve(result.pending[0].call_id, "succeeded", "paid").get(WAIT)
    assert (result.output, results(ref)) == ("Done.", ["Error: the bank hung up" if idempotent else "paid"])


def test_the_model_sees_a_capped_result_and_the_journal_keeps_it_whole(host, start):
    ref = start(call("dump"), tool(lambda: "abcdefghij" * 100, name="dump", max_result_chars=5))
    ask(ref, "Go")
    assert (
        host.servers[0].requests[1].json["messages"][-1]["content"] == "abcde\n[995 more characters were cut]"
    )
    [ended] = [entry.fact for entry in host.restart().journal().get(WAIT) if entry.type == "call_ended"]
    assert len(ended.value) == 1000


def test_a_redacted_parameter_reaches_the_tool_and_no_listing(host, start, caplog):
    caplog.set_level(logging.DEBUG, "repertory")
    cards = []

    @tool(requires_approval=True, redact=["card"])
    def pay(cents: int, card: str):
        cards.append(card)

    ref = start(call("pay", cents=5, card="4111-1"), pay)
    events = list(ref.stream("Pay"))
    assert events[0].arguments == events[1].pending.arguments == {"cents": 5, "card": "[redacted]"}
    ref = host.restart()
    status = ref.status().get(WAIT)
    ref.approve(status.current.pending[0].call_id).get(WAIT)
    assert cards == ["4111-1"]
    assert "4111-1" not in repr([events, status, next(ref.events(after=0)), caplog.text])


def test_a_tool_that_runs_alone_parts_the_calls_around_it(start):
    log, pair = [], asyncio.Barrier(2)

    async def together(n: int):
        await pair.wait()
        log.append(n)

    @tool(alone=True)
    async def single():
        log.append("begins")
        await asyncio.sleep(0.02)
        log.append("ends")

    first, second = call("together", n=1), call("together", n=2)
    ask(start([first, first, call("single"), second, second], together, single), "Go")
    assert log == [1, 1, "begins", "ends", 2, 2]


def test_the_systems_policy_allows_asks_rejects_or_leaves_it_to_the_tool(host, start, pay, paid):
    def policy(ctx, pending):
        return {1: "allow", 2: "ask", 3: "reject", 4: None, 5: "nonsense"}[pending.arguments["cents"]]

    calls = [call("pay", cents=cents) for cents in range(1, 7)]
    ref = start(calls, tool(pay, requires_approval=lambda cents: cents == 1), approval=policy)
    pending = ask(ref, "Pay").pending
    assert [each.arguments["cents"] for each in pending] == [2, 5, 6]
    assert sorted(paid) == [1, 4]
    for each in pending:
        ref.reject(each.call_id, "no").get(WAIT)
    assert results(ref)[2] == "Error: The call was rejected and did not run: it is not allowed"
    host.goes_on()


def test_edited_arguments_are_checked_run_and_told_to_the_model(host, start, pay, paid):
    ref = start(call("pay", cents=500), tool(pay, requires_approval=True))
    [pending] = ask(ref, "Pay").pending
    with pytest.raises(InputError, match="do not fit pay"):
        ref.approve(pending.call_id, arguments={"cents": "many"}).get(WAIT)
    ref = host.restart()
    ref.approve(pending.call_id, arguments={"cents": 5}).get(WAIT)
    assert paid == [5]
    assert results(ref) == ['[The approver changed the arguments to {"cents":5}]\npaid']
    host.goes_on()


def test_an_edit_that_keeps_a_redacted_parameter_keeps_its_value(start):
    cards = []

    @tool(requires_approval=True, redact=["card"])
    def pay(cents: int, card: str):
        cards.append((cents, card))

    ref = start(call("pay", cents=500, card="4111-1"), pay)
    [pending] = ask(ref, "Pay").pending
    for _ in range(2):  # a double click
        ref.approve(pending.call_id, arguments=pending.arguments | {"cents": 5}).get(WAIT)
    assert cards == [(5, "4111-1")]


def test_an_approval_expires_by_a_timer_that_outlives_a_restart(host, start, pay, paid):
    ref = start(call("pay", cents=5), tool(pay, requires_approval=True, approval_timeout=0.3))
    [pending] = ask(ref, "Pay").pending
    ref = host.restart()
    until(lambda: len(host.servers[0].requests) == 2)
    with pytest.raises(RefusedError):
        ref.approve(pending.call_id).get(WAIT)
    assert paid == []
    assert "nobody approved it in time" in results(ref)[0]
    host.goes_on()


def test_a_call_is_approved_again_when_its_schema_has_changed(host, start, pay, paid):
    [pending] = ask(start(call("pay", cents=5), tool(pay, requires_approval=True)), "Pay").pending

    def pay_in(cents: int, currency: str = "EUR"):
        paid.append((cents, currency))

    ref = start(None, tool(pay_in, name="pay"))
    [again] = ref.approve(pending.call_id).get(WAIT).pending
    assert (again.reason, paid) == ("the parameters of pay changed after it was asked for", [])
    assert ref.approve(again.call_id).get(WAIT).output == "Done."
    assert paid == [(5, "EUR")]
    host.goes_on()


@pytest.mark.parametrize(
    "options",
    [{"max_result_chars": 0}, {"max_concurrency": "2"}, {"redact": ["crad"]}, {"alias": "x"}],
    ids=str,
)
def test_a_wrong_option_is_refused(pay, options):
    with pytest.raises(DefinitionError):
        tool(pay, **options)
