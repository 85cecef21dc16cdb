"""A parent whose child has failed, is damaged, or has lost its definition."""

import msgspec
import pytest

from repertory import END, ActorSystem, Workflow, errors
from repertory.codecs import layout
from repertory.runtime.stores import Batch, open_store
from repertory.workflow import Ask
from tests.together.together_kit import Ticket, agent, behind_triage, children_of, delegating, paying, until

WAIT = 20


class Verdict(msgspec.Struct):
    ok: bool


def asking(names, uses, **options):
    flow = Workflow("flow", Ticket)
    flow.ask_state(
        "ask",
        lambda state: [Ask(name, state.text) for name in names],
        uses=uses,
        join=lambda state, replies: {"reply": ", ".join(str(reply.output) for reply in replies)},
        **options,
    )
    return flow.transition("ask", END)


@pytest.mark.parametrize("wrap", [lambda child: child, behind_triage], ids=["agent", "runner"])
def test_a_retried_child_is_not_asked_to_continue_its_own_last_reply(tmp_path, wrap):
    replies, last_roles = iter(["no", "no", "no", '{"ok": true}']), []

    def answer(messages):
        last_roles.append(messages[-1].role)
        return next(replies)

    child = wrap(agent("judge", answer, output_type=Verdict))
    with ActorSystem(tmp_path, [asking([child.name], [child])]) as system:
        ref = system.ref("flow/a")
        with pytest.raises(errors.OutputError) as failure:
            ref.ask({"text": "go"}).get(WAIT)
        assert ref.retry(failure.value.execution_id).get(WAIT).output.reply == "Verdict(ok=True)"
    assert last_roles == ["user"] * 4


def swap_header(folder, address, value):
    store, key = open_store(folder), layout.header_key(address)
    old = store.get(key).value
    store.commit([Batch(records={key: value})])
    store.close()
    return old


def test_a_decision_for_a_damaged_child_blocks_its_parent_and_is_kept(tmp_path):
    paid = []
    boss = delegating(paying("payer", paid))
    with ActorSystem(tmp_path, [boss]) as system:
        result = system.ref("boss/a").ask("rent").get(WAIT)
    [pending] = result.pending
    sound = swap_header(tmp_path, pending.address, b"not a record of any format")
    with ActorSystem(tmp_path, [boss]) as system:
        blocked = system.ref("boss/a").approve(pending.call_id).get(WAIT)
        assert blocked.status == "blocked" and pending.address in blocked.reason
    swap_header(tmp_path, pending.address, sound)
    with ActorSystem(tmp_path, [boss]) as system:
        ref = system.ref("boss/a")
        until(lambda: ref.status().get(WAIT).status == "idle")
        assert ref.result(result.execution_id).get(WAIT).output == "paid rent"
    assert paid == ["rent"]


def test_a_turn_for_a_damaged_agent_of_a_runner_is_blocked(tmp_path):
    desk = behind_triage(agent("clerk", lambda messages: "hello"))
    with ActorSystem(tmp_path, [desk]) as system:
        system.ref("desk/a").ask("hi").get(WAIT)
        clerk = children_of(system.ref("desk/a"))[-1]
    swap_header(tmp_path, clerk, b"not a record of any format")
    with ActorSystem(tmp_path, [desk]) as system:
        assert system.ref("desk/a").ask("again").get(WAIT).status == "blocked"


@pytest.mark.parametrize("remedy", ["roll back", "cancel"])
def test_a_child_that_a_deploy_removed_blocks_its_parent(tmp_path, remedy):
    payer, writer = paying("payer", []), agent("writer", lambda messages: "written")

    def deploy(*uses):
        return ActorSystem(tmp_path, [asking(["payer", "writer"], uses, max_concurrency=1)])

    with deploy(payer, writer) as system:
        result = system.ref("flow/a").ask({"text": "rent"}).get(WAIT)
    with deploy(payer) as system:
        ref = system.ref("flow/a")
        blocked = ref.approve(result.pending[0].call_id).get(WAIT)
        assert blocked.status == "blocked" and "'writer'" in blocked.reason
        if remedy == "cancel":
            assert ref.cancel().get(WAIT)
            until(lambda: ref.purge(idle_for=0).get(WAIT))  # so it owes no mail
            return
    with deploy(payer, writer) as system:
        ref = system.ref("flow/a")
        until(lambda: ref.status().get(WAIT).status == "idle")
        assert ref.result(result.execution_id).get(WAIT).output.reply == "paid rent, written"
