"""A help desk: triage hands over to billing, a large refund needs approval, and a silent ticket expires.

Run it as a script, or serve it from this folder and kill the server whenever you like:

    export REPERTORY_TOKEN=choose-a-long-token REPERTORY_STORE=./data APP=http://127.0.0.1:8765
    repertory serve help_desk:desk_system &
    repertory send $APP ticket/1 '{"text": "Please refund order 7."}' --data
    repertory pending
    repertory approve $APP ticket/1 CALL
    repertory signal $APP ticket/1 solved
"""

import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from repertory import (
    END,
    NOT_PERFORMED,
    ActorSystem,
    Agent,
    Handoff,
    HandoffRunner,
    ToolContext,
    Workflow,
    tool,
)
from repertory.testing import FunctionModel, call
from repertory.workflow import Ask


def find_refund(ctx: ToolContext) -> object:
    """Asked when a crash hides whether the refund was paid."""
    return "refunded" if ctx.idempotency_key in ctx.deps.read_text() else NOT_PERFORMED


@tool(requires_approval=lambda cents: cents > 1000, reconcile=find_refund)
def refund(ctx: ToolContext, order: str, cents: int) -> str:
    """Refund an order."""
    with ctx.deps.open("a") as ledger:
        print(ctx.idempotency_key, order, cents, file=ledger)
    return "refunded"


# In production: model="openai:gpt-5-mini", with instructions
triage = Agent(
    "triage", FunctionModel(lambda _: call("transfer_to_billing", responsibility="Refund order 7."))
)
billing = Agent(
    "billing",
    FunctionModel(
        lambda request: (
            f"Order 7: {request.messages[-1].text}"
            if request.messages[-1].role == "tool"
            else call("refund", order="7", cents=4500)
        )
    ),
    tools=[refund],
)
desk = HandoffRunner("desk", main=triage, handoffs=[Handoff(triage, billing, "Refunds and invoices.")])


@dataclass
class Ticket:
    text: str
    answer: str = ""
    outcome: str = ""


# Its actions only return updates, so they may safely run again after a crash.
ticket = Workflow("ticket", Ticket, idempotent=True)
ticket.ask_state(
    "answer", lambda t: Ask(desk, t.text), uses=[desk], join=lambda t, reply: {"answer": reply.output}
)
ticket.wait_state("confirm")
ticket.transition("answer", "confirm")
ticket.transition("confirm", END, on="solved", action=lambda: {"outcome": "solved"})
ticket.transition("confirm", END, after=timedelta(days=3), action=lambda: {"outcome": "expired"})


def desk_system(folder: Path = Path()) -> ActorSystem:
    ledger = folder / "ledger.txt"  # stands in for the bank
    ledger.touch()
    return ActorSystem(folder / "data", [ticket], deps=ledger)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with desk_system(Path(folder)) as system:
            [pending] = system.ref(ticket, "1").ask({"text": "Please refund order 7."}).get().pending
            print("To approve:", pending.tool, pending.arguments)

        with desk_system(Path(folder)) as system:  # a restart later
            first = system.ref(ticket, "1")
            waiting = first.approve(pending.call_id, by="ann").get()
            closed = first.signal("solved", wait=waiting.wait).get().output
            print(closed)
            assert (closed.answer, closed.outcome) == ("Order 7: refunded", "solved")
