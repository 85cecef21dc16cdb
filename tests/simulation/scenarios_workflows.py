"""Random workflows, checked against a plain interpreter of the same graph, and `GeneratorVerifier`."""

import asyncio
import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from repertory import END, Agent, GeneratorVerifier, Workflow, errors, tool
from repertory.testing import FunctionModel, call
from repertory.workflow import Action, Ask

DAY = 86400


@dataclass
class Trail:
    log: list[str] = field(default_factory=list)
    replies: int = 0


@dataclass
class Node:
    name: str
    kind: str  # act, fail, event, timer or ask
    exits: bool
    targets: list[str]  # chosen by the length of the log
    moves: bool  # its transitions have actions
    children: list[str]


def random_graph(random):
    names = [f"s{index}" for index in range(random.randint(1, 5))]
    return [
        Node(
            name,
            random.choice(("act", "act", "fail", "event", "timer", "ask", "ask")),
            random.random() < 0.3,
            random.choices(names, k=random.randint(1, 2)),
            random.random() < 0.3,
            random.choices(("echo", "payer", "inner"), k=random.randint(0, 3)),
        )
        for name in names
    ]


def interpret(graph, length):
    """The trail that a run must leave, whatever befalls it."""
    nodes, node, trail = {each.name: each for each in graph}, graph[0], Trail()
    while True:
        if node.kind == "ask":
            trail.log += [node.name, *(f"{child} {index}" for index, child in enumerate(node.children))]
            trail.replies += len(node.children)
        elif node.kind != "fail":
            trail.log.append(node.name)
        size = len(trail.log)
        target = END if size >= length else node.targets[size % len(node.targets)]
        trail.log += [f"exit {node.name}"] * node.exits
        trail.log += [f"to {target}"] * (node.moves or node.kind == "fail")
        if target == END:
            return trail
        node = nodes[target]


def is_turn(place, places, state):
    return len(state.log) % places == place


class Builder:
    def __init__(self, sim):
        self.random, self.runs, self.paid = sim.random, Counter(), []

        @tool(requires_approval=True)
        async def pay(what: str) -> str:
            self.paid.append(what)
            return what

        def paying(request):
            last = request.messages[-1]
            return last.text if last.role == "tool" else call("pay", what=last.text)

        inner = Workflow(
            "inner", Trail, input=lambda text: {"log": [text]}, output=lambda state: state.log[0]
        )
        self.children = {
            "echo": Agent("echo", FunctionModel(lambda request: request.messages[-1].text)),
            "payer": Agent("payer", FunctionModel(paying), tools=[pay]),
            "inner": inner.wait_state("wait").transition("wait", END, on="inner"),
        }

    def action(self, text):
        """It notes `text`: once only, or slowly and repeatably, or at its second try."""
        manner = self.random.choice(("once", "once", "slow", "flaky"))

        async def act(ctx):
            self.runs[ctx.idempotency_key] += 1
            tries = self.runs[ctx.idempotency_key]
            assert manner != "once" or tries == 1
            if manner == "slow":
                await asyncio.sleep(0.05)
            if manner == "flaky" and tries == 1:
                raise OSError("not yet")
            return {"log": [text]}

        options = {"once": {}, "slow": {"idempotent": True}, "flaky": {"retries": 9, "backoff": 0.1}}
        return Action(act, **options[manner])

    def build(self, graph, length):
        flow = Workflow("flow", Trail, append=["log"])
        for node in graph:
            self.add_state(flow, node, self.action(f"exit {node.name}") if node.exits else None)
            ways = [(END, lambda state: len(state.log) >= length)]
            for place, target in enumerate(node.targets):
                ways.append((target, partial(is_turn, place, len(node.targets))))
            trigger = {"event": {"on": "go"}, "timer": {"after": DAY}, "fail": {"on_failure": True}}
            for target, guard in ways:
                action = self.action(f"to {target}") if node.moves or node.kind == "fail" else None
                flow.transition(node.name, target, guard=guard, action=action, **trigger.get(node.kind, {}))
            if node.kind == "fail":
                flow.transition(node.name, END)
        return flow

    def add_state(self, flow, node, exit):
        if node.kind == "ask":
            member = self.random.choice(("", "kept"))
            flow.ask_state(
                node.name,
                lambda: [Ask(child, f"{child} {n}", member=member) for n, child in enumerate(node.children)],
                uses=self.children.values(),
                on_reply=lambda state: {"replies": state.replies + 1},
                join=lambda state, replies: {"log": [node.name, *(reply.output for reply in replies)]},
                max_concurrency=self.random.choice((1, 2, 64)),
                exit=exit,
            )
        elif node.kind == "fail":
            flow.state(node.name, lambda: 1 / 0, exit=exit)
        else:
            add = flow.state if node.kind == "act" else flow.wait_state
            add(node.name, self.action(node.name), exit=exit)


