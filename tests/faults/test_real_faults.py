"""A full disk, damaged files, stuck threads and a reader that never reads."""

import gc
import resource
import struct
import subprocess
import sys
import threading

import pytest

from repertory import Limits, Persistence, errors, events
from repertory.actors.models import Model
from repertory.codecs.messages import Reply, Text
from repertory.runtime.stores import Batch, LmdbStore
from tests.agent.rig import ALICE, PATIENCE, calling, exit_code, facts, fork, said, until


def set_room(size):
    """The kernel then refuses writes past `size` in any file, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_full_disk_refuses_messages_and_loses_none(rig):
    def host():
        with rig.open(agent) as system:
            alice, acknowledged = system.ref(ALICE), []
            set_room((rig.store / "data.mdb").stat().st_size + 200_000)
            with pytest.raises(errors.StoreFullError):
                for number in range(100):
                    alice.tell(text := f"{number:04}" * 5000).get(PATIENCE)
                    acknowledged.append(text)
            set_room(resource.RLIM_INFINITY)
            alice.ask("room again").get(PATIENCE)
            assert acknowledged and said(alice, "user") == [*acknowledged, "room again"]
            assert said(alice, "assistant") == [f"echo: {text}" for text in said(alice, "user")]

    agent = rig.agent()
    assert exit_code(fork(host)) == 0
    rig.still_answers(agent)


@pytest.mark.slow
def test_a_result_waits_in_memory_while_the_disk_is_full(rig):
    def charge():
        rig.ledger.write("charge")
        set_room(100)
        return "charged"

    def host():
        with rig.open(agent) as system:
            alice = system.ref(ALICE)
            with pytest.raises(errors.StoreFullError) as caught:
                alice.ask(calling("charge")).get(PATIENCE)
            assert said(alice, "user") == [calling("charge")]  # reading goes on
            set_room(resource.RLIM_INFINITY)
            assert alice.result(caught.value.execution_id).get(PATIENCE).output == "charged"

    agent = rig.agent(charge)
    assert exit_code(fork(host)) == 0
    rig.still_answers(agent)
    assert rig.ledger.read() == ["charge"]


def test_opening_on_a_full_disk_is_a_typed_error(rig):
    def host():
        set_room(100)
        with pytest.raises(errors.StoreFullError):
            rig.open(rig.agent()).start()
        with Persistence(rig.store) as stored:
            assert stored.transcript(ALICE)

    rig.still_answers(rig.agent())
    assert exit_code(fork(host)) == 0
    rig.still_answers(rig.agent())


def damage(rig, text):
    data = rig.store / "data.mdb"
    healthy = data.read_bytes()
    assert text in healthy
    data.write_bytes(healthy.replace(text, text.swapcase()))
    return lambda: data.write_bytes(data.read_bytes().replace(text.swapcase(), text))


@pytest.mark.parametrize("padding", [0, 10_000], ids=["inline", "blob"])
def test_a_damaged_record_is_named_and_stops_its_own_actor_only(rig, padding):
    with rig.open(agent := rig.agent()) as system:
        system.ref(ALICE).ask("a marked message" + "." * padding).get(PATIENCE)
    repair = damage(rig, b"a marked message")
    with rig.open(agent) as system:
        for use in system.ref(ALICE).ask("hi"), system.ref(ALICE).transcript(), system.ref(ALICE).journal():
            with pytest.raises(errors.CorruptError, match=ALICE):
                use.get(PATIENCE)
        assert system.ref("desk/bob").ask("hi").get(PATIENCE).output == "echo: hi"
    repair()
    rig.still_answers(agent)


def test_damage_behind_a_snapshot_blocks_the_execution_that_needs_it(rig):
    with rig.open(agent := rig.agent(), limits=Limits(snapshot_every=1)) as system:
        for text in "a marked message", *"abcdef":
            system.ref(ALICE).ask(text).get(PATIENCE)
    repair = damage(rig, b"a marked message")
    with rig.open(agent) as system:
        result = system.ref(ALICE).ask("hi").get(PATIENCE)
        assert result.status == "blocked" and "CorruptError" in result.reason
    repair()
    rig.still_answers(agent)


def test_a_damaged_index_entry_does_not_stop_recovery(rig, caplog):
    addresses = [f"desk/number-{number}" for number in range(8)]
    with rig.open(rig.agent()) as system:
        system.ref("desk/marked").tell("hi", after=3600).get(PATIENCE)
        due = system.ref("desk/marked").status().get(PATIENCE).scheduled
        for address in addresses:
            system.ref(address).tell("hi", after=0.3).get(PATIENCE)
    damage(rig, struct.pack(">d", *due.values()) + b"desk/marked")
    with rig.open(rig.agent()), Persistence(rig.store) as stored:
        # The damage hides its own shard's entries, and those of a neighbour in the file.
        until(lambda: sum(len(stored.transcript(address)) == 2 for address in addresses) >= 6)
    assert "damaged" in caplog.text


def test_a_lost_header_is_not_a_new_actor(rig):
    rig.still_answers(rig.agent())
    store = LmdbStore(rig.store)
    store.commit([Batch(records={b"adesk/alice": None})])
    store.close()
    with rig.open(rig.agent()) as system, pytest.raises(errors.CorruptError, match=ALICE):
        system.ref(ALICE).ask("hi").get(PATIENCE)


@pytest.mark.parametrize("length", [0, 5000, 20_000])
def test_a_truncated_file_is_named(rig, length):
    rig.still_answers(rig.agent())
    with open(rig.store / "data.mdb", "r+b") as file:
        file.truncate(length)
    with pytest.raises(errors.CorruptError, match=r"data\.mdb"):
        rig.open(rig.agent()).start()


def test_a_file_truncated_under_the_host_does_not_crash_it(rig):
    def host():
        with rig.open(rig.agent()) as system:
            system.ref(ALICE).ask("hi").get(PATIENCE)
            (rig.store / "data.mdb").write_bytes(b"")
            for address in ALICE, "desk/bob":
                with pytest.raises(errors.CorruptError, match=r"data\.mdb"):
                    system.ref(address).ask("hi").get(PATIENCE)

    assert exit_code(fork(host)) == 0


def test_a_stuck_pool_holds_up_only_plain_tools_and_starts_none_blindly(rig):
    go = threading.Event()

    def stuck():
        rig.ledger.write("stuck")
        go.wait(PATIENCE)

    async def lively():
        return "lively"

    agent = rig.agent(stuck, lively, rig.effect("charge"))
    with rig.open(agent, limits=Limits(max_threads=2), grace=0) as system:
        alice, bob = system.ref(ALICE), system.ref("desk/bob")
        bob.tell(calling("stuck", "stuck"))
        until(lambda: len(rig.ledger.read()) == 2)
        waiting = alice.tell(calling("charge")).get(PATIENCE)
        until(lambda: facts(alice, "replied"))
        assert bob.cancel().get(PATIENCE)
        assert bob.ask(calling("lively")).get(PATIENCE).output == "lively"
        with pytest.raises(errors.DeadlineError):
            bob.ask(calling("charge"), deadline=0.05).get(PATIENCE)
        assert facts(alice, "call_started") == []
    go.set()
    with rig.open(agent) as system:
        assert system.ref(ALICE).result(waiting).get(PATIENCE).output == "charge done"
    assert rig.ledger.read() == ["stuck", "stuck", "charge"]


def test_a_stuck_thread_does_not_keep_the_process_from_exiting(rig):
    code = """if True:
        import sys, threading
        from repertory import ActorSystem, Agent
        from repertory.testing import ScriptedModel, call
        started = threading.Event()
        def stuck():
            started.set()
            threading.Event().wait()
        agent = Agent("desk", ScriptedModel([call("stuck")]), tools=[stuck])
        ActorSystem(sys.argv[1], [agent], grace=0).start().ref("desk/alice").tell("go")
        started.wait()
    """
    done = subprocess.run([sys.executable, "-c", code, rig.store], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_reader_that_never_reads_holds_up_nothing_and_holds_little(rig):
    class Talkative(Model):
        async def complete(self, request):
            for number in range(200_000):
                request.on_delta("reasoning", str(number))
            return Reply((Text("done"),))

    with rig.open(rig.agent(model=Talkative("talkative"))) as system:
        gc.collect()
        before, unread = sys.getallocatedblocks(), system.ref(ALICE).stream("talk", key="k")
        assert system.ref(ALICE).ask("talk", key="k").get(PATIENCE).output == "done"
        gc.collect()
        assert sys.getallocatedblocks() - before < 50_000  # all the deltas would take 400,000
        *_, message, last = unread
    assert isinstance(message, events.AssistantMessage) and last.result.output == "done"
