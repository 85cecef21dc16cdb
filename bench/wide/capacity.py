"""Two targets with a fixed size: the memory of resident agents, and the load that a slow disk leaves."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from statistics import median
from typing import Any

from bench import script
from bench.harness import install_peers, service
from bench.subjects import Setting
from bench.subjects.with_repertory import agent_for
from bench.wide.cases import fetch
from bench.wide.rig import Rig, answer, order
from bench.workloads import check, load, peak_megabytes
from repertory import ActorSystem, Limits
from repertory.runtime.stores.base import Batch
from repertory.runtime.stores.lmdb import LmdbStore

RESIDENTS, RESIDENT_TARGET_MB, AT_ONCE = 100_000, 1000, 500
SYNC_DELAY, SLOW_TARGET, CONVERSATIONS = 0.005, 0.5, 200


async def _settle(count: int) -> float:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        agent = Rig("async", folder, "").agent(tools=[fetch])
        async with ActorSystem(folder, [agent], limits=Limits(max_idle=count)) as system:
            for start in range(0, count, AT_ONCE):
                names = range(start, min(start + AT_ONCE, count))
                asked = [system.ref(agent, str(name)).ask(order(name).ljust(200)) for name in names]
                check([(await each).output for each in asked], list(map(answer, names)))
            check(len(system._running().actors), count)
            return peak_megabytes()


def _resident_megabytes(count: int) -> float:
    return asyncio.run(_settle(count))


def resident(quick: bool) -> bool:
    count = RESIDENTS // 100 if quick else RESIDENTS
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        megabytes = fresh.submit(_resident_megabytes, count).result()
    print(f"resident: {count:,} agents in {megabytes:,.0f} MB; target under {RESIDENT_TARGET_MB:,}")
    return megabytes < RESIDENT_TARGET_MB


class SlowDisk(LmdbStore):
    def commit(self, batches: Sequence[Batch], staged: Callable[[], object] | None = None) -> list[Any]:
        def sync() -> None:
            if staged:
                staged()
            time.sleep(SYNC_DELAY)

        return super().commit(batches, sync)


async def _rate(kind: type[LmdbStore], model: str, size: int) -> float:
    async def ask(conversation: str, text: str) -> Any:
        return (await system.ref(f"chat/{conversation}").ask(text)).output

    with tempfile.TemporaryDirectory(prefix="bench-") as folder, closing(kind(folder)) as store:
        setting = Setting("load", f"{model}/0/v1", folder, "", False, 0.0)
        async with ActorSystem(store, [agent_for(setting, "chat", tools=[script.lookup])]) as system:
            return (await load(ask, size, setting))["load"]


def slow_sync(quick: bool) -> bool:
    install_peers()  # the model server runs in their environment
    with service("bench.model") as model:
        pairs = [
            [asyncio.run(_rate(kind, model, CONVERSATIONS)) for kind in (LmdbStore, SlowDisk)]
            for _ in range(1 if quick else 5)
        ]
    plain, slow = map(median, zip(*pairs, strict=True))
    print(f"slow-sync: {slow:,.0f} of {plain:,.0f} turns/s, {slow / plain:.0%}; target {SLOW_TARGET:.0%}")
    return slow >= SLOW_TARGET * plain


TARGETS = {"resident": resident, "slow-sync": slow_sync}
