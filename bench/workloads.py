"""What is done to a subject, and the figures that come of it. Every answer is checked."""

import asyncio
import os
import resource
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from bench import script
from bench.subjects import Ask, Count, Dispatch, Setting, Stream

Figures = dict[str, float]
Job = Callable[[str], Awaitable[None]]  # takes a name that no other job has


def check(got: object, expected: object) -> None:
    if got != expected:
        raise AssertionError(f"expected {expected!r:.200}, got {got!r:.200}")


def median(values: list[float]) -> float:
    import statistics  # late, to keep it out of `cold`

    return statistics.median(values)


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


async def timed(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def at_once(job: Job, width: int) -> float:
    """Seconds for `width` jobs side by side, after a warm-up."""
    await job("first")
    await asyncio.gather(*(job(f"warm{n}") for n in range(min(width, 5))))
    return await timed(asyncio.gather(*(job(f"c{n}") for n in range(width))))


async def in_sequence(job: Job, count: int) -> float:
    """Median seconds for one job at a time, after a warm-up."""
    warm_up = count // 10 + 1
    return median([await timed(job(f"c{n}")) for n in range(warm_up + count)][warm_up:])


async def take_turn(ask: Ask, conversation: str, turn: int = 0) -> None:
    check(await ask(conversation, script.question(conversation, turn)), script.answer(conversation, turn))


async def count_to_100(count: Count, instance: str) -> None:
    check(await count(instance, 100), 100)


async def turn(ask: Ask, size: int, setting: Setting) -> Figures:
    return {"turn": 1000 * await in_sequence(partial(take_turn, ask), size)}


async def load(ask: Ask, size: int, setting: Setting) -> Figures:
    async def converse(conversation: str) -> None:
        for number in range(3):
            await take_turn(ask, conversation, number)

    await asyncio.gather(*(take_turn(ask, f"pool{n}") for n in range(size)))  # opens the connections
    return {setting.workload: 3 * size / await at_once(converse, size)}


async def long(ask: Ask, size: int, setting: Setting) -> Figures:
    seconds = [await timed(take_turn(ask, "c", number)) for number in range(size)]
    return {"long": 1000 * median(seconds[-10:])}


async def parked(ask: Ask, size: int, setting: Setting) -> Figures:
    seconds = await at_once(partial(take_turn, ask), size)
    return {"parked": seconds, "parked-memory": peak_megabytes()}


async def cold(ask: Ask, size: int, setting: Setting) -> Figures:
    await take_turn(ask, "c")
    return {"cold": 1000 * (time.monotonic() - setting.launched)}


async def stream(listen: Stream, size: int, setting: Setting) -> Figures:
    import aiohttp

    async def first_token(listener: Stream, conversation: str, tokens: int) -> float:
        pieces: list[str] = []
        seen: list[float] = []

        def on_text(text: str) -> None:
            if text and not seen:
                seen.append(time.perf_counter())
            pieces.append(text)

        start = time.perf_counter()
        await listener(conversation, str(tokens), on_text)
        check("".join(pieces), "".join(script.tokens(tokens)))
        return seen[0] - start

    async def raw(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        body = {"model": "recite", "messages": [{"role": "user", "content": text}], "stream": True}
        async with session.post(f"{setting.model_url}/chat/completions", json=body) as response:
            async for line in response.content:
                on_text(line.partition(b'"content":"')[2].partition(b'"')[0].decode())

    async with aiohttp.ClientSession() as session:
        added = [
            await first_token(listen, f"short{n}", 5) - await first_token(raw, "", 5) for n in range(5 + size)
        ]
    streams, start = size // 10 + 1, time.process_time()
    for n in range(streams):
        await first_token(listen, f"long{n}", 1000)
    cpu = (time.process_time() - start) / (streams * 1000)
    return {"stream-cpu": 1e6 * cpu, "stream-first": 1000 * median(added[5:])}


async def counter(count: Count, size: int, setting: Setting) -> Figures:
    return {"counter": 100 / await in_sequence(partial(count_to_100, count), size)}


async def counters(count: Count, size: int, setting: Setting) -> Figures:
    return {"counters": 100 * size / await at_once(partial(count_to_100, count), size)}


async def handoff(ask: Ask, size: int, setting: Setting) -> Figures:
    return {"handoff": size / await at_once(partial(take_turn, ask), size)}


async def dispatch(children: int, send: Dispatch, size: int, setting: Setting) -> Figures:
    """`size` children in all, under as many parents at once as that takes."""
    children = min(children, size)

    async def parent(name: str, count: int) -> None:
        answers = await send(name, [script.question(name, n) for n in range(count)])
        check(answers, [script.answer(name, n) for n in range(count)])

    await parent("warm", 10)
    seconds = await timed(asyncio.gather(*(parent(f"c{n}", children) for n in range(size // children))))
    return {setting.workload: size / seconds}


def megabytes_on_disk(folder: str) -> float:
    """Allocated blocks, since a memory-mapped store may be a sparse file."""
    files = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    return sum(os.stat(file).st_blocks for file in files) * 512 / 1e6


class Row(NamedTuple):
    """One figure. A unit that ends in "/s" is better high, any other low."""

    title: str
    unit: str
    target: float  # how many times better than the best peer
    best_known: str  # the peer that --best runs
    peers: tuple[str, ...] = ()  # when only these are comparable


class Workload(NamedTuple):
    needs: str  # the function that a subject must define
    drive: Callable[[Any, int, Setting], Awaitable[Figures]]
    size: int
    quick_size: int
    rows: dict[str, Row]
    delay_ms: int = 0


SAVE_EVERY_STEP = ("langgraph", "langgraph-delta", "dbos")
AGENT_WORKLOADS = ["turn", "load", "long", "parked", "cold"]
WORKLOADS = {
    "turn": Workload("chat", turn, 100, 5, {"turn": Row("One turn", "ms", 2, "agno")}),
    "load": Workload(
        "chat", load, 200, 10, {"load": Row("200 conversations at once", "turns/s", 15, "agno")}
    ),
    "long": Workload(
        "chat",
        long,
        200,
        12,
        {
            "long": Row("End of a 200-turn conversation", "ms", 10, "agno"),
            "long-disk": Row("200 turns on disk", "MB", 3, "langgraph-delta", SAVE_EVERY_STEP),
        },
    ),
    "parked": Workload(
        "chat",
        parked,
        1000,
        20,
        delay_ms=200,
        rows={
            "parked": Row("1,000 conversations, slow model", "s", 6, "agno"),
            "parked-memory": Row("1,000 conversations, peak memory", "MB", 2, "agno"),
        },
    ),
    "cold": Workload("chat", cold, 1, 1, {"cold": Row("Start to first answer", "ms", 2, "openai-agents")}),
    "stream": Workload(
        "stream",
        stream,
        50,
        3,
        {
            "stream-cpu": Row("CPU for a streamed token", "µs", 5, "agno"),
            "stream-first": Row("Added time to first token", "ms", 2, "agno"),
        },
    ),
    "counter": Workload(
        "counter", counter, 10, 1, {"counter": Row("One workflow", "steps/s", 2, "langgraph")}
    ),
    "counters": Workload(
        "counter",
        counters,
        50,
        2,
        {
            "counters": Row("50 workflows at once", "steps/s", 10, "langgraph"),
        },
    ),
    "handoff": Workload(
        "handoff",
        handoff,
        200,
        10,
        {
            "handoff": Row("200 handoffs at once", "turns/s", 5, "langgraph"),
        },
    ),
    "dispatch10": Workload(
        "dispatch",
        partial(dispatch, 10),
        1000,
        20,
        {
            "dispatch10": Row("100 dispatches to 10 children", "children/s", 5, "langgraph"),
        },
    ),
    "dispatch1000": Workload(
        "dispatch",
        partial(dispatch, 1000),
        1000,
        20,
        {
            "dispatch1000": Row("One dispatch to 1,000 children", "children/s", 5, "langgraph"),
        },
    ),
    "postgres": Workload(
        "chat_postgres",
        load,
        200,
        10,
        {
            "postgres": Row("200 conversations on PostgreSQL", "turns/s", 4, "langgraph"),
        },
    ),
}
ROWS = {name: row for workload in WORKLOADS.values() for name, row in workload.rows.items()}
