import asyncio
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from back_ends import on_postgres_too
from desk import Order, agents, refunds, shipping

from repertory import (
    END,
    ActorSystem,
    Agent,
    Filters,
    Handoff,
    HandoffRunner,
    Persistence,
    Workflow,
    maintenance,
    tool,
)
from repertory.errors import (
    BusyError,
    CancelledError,
    CorruptError,
    InputError,
    NotFoundError,
    OwnershipError,
    RefusedError,
    StoreError,
)
from repertory.patterns import Team, TeamPlan
from repertory.runtime.stores import MemoryStore, open_store
from repertory.testing import FAULTS, FunctionModel, call, crash_everywhere, simulate
from repertory.workflow import Ask
from tests.waiting import until


def leftovers(store):
    """All that a store holds but its format and epochs."""
    batches = list(store.dump())
    records = [key for batch in batches for key in batch.records if key[:1] not in b"ef"]
    return records + [each for batch in batches for each in (*batch.appends, *batch.blobs)]


def texts(ref):
    return [each.text for each in ref.transcript().get()]


# Closing


def test_a_closed_address_finishes_its_work_and_takes_no_more(store):
    with ActorSystem(store, agents()) as system:
        ref = system.ref("support/a")
        resting, queued = ref.ask("refund 7", key="k").get(), ref.tell("bye").get()
        ref.close().get()
        ref.close().get()
    with ActorSystem(store, agents()) as system, Persistence(store) as stored:
        ref = system.ref("support/a")
        with pytest.raises(RefusedError, match="closed"):
            ref.ask("more").get()
        ref.approve(resting.pending[0].call_id).get()
        assert ref.result(queued).get().output == "you said bye"
        assert ref.ask("refund 7", key="k").get().output == "done: refunded 7"
        assert [each.address for each in stored.addresses(status="closed")] == ["support/a"]
        with pytest.raises(NotFoundError):
            system.ref("nobody/a").close().get()


# Forking


@on_postgres_too
def test_a_fork_takes_content_and_nothing_that_could_run(store):
    with ActorSystem(store, agents()) as system:
        ref = system.ref("support/a")
        ref.add_knowledge("The shop shuts at six.").get()
        first = ref.ask("hi", key="k").get()
        ref.approve(ref.ask("refund 7").get().pending[0].call_id).get()
        ref.tell("tomorrow", after=86400).get()
        before = texts(ref)

        fork = ref.fork("support/b").get()
        assert texts(fork) == before and fork.status().get().scheduled == {}
        assert texts(ref.fork("support/c", after=first.execution_id).get()) == ["hi", "you said hi"]
        assert ref.purge().get()
        assert fork.ask("other words", key="k").get().output == "you said other words"
        assert b"shuts at six" in fork.model_calls().get()[0].request
        assert refunds == ["7"]


def test_forks_that_are_refused(store):
    with ActorSystem(store, [*agents(), shipping]) as system:
        ref = system.ref("support/a")
        with pytest.raises(NotFoundError):
            ref.fork("support/b").get()
        first = ref.ask("hi").get()
        with pytest.raises(RefusedError, match="already exists"):
            ref.fork("support/a").get()
        resting = ref.ask("refund 7").get()
        with pytest.raises(BusyError):
            ref.fork("support/b").get()
        with pytest.raises(NotFoundError):
            ref.fork("support/b", after=resting.execution_id).get()
        assert len(texts(ref.fork("support/b", after=first.execution_id).get())) == 2
        system.ref("shipping/1").ask({}).get()
        with pytest.raises(RefusedError, match="workflow"):
            system.ref("shipping/1").fork("shipping/2").get()


# Purging


@pytest.mark.parametrize("url", ["{}/store", pytest.param("sqlite:///{}/store.db", marks=pytest.mark.slow)])
def test_after_a_purge_and_a_copy_the_text_is_not_in_the_file(tmp_path, url):
    secret, shared = "my-private-words", "a-shared-policy " * 400
    source, target = (url.format(tmp_path / name) for name in ("old", "new"))
    for name in ("old", "new"):
        (tmp_path / name).mkdir()

    def on_disk(name):
        return b"".join(path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file())

    with ActorSystem(source, agents()) as system:
        gone, kept = system.ref(f"support/{secret}"), system.ref("support/kept")
        for ref in (gone, kept):
            ref.add_knowledge(shared).get()
        gone.ask(f"clerk intern {secret * 400}", key=secret, context=secret).get()
        gone.ask(f"clerk refund {secret}").get()
        assert secret.encode() in on_disk("old")
        assert gone.purge().get() and not gone.purge().get()
    maintenance.copy(source, target)
    assert secret.encode() not in on_disk("new")
    with ActorSystem(target, agents()) as system:
        system.ref("support/kept").ask("hi").get()
        assert shared.encode() in system.ref("support/kept").model_calls().get()[0].request


