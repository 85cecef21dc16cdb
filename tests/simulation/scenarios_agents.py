"""Scenarios for agents. Each `scenario_*` of each `scenarios_*.py` is run by the long profile."""

import asyncio

from office import ADDRESSES, JOBS, Office

from repertory import Agent, ToolContext, tool
from repertory.testing import FunctionModel, ScriptedModel, call

EDITS = ["create", "add_knowledge", "add_knowledge", "clear_knowledge", "clear_transcript", "reset_context"]
LIFE = ["purge", "purge", "purge if idle", "close", "fork"]
MISSING = [None, "pay", "wire", "slow", "the rest"]
READS = ["status", "transcript", "journal", "model_calls", "export"]


async def random_operations(sim, count):
    office, pick = Office(sim), sim.random.choice
    addresses = sim.random.sample(ADDRESSES, pick((1, 1, 2, 4)))
    jobs = sim.random.sample(JOBS, pick((2, 4, len(JOBS))))

    def send():
        how = pick(("ask", "tell", "stream", "unkeyed"))
        if_busy = pick(("queue",) * 6 + ("reject", "interrupt"))
        chosen = sim.random.choices(jobs, k=pick((0, 1, 1, 2, 3)))
        office.send(pick(addresses), how, chosen, if_busy, pick((None,) * 6 + (0.02, 2)), pick((None, 0.5)))

    def answer():
        office.answer(pick(addresses), pick(("approve", "approve", "edit", "reject")))

    others = [
        lambda: office.repeat(pick(range(9))),
        lambda: office.act(pick(("cancel", "retry", "result")), pick(range(3))),
        lambda: office.cancel(pick(addresses)),
        lambda: office.retry_last(pick(addresses)),
        lambda: office.edit(pick(addresses), pick(EDITS)),
        lambda: office.inspect(pick(addresses), pick(READS)),
        lambda: office.signal(pick(("again", "accept"))),
        lambda: office.end_life(pick(addresses), pick(LIFE)),
        lambda: office.follow(pick(addresses)),
        lambda: sim.outage(pick((0.1, 8)), pick(("models", "store"))),
    ]
    operations = [send] * 6 + [answer] * 3 + sim.random.choices(others, k=6)
    hurried = sim.random.random() < 0.4
    await office.deploy(tight=pick((False, False, True)))
    for _ in range(count):
        pick(operations)()
        if pause := sim.random.uniform(0, 0.04) if hurried else pick((0, 0.001, 0.01, 0.05, 0.4, 2)):
            await asyncio.sleep(pause)
        if sim.random.random() < 0.03:
            await office.deploy("2", resume=pick((True, False)), without=pick(MISSING))
    await office.close()


async def scenario_a_few_operations(sim):
    await random_operations(sim, 6)


async def scenario_races_with_nested_work(sim):
    office, pick = Office(sim), sim.random.choice
    await office.deploy(tight=pick((False, False, True)))
    address = pick(["clerk/a", "desk/a", "case/a"])
    jobs = pick(
        (
            ["helper"],
            ["helper", "helper"],
            ["transfer_to_scribe"],
            ["helper", "wire", "remind"],
            ["consult", "helper"],
            ["boom", "slow", "helper"],
            ["slow", "ship"],
        )
    )
    for _ in range(pick((1, 2))):
        office.send(address, pick(("ask", "stream", "tell")), jobs, deadline=pick((None, None, 0.1)))
    operations = [
        lambda: office.cancel(address),
        lambda: office.end_life(address, "purge"),
        lambda: office.retry_last(address),
        lambda: office.answer(address, "approve"),
        lambda: office.answer(address, "reject"),
        lambda: office.send(address, "ask", jobs, "interrupt"),
        lambda: office.send(address, "ask", jobs),
        lambda: office.edit(address, pick(("add_knowledge", "reset_context"))),
        lambda: office.signal("again"),
        lambda: sim.outage(pick((0.1, 8)), "store"),
        lambda: office.end_life(address, "close"),
    ]
    operations = sim.random.sample(operations, 3)
    for _ in range(5):
        await asyncio.sleep(sim.random.random() ** 2 * 0.4)
        pick(operations)()
    await office.close()


scenario_races_with_nested_work.weight = 0.5


async def scenario_a_long_day(sim):
    await random_operations(sim, 40)


scenario_a_long_day.weight = 0.1


@tool(requires_approval=True)
def refund(ctx: ToolContext, order: str):
    ctx.deps.append(order)


@tool
async def forward(ctx: ToolContext, text: str):
    ctx.tell("echo/b", f"{text} 1")
    ctx.tell("echo/b", f"{text} 2")


def echo(request):
    last = request.messages[-1]
    return (
        call("forward", text=last.text)
        if last.text.startswith("pass") and " " not in last.text
        else last.text
    )


async def scenario_a_gated_refund(sim):
    refunds = []
    model = ScriptedModel([[call("refund", order="7"), call("refund", order="8")], "Refunded."])
    await sim.open([Agent("support", model, tools=[refund])], refunds)
    result = await sim.ref("support/alice").ask("Refund 7 and 8")
    assert (result.status, refunds) == ("suspended", [])
    result = await sim.finish(result, approve=lambda pending: pending.arguments["order"] == "7")
    assert (result.output, refunds) == ("Refunded.", ["7"])


async def scenario_messages_keep_their_order(sim):
    await sim.open([Agent("echo", FunctionModel(echo))])
    ref, texts = sim.ref("echo/a"), ["one", "two", "three"]
    for text in texts:
        await ref.tell(text)
    await sim.settle()
    assert [message.text for message in await ref.transcript()] == [text for text in texts for _ in "qa"]


async def scenario_a_tool_sends_mail(sim):
    notices = {}

    def on_result(result):
        notices[result.key] = result

    await sim.open([Agent("echo", FunctionModel(echo), tools=[forward])], on_result=on_result)
    await sim.ref("echo/a").ask("pass")
    await sim.settle()
    got = [message.text for message in await sim.ref("echo/b").transcript() if message.role == "user"]
    # Mail goes with a call's own result. One that an operator supplies after a crash has none.
    by_hand = any(
        entry.type == "decided" and entry.fact.decision.verdict != "not_performed"
        for entry in await sim.ref("echo/a").journal()
    )
    assert got == ([] if by_hand else ["pass 1", "pass 2"])
    assert sum(result.status == "completed" for result in notices.values()) == 1 + len(got)
