"""A coordinator splits a question among two researchers, and answers from their results."""

import tempfile

from repertory import ActorSystem, Agent
from repertory.events import FieldsUpdated, Finished
from repertory.patterns import Team, TeamPlan
from repertory.testing import FunctionModel, ScriptedModel

# Scripted stand-ins. With a key, write model="openai:gpt-5-mini".
plans = [
    '{"tasks": [{"description": "Rents in Oslo"}, {"description": "Rents in Bergen"}]}',
    '{"answer": "Bergen is cheaper."}',
]
lead = Agent("lead", model=ScriptedModel(plans), output_type=TeamPlan)
researcher = Agent("researcher", model=FunctionModel(lambda request: f"Notes: {request.messages[-1].text}"))
team = Team("research", coordinator=lead, workers=[researcher] * 2)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [team]) as system:
        for event in system.ref("research/move").stream("Is Oslo or Bergen cheaper to live in?"):
            if isinstance(event, FieldsUpdated):
                for outcome in event.change.appended.get("outcomes", ()):
                    print(f"{outcome['worker']} finished task {outcome['number']}")
            elif isinstance(event, Finished):
                print(event.result.output.answer)