@pytest.mark.parametrize("message", ["use slow", "clerk intern use slow"])
def test_a_tool_that_outlives_a_purge_brings_nothing_back(message):
    store, started, finish = MemoryStore(), threading.Event(), threading.Event()

    def slow():
        started.set()
        finish.wait(60)
        return "late words"

    with ActorSystem(store, agents(slow)) as system:
        asked = system.ref("support/a").ask(message)
        assert started.wait(60)
        assert system.ref("support/a").purge().get(60)
        with pytest.raises(CancelledError, match="purged"):
            asked.get()
        finish.set()
    assert leftovers(store) == []


@pytest.mark.parametrize(
    ("address", "message"), [("support/a", "clerk hello"), ("support/reminded", "clerk use remind")]
)
def test_mail_in_flight_to_a_child_or_to_the_address_itself_is_purged_too(address, message):
    store, screening, finish = MemoryStore(), threading.Event(), threading.Event()

    def screen(text):
        if text in ("hello", "reminder"):
            screening.set()
            finish.wait(60)
        return text

    with ActorSystem(store, agents(), filters=Filters(input=[screen])) as system:
        ref = system.ref(address)
        ref.tell(message).get()
        assert screening.wait(60)
        purged = ref.purge()
        until(lambda: Persistence(store).addresses(status="purging"))
        with pytest.raises(RefusedError, match="being purged"):
            ref.cancel().get()
        with pytest.raises(TimeoutError):
            purged.get(0.1)
        finish.set()
        assert purged.get(60)
    assert leftovers(store) == []


def test_a_runner_and_a_workflow_are_purged_with_their_children():
    store, [support] = MemoryStore(), agents()
    front = Agent("front", FunctionModel(lambda request: call("transfer_to_support", responsibility="Go on")))
    runner = HandoffRunner("desk", main=front, handoffs=[Handoff(front, support, description="Support")])
    with ActorSystem(store, [runner, shipping]) as system:
        assert system.ref("desk/a").ask("hi").get().agent == "support"
        assert system.ref("desk/a").ask("clerk refund 7").get().status == "suspended"
        assert system.ref("shipping/a").ask({}).get().status == "waiting"
        assert system.ref("desk/a").purge().get() and system.ref("shipping/a").purge().get()
    assert leftovers(store) == []


def crews():
    """A team and a workflow, whose children come to rest on their own children's approvals."""
    [support] = agents()
    plan = '{"tasks": [{"description": "clerk hello"}, {"description": "clerk refund 7"}]}'
    lead = Agent("lead", FunctionModel(lambda request: plan), output_type=TeamPlan)
    team = Team("team", coordinator=lead, workers=[support] * 2)
    fan = Workflow("fan", Order)
    asks = [Ask(support, "clerk refund 8"), Ask(shipping, {}), Ask(team, "go")]
    fan.ask_state("out", lambda state: asks, uses=[support, shipping, team])
    fan.transition("out", END)
    return [team, fan]


@on_postgres_too
def test_a_team_and_a_workflow_are_held_released_and_purged_with_their_descendants(store, new_store):
    source = new_store("lmdb")
    with ActorSystem(source, crews()) as system, Persistence(source) as stored:
        system.ref("team/a").tell("go").get()
        system.ref("fan/a").tell({}).get()
        until(lambda: len(stored.pending()) == 3)
        maintenance.backup(source, store)
    with ActorSystem(store, crews()) as system, Persistence(store) as stored:
        assert {each.address.partition("/")[0] for each in stored.addresses("~")} >= {"~team", "~clerk"}
        assert system.ref("team/a").release().get()
        [waiting] = stored.pending("team/")
        system.ref("team/a").approve(waiting.call.call_id)
        until(lambda: refunds == ["7"])
        assert system.ref("team/a").purge().get() and system.ref("fan/a").purge().get()
    with closing(open_store(store, readonly=True)) as opened:
        assert leftovers(opened) == []


