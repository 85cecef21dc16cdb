"""An agent that calls the tool which its message names, and a ledger that tools in any process write to."""

import asyncio
import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from repertory import NOT_PERFORMED, Agent, RepertoryError, ToolContext, tool
from repertory.codecs.addresses import shard_of
from repertory.testing import FunctionModel, call

WAIT = 90


@dataclass
class Office:
    folder: Path
    system: object = None

    def write(self, line):
        with (self.folder / "ledger").open("a") as ledger:
            ledger.write(f"{line}\n")

    def lines(self, prefix=""):
        ledger = self.folder / "ledger"
        lines = ledger.read_text().splitlines() if ledger.exists() else []
        return [line for line in lines if line.startswith(prefix)]

    def open_gate(self, name):
        (self.folder / name).touch()

    def wait_at_gate(self, name):
        eventually((self.folder / name).exists)

    def note_result(self, result):
        self.write(f"result {result.execution_id} {result.status}")


def eventually(condition):
    give_up = time.monotonic() + WAIT
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.02)
    return value


async def pid(text: str) -> int:
    return os.getpid()


async def charge(ctx: ToolContext, text: str) -> str:
    await asyncio.sleep(0.01)
    ctx.deps.write(f"charge {text}")
    await asyncio.sleep(0.01)
    return "charged"


@tool(requires_approval=True)
def refund(ctx: ToolContext, text: str) -> str:
    ctx.deps.write(f"refund {text}")
    return "refunded"


def look_in_ledger(ctx: ToolContext, text: str):
    return "done" if ctx.deps.lines(f"done {text}") else NOT_PERFORMED


@tool(reconcile=look_in_ledger)
def hold(ctx: ToolContext, text: str) -> str:
    """Has its effect only once its gate is open."""
    ctx.deps.write(f"holding {text} {os.getpid()}")
    ctx.deps.wait_at_gate(text)
    ctx.deps.write(f"done {text}")
    return "done"


async def forward(ctx: ToolContext, text: str) -> str:
    address, delay, *names = text.split()
    for name in names:
        ctx.tell(address, f"charge {name}", after=float(delay) or None)
    return "forwarded"


def consult(ctx: ToolContext, text: str) -> str:
    address, message = text.split(" ", 1)
    try:
        return ctx.deps.system.ref(address).ask(message).get(WAIT).output
    except RepertoryError as error:
        return error.code


def linger(ctx: ToolContext, text: str) -> str:
    ctx.deps.write("lingering")
    ctx.deps.wait_at_gate("linger")
    return consult(ctx, text)


async def block_loop(text: str) -> int:
    time.sleep(float(text))
    return os.getpid()


@tool(idempotent=True)
def hog(ctx: ToolContext, text: str) -> str:
    """Keeps the GIL for this many seconds, so that its host cannot answer a ping."""
    import ctypes

    ctx.deps.write("hog")
    ctypes.PyDLL(None).sleep(int(text))
    return "hogged"


def obey(request):
    last = request.messages[-1]
    name, _, text = last.text.partition(" ")
    return last.text if last.role == "tool" or name == "say" else call(name, text=text)


TOOLS = [pid, charge, refund, hold, forward, consult, linger, block_loop, hog]
_numbers = itertools.count()


def new_clerk():
    return Agent("clerk", FunctionModel(obey), tools=TOOLS)


def address_on(host, hosts=2, name="clerk"):
    """An address that no test has used."""
    return next(at for number in _numbers if shard_of(at := f"{name}/{number}") % hosts == host)


def say(system, address, message, **options):
    return system.ref(address).ask(message, **options).get(WAIT).output


def holder_of(office, name):
    """The pid of the process in which `hold` is waiting."""
    return int(eventually(lambda: office.lines(f"holding {name} "))[-1].split()[-1])


def inputs_at(system, address):
    return [each.text for each in system.ref(address).transcript().get(WAIT) if each.role == "user"]
