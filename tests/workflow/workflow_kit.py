"""What the workflow tests share."""

import asyncio
import threading
from dataclasses import dataclass, field

from repertory import END, Agent, Workflow
from repertory.testing import FunctionModel
from tests.waiting import until as until

WAIT = 60


@dataclass
class Notes:
    count: int = 0
    log: list[str] = field(default_factory=list)


def notes(name="flow", **options):
    return Workflow(name, Notes, append=["log"], **options)


def says(text):
    return lambda: {"log": [text]}


def one_step(action, **options):
    return notes().state("only", action, **options).transition("only", END)


def agent(name, answer, **options):
    return Agent(name, model=FunctionModel(lambda request: answer(request.messages)), **options)


def completed(ref, execution_id):
    return until(lambda: (result := ref.result(execution_id).get(WAIT)).status == "completed" and result)


class Gates:
    """Holds each coroutine that passes, until the test opens the gate of its name."""

    def __init__(self):
        self.entered, self.cancelled, self._open = [], [], {}

    def open(self, *names):
        for name in names:
            self._open.setdefault(name, threading.Event()).set()

    async def through(self, name):
        self.entered.append(name)
        try:
            while not self._open.setdefault(name, threading.Event()).is_set():
                await asyncio.sleep(0.002)
        except asyncio.CancelledError:
            self.cancelled.append(name)
            raise
        return name