def test_on_result_may_purge_its_own_address():
    store, purged = MemoryStore(), []

    def forget(result):
        purged.append(system.ref(result.address).purge().get(60))

    with ActorSystem(store, agents(), on_result=forget) as system:
        system.ref("support/a").tell("clerk hello").get()
        assert until(lambda: purged) == [True]
    assert leftovers(store) == []


@on_postgres_too
def test_a_purged_address_starts_afresh(store):
    with ActorSystem(store, agents()) as system:
        ref = system.ref("support/a")
        first = ref.ask("hi", key="k").get()
        ref.close().get()
        assert ref.purge().get()
        second = ref.ask("other", key="k").get()
        assert second.execution_id != first.execution_id and texts(ref) == ["other", "you said other"]


async def purge_amid_work(sim):
    async def slow():
        await asyncio.sleep(1)

    await sim.open(agents(slow), on_result=lambda result: None)
    ref = sim.ref("support/a")
    await ref.ask("clerk hello")
    await ref.tell(sim.random.choice(["clerk intern use slow", "clerk intern refund 7"]))
    await asyncio.sleep(sim.random.choice([0, 0.001, 0.01, 0.1, 2]))
    await ref.purge()
    await sim.settle()
    assert leftovers(sim.store) == []


async def close_amid_work(sim):
    await sim.open(agents())
    ref = sim.ref("support/a")
    accepted = await ref.tell("clerk hello")
    await ref.close()
    with pytest.raises(RefusedError):
        await ref.tell("more")
    await sim.finish(await ref.result(accepted))
    assert (await ref.status()).closed


@pytest.mark.parametrize("scenario", [purge_amid_work, close_amid_work])
def test_under_random_faults(scenario):
    simulate(scenario, 25)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [purge_amid_work, close_amid_work])
def test_under_every_fault(scenario):
    crash_everywhere(scenario, faults=FAULTS)
    simulate(scenario, 100)


# Retention


@on_postgres_too
def test_expiry_takes_only_what_is_old_and_has_nothing_to_do(store):
    with ActorSystem(store, agents()) as system, Persistence(store) as stored:
        system.ref("support/old").ask("clerk hello").get()
        system.ref("support/closed").close().get()
        system.ref("support/pending").ask("refund 7").get()
        system.ref("support/scheduled").tell("hi", after=86400).get()
        until(lambda: not stored.address("support/old").outbox)
        assert maintenance.expire(system, 3600) == 0
        assert not system.ref("support/old").purge(idle_for=3600).get()
        assert not system.ref("support/pending").purge(idle_for=0).get()
        assert maintenance.expire(system, 0, "support/o") == 1
        assert maintenance.expire(system, 0) == 1
        left = stored.addresses() + stored.addresses("~")
        assert [each.address for each in left] == ["support/pending", "support/scheduled"]


def test_expiry_needs_an_age(store):
    with ActorSystem(store, agents()) as system:
        system.ref("support/a").create(knowledge="x").get()
        with pytest.raises(InputError, match="older_than"):
            maintenance.expire(system, None)
        assert system.ref("support/a").journal().get()


# Backups


