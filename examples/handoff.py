"""Triage hands a conversation to billing, which keeps it, also after a restart."""

import tempfile

from repertory import ActorSystem, Agent, Handoff, HandoffRunner
from repertory.testing import ScriptedModel, call

# Scripted stand-ins. With a key, write model="openai:gpt-5-mini".
triage = Agent("triage", model=ScriptedModel([call("transfer_to_billing", responsibility="Refund order 7.")]))
billing = Agent("billing", model=ScriptedModel(["I have refunded order 7.", "Within three days."]))
desk = HandoffRunner("desk", main=triage, handoffs=[Handoff(triage, billing, "Refunds and invoices.")])

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for message in ("Order 7 arrived broken.", "When do I get the money?"):
            with ActorSystem(folder, [desk]) as system:
                result = system.ref("desk/alice").ask(message).get()
                print(f"{result.agent}: {result.output}")
