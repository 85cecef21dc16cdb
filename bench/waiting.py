"""What waiting workflows cost: `python -m bench.waiting [COUNT]`. Exits with 1 if a target is missed.

Every instance rests in a wait state with a three-day timer. The heap is what `tracemalloc` finds held
above a system with one instance, with default limits; LMDB's map is page cache and not part of it.
"""

import argparse
import asyncio
import gc
import tempfile
import threading
import tracemalloc
from dataclasses import dataclass
from datetime import timedelta

from repertory import END, ActorSystem, Persistence, Workflow

HEAP_TARGET_MB = 100
AT_ONCE = 500


@dataclass
class Request:
    title: str


def approval() -> Workflow[Request]:
    workflow = Workflow("approval", Request).wait_state("review")
    return workflow.transition("review", END, on="approve").transition("review", END, after=timedelta(days=3))


def held() -> tuple[float, int]:
    """Megabytes of heap, and threads."""
    gc.collect()
    return tracemalloc.get_traced_memory()[0] / 1e6, threading.active_count()


async def park(system: ActorSystem, numbers: range) -> None:
    asked = [system.ref(f"approval/{number}").ask({"title": f"{number:200}"}) for number in numbers]
    for future in asked:
        if (result := await future).status != "waiting":
            raise SystemExit(f"{result} is not waiting")


def count_timers(folder: str) -> int:
    found, after = 0, None
    with Persistence(folder) as stored:
        while page := stored.addresses(status="waiting", after=after, limit=1000):
            found, after = found + sum(each.due is not None for each in page), page[-1].address
    return found


async def measure(folder: str, count: int) -> bool:
    tracemalloc.start()
    async with ActorSystem(folder, [approval()]) as system:
        await park(system, range(1))  # the system's own threads start on first use
        empty, own_threads = held()
        for start in range(1, count, AT_ONCE):
            await park(system, range(start, min(start + AT_ONCE, count)))
        heap, threads = held()
        peak = tracemalloc.get_traced_memory()[1] / 1e6
    async with ActorSystem(folder, [approval()]) as system:
        if (await system.ref("approval/0").signal("approve")).status != "completed":
            raise SystemExit("the first instance did not complete after a restart")
        await park(system, range(1))
        reopened, _ = held()
    tracemalloc.stop()
    timers = count_timers(folder)
    print(f"waiting with a timer   {timers:,} of {count:,}")
    print(f"threads                {threads} ({threads - own_threads:+} for the instances)")
    print(f"heap                   {heap - empty:.1f} MB (peak {peak - empty:.1f}; target {HEAP_TARGET_MB})")
    print(f"heap after a restart   {reopened - empty:.1f} MB")
    return timers == count and threads <= own_threads and heap - empty < HEAP_TARGET_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=100_000)
    count = parser.parse_args().count
    if count < 1:
        parser.error("count must be at least 1")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        raise SystemExit(0 if asyncio.run(measure(folder, count)) else 1)


if __name__ == "__main__":
    main()