@on_postgres_too
def test_a_backup_holds_all_unfinished_work_until_it_is_released(store, tmp_path):
    saved, notices, gate = tmp_path / "saved", [], threading.Event()

    async def never(result):
        if result.address == "support/notice":
            await asyncio.Event().wait()

    def screen(text):
        return text if text != "reminder" or gate.wait(60) else ""

    with ActorSystem(store, agents(), on_result=never, filters=Filters(input=[screen]), grace=0) as system:
        system.ref("support/idle").ask("hi").get()
        system.ref("support/notice").ask("hi").get()
        system.ref("support/sender").ask("use remind").get()
        approval = system.ref("support/approval").ask("clerk refund 7").get()
        with Persistence(store) as stored:
            until(lambda: not stored.address("support/idle").outbox)
        system.ref("support/timer").tell("hi", after=86400).get()
        maintenance.backup(store, saved)
        gate.set()

    held = ["support/approval", "support/notice", "support/sender", "support/timer"]
    with ActorSystem(saved, agents(), on_result=notices.append) as system, Persistence(saved) as stored:
        assert {each.address for each in stored.addresses(status="held")} == set(held)
        assert all(not isinstance(found, Exception) for _, found in maintenance.verify(saved))
        heads = [stored.head(address) for address in held]
        for address in held:
            system.ref(address).status().get()
        assert system.ref("support/approval").result(approval.execution_id).get().status == "blocked"
        with pytest.raises(RefusedError, match="held"):
            system.ref("support/approval").approve(approval.pending[0].call_id).get()
        assert system.ref("support/idle").ask("again").get().status == "completed"
        assert [stored.head(address) for address in held] == heads
        assert not stored.addresses("support/reminded") and not any(n.address in held for n in notices)

        assert system.ref("support/approval").release().get()
        assert not system.ref("support/approval").release().get()
        assert system.ref("support/approval").approve(approval.pending[0].call_id).get().status == "completed"
        assert maintenance.release_all(system) == 3
        assert stored.addresses(status="held") == stored.addresses("~", "held") == []
        until(lambda: any(each.address == "support/notice" for each in notices))
        until(lambda: any(each.address == "support/reminded" for each in notices))
        assert stored.address("support/timer").info.due is not None
    assert refunds == ["7"]


def test_a_held_timer_and_a_held_call_do_not_run(tmp_path):
    source, saved, runs = MemoryStore(), tmp_path / "saved", []

    async def hang():
        runs.append(1)
        await asyncio.Event().wait()

    with ActorSystem(source, agents(tool(idempotent=True)(hang)), grace=0) as system:
        running = system.ref("support/a").tell("use hang").get()
        until(lambda: runs)
    maintenance.backup(source, saved)
    with ActorSystem(saved, agents(tool(idempotent=True)(hang)), grace=0) as system:
        ref = system.ref("support/a")
        due = ref.tell("soon", after=0.001).get()
        assert "backup" in ref.result(running).get().reason
        until(lambda: ref.status().get().scheduled[due] < time.time())
        assert due in ref.status().get().scheduled and runs == [1]
        ref.release().get()
        until(lambda: runs == [1, 1] and ref.status().get().queued == [due])


def test_work_cancelled_while_it_is_held_runs_in_no_child(tmp_path):
    source, saved, runs = MemoryStore(), tmp_path / "saved", []

    @tool(idempotent=True)
    async def hang():
        runs.append(1)
        await asyncio.Event().wait()

    with ActorSystem(source, agents(hang), grace=0) as system:
        system.ref("support/a").tell("clerk intern use hang").get()
        until(lambda: runs)
    maintenance.backup(source, saved)
    with ActorSystem(saved, agents(hang), grace=0) as system, Persistence(saved) as stored:
        assert system.ref("support/a").cancel().get() and system.ref("support/a").release().get()
        until(lambda: {each.status for each in stored.addresses("~")} == {"idle"})
    assert runs == [1]


def test_a_backup_cut_short_while_it_holds_cannot_be_opened(store):
    class Failing(MemoryStore):
        def commit(self, batches):
            if any(b"sheld\0" in key for batch in batches for key in batch.records):
                raise StoreError("the disk went away")
            return super().commit(batches)

    target = Failing()
    with ActorSystem(store, agents()) as system:
        system.ref("support/a").ask("refund 7").get()
        with pytest.raises(StoreError, match="went away"), closing(target):
            maintenance.backup(store, target)
    with pytest.raises(CorruptError, match="did not finish"):
        ActorSystem(target, agents()).start()


def test_copy_needs_a_stopped_source_and_holds_nothing(store, tmp_path):
    with pytest.raises(StoreError):
        maintenance.copy(store, tmp_path / "new")
    assert not Path(store).exists()
    with ActorSystem(store, agents()) as system:
        pending = system.ref("support/a").ask("refund 7").get().pending
        with pytest.raises(OwnershipError):
            maintenance.copy(store, tmp_path / "new")
    maintenance.copy(store, tmp_path / "new")
    with ActorSystem(tmp_path / "new", agents()) as system:
        assert system.ref("support/a").approve(pending[0].call_id).get().status == "completed"
