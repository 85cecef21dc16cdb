"""Hosts that die, freeze and are busy. With `-s`, the first test prints how long work stopped."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

from repertory import ActorSystem
from repertory.errors import ClosedError, HostLostError, StoreError
from repertory.events import ToolCall, ToolResult
from tests.cluster.cluster_kit import WAIT, address_on, eventually, holder_of, inputs_at, new_clerk, say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def start(Cluster, postgres_url, office):
    def start(**options):
        office.system = Cluster(postgres_url, [new_clerk()], office, name="faults", **options)
        return office.system

    return start


def wake(pid):
    with suppress(ProcessLookupError):  # Ray may have ended it
        os.kill(pid, signal.SIGCONT)


class Load:
    """Conversations that each charge, turn after turn, and resolve unknown outcomes from the ledger."""

    def __init__(self, cluster, office):
        self.cluster, self.office = cluster, office
        self.acknowledged = {address_on(number % 2): [] for number in range(20)}
        self.last_began = dict.fromkeys(self.acknowledged, 0.0)  # of the turns that completed
        self.stopping = False

    async def converse(self, address):
        ref = self.cluster.ref(address)
        for number in itertools.count():
            if self.stopping:
                return
            name, began = f"{address}/{number}", time.monotonic()
            try:
                execution_id = await ref.tell(f"charge {name}")
            except StoreError:
                await asyncio.sleep(0.1)
                continue
            self.acknowledged[address].append(f"charge {name}")
            while not await self.finish(ref, execution_id):
                await asyncio.sleep(0.1)
            self.last_began[address] = began

    async def finish(self, ref, execution_id):
        with suppress(StoreError):
            if (await ref.result(execution_id)).status == "completed":
                return True
            current = (await ref.status()).current
            for pending in current.pending if current else ():
                charged = f"charge {pending.arguments['text']}" in self.office.lines()
                await ref.resolve(pending.call_id, "succeeded" if charged else "failed", "charged")
                if not charged:
                    self.office.write(f"abandoned charge {pending.arguments['text']}")
        return False

    async def recovery(self):
        """Seconds until every conversation has completed a turn that it began after now."""
        now = time.monotonic()
        await asyncio.to_thread(eventually, lambda: min(self.last_began.values()) > now)
        return time.monotonic() - now


def test_under_load_a_kill_a_freeze_and_a_database_crash_lose_and_repeat_nothing(start, postgres, office):
    async def pid_of(cluster, host):
        return int((await cluster.ref(address_on(host)).ask("pid")).output)

    async def strike(cluster, load):
        await load.recovery()
        os.kill(await pid_of(cluster, 0), signal.SIGKILL)
        print(f"\nkill: {await load.recovery():.1f} s")
        frozen = await pid_of(cluster, 1)
        os.kill(frozen, signal.SIGSTOP)
        try:
            print(f"freeze: {await load.recovery():.1f} s")
        finally:
            wake(frozen)
        await load.recovery()
        assert await pid_of(cluster, 1) != frozen
        began = time.monotonic()
        await asyncio.to_thread(postgres.restart, "immediate")
        await load.recovery()
        print(f"database crash and restart: {time.monotonic() - began:.1f} s")
        load.stopping = True

    async def main():
        async with start() as cluster:
            load = Load(cluster, office)
            await asyncio.gather(strike(cluster, load), *map(load.converse, load.acknowledged))
            return load, {at: await asyncio.to_thread(inputs_at, cluster, at) for at in load.acknowledged}

    load, stored = asyncio.run(main())
    charges = Counter(office.lines("charge"))
    assert max(charges.values()) == 1
    for address, acknowledged in load.acknowledged.items():
        assert len(set(stored[address])) == len(stored[address])
        assert [each for each in stored[address] if each in acknowledged] == acknowledged
    abandoned = {line.removeprefix("abandoned ") for line in office.lines("abandoned")}
    assert set(itertools.chain(*load.acknowledged.values())) <= charges.keys() | abandoned


def test_an_owner_freezes_in_a_tool_is_replaced_and_wakes(start, office):
    with start(frozen_after=2) as cluster:
        ref, sender = cluster.ref(address_on(0)), address_on(1)
        other = cluster.ref(address_on(0))
        watched, stream = ref.events(), ref.stream("hold frozen")
        frozen = holder_of(office, "frozen")
        os.kill(frozen, signal.SIGSTOP)
        try:
            bare_cancel = other.cancel()
            behind = [other.ask(f"say {number}") for number in range(5)]
            say(cluster, sender, f"forward {other.address} 0 mailed")
            events = list(stream)
            time.sleep(3 * 2)
            office.open_gate("frozen")
        finally:
            wake(frozen)
        result = events[-1].result
        assert result.status == "resolution_required" and "may still be running" in result.reason
        assert [type(each) for each in events].count(ToolCall) == 1
        with pytest.raises(HostLostError, match="may or may not"):
            bare_cancel.get(WAIT)
        assert [each.get(WAIT).output for each in behind] == [f"say {number}" for number in range(5)]
        assert ref.resolve(result.pending[0].call_id, "succeeded", "by hand").get(WAIT).output == "by hand"
        assert next(each for each in watched if type(each) is ToolResult).result == "by hand"
        assert len(office.lines("holding")) == 1
        assert eventually(lambda: office.lines("charge")) == ["charge mailed"]
        assert [each for each in inputs_at(cluster, other.address) if "say" in each] == [
            f"say {number}" for number in range(5)
        ]


def test_a_host_is_moved_off_a_frozen_node(Cluster, postgres_url):
    command = [sys.executable, "-m", "tests.cluster.lose_a_node", postgres_url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_calls_in_flight_rejoin_and_timers_fire_after_a_kill(start, office):
    with start(hosts=1, frozen_after=30) as cluster:
        ref, timed = cluster.ref("clerk/held"), cluster.ref("clerk/timed")
        asked = ref.ask("hold killed")
        victim = holder_of(office, "killed")
        timed.tell("charge timer", after=0.5).get(WAIT)
        os.kill(victim, signal.SIGKILL)
        result = asked.get(WAIT)
        assert result.status == "resolution_required"
        eventually(lambda: timed.status().get(WAIT).status != "running" and inputs_at(cluster, timed.address))

        # To repeat this decision would run the tool a third time, with nobody having said so.
        decided = ref.resolve(result.pending[0].call_id, "not_performed")
        eventually(lambda: len(office.lines("holding")) == 2)
        os.kill(holder_of(office, "killed"), signal.SIGKILL)
        with pytest.raises(HostLostError):
            decided.get(WAIT)
        assert ref.result(result.execution_id).get(WAIT).pending[0].round == 2
        assert len(office.lines("holding")) == 2 and inputs_at(cluster, ref.address) == ["hold killed"]


def test_a_busy_host_is_not_replaced_for_ever(start, office):
    with start(hosts=1, frozen_after=2) as cluster:
        pid = say(cluster, "clerk/a", "pid")
        assert say(cluster, "clerk/a", "block_loop 3") == pid
        assert say(cluster, "clerk/a", "hog 3") == "hogged"
        assert len(office.lines("hog")) <= 3


def test_the_cluster_outlives_its_supervisors_death(start, office):
    import ray

    with start(hosts=1, frozen_after=30) as cluster:
        pid = say(cluster, "clerk/a", "pid")
        ray.kill(ray.get_actor("faults", "repertory"), no_restart=False)
        eventually(lambda: pid_unless_cut_short(cluster) not in (None, pid))
        assert inputs_at(cluster, "clerk/a") == ["pid"]


def pid_unless_cut_short(cluster):
    result = cluster.ref(address_on(0, hosts=1)).ask("pid").get(WAIT)
    return result.output if result.status == "completed" else None


def test_closing_drains_and_the_number_of_hosts_can_change(Cluster, start, office, postgres_url):
    addresses = [address_on(host, hosts=6) for host in range(6)]
    with ActorSystem(postgres_url, [new_clerk()], office) as embedded:
        waiting = {address: embedded.ref(address).ask(f"refund {address}").get(WAIT) for address in addresses}

    async def drain():
        async with start(frozen_after=30) as cluster:
            attached = Cluster.attach([new_clerk()], name="faults").start()
            lingering = cluster.ref(near).ask(f"linger {far} say served")
            await asyncio.to_thread(eventually, lambda: office.lines("lingering"))
            closed = cluster.close(WAIT)
            with pytest.raises(ClosedError):
                while True:
                    await attached.ref(address_on(1)).tell("say early")
            office.open_gate("linger")
            await closed
            with pytest.raises(ClosedError):
                await lingering
            return attached

    near, far = address_on(0), address_on(1)
    attached = asyncio.run(drain())
    with start(hosts=3, frozen_after=30) as cluster:
        for address, result in waiting.items():
            assert cluster.ref(address).approve(result.pending[0].call_id).get(WAIT).output == "refunded"
        assert len({say(cluster, address, "pid") for address in addresses}) == 3
        say(attached, near, "say after")
        assert [each.text for each in attached.ref(near).transcript().get(WAIT)][2:4] == ["say served"] * 2
        attached.close()
    assert sorted(office.lines("refund")) == sorted(f"refund {address}" for address in addresses)
    assert len(office.lines("lingering")) == 1
