"""Two peers take turns on an incident until one of them names the cause."""

import tempfile

from repertory import ActorSystem, Agent
from repertory.patterns import SharedFindings
from repertory.testing import ScriptedModel

# Scripted stand-ins. With a key, write model="openai:gpt-5-mini".
logs = Agent("logs", model=ScriptedModel(["Timeouts began at 09:14.", "CAUSE: the pool was cut to 2."]))
deploys = Agent("deploys", model=ScriptedModel(["A database setting changed at 09:13."]))
incident = SharedFindings(
    "incident",
    peers=[logs, deploys],
    until=lambda findings: any(each.content.startswith("CAUSE") for each in findings),
    max_cycles=4,
    timeout=600,
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ActorSystem(folder, [incident]) as system:
        result = system.ref(incident, "42").ask("Why is checkout slow?").get().output
    for finding in result.findings:
        print(f"{finding.cycle} {finding.agent}: {finding.content}")
    print(f"Stopped by: {result.stopped_by}")
