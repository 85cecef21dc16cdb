"""A small support desk, used by these tests and as the APP of the commands."""

import asyncio
import os
from dataclasses import dataclass

from repertory import END, ActorSystem, Agent, ToolContext, Workflow, tool
from repertory.testing import FunctionModel, call

CARD = "4111-secret-card"
refunds = []


@tool(requires_approval=True, redact=["card"])
def refund(order: str, card: str) -> str:
    refunds.append(order)
    return f"refunded {order}"


def broken() -> str:
    raise RuntimeError("the warehouse is down")


def die() -> str:
    os._exit(9)


async def linger() -> None:
    await asyncio.Event().wait()


def remind(ctx: ToolContext) -> str:
    ctx.tell("support/reminded", "reminder")
    return "sent"


def think(request):
    last = request.messages[-1]
    verb, _, rest = last.text.partition(" ")
    if last.role == "tool":
        return f"done: {last.text}"
    if verb == "refund":
        return call("refund", order=rest, card=CARD)
    if verb in ("clerk", "intern"):
        return call(verb, input=rest)
    return call(rest) if verb == "use" else f"you said {last.text}"


def agents(*more_tools, **options):
    tools = [refund, broken, die, linger, remind, *more_tools]
    intern = Agent("intern", FunctionModel(think), tools=tools)
    clerk = Agent("clerk", FunctionModel(think), tools=[*tools, intern.as_tool()])
    model = FunctionModel(think)
    return [Agent("support", model, instructions="Be brief.", tools=[*tools, clerk.as_tool()], **options)]


@dataclass
class Order:
    item: str = ""


shipping = Workflow("shipping", Order)
shipping.wait_state("packed")
shipping.transition("packed", END, on="shipped")


def system():
    return ActorSystem(os.environ["REPERTORY_STORE"], [*agents(), shipping])
