"""The process that the demo kills. It reports in lines of JSON, and reads an approver's name from stdin."""

import json
import sys
from pathlib import Path
from typing import Any

from repertory import NOT_PERFORMED, ActorSystem, Agent, RepertoryError, ToolContext, tool
from repertory.actors.models import ModelRequest
from repertory.actors.models.scripted import FunctionModel, Scripted, call

ADDRESS = "support/alice"
MESSAGE = "Can you refund order A17?"


def report(event: str, **details: Any) -> None:
    print(json.dumps({"event": event, **details}), flush=True)


def payments(folder: Path) -> list[dict[str, str]]:
    """The payment provider's own ledger. It drops no repeat, so a second refund would show."""
    return [json.loads(line) for line in (folder / "ledger").read_text().splitlines()]


def find_refund(ctx: ToolContext, order: str) -> Any:
    found = any(payment["key"] == ctx.idempotency_key for payment in payments(ctx.deps))
    report("reconciled", found=found)
    return f"Refunded order {order}." if found else NOT_PERFORMED


@tool(requires_approval=True, reconcile=find_refund)
def refund(ctx: ToolContext, order: str) -> str:
    """Refund an order."""
    with open(ctx.deps / "ledger", "a") as ledger:
        print(json.dumps({"order": order, "key": ctx.idempotency_key}), file=ledger)
    report("paid")
    sys.stdin.read()  # holds the call open for the kill
    return f"Refunded order {order}."


def stand_in(request: ModelRequest) -> Scripted:
    if request.messages[-1].role == "tool":
        return "I have refunded order A17."
    return call("refund", order="A17")


def serve(folder: Path, model: str) -> None:
    support = Agent("support", model or FunctionModel(stand_in), tools=[refund], retry_for=0)
    with ActorSystem(folder / "store", [support], deps=folder) as system:
        alice = system.ref(ADDRESS)
        result = alice.ask(MESSAGE, key="request-1").get()  # after the restart, the key joins that execution
        while result.status == "suspended":
            first, *repeats = result.pending
            if repeats or payments(folder):  # a real model may ask twice, and that is a new call
                result = alice.reject(result.pending[-1].call_id, "That refund was asked for already.").get()
                continue
            report("suspended", tool=first.tool, arguments=first.arguments)
            result = alice.approve(first.call_id, by=input()).get()
        report("completed", output=result.output)


def main() -> None:
    try:
        serve(Path(sys.argv[1]), sys.argv[2])
    except RepertoryError as error:
        report("failed", error=str(error))
