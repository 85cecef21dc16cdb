import json
import threading
from typing import Literal

import msgspec
import pytest
from desk import CARD, agents, shipping, think

from repertory import ActorSystem, Agent, Handoff, HandoffRunner, Persistence, tool
from repertory.errors import CallFailedError, InputError, NotFoundError
from repertory.runtime.stores import MemoryStore
from repertory.testing import FunctionModel, ScriptedModel, call
from tests.waiting import until


def names(found):
    return [each.address for each in found]


def test_addresses_by_prefix_status_and_kind_beside_the_owner(store):
    gate = threading.Event()

    def wait():
        gate.wait(60)

    with ActorSystem(store, [*agents(wait), shipping]) as system, Persistence(store) as stored:
        for name in ("al", "alma", "bo"):
            system.ref(f"support/{name}").ask("hi").get()
        system.ref("support/cy").ask("clerk refund 7").get()
        system.ref("shipping/1").ask({"item": "tea"}).get()
        busy = [f"support/run{n}" for n in range(5)]
        for address in busy:
            system.ref(address).tell("use wait").get()

        assert stored.definitions() == {"shipping": "workflow", "support": "agent"}
        assert names(stored.addresses("support/al")) == ["support/al", "support/alma"]
        assert names(stored.addresses(status="idle", after="support/al")) == ["support/alma", "support/bo"]
        assert names(stored.addresses(status="suspended")) == ["support/cy"]
        assert names(stored.addresses(kind="workflow")) == ["shipping/1"]
        assert names(stored.addresses(kind="agent", after="support/bo", limit=1)) == ["support/cy"]
        assert names(stored.addresses(status="running")) == busy
        assert names(stored.addresses("support/", "running", after=busy[1], limit=2)) == busy[2:4]
        assert [each.address[:7] for each in stored.addresses("~")] == ["~clerk/"]
        waiting = stored.address("shipping/1").current
        assert (waiting.standing.status, waiting.state, waiting.fields) == (
            "waiting",
            "packed",
            {"item": "tea"},
        )
        gate.set()
        until(lambda: not stored.addresses(status="running"))


class Counting(MemoryStore):
    rows = 0

    def scan(self, *arguments):
        found = super().scan(*arguments)
        self.rows += len(found)
        return found


@pytest.mark.parametrize(
    "query",
    [{}, {"status": "suspended"}, {"status": "running"}, {"kind": "workflow"}, {"prefix": "support/z"}],
    ids=str,
)
def test_a_first_page_does_not_read_every_address(query):
    store = Counting()
    with ActorSystem(store, [*agents(), shipping]) as system:
        for future in [system.ref(f"support/{n}").create(knowledge="x") for n in range(400)]:
            future.get()
        system.ref("support/z").ask("refund 7").get()
    store.rows = 0
    Persistence(store).addresses(**query, limit=10)
    assert store.rows < 100


def test_a_grandchilds_approval_is_listed_once_where_it_is_answered(store):
    with ActorSystem(store, agents()) as system, Persistence(store) as stored:
        system.ref("support/a").ask("clerk intern refund 7").get()
        system.ref("support/b").ask("refund 8").get()
        first, second = stored.pending()
        assert (first.address, first.call.address[:8]) == ("support/a", "~intern/")
        assert stored.pending(after="support/a") == [second] == stored.pending("support/b")
        assert system.ref(first.address).approve(first.call.call_id).get().status == "completed"
        assert stored.pending() == [second]


def test_executions_children_and_usage_need_no_definitions(store):
    with ActorSystem(store, agents()) as system:
        ref = system.ref("support/a")
        one, two = ref.ask("hi", key="k").get(), ref.ask("clerk hello").get()
        with pytest.raises(CallFailedError) as failed:
            ref.ask("use broken").get()
        three = ref.retry(failed.value.execution_id).get()
        four = ref.ask("refund 7").get()
        ref.cancel(ref.tell("never").get()).get()
        ref.tell("later").get()
    with Persistence(store) as stored:
        found = stored.executions("support/a")
        statuses = ["completed", "completed", "completed", "suspended", "cancelled", "queued"]
        assert [each.outcome.standing.status for each in found] == statuses
        assert (found[0].input, found[0].key, found[0].outcome.output) == ("hi", "k", "you said hi")
        assert stored.executions("support/a", found[3].position, 2, True) == [found[2], found[1]]
        assert stored.executions("support/a", found[3].position, 1) == [found[4]]
        assert stored.execution("support/a", two.execution_id) == found[1]
        assert stored.usage("support/a") == one.usage + two.usage + three.usage + four.usage

        [child] = stored.children("support/a")
        assert child.outcome.output == "you said hello"
        assert stored.children("support/a", two.execution_id) == [child]
        assert stored.children("support/a", one.execution_id) == []
        assert stored.address(child.address).root == stored.executions(child.address)[0].parent == "support/a"

        kinds = [entry.type for entry in stored.timeline("support/a", four.execution_id)]
        assert kinds == ["accepted", "started", "input_entered", "manifest", "replied", "call_gated", "stood"]
        for view in (found[3], child, stored.model_call("support/a").info, stored.pending()[0]):
            assert msgspec.json.decode(msgspec.json.encode(view), type=type(view)) == view


