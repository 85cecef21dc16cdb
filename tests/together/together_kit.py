"""Models that answer from what they are sent, so that they need no memory across a restart."""

import asyncio
import json
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from repertory import END, Agent, Handoff, HandoffRunner, Workflow, tool
from repertory.patterns import Dispatch, SharedFindings, Team, TeamPlan
from repertory.testing import FunctionModel, call
from repertory.testing.strict import request_fault
from repertory.workflow import Ask
from tests.waiting import until as until

WAIT = 60


def agent(name, answer, **options):
    """`answer(messages)` is its model, which refuses what a strict provider would."""

    def checked(request):
        assert request_fault("chat", request.body) is None, request_fault("chat", request.body)
        return answer(request.messages)

    return Agent(name, model=FunctionModel(checked), **options)


def transfer(target, responsibility="Take over.", **include):
    return call(f"transfer_to_{target}", responsibility=responsibility, **include)


def texts(agent, index=-1):
    """What one of an agent's model calls was sent."""
    return [m.text or "+".join(c.name for c in m.calls) for m in agent.model.requests[index].messages]


def body(agent, index=-1):
    return json.loads(agent.model.requests[index].body)


def paying(name, paid, **options):
    """An agent that pays for its input, with approval, and then reports the tool's result."""

    @tool(requires_approval=True)
    def pay(what: str) -> str:
        paid.append(what)
        return f"paid {what}"

    def answer(messages):
        last = messages[-1]
        return last.text if last.role == "tool" else call("pay", what=last.text)

    return agent(name, answer, tools=[pay], **options)


class Stuck:
    """A model or tool that waits until it is cancelled."""

    def __init__(self):
        self.entered, self.cancelled = threading.Event(), threading.Event()

    async def wait(self, *_):
        self.entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


def children_of(ref):
    return list(dict.fromkeys(e.fact.address for e in ref.journal().get() if e.type == "child_asked"))


def plan(*tasks, answer=None):
    """A coordinator's reply. A task is a description, or one with its worker."""
    pairs = [(task, None) if isinstance(task, str) else task for task in tasks]
    return json.dumps({"tasks": [{"description": d, "worker": w} for d, w in pairs], "answer": answer})


def coordinator(*plans):
    """Gives these plans in turn, and then answers with the last thing that it was told."""

    def answer(messages):
        given = sum(message.role == "assistant" for message in messages)
        return plans[given] if given < len(plans) else plan(answer=messages[-1].text)

    return agent("lead", answer, output_type=TeamPlan)


def delegating(helper, name="boss"):
    """Gives its input to a sub-agent, and answers with the result."""

    def answer(messages):
        last = messages[-1]
        return last.text if last.role == "tool" else call(helper.name, input=last.text)

    return agent(name, answer, tools=[helper.as_tool()])


def behind_triage(target):
    triage = agent("triage", lambda messages: transfer(target.name))
    return HandoffRunner("desk", triage, [Handoff(triage, target)])


class Ticket(msgspec.Struct):
    text: str
    reply: str = ""


def nested(worker):
    """A workflow that asks a runner whose agent has a sub-agent."""
    desk = behind_triage(delegating(worker))
    flow = Workflow("flow", Ticket)
    flow.ask_state("ask", lambda s: Ask(desk, s.text), uses=[desk], join=lambda s, r: {"reply": r.output})
    return flow.transition("ask", END)


class Pattern(NamedTuple):
    """A way to have `worker` asked once."""

    around: Callable
    message: Any = "go"
    other_model_calls: int = 0


PATTERNS = {
    "handoff": Pattern(behind_triage, other_model_calls=1),
    "delegation": Pattern(delegating, other_model_calls=2),
    "dispatch": Pattern(lambda worker: Dispatch("fan", worker), ["go"]),
    "team": Pattern(lambda worker: Team("team", coordinator(plan("go")), [worker]), other_model_calls=2),
    "findings": Pattern(lambda worker: SharedFindings("study", [worker], max_cycles=1)),
    "nested": Pattern(nested, {"text": "go"}, 3),
}
