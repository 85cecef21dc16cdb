"""Does the cost of a turn follow what is sent, and not what is stored? `python -m bench.context [--quick]`

The model answers at once and in process, so the figures are the runtime's own. Stores are LMDB under TMPDIR.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from repertory import ActorSystem, Agent, Ref
from repertory.actors.models import Model, ModelRequest
from repertory.codecs.messages import Reply, Text
from repertory.context import ContextRequest, DefaultPolicy, Plan

WINDOW = 4000  # full after about 35 turns, so the early and the late turn send as much
TEXT = "x" * 200
TURN_RATIO_TARGET = 1.2
LOAD_TARGET_MS = 20


class Instant(Model):
    async def complete(self, request: ModelRequest) -> Reply:
        return Reply((Text(TEXT),))


class TimedPolicy(DefaultPolicy):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def plan(self, request: ContextRequest) -> Plan:
        began = time.perf_counter()
        plan = super().plan(request)
        self.seconds.append(time.perf_counter() - began)
        return plan


async def timed_turn(ref: Ref[Any]) -> float:
    began = time.perf_counter()
    result = await ref.ask(TEXT)
    seconds = time.perf_counter() - began
    assert result.output == TEXT
    return seconds


async def policy_cost(folder: Path, candidates: int, samples: int) -> tuple[float, float]:
    """The first plan after a restart, which reads the store; and the median of those that follow."""
    policy = TimedPolicy()
    agent = Agent("chat", Instant("instant"), context_window=WINDOW, context_policy=policy)
    history = [{"role": ("user", "assistant")[n % 2], "content": TEXT} for n in range(candidates)]
    async with ActorSystem(folder, [agent]) as system:
        await system.ref("chat/one").create(history)
    async with ActorSystem(folder, [agent]) as system:
        for _ in range(1 + samples):
            await timed_turn(system.ref("chat/one"))
    return policy.seconds[0], statistics.median(policy.seconds[1:])


async def turn_costs(folder: Path, agent: Agent[str], early: int, late: int, samples: int) -> list[float]:
    """Medians around both turns. Each has its own store, and they alternate so that noise hits both."""
    async with ActorSystem(folder / "early", [agent]) as one, ActorSystem(folder / "late", [agent]) as other:
        young, old = one.ref("chat/one"), other.ref("chat/one")
        for ref, turn in ((old, late), (young, early)):
            for _ in range(turn - samples // 2):
                await timed_turn(ref)
        pairs = [(await timed_turn(young), await timed_turn(old)) for _ in range(samples)]
    return [statistics.median(each) for each in zip(*pairs, strict=True)]


async def load_costs(folder: Path, agent: Agent[str], samples: int) -> tuple[list[float], list[float]]:
    """In newly opened systems: the time to load the agent, and that of its first turn."""
    loads, turns = [], []
    for _ in range(samples):
        async with ActorSystem(folder, [agent]) as system:
            began = time.perf_counter()
            await system.ref("chat/one").status()
            loads.append(time.perf_counter() - began)
            turns.append(await timed_turn(system.ref("chat/one")))
    return loads, turns


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


async def run(folder: Path, quick: bool) -> None:
    late, samples = (300, 10) if quick else (10_000, 60)
    print(f"The default policy, with a window of {WINDOW:,} tokens")
    print(f"{'candidates':>12} {'first plan':>12} {'later plans':>12}")
    for candidates in (10, 100, 1000) if quick else (10, 100, 1000, 100_000):
        first, later = await policy_cost(folder / str(candidates), candidates, 5 if quick else 11)
        print(f"{candidates:>12,} {first * 1000:>9.3f} ms {later * 1000:>9.3f} ms")

    agent = Agent("chat", Instant("instant"), context_window=WINDOW)
    young, old = await turn_costs(folder, agent, 100, late, samples)
    print(f"Turn 100: {young * 1000:.3f} ms. Turn {late:,}: {old * 1000:.3f} ms. Medians of {samples}.")
    ratio = old / young
    print(f"  ratio {ratio:.2f}; target at most {TURN_RATIO_TARGET}: {verdict(ratio <= TURN_RATIO_TARGET)}")

    loads, turns = await load_costs(folder / "late", agent, samples)  # 60 span a whole period of snapshots
    median, worst = statistics.median(loads) * 1000, max(loads) * 1000
    print(f"Loading that agent: median {median:.2f} ms, worst {worst:.2f} ms of {samples}.")
    print(f"  target under {LOAD_TARGET_MS} ms: {verdict(worst < LOAD_TARGET_MS)}")
    print(f"  its first turn after that: median {statistics.median(turns) * 1000:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes: does it run?")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder), quick))


if __name__ == "__main__":
    main()
