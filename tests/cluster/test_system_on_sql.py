"""One embedded system on a store whose reads and commits are not local."""

import asyncio
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing

import pytest

from repertory import ActorSystem, Persistence
from repertory.codecs import layout
from repertory.errors import KeyConflictError, OwnershipError, StoreError
from repertory.runtime.stores import ABSENT
from tests.cluster.cluster_kit import WAIT, eventually, holder_of, inputs_at, new_clerk, say
from tests.stores import proxy as faults

HOLD = """
import pathlib, sys
from repertory import ActorSystem, RepertoryError
from tests.cluster.cluster_kit import Office, new_clerk
ActorSystem._shards = range(64) if sys.argv[3:] else None
with ActorSystem(sys.argv[1], [new_clerk()], Office(pathlib.Path(sys.argv[2]))) as system:
    try:
        print(system.ref("clerk/a").ask("hold it", key="k").get().status)
    except RepertoryError as error:
        print(error.code)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def holder(office):
    """Starts a process whose tool has begun, and has not yet had its effect."""
    processes = []

    def start(url, shards=None):
        command = [sys.executable, "-c", HOLD, url, office.folder, *(["shards"] if shards else [])]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        holder_of(office, "it")
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_keys_approvals_and_timers_outlast_a_restart(url, office):
    with ActorSystem(url, [new_clerk()], office) as system:
        ref = system.ref("clerk/a")
        first = ref.ask("charge 1", key="k").get(WAIT)
        suspended = ref.ask("refund 1").get(WAIT)
        system.ref("clerk/b").tell("charge later", after=0.2).get(WAIT)
    with ActorSystem(url, [new_clerk()], office) as system:
        ref = system.ref("clerk/a")
        assert ref.ask("charge 1", key="k").get(WAIT).execution_id == first.execution_id
        with pytest.raises(KeyConflictError):
            ref.ask("charge 2", key="k").get(WAIT)
        for _ in range(2):
            assert ref.approve(suspended.pending[0].call_id).get(WAIT).output == "refunded"
        assert [each.exact for each in ref.model_calls().get(WAIT)] == [True] * 4
        eventually(lambda: office.lines("charge later"))
    assert sorted(office.lines()) == ["charge 1", "charge later", "refund 1"]


def test_the_loop_never_touches_the_database(url, office):
    from sqlalchemy import Engine, event
    from sqlalchemy.pool import Pool

    threads = set()

    def note(*_):
        threads.add(threading.current_thread())

    async def main():
        for _ in range(2):  # the second time, from the store
            async with ActorSystem(url, [new_clerk()], office) as system:
                ref = system.ref("clerk/a")
                await ref.ask("forward clerk/b 0.01 mail", key="k")
                await ref.approve((await ref.ask(f"refund {'long ' * 1000}")).pending[0].call_id)
                assert [each async for each in ref.stream("say hi")][-1].result.output == "say hi"
                assert await anext(ref.events(0)) and await ref.transcript() and await ref.model_calls()

    hooks = [(Pool, "checkout", note), (Engine, "before_cursor_execute", note)]
    for hook in hooks:
        event.listen(*hook)
    try:
        asyncio.run(main())
    finally:
        for hook in hooks:
            event.remove(*hook)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("fault", [faults.lose_request, faults.lose_reply, faults.deliver_late])
def test_a_connection_lost_during_each_commit_of_a_turn(postgres, postgres_url, office, fault):
    with closing(faults.Proxy(postgres.port)) as proxy:
        through = postgres_url.replace(f":{postgres.port}/", f":{proxy.port}/")
        for nth in 1, 2, 3, 4:
            with ActorSystem(through, [new_clerk()], office, wait_for_owner=WAIT) as system:
                proxy.fault, proxy.spared, proxy.trigger = fault, nth - 1, b"COMMIT\0"
                try:
                    say(system, "clerk/a", f"charge {nth}", key=str(nth))
                except StoreError:
                    assert nth == 1 and fault is not faults.lose_reply  # it was not stored
                assert say(system, "clerk/a", f"charge {nth}", key=str(nth)) == "charged"
                assert proxy.trigger is None
                once_each = [f"charge {number + 1}" for number in range(nth)]
                assert inputs_at(system, "clerk/a") == office.lines() == once_each


@pytest.mark.slow
def test_a_database_crash_under_load(postgres, postgres_url, office):
    async def converse(system, name):
        for number in range(10):
            while True:
                try:
                    await system.ref(f"clerk/{name}").ask(f"charge {name}.{number}", key=str(number))
                    break
                except StoreError:
                    await asyncio.sleep(0.05)

    def crash():
        eventually(lambda: len(office.lines()) > 50)
        postgres.restart("immediate")

    async def main():
        async with ActorSystem(postgres_url, [new_clerk()], office) as system:
            await asyncio.gather(asyncio.to_thread(crash), *(converse(system, name) for name in range(30)))

    asyncio.run(main())
    assert Counter(office.lines()) == Counter(f"charge {a}.{b}" for a in range(30) for b in range(10))


@pytest.mark.slow
def test_only_a_file_lock_proves_that_the_last_owner_is_dead(url, office, holder):
    killed = holder(url)
    killed.kill()
    killed.wait()
    office.open_gate("it")
    with ActorSystem(url, [new_clerk()], office, wait_for_owner=WAIT) as system:
        status = system.ref("clerk/a").ask("hold it", key="k").get(WAIT).status
    expected = ("completed", ["done it"]) if url.startswith("sqlite") else ("resolution_required", [])
    assert (status, office.lines("done")) == expected


@pytest.mark.slow
@pytest.mark.parametrize("case", ["hosts of a cluster", "the successor stays", "the successor has left"])
def test_an_owner_that_wakes_in_its_tool_cannot_commit(postgres, postgres_url, office, holder, case):
    class System(ActorSystem):
        _shards = range(64) if case == "hosts of a cluster" else None

    frozen = holder(postgres_url, System._shards)
    frozen.send_signal(signal.SIGSTOP)
    if System._shards is None:
        postgres.restart()  # which ends its claim
    with System(postgres_url, [new_clerk()], office) as system:
        assert system.ref("clerk/a").ask("hold it", key="k").get(WAIT).status == "resolution_required"
        journal = system.ref("clerk/a").journal().get(WAIT)
        if case == "the successor has left":
            system.close()
        office.open_gate("it")
        frozen.send_signal(signal.SIGCONT)
        assert frozen.stdout.readline() == "store_owned\n" and frozen.wait(WAIT) == 0
    with Persistence(postgres_url) as stored:
        assert stored.journal("clerk/a") == journal
    assert len(office.lines("holding")) == len(office.lines("done")) == 1


def test_a_host_that_froze_while_opening_cannot_fence_out_its_successor(postgres_url, office):
    class Host(ActorSystem):
        _shards = range(64)
        _succeeds = tuple((layout.epoch_key(shard), ABSENT) for shard in _shards)

    with Host(postgres_url, [new_clerk()], office) as successor:
        with pytest.raises(OwnershipError):
            Host(postgres_url, [new_clerk()], office).start()
        assert say(successor, "clerk/a", "say hi") == "say hi"
