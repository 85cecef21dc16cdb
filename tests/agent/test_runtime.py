"""The shell: fairness, eviction, snapshots, restarts, closing, and what a store holds."""

import asyncio
import contextvars
import os
import stat
import threading

import pykka
import pytest

from repertory import ActorSystem, Future, Limits, Persistence, errors, tool
from repertory.codecs import envelope
from repertory.runtime.mailbox import Letter, LoopActor
from repertory.runtime.stores import Batch, LmdbStore
from repertory.testing import FunctionModel
from repertory.testing.strict_server import Status
from tests.agent.rig import ALICE, PATIENCE, calling, facts, said, until


class WatchedStore(LmdbStore):
    """Notes which records of a journal are read, and how many batches each commit holds."""

    def __init__(self, path):
        super().__init__(path)
        self.reads, self.groups = [], []

    def read(self, stream, start=0, stop=None):
        if stream.endswith(b"journal\0"):
            self.reads.append((stream[1:].split(b"\0")[0].decode(), start))
        return super().read(stream, start, stop)

    def commit(self, batches, staged=None):
        self.groups.append(len(batches))
        return super().commit(batches, staged)


def test_a_flood_at_one_address_does_not_starve_another(rig):
    async def main():
        async with rig.open(rig.agent(model=FunctionModel(lambda _: "ok")), grace=0) as system:
            flood = [system.ref(ALICE).tell("hi") for _ in range(3000)]
            await system.ref("desk/bob").ask("hi")
            return sum(each.done() for each in flood)

    assert asyncio.run(main()) < 3000


def test_actors_that_are_ready_together_share_a_commit(rig):
    async def main():
        async with ActorSystem(store, [rig.agent(model=FunctionModel(lambda _: "ok"))]) as system:
            await asyncio.gather(*(system.ref(f"desk/{number}").ask("hi") for number in range(30)))

    store = WatchedStore(rig.store)
    asyncio.run(main())
    assert max(store.groups) == 30  # up to a round of the shell, which is 32


def test_an_idle_actor_is_evicted_and_comes_back_whole(rig):
    store, agent = WatchedStore(rig.store), rig.agent(tool(rig.effect("refund"), requires_approval=True))
    with ActorSystem(store, [agent], limits=Limits(max_idle=1)) as system:
        alice = system.ref(ALICE)
        alice.ask("hi").get(PATIENCE)
        pending = alice.ask(calling("refund")).get(PATIENCE).pending[0]
        assert store.reads == []
        system.ref("desk/bob").ask("hi").get(PATIENCE)
        assert alice.approve(pending.call_id).get(PATIENCE).output == "refund done"
        assert store.reads == [(ALICE, 0)]
    assert len(rig.server.requests[-1].json["messages"]) == 5


@pytest.mark.parametrize("usable", [True, False])
def test_a_snapshot_shortens_loading_and_is_disposable(rig, usable):
    agent = rig.agent(tool(rig.effect("refund"), requires_approval=True))
    with rig.open(agent, limits=Limits(snapshot_every=4)) as system:
        for text in "a", "b", calling("refund"):
            result = system.ref(ALICE).ask(text).get(PATIENCE)
    store = WatchedStore(rig.store)
    if not usable:
        store.commit([Batch(records={b"xdesk/alice\0snapshot": b"not an envelope"})])
    with ActorSystem(store, [agent]) as system:
        assert system.ref(ALICE).approve(result.pending[0].call_id).get(PATIENCE).output == "refund done"
    assert ((ALICE, 0) not in store.reads) == usable
    rig.still_answers(agent)


def test_opening_resumes_unfinished_work_and_loads_nothing_else(rig):
    with rig.open(rig.agent(), grace=0) as system:
        system.ref("desk/bob").ask("hi").get(PATIENCE)
    with rig.open(rig.agent(model=FunctionModel(lambda _: asyncio.Event().wait()))) as system:
        for text in "abc":
            system.ref(ALICE).tell(text).get(PATIENCE)
    store = WatchedStore(rig.store)
    with ActorSystem(store, [rig.agent()]) as system:
        until(lambda: rig.journal_has("ended", 3))
        assert said(system.ref(ALICE), "assistant") == ["echo: a", "echo: b", "echo: c"]
    assert {address for address, _ in store.reads} == {ALICE}


