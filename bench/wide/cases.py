"""The cases. Each does a job of size `n`, times it, and checks its answers."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec

from bench.wide.rig import Rig, answer, cli, fetched, obey, order, scripted
from bench.workloads import check
from repertory import END, Agent, File, Filters, Handoff, HandoffRunner, ToolContext, Workflow, tool
from repertory.maintenance import verify
from repertory.patterns import Dispatch, Team, TeamPlan
from repertory.testing import ScriptedModel, call
from repertory.workflow import Ask

REPEATS = 5  # of a job too short to time once


async def fetch(name: str, size: int) -> str:
    """Fetch a text."""
    return fetched(name, size)


def fetch_plain(name: str, size: int) -> str:
    """Fetch a text."""
    return fetched(name, size)


def search(query: str, tags: list[str], limit: int = 10, exact: bool = False) -> str:
    """Search for a text."""
    return query


async def converse(rig: Rig, count: int, address: str = "", **asked: int) -> None:
    """At one address, or else each turn at a new one."""
    for turn in range(count):
        got = await rig.ask(address or f"agent/{turn}", order(turn, **asked))
        check(got, answer(turn, asked.get("words", 1)))


# Turns and tools


async def turns(rig: Rig, n: int, function: Any = fetch, **options: Any) -> None:
    async with rig.open(rig.agent(tools=[tool(function, name="fetch")]), **options):
        with rig.timed():
            await converse(rig, n, calls=1)


async def hooks(rig: Rig, n: int) -> None:
    seen: list[object] = []
    results: list[object] = []

    def keep(text: str) -> str:
        seen.append(text)
        return text

    await turns(rig, n, filters=Filters([keep], [keep], [keep]), on_result=results.append)
    check((len(seen), len(results)), (3 * n, n))


async def one_turn(rig: Rig, tools: list[Any], **asked: int) -> None:
    async with rig.open(rig.agent(tools=tools, context_window=10_000_000)):
        with rig.timed():
            await converse(rig, REPEATS, **asked)


async def many_tools(rig: Rig, n: int) -> None:
    await one_turn(rig, [fetch, *(tool(search, name=f"search{each}") for each in range(n - 1))], calls=1)


async def many_calls(rig: Rig, n: int, function: Any = fetch, **options: Any) -> None:
    await one_turn(rig, [tool(function, name="fetch", **options)], calls=n)


async def long_reply(rig: Rig, n: int) -> None:
    await one_turn(rig, [], words=n)


async def text_result(rig: Rig, n: int) -> None:
    await one_turn(rig, [tool(fetch, max_result_chars=1000 * n)], calls=1, size=1000 * n)


async def json_result(rig: Rig, n: int) -> None:
    rows = [{"id": each, "name": "Zoë".ljust(60, "x"), "tags": ["a", "b"]} for each in range(10 * n)]

    async def fetch(name: str, size: int) -> dict[str, Any]:
        return {"title": fetched(name, 0), "rows": rows}

    await one_turn(rig, [tool(fetch, max_result_chars=2000 * n)], calls=1)


async def gated_calls(rig: Rig, n: int) -> None:
    """Approved one after another."""
    async with rig.open(rig.agent(tools=[tool(fetch, requires_approval=True)])):
        with rig.timed():
            ref = rig.ref("agent/1")
            result = await rig.wait(ref.ask(order(1, calls=n)))
            check(len(result.pending), n)
            for pending in result.pending:
                result = await rig.wait(ref.approve(pending.call_id))
            check(result.output, answer(1))


async def big_file(rig: Rig, n: int) -> None:
    """The file, and turns that send it again."""
    picture = File(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(1000 * n), "image/png")
    async with rig.open(rig.agent()):
        with rig.timed():
            check(await rig.ask("agent/1", [order("file"), picture]), answer("file"))
            await converse(rig, REPEATS, "agent/1")
        check(len((await rig.wait(rig.ref("agent/1").model_calls()))[-1].request) > 1000 * n, True)


# Queues and knowledge


async def queued(rig: Rig, n: int, tell: bool) -> None:
    async with rig.open(rig.agent(context_window=1000)):
        with rig.timed():
            ref = rig.ref("agent/1")
            sent = [(ref.tell if tell else ref.ask)(order(each)) for each in range(n)]
            if tell:
                sent = [ref.result(await rig.wait(each)) for each in sent]
            check([(await rig.wait(each)).output for each in sent], list(map(answer, range(n))))


async def delayed(rig: Rig, n: int) -> None:
    """Each is stored for later, and the address takes turns meanwhile."""
    async with rig.open(rig.agent(context_window=1000)):
        with rig.timed():
            ref = rig.ref("agent/1")
            ids = [await rig.wait(ref.tell(order(each), after=3600 + each)) for each in range(n)]
            await converse(rig, n // 10, "agent/1")
        check(list((await rig.wait(ref.status())).scheduled), ids)


async def knowledge(rig: Rig, n: int) -> None:
    """Added one by one, and then all sent."""
    async with rig.open(rig.agent()):
        with rig.timed():
            ref = rig.ref("agent/1")
            for added in [ref.add_knowledge(f"Known {each}".ljust(200, "x")) for each in range(n)]:
                await rig.wait(added)
            await converse(rig, REPEATS, "agent/1")
        check((await rig.wait(ref.model_calls()))[-1].request.count(b"Known "), n)


# Workflows, and agents together


@dataclass
class Job:
    size: int
    done: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)


def field_of(output: Any, name: str) -> Any:
    return output[name] if isinstance(output, dict) else getattr(output, name)


async def run_job(rig: Rig, workflow: Workflow[Job], size: int, rows: int = 0) -> None:
    message = {"size": size, "rows": [{"id": each, "text": "x" * 80} for each in range(rows)]}
    async with rig.open(workflow):
        with rig.timed():
            output = await rig.ask("job/1", message)
    check((field_of(output, "done"), field_of(output, "rows")), (size, message["rows"]))


async def step(job: Job) -> dict[str, int]:
    return {"done": job.done + 1}


def step_plain(job: Job) -> dict[str, int]:
    return {"done": job.done + 1}


async def steps(rig: Rig, n: int, action: Any = step, rows: int = 0) -> None:
    workflow = Workflow("job", Job, max_steps=n).state("step", action)
    workflow.transition("step", "step", guard=lambda job: job.done < job.size).transition("step", END)
    await run_job(rig, workflow, n, rows)


async def large_state(rig: Rig, n: int) -> None:
    await steps(rig, 20, rows=10 * n)


async def on_reply(rig: Rig, n: int) -> None:
    def count(job: Job, reply: Any) -> dict[str, int]:
        check(reply.output, answer(reply.index))
        return {"done": job.done + 1}

    agent, workflow = rig.agent(), Workflow("job", Job)
    workflow.ask_state(
        "ask", lambda job: [Ask(agent, order(each)) for each in range(job.size)], uses=[agent], on_reply=count
    )
    await run_job(rig, workflow.transition("ask", END), n)


async def team(rig: Rig, n: int) -> None:
    plans = [json.dumps({"tasks": [{"description": order(each)} for each in range(n)]}), '{"answer": "ok"}']
    lead = Agent("lead", ScriptedModel(plans), output_type=TeamPlan)
    async with rig.open(Team("team", lead, [rig.agent(context_window=1000)] * 4, max_tasks=n)):
        with rig.timed():
            outcomes = field_of(await rig.ask("team/1", "Go."), "outcomes")
    check([field_of(each, "output") for each in outcomes], list(map(answer, range(n))))


async def dispatch(rig: Rig, n: int, width: int = 0) -> None:
    """`n` children, or `n` dispatches of `width`."""
    children = range(width or n)
    async with rig.open(Dispatch("fan", rig.agent())):
        with rig.timed():
            for parent in range(n if width else 1):
                answers = await rig.ask(f"fan/{parent}", list(map(order, children)))
                check([field_of(each, "output") for each in answers], list(map(answer, children)))


async def handoffs(rig: Rig, n: int) -> None:
    """One conversation, in which every turn goes to the other agent."""
    transfers: list[str] = []

    def model(other: str, body: bytes) -> Any:
        if body[body.rfind(b"Order ") :].startswith(b"Order %d:" % len(transfers)):
            transfers.append(other)
            return call(f"transfer_to_{other}", responsibility=order(len(transfers) - 1))
        return obey(body)

    a, b = (Agent(one, scripted(partial(model, other)), context_window=1000) for one, other in ("ab", "ba"))
    async with rig.open(HandoffRunner("desk", main=a, handoffs=[Handoff(a, b), Handoff(b, a)])):
        with rig.timed():
            await converse(rig, n, "desk/1")
    check(transfers, ["ba"[turn % 2] for turn in range(n)])


# Reading a long conversation


async def reading(read: Callable[[Rig], Awaitable[int]], each_turn: int, rig: Rig, n: int) -> None:
    async with rig.open(rig.agent(context_window=1000)):
        for asked in [rig.ref("agent/1").ask(order(each)) for each in range(n)]:
            await rig.wait(asked)
        with rig.timed():
            check(await read(rig), each_turn * n)


async def listed(query: str, rig: Rig) -> int:
    return len(await rig.wait(getattr(rig.ref("agent/1"), query)()))


async def paged(rig: Rig) -> int:
    count, after = 0, None
    while page := await rig.wait(rig.ref("agent/1").transcript(after, 20)):
        count, after = count + len(page), page[-1].position
    return count


async def journal(rig: Rig) -> int:
    entries = await rig.wait(rig.ref("agent/1").journal())
    return msgspec.json.encode(entries).count(b'"completed"')


async def requests(rig: Rig) -> int:
    return sum(b"Order " in each.request for each in await rig.wait(rig.ref("agent/1").model_calls()))


async def fork(rig: Rig) -> int:
    copy = await rig.wait(rig.ref("agent/1").fork("agent/2"))
    return len(await rig.wait(copy.export()))


async def replayed(rig: Rig) -> int:
    return json.loads(await cli("verify", "--store", rig.store, "--json"))["requests"]  # type: ignore[no-any-return]


async def exported(rig: Rig) -> int:
    return len(json.loads(await cli("export", "agent/1", "--store", rig.store)))


async def purge(rig: Rig) -> int:
    check(await rig.wait(rig.ref("agent/1").purge()), True)
    return await asyncio.to_thread(lambda: len(list(verify(rig.store))))


# Small costs


async def schemas(rig: Rig, n: int) -> None:
    with rig.timed():
        specs = [tool(search).spec for _ in range(n)]
    check(all(b"exact" in msgspec.json.encode(each) for each in specs), True)


async def cancellation(rig: Rig, n: int) -> None:
    async def fetch(ctx: ToolContext, name: str, size: int) -> str:
        with rig.timed():
            cancelled = sum(ctx.cancelled for _ in range(n))
        return "" if cancelled else fetched(name, size)

    async with rig.open(rig.agent(tools=[fetch])):
        await converse(rig, 1, calls=1)


class Case(NamedTuple):
    run: Callable[[Rig, int], Awaitable[None]]
    usual: int
    unit: str
    vias: tuple[str, ...]  # beside async
    repeats: int = 1


STORES = ("sqlite", "postgres")
CALLERS = ("blocking", "http", *STORES)  # for what the command line or a stream cannot do
STORED = (*CALLERS, "stream", "cli")  # for what has no model, or scripts its own
WIRED = ("chat", "responses", "anthropic")
ALL = (*STORED, *WIRED)

CASES = {
    "turns": Case(turns, 10, "turn", ALL),
    "turns-plain": Case(partial(turns, function=fetch_plain), 10, "turn", ALL),
    "hooks": Case(hooks, 10, "turn", ALL),
    "tools": Case(many_tools, 50, "tool", ALL, REPEATS),
    "calls": Case(many_calls, 64, "call", ALL, REPEATS),
    "calls-plain": Case(partial(many_calls, function=fetch_plain), 64, "call", ALL, REPEATS),
    "calls-bounded": Case(partial(many_calls, max_concurrency=1), 16, "call", ALL, REPEATS),
    "calls-gated": Case(gated_calls, 7, "call", (*CALLERS, *WIRED)),
    "reply": Case(long_reply, 500, "word", ALL, REPEATS),
    "result-text": Case(text_result, 100, "kB", ALL, REPEATS),
    "result-json": Case(json_result, 100, "kB", ALL, REPEATS),
    "file": Case(big_file, 400, "kB", (*CALLERS, "stream", *WIRED)),
    "queued-tell": Case(partial(queued, tell=True), 1000, "message", (*CALLERS, *WIRED)),
    "queued-ask": Case(partial(queued, tell=False), 1000, "message", (*CALLERS, *WIRED)),
    "delayed": Case(delayed, 1000, "message", CALLERS),
    "knowledge": Case(knowledge, 1000, "item", (*CALLERS, *WIRED)),
    "steps": Case(steps, 50, "step", STORED),
    "steps-plain": Case(partial(steps, action=step_plain), 50, "step", STORED),
    "state": Case(large_state, 100, "kB a step", STORED, 20),
    "on-reply": Case(on_reply, 200, "reply", ALL),
    "team": Case(team, 100, "task", ALL),
    "dispatch": Case(dispatch, 200, "child", ALL),
    "dispatch-ten": Case(partial(dispatch, width=10), 5, "dispatch", ALL),
    "handoffs": Case(handoffs, 50, "turn", STORED),
    "transcript": Case(partial(reading, partial(listed, "transcript"), 2), 100, "turn", CALLERS),
    "transcript-pages": Case(partial(reading, paged, 2), 100, "turn", CALLERS),
    "journal": Case(partial(reading, journal, 1), 100, "turn", CALLERS),
    "model-calls": Case(partial(reading, requests, 1), 100, "turn", CALLERS),
    "export": Case(partial(reading, partial(listed, "export"), 2), 100, "turn", CALLERS),
    "export-cli": Case(partial(reading, exported, 2), 100, "turn", STORES),
    "fork": Case(partial(reading, fork, 2), 100, "turn", CALLERS),
    "verify": Case(partial(reading, replayed, 1), 100, "turn", STORES),
    "purge": Case(partial(reading, purge, 0), 100, "turn", CALLERS),
    "schema": Case(schemas, 50, "tool", ()),
    "cancellation": Case(cancellation, 100_000, "check", ()),
}
BROAD = ("turns", "turns-plain", "tools", "result-text", "calls-gated", "file", "steps", "dispatch-ten")
"""The cases that a default run takes through every interface, wire and store."""
