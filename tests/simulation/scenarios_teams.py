"""Scenarios for handoffs, sub-agents, dispatch, teams and shared findings."""

import asyncio
import itertools
import json
import zlib
from dataclasses import dataclass

from repertory import END, Agent, Handoff, HandoffPolicy, HandoffRunner, Workflow, errors, tool
from repertory.patterns import Dispatch, SharedFindings, Team, TeamPlan
from repertory.testing import FunctionModel, call
from repertory.workflow import Ask


def agent(name, answer, **options):
    return Agent(name, model=FunctionModel(lambda request: answer(request.messages)), **options)


def paying(sim, name, paid):
    """Pays for its input, and answers with it."""

    @tool(requires_approval=sim.random.random() < 0.5)
    def pay(what: str) -> str:
        paid.append(what)
        return what

    def answer(messages):
        last = messages[-1]
        return last.text if last.role == "tool" else call("pay", what=last.text.rpartition(" ")[2])

    return agent(name, answer, tools=[pay])


def failing_once(worker, failed):
    """The same agent, whose model refuses the key after one payment, until `failed` is filled."""

    def answer(request):
        refused = request.messages[-1].role == "tool" and request.messages[-1].text == "b" and not failed
        return errors.AuthError("no key") if refused else worker.model.function(request)

    return Agent(worker.name, model=FunctionModel(answer), tools=worker.tools)


async def finish_with_a_retry(sim, address, message, failed):
    ref = sim.ref(address)
    try:
        return await sim.finish(await ref.ask(message))
    except errors.AuthError as error:
        failed.append(error)
        return await sim.finish(await ref.retry(error.execution_id))


def wandering(sim):
    """Three agents that look things up, hand over or answer, as a hash of what they see decides."""
    salt = sim.random.random()

    def member(name):
        def answer(messages):
            seen = [message.text for message in messages]
            said = [text for text in seen if text.startswith("turn ")]
            assert said == sorted(set(said)), f"{name} sees a request twice or out of order: {said}"
            move = zlib.crc32(f"{salt} {seen}".encode()) % 8
            if move < 3:
                return call(f"transfer_to_{'abc'.replace(name, '')[move % 2]}", responsibility="Go on.")
            return call("look") if move == 3 else f"{name} answers {said[-1]}"

        return agent(name, answer, tools=[tool(lambda: "seen", name="look", idempotent=True)])

    agents = [member(name) for name in "abc"]
    rules = ("opt_out", "opt_out", "forbidden")
    edges = [
        Handoff(a, b, policy=HandoffPolicy(tool_exchanges=sim.random.choice(rules)))
        for a, b in itertools.permutations(agents, 2)
    ]
    return HandoffRunner("desk", agents[0], edges)


async def scenario_handoffs_over_several_turns(sim):
    await sim.open([wandering(sim)])
    ref, active = sim.ref("desk/x"), "a"
    for turn in range(3):
        execution_id = await ref.tell(f"turn {turn}")
        if sim.random.random() < 0.25:
            await asyncio.sleep(sim.random.random() / 20)
            await ref.cancel(execution_id)
        try:
            result = await sim.finish(await ref.result(execution_id))
        except errors.CancelledError:
            continue
        assert result.output == f"{result.agent} answers turn {turn}"
    for entry in await ref.journal():
        if entry.type == "handed_over":
            assert entry.fact.source == active
            active = entry.fact.target
        elif entry.type == "child_asked":
            assert entry.fact.address.startswith(f"~{active}/")


async def scenario_a_workflow_asks_a_runner_whose_agent_delegates(sim):
    @dataclass
    class Ticket:
        reply: str = ""

    def delegate(messages):
        return messages[-1].text if messages[-1].role == "tool" else call("payer", input=messages[0].text)

    paid = []
    billing = agent("billing", delegate, tools=[paying(sim, "payer", paid).as_tool()])
    triage = agent("triage", lambda messages: call("transfer_to_billing", responsibility="Pay."))
    desk = HandoffRunner("desk", triage, [Handoff(triage, billing)])
    flow = Workflow("flow", Ticket)
    flow.ask_state("ask", lambda s: Ask(desk, "rent"), uses=[desk], join=lambda s, r: {"reply": r.output})
    await sim.open([flow.transition("ask", END)])
    result = await sim.finish(await sim.ref("flow/x").ask({}))
    assert (paid, result.output.reply, result.usage.model_calls) == (["rent"], "rent", 5)


async def scenario_a_dispatch_to_runners_is_retried(sim):
    paid, failed = [], []
    payer = failing_once(paying(sim, "payer", paid), failed)
    triage = agent("triage", lambda messages: call("transfer_to_payer", responsibility=messages[0].text))
    desk = HandoffRunner("desk", triage, [Handoff(triage, payer)])
    await sim.open([Dispatch("fan", desk, max_concurrency=sim.random.randint(1, 3))])
    result = await finish_with_a_retry(sim, "fan/x", list("abc"), failed)
    assert sorted(paid) == [answer.output for answer in result.output] == list("abc")
    assert failed and result.usage.tool_calls == 3


async def scenario_a_team_is_retried(sim):
    def coordinate(messages):
        tasks = {1: "abc", 3: "d"}.get(len(messages), "")
        return json.dumps({"tasks": [{"description": t} for t in tasks], "answer": None if tasks else "done"})

    paid, failed = [], []
    workers = [failing_once(paying(sim, "payer", paid), failed)] * sim.random.randint(1, 3)
    await sim.open([Team("team", agent("lead", coordinate, output_type=TeamPlan), workers)])
    result = await finish_with_a_retry(sim, "team/x", "pay", failed)
    assert sorted(paid) == [outcome.output for outcome in result.output.outcomes] == list("abcd")
    assert failed and result.usage.tool_calls == 4


async def scenario_shared_findings_race_their_timeout(sim):
    paid, timeout = [], sim.random.choice((None, 0.05, 0.5))
    peers = [paying(sim, name, paid) for name in "ab"]

    def prompt(request, unread, cycle):
        return f"{unread[-1].content if unread else request}+"

    await sim.open([SharedFindings("study", peers, max_cycles=2, timeout=timeout, prompt=prompt)])
    result = (await sim.finish(await sim.ref("study/x").ask("q"))).output
    found, expected = [each.content for each in result.findings], ["q+", "q++", "q+++", "q++++"]
    assert found == expected[: len(found)] and paid in (found, expected[: len(found) + 1])
    assert result.stopped_by == ("max_cycles" if len(found) == 4 else "timeout")
