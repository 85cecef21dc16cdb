"""One caller's calls keep their order, and none is left unanswered, whatever a filter or a tool does."""

import asyncio
import threading

import pytest

from repertory import ActorSystem, Filters, Limits, Persistence, errors
from repertory.testing import call
from tests.together.together_kit import Stuck, agent, until

WAIT = 20


def echo(**options):
    return agent("echo", lambda messages: messages[-1].text, **options)


def test_events_include_a_message_sent_straight_after_them(tmp_path, monkeypatch):
    told, head = threading.Event(), Persistence.head

    def late_head(self, address):
        told.wait(0.3)  # the whole wait passes if the commit is, rightly, behind this read
        return head(self, address)

    monkeypatch.setattr(Persistence, "head", late_head)
    with ActorSystem(tmp_path, [echo()]) as system:
        ref = system.ref("echo/a")
        events = ref.events()
        ref.ask("first").get(WAIT)
        told.set()
        next_one = ref.tell("second", after=0.2)
        assert next(events).text == "first" and next_one.get(WAIT)


def test_events_end_at_a_purge_since_positions_then_start_again(tmp_path):
    with ActorSystem(tmp_path, [echo()]) as system:
        ref = system.ref("echo/a")
        events = ref.events()
        ref.ask("old").get(WAIT)
        assert next(events).text == "old" and next(events).result.output == "old"
        ref.purge().get(WAIT)
        for text in ("new", "newer", "newest"):
            ref.ask(text).get(WAIT)
        assert next(events, None) is None


def test_cancel_close_and_purge_do_not_overtake_a_message_that_is_being_filtered(tmp_path):
    sent = threading.Event()
    slow = Filters(input=[lambda text: text if sent.wait(WAIT) else ""])
    with ActorSystem(tmp_path, [agent("stuck", Stuck().wait)], filters=slow) as system:
        cancelled, closed, purged = (system.ref(f"stuck/{name}") for name in "abc")
        told = [ref.tell("go") for ref in (cancelled, closed, purged)]
        answers = [cancelled.cancel(), closed.close(), purged.purge()]
        assert cancelled.status().get(WAIT).status == "idle"  # a read waits for no filter
        sent.set()
        assert [each.get(WAIT) for each in answers] == [True, None, True]
        assert all(each.get(WAIT) for each in told) and purged.journal().get(WAIT) == []


def test_closing_answers_a_sender_whose_filter_never_returns(tmp_path):
    stuck = Stuck()
    with ActorSystem(tmp_path, [echo()], filters=Filters(input=[stuck.wait]), grace=0) as system:
        told = system.ref("echo/a").tell("go")
        assert stuck.entered.wait(WAIT)
    with pytest.raises(errors.ClosedError):
        told.get(WAIT)


@pytest.mark.parametrize("where", ["input", "output"])
def test_a_filter_that_awaits_something_cancelled_fails_like_any_other(tmp_path, where):
    async def check(text):
        raise asyncio.CancelledError

    definition = echo(filters=Filters(**{where: [check]}))
    with ActorSystem(tmp_path, [definition]) as system, pytest.raises(errors.CallbackError):
        system.ref("echo/a").ask("go").get(WAIT)
    assert len(definition.model.requests) == (where == "output")


@pytest.mark.parametrize("closer", ["tool", "on_result"])
def test_closing_from_a_plain_function_does_not_wait_for_that_function(tmp_path, closer):
    closings = []

    def shut_down(result=None) -> str:
        closings.append(system.close())
        return "closing"

    definition = agent(
        "admin",
        lambda messages: call("shut_down") if closer == "tool" and len(messages) == 1 else "done",
        tools=[shut_down],
    )
    on_result = shut_down if closer == "on_result" else None
    with ActorSystem(tmp_path, [definition], grace=10, on_result=on_result) as system:
        execution_id = system.ref("admin/a").tell("go").get(WAIT)
        until(lambda: closings)[0].get(WAIT)
    repeats = []
    with ActorSystem(tmp_path, [definition], on_result=on_result and repeats.append) as system:
        assert system.ref("admin/a").result(execution_id).get(WAIT).output == "done"
    assert repeats == []


def test_the_name_of_another_record_is_no_execution_id(tmp_path):
    with ActorSystem(
        tmp_path, [agent("clerk", lambda _: "Hello.")], limits=Limits(snapshot_every=1)
    ) as system:
        ref = system.ref("clerk/1")
        ref.ask("Hi").get()
        with pytest.raises(errors.NotFoundError):
            ref.result("snapshot").get()
