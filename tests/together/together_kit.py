"""Models that answer from what they are sent, so that they need no memory across a restart."""

import asyncio
import json
import threading
import time

from repertory import Agent, tool
from repertory.testing import FunctionModel, call
from repertory.testing.strict import request_fault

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


def until(condition):
    give_up = time.monotonic() + WAIT
    while not (found := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.005)
    return found


def children_of(ref):
    return list(dict.fromkeys(e.fact.address for e in ref.journal().get() if e.type == "child_asked"))