def test_an_actor_that_throws_is_rebuilt_a_few_times_and_then_blocked(rig, caplog):
    faulty = tool(rig.effect("charge"))
    faulty.parse = lambda text: 1 / 0  # it runs inside the actor, so this stands for a bug of ours
    with rig.open(rig.agent(faulty)) as system:
        result = system.ref(ALICE).ask(calling("charge")).get(PATIENCE)
        assert result.status == "blocked" and "ZeroDivisionError" in result.reason
        assert caplog.text.count("is rebuilt from its journal") == 3
        assert system.ref("desk/bob").ask("hi").get(PATIENCE).output == "echo: hi"
    with rig.open(rig.agent(rig.effect("charge"))) as system:
        assert system.ref(ALICE).result(result.execution_id).get(PATIENCE).output == "charge done"
    assert len(rig.server.requests) == 3  # the reply was not asked for again


def test_closing_lets_a_running_tool_end_and_starts_no_other(rig):
    def refuses_messages():
        try:
            system.ref("desk/probe").tell("hi", after=3600).get(PATIENCE)
        except errors.ClosedError:
            return True

    def slow():
        rig.ledger.write("slow")
        return until(lambda: contextvars.Context().run(refuses_messages))  # a tool's own are let in

    agent = rig.agent(tool(slow, alone=True), rig.effect("later"))
    with rig.open(agent) as system:
        asked = system.ref(ALICE).ask(calling("slow", "later"))
        until(rig.ledger.read)
    assert rig.ledger.read() == ["slow"]
    with pytest.raises(errors.ClosedError) as caught:
        asked.get(PATIENCE)
    with pytest.raises(errors.ClosedError):
        system.ref(ALICE).ask("hi")
    with rig.open(agent) as system:
        assert system.ref(ALICE).result(caught.value.execution_id).get(PATIENCE).output == "true | later done"


@pytest.mark.parametrize("on_the_loop", [False, True])
def test_a_tool_that_outlasts_the_grace_period_is_unknown(rig, on_the_loop):
    go = threading.Event()

    def stuck():
        rig.ledger.write("stuck")
        return asyncio.Event().wait() if on_the_loop else go.wait(PATIENCE)

    with rig.open(agent := rig.agent(stuck), grace=0.01) as system:
        system.ref(ALICE).tell(calling("stuck"))
        until(rig.ledger.read)
    go.set()
    with rig.open(agent) as system:
        assert system.ref(ALICE).status().get(PATIENCE).status == "resolution_required"


def test_closing_leaves_no_thread_or_descriptor(rig):
    def resources():
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("repertory")]
        return {*ours, *os.listdir("/dev/fd")}

    before = resources()
    with rig.open(rig.agent(rig.effect("charge"))) as system:
        system.ref(ALICE).ask(calling("charge")).get(PATIENCE)
        system.ref(ALICE).transcript().get(PATIENCE)
    until(lambda: resources() <= before)


def test_effects_run_with_the_callers_context_variables(rig):
    request = contextvars.ContextVar("request", default="none")

    def plain():
        return request.get()

    async def coroutine():
        return request.get(), asyncio.get_running_loop() is loop

    async def ask(name):
        request.set(name)
        return (await system.ref(ALICE).ask(calling("plain", "coroutine"))).output

    async def main():
        nonlocal system, loop
        loop = asyncio.get_running_loop()
        async with rig.open(rig.agent(plain, coroutine)) as system:
            return await asyncio.gather(ask("a"), ask("b"))

    system = loop = None
    assert asyncio.run(main()) == ['a | ["a",true]', 'b | ["b",true]']


