"""A small shop to look at in the inspector: run this with `--serve`, and open the link that it prints."""

import asyncio
import sys
import tempfile
from dataclasses import dataclass
from datetime import timedelta

from repertory import END, ActorSystem, Agent, Workflow, tool
from repertory.server import serve
from repertory.testing import FunctionModel, call


def find_order(order: str) -> dict:
    """Look up an order."""
    return {"item": "Walnut desk lamp", "cents": 8900, "delivered": "2 days ago"}


@tool(requires_approval=True)
def refund(order: str, cents: int, reason: str) -> str:
    """Refund an order."""
    return f"Refunded {cents / 100:.2f} EUR"


@tool(timeout=0.2)
async def book_courier(order: str) -> str:
    """Have a parcel picked up."""
    return await asyncio.sleep(60)  # no answer comes, so the outcome is unknown


def support_model(request):
    last = request.messages[-1].text
    if "broken" in last:
        return ["I am sorry about that. Let me look at your order.", call("find_order", order="A-1042")]
    if "Walnut" in last:
        return call("billing", input="Refund order A-1042 in full: it arrived broken.")
    if "pick" in last:
        return call("book_courier", order="A-0977")
    return "Your refund is on its way." if "Refunded" in last else "We ship within two working days."


def billing_model(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("refund", order="A-1042", cents=8900, reason="Damaged")


billing = Agent("billing", FunctionModel(billing_model), tools=[refund], context_window=520)
support = Agent(
    "support",
    FunctionModel(support_model),
    instructions="You help the customers of a furniture shop. Be brief.",
    tools=[find_order, book_courier, billing.as_tool()],
    context_window=520,
)


@dataclass
class Claim:
    order: str
    cents: int = 0
    paid: bool = False


def small(claim: Claim) -> bool:
    return claim.cents < 5000


claims = Workflow("claim", Claim)
claims.state("assess", lambda claim: {"cents": 24900})
claims.wait_state("review")
claims.state("remind", lambda claim: {})
claims.state("pay", lambda claim: {"paid": True})
claims.transition("assess", "pay", guard=small)
claims.transition("assess", "review")
claims.transition("review", "pay", on="accept")
claims.transition("review", END, on="decline")
claims.transition("review", "remind", after=timedelta(days=2))
claims.transition("remind", "review")
claims.transition("pay", END)


def fill(system: ActorSystem) -> None:
    customer = system.ref("support/customer-1042")
    customer.add_knowledge("Returns are free for 30 days. Damaged goods are refunded in full.").get()
    for item in ("oak shelf", "floor lamp", "armchair", "side table", "desk", "mirror", "rug", "stool"):
        customer.ask(f"How soon could you ship the {item}? It would go to the same address as before.").get()
    print(customer.ask("My lamp arrived broken. Order A-1042.").get().status)
    print(system.ref("support/customer-0977").ask("Please pick up my return.").get().status)
    print(system.ref("support/customer-1100").ask("When do you ship?").get().status)
    print(system.ref("claim/A-0815").ask({"order": "A-0815"}).get().status)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [support, claims], grace=0) as system:
        fill(system)
        if "--serve" in sys.argv:
            serve(system)