def test_a_model_call_shows_what_was_sent_left_out_and_changed(store):
    [support] = agents(context_window=900)
    with ActorSystem(store, [support]) as system:
        for n in range(12):
            system.ref("support/a").ask(f"{n} " + "word " * 50).get()
    with Persistence(store) as stored:
        listed, sent = stored.manifests("support/a"), support.model.requests
        assert len(listed) == len(sent) == 12
        details = [stored.model_call("support/a", each.position) for each in listed]
        for detail, request in zip(details, sent, strict=True):
            assert [each.text for each in detail.sent] == [f"{m.role}: {m.text}" for m in request.messages]
            assert detail.setup_tokens + sum(each.tokens for each in detail.sent) == detail.info.tokens
            assert stored.request("support/a", detail.info.position).request == request.body
        last = stored.model_call("support/a")
        assert last == details[-1] and last.reply.startswith("you said 11 ")
        assert sorted(each.position for each in last.sent + last.omitted) == list(range(23))
        assert last.omitted[0].text.startswith("user: 0 word")
        assert [each.position for each in last.sent if each.new] == [21, 22]
        assert details[0].change is None and any(each.change.dropped for each in details[1:])


def test_redacted_parameters_are_in_no_listing(store):
    [support] = agents()
    front = Agent(
        "front",
        ScriptedModel(
            [call("refund", order="9", card=CARD), call("transfer_to_back", responsibility="go on")]
        ),
        tools=support.tools[:1],
    )
    back = Agent("back", FunctionModel(think))
    runner = HandoffRunner("desk", main=front, handoffs=[Handoff(front, back, description="Back office")])
    with ActorSystem(store, [support, runner]) as system, Persistence(store) as stored:
        for address, message in (
            ("support/a", "refund 7"),
            ("support/b", "clerk refund 8"),
            ("desk/c", "hi"),
        ):
            [pending] = system.ref(address).ask(message).get().pending
            edited = {"order": "1", "card": CARD}
            assert system.ref(address).approve(pending.call_id, arguments=edited).get().status == "completed"
        system.ref("support/a").fork("support/fork").get().ask("refund again").get()

        listings = [stored.pending()]
        for address in names(stored.addresses() + stored.addresses("~")):
            listings += [stored.address(address), stored.children(address), stored.executions(address)]
            listings += [stored.timeline(address, each.outcome.execution_id) for each in listings[-1]]
            listings += [stored.model_call(address, each.position) for each in stored.manifests(address)]
        everything = msgspec.json.encode(listings).decode()
        assert CARD not in everything and "refunded 1" in everything
        assert CARD.encode() in stored.request("support/fork").request


def test_an_invalid_redacted_parameter_is_not_quoted(store):
    @tool(redact=["card"])
    def charge(card: Literal["debit"]) -> None: ...

    agent = Agent("till", ScriptedModel([call("charge", card=CARD), "sorry"]), tools=[charge])
    with ActorSystem(store, [agent]) as system, Persistence(store) as stored:
        events = list(system.ref("till/a").stream("hi"))
        shown = repr(
            [events, stored.timeline("till/a", events[-1].execution_id), stored.model_call("till/a")]
        )
    assert "Invalid arguments for charge: card" in shown and CARD not in shown


def test_export_leaves_out_open_calls_and_imports_again(store):
    with ActorSystem(store, agents()) as system:
        ref = system.ref("support/a")
        ref.ask("clerk hello").get()
        ref.ask("refund 7").get()
        exported = ref.export().get()
        assert [each["role"] for each in exported] == ["user", "assistant", "tool", "assistant", "user"]
        system.ref("support/b").create(history=json.dumps(exported).encode()).get()
        assert system.ref("support/b").export().get() == exported


def test_bad_queries_are_typed_errors(store):
    with ActorSystem(store, agents()) as system, Persistence(store) as stored:
        system.ref("support/a").ask("hi").get()
        for bad in ({"status": "stuck"}, {"kind": "robot"}, {"limit": -1}, {"prefix": 7}, {"after": "\0"}):
            with pytest.raises(InputError):
                stored.addresses(**bad)
        for missing in (
            lambda: stored.address("support/b"),
            lambda: stored.execution("support/a", "snapshot"),
            lambda: stored.timeline("support/b", "exec_1"),
            lambda: stored.model_call("support/a", 0),
            lambda: stored.model_call("support/a", -5),
        ):
            with pytest.raises(NotFoundError):
                missing()
