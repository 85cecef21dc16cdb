"""An agent delegates to a sub-agent, whose gated tool is approved at the parent's address."""

import tempfile

from repertory import ActorSystem, Agent, tool
from repertory.testing import ScriptedModel, call


@tool(requires_approval=True)
def book(city: str) -> str:
    """Book a hotel."""
    return f"Booked in {city}."


# Scripted stand-ins. With a key, write model="openai:gpt-5-mini".
hotels = Agent("hotels", model=ScriptedModel([call("book", city="Oslo"), "Booked."]), tools=[book])
planner = Agent(
    "planner",
    model=ScriptedModel([call("hotels", input="One night in Oslo."), "Your trip is ready."]),
    tools=[hotels.as_tool(description="Finds and books hotels.")],
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [planner]) as system:
        trip = system.ref("planner/alice")
        [pending] = trip.ask("Plan a night in Oslo.").get().pending
        print(f"Approving {pending.tool}({pending.arguments})")
        print(trip.approve(pending.call_id).get().output)