async def play(sim, graph, length):
    builder, kinds = Builder(sim), {node.name: node.kind for node in graph}
    await sim.open([builder.build(graph, length)])
    ref = sim.ref("flow/1")
    result = await sim.finish(await ref.ask({}))
    while result.status == "waiting":
        if kinds[result.state] == "timer":
            await asyncio.sleep(DAY / 2)
        else:
            event = "go" if kinds[result.state] == "event" else "inner"
            clicks = [ref.signal(event, wait=result.wait) for _ in range(sim.random.choice((1, 2)))]
            for click in clicks:
                with (
                    contextlib.suppress(errors.RefusedError) if len(clicks) > 1 else contextlib.nullcontext()
                ):
                    await click
        result = await sim.finish(await ref.result(result.execution_id))
    expected = interpret(graph, length)
    assert result.output == expected
    assert sorted(builder.paid) == sorted(text for text in expected.log if text.startswith("payer"))


async def scenario_a_random_workflow(sim):
    await play(sim, random_graph(sim.random), sim.random.randint(1, 8))


async def one_of_each_state(sim):
    kinds = ["act", "fail", "event", "timer", "ask"]
    graph = [
        Node(kind, kind, kind == "event", [following], kind == "event", ["payer", "inner"])
        for kind, following in zip(kinds, [*kinds[1:], "act"], strict=True)
    ]
    await play(sim, graph, 9)


async def scenario_generator_verifier(sim):
    approves_at, limit = sim.random.randint(1, 4), sim.random.randint(1, 3)

    def cycle(request):
        return sum(message.role == "user" for message in request.messages)

    def write(request):
        return json.dumps({"output": f"draft {cycle(request)}", "confidence": 0.9})

    def check(request):
        seen = request.messages[-1].text
        return json.dumps({"approved": cycle(request) == approves_at, "confidence": 0.8, "feedback": seen})

    verifier = GeneratorVerifier(
        "verified",
        draft=Agent("writer", FunctionModel(write)),
        review=Agent("checker", FunctionModel(check)),
        draft_prompt=lambda question, feedback: feedback or question,
        review_prompt=lambda question, draft, citations: draft,
        max_iterations=limit,
    )
    await sim.open([verifier])
    result = (await sim.finish(await sim.ref("verified/1").ask("why?"))).output
    cycles = min(approves_at, limit)
    assert result.review_notes == [f"draft {number + 1}" for number in range(cycles)]
    assert (result.output, result.trusted) == (f"draft {cycles}", approves_at <= limit)


async def scenario_a_parent_is_retried_or_cancelled(sim):
    runs, broken = Counter(), [True]

    async def first(ctx):
        runs[ctx.address] += 1

    async def second(state):
        return {"replies": 1 // (not broken or state.log != ["bad"])}

    inner = Workflow("inner", Trail).state("first", first).state("second", second, idempotent=True)
    inner.wait_state("pause").transition("pause", END, after=1).transition("first", "second")
    inner.transition("second", "pause", guard=lambda state: state.log == ["slow"]).transition("second", END)
    flow = Workflow("flow", Trail).ask_state(
        "ask",
        lambda state: [Ask(inner, {"log": [text]}) for text in state.log],
        uses=[inner],
        join=lambda state, replies: {"replies": sum(reply.output.replies for reply in replies)},
        max_concurrency=2,
    )

    async def ended(result):
        while result.status != "completed":
            await asyncio.sleep(0.5)
            result = await ref.result(result.execution_id)
        return result

    await sim.open([flow.transition("ask", END)])
    ref, texts = sim.ref("flow/1"), sim.random.sample(["good", "bad", "slow"], 3)
    execution_id = await ref.tell({"log": texts})
    if sim.random.random() < 0.3:
        await asyncio.sleep(sim.random.choice((0, 0.003, 0.01)))
        await ref.cancel(execution_id)
    try:
        await ended(await ref.result(execution_id))
    except errors.CallFailedError:
        broken.clear()
        assert (await ended(await ref.retry(execution_id))).output.replies == 3
        assert list(runs.values()) == [1, 1, 1]
    except errors.CancelledError:
        assert set(runs.values()) <= {1}
    else:
        raise AssertionError("the bad child did not fail the run")