def test_files_are_private_and_hold_no_key(rig):
    key, umask = "sk-a-key-that-must-not-be-stored", os.umask(0)
    rig.script += [None, Status(401, f"Incorrect API key provided: {key}")]
    try:
        with rig.open(rig.agent(model=rig.server.model(api_key=key))) as system:
            system.ref(ALICE).ask("hi").get(PATIENCE)
            with pytest.raises(errors.AuthError, match="Incorrect API key"):
                system.ref(ALICE).ask("hi").get(PATIENCE)
    finally:
        os.umask(umask)
    assert key in rig.server.requests[0].headers["Authorization"]
    assert stat.S_IMODE(rig.store.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in rig.store.iterdir()} == {0o600}
    stored = b"".join(file.read_bytes() for file in rig.store.iterdir())
    assert b"Incorrect API key" in stored and key.encode() not in stored


def test_a_store_of_a_newer_format_is_refused_untouched(rig, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(envelope, "FORMAT", envelope.FORMAT + 1)
        rig.still_answers(rig.agent())
    before = {file: file.read_bytes() for file in rig.store.iterdir() if file.name != "lock.mdb"}
    for opening in rig.open(rig.agent()).start, lambda: Persistence(rig.store):
        with pytest.raises(errors.FormatError, match=f"format {envelope.FORMAT + 1}"):
            opening()
    assert {file: file.read_bytes() for file in before} == before


def test_old_records_are_upgraded_step_by_step_and_never_rewritten(rig, monkeypatch):
    def marking(mark):
        return lambda old: {**old, "version": old["version"] + mark} if old["type"] == "started" else old

    def raw_journal():
        store = LmdbStore(rig.store)
        try:
            return store.read(b"xdesk/alice\0journal\0")
        finally:
            store.close()

    agent, first = rig.agent(version="v"), envelope.FORMAT
    rig.still_answers(agent)
    written = raw_journal()
    for step, mark in enumerate(["+a", "+b"]):
        monkeypatch.setitem(envelope.UPGRADES, first + step, marking(mark))
        monkeypatch.setattr(envelope, "FORMAT", first + step + 1)
        rig.still_answers(agent)
    with rig.open(agent) as system:
        assert [fact.version for fact in facts(system.ref(ALICE), "started")] == ["v+a+b", "v+b", "v"]
    assert raw_journal()[: len(written)] == written


def test_pykka_delivers_through_our_hooks_with_no_thread_and_no_registry():
    class Counter(LoopActor):
        arrivals = 0

        def on_mail(self):
            self.arrivals += 1

    threads, actor, letter = threading.active_count(), Counter(), Letter("hi")
    actor.actor_ref.tell(letter)
    assert isinstance(actor.actor_ref.ask(letter, block=False), Future)
    assert (actor.arrivals, actor.actor_inbox.get(), actor.actor_inbox.empty()) == (2, letter, False)
    assert threading.active_count() <= threads and pykka.ActorRegistry.get_all() == []
    actor.retire()
    with pytest.raises(pykka.ActorDeadError):
        actor.actor_ref.tell(letter)


def test_one_future_serves_threads_loops_and_pykkas_combinators(rig):
    async def awaited(future):
        return await future

    with rig.open(rig.agent()) as system:
        first, second = [system.ref(ALICE).ask(text) for text in "ab"]
        output = second.map(lambda result: result.output)
        assert asyncio.run(awaited(output)) == output.get() == "echo: b"
        assert asyncio.run(awaited(first)) is first.get() is asyncio.run(awaited(first))
        assert pykka.get_all([first, second]) == first.join(second).get() == [first.get(), second.get()]
        called = []
        first.on_done(lambda: called.append(first.done()))
        assert called == [True]


def test_a_callback_that_raises_harms_no_other_caller(rig):
    go = threading.Event()
    with rig.open(rig.agent(tool(lambda: go.wait(PATIENCE), name="slow")), grace=1) as system:
        first, joined = [system.ref(ALICE).ask(calling("slow"), key="k") for _ in range(2)]
        first.on_done(lambda: 1 / 0)
        go.set()
        assert joined.get(PATIENCE).output == first.get(PATIENCE).output
        assert system.ref(ALICE).ask("hi").get(PATIENCE).output == "echo: hi"
