"""SIGKILL a loaded host at random moments, then check the store against a ledger of what really happened.

    python -m tests.faults.kills 1000 [--seed 1]

Each host is a fork of this process. Its clients send again, under the same key, what was never
acknowledged, approve what waits, and resolve unknown outcomes by looking in the ledger.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from repertory import NOT_PERFORMED, Limits, Persistence, ToolContext, tool
from tests.agent.rig import Ledger, Rig, calling, exit_code, fork

ADDRESSES = [f"desk/{number}" for number in range(8)]
TOOLS = ["charge", "ship", "stamp", "refund"]
ANSWER = " | ".join(["done"] * len(TOOLS))
WORK = ["kills", "messages", "effects", "requests", "idempotent reruns", "reconciled", "resolved"]
FAULTS = [
    "lost messages",
    "repeated messages",
    "addresses out of order",
    "repeated effects",
    "missing effects",
    "invalid requests",
    "requests not rebuilt",
]
KILLS_A_STORE = 20
LIMITS = Limits(max_idle=2, snapshot_every=16)  # so that kills meet evictions and snapshots too


class ReportingLedger(Ledger):
    """Tells the killer of each line, so that a kill follows progress however slow the machine is."""

    pipe = None

    def write(self, line):
        super().write(line)
        if self.pipe is not None:
            os.write(self.pipe, b".")

    def entries(self, kind):
        return [line.split()[1:] for line in self.read() if line.startswith(f"{kind} ")]

    def has_effect(self, name, order):
        return f"effect {name} {order} " in self.path.read_text()


def desk(rig, lying):
    """One tool under each crash rule. With `lying`, `charge` claims to be idempotent and is not."""
    ledger = rig.ledger

    def perform(name, order, ctx):
        ledger.write(f"effect {name} {order} {ctx.idempotency_key}")
        return "done"

    @tool(idempotent=lying)
    def charge(ctx: ToolContext, order: str):
        time.sleep(0.001)
        perform("charge", order, ctx)
        time.sleep(0.001)
        return "done"

    def shipped(order):
        ledger.write("reconciled")
        return "done" if ledger.has_effect("ship", order) else NOT_PERFORMED

    @tool(reconcile=shipped)
    async def ship(ctx: ToolContext, order: str):
        await asyncio.sleep(0.001)
        return perform("ship", order, ctx)

    @tool(idempotent=True)
    async def stamp(ctx: ToolContext, order: str):
        return perform("stamp", order, ctx)

    @tool(requires_approval=True)
    def refund(ctx: ToolContext, order: str):
        return perform("refund", order, ctx)

    return rig.agent(charge, ship, stamp, refund)


def message(order):
    return calling(*[(name, {"order": order}) for name in TOOLS])


async def send(ref, ledger, order):
    await ref.tell(message(order), key=order)
    ledger.write(f"acknowledged {ref.address} {order}")


async def finish(ref, ledger):
    while current := (await ref.status()).current:
        result = await ref.result(current.execution_id)
        if result.status == "blocked":
            raise RuntimeError(result.reason)
        for pending in result.pending:
            if pending.needs == "approval":
                await ref.approve(pending.call_id)
            else:
                happened = ledger.has_effect(pending.tool, pending.arguments["order"])
                outcome = "succeeded" if happened else "not_performed"
                await ref.resolve(pending.call_id, outcome, "done", round=pending.round)
                ledger.write("resolved")


async def client(ref, ledger, unacknowledged, life):
    for order in unacknowledged:
        await send(ref, ledger, order)
    await finish(ref, ledger)
    for number in range(0 if life is None else sys.maxsize):
        order = f"{ref.address}.{life}.{number}"
        ledger.write(f"sent {ref.address} {order}")
        await send(ref, ledger, order)
        if number % 2:  # so that one message waits behind another
            await finish(ref, ledger)


async def host(rig, agent, life=None):
    """Runs until it is killed or, with no `life`, until all that was sent has been answered."""
    acknowledged = {order for _, order in rig.ledger.entries("acknowledged")}
    owed = defaultdict(list)
    for address, order in rig.ledger.entries("sent"):
        if order not in acknowledged:
            owed[address].append(order)
    async with rig.open(agent, limits=LIMITS) as system:
        await asyncio.gather(*(client(system.ref(each), rig.ledger, owed[each], life) for each in ADDRESSES))


def kill_once(rig, agent, life, dice):
    progress, rig.ledger.pipe = os.pipe()
    pid = fork(lambda: asyncio.run(host(rig, agent, life)))
    os.close(rig.ledger.pipe)
    rig.ledger.pipe = None
    lines = 0 if dice.random() < 0.1 else dice.randrange(1, 80)  # with none, it dies opening or recovering
    for _ in range(lines):
        os.read(progress, 1)
    time.sleep(dice.uniform(0, 0.003 if lines else 0.02))
    os.kill(pid, signal.SIGKILL)
    code = exit_code(pid)
    os.close(progress)
    if code != -signal.SIGKILL:
        raise RuntimeError("a host failed before it was killed")


def audit(rig):
    counts, ledger, rebuilt = Counter(), rig.ledger, set()
    acknowledged = ledger.entries("acknowledged")
    with Persistence(rig.store) as stored:
        for address in ADDRESSES:
            expected = [message(order) for at, order in acknowledged if at == address]
            texts = [each.text for each in stored.transcript(address) if each.text and each.role != "tool"]
            asked = texts[::2]
            answered = [text for text, answer in zip(asked, texts[1::2], strict=False) if answer == ANSWER]
            counts["lost messages"] += len(set(expected) - set(answered))
            counts["repeated messages"] += len(asked) - len(set(asked))
            counts["addresses out of order"] += asked != expected
            rebuilt |= {each.request for each in stored.model_calls(address)}
    keys = defaultdict(list)
    for name, order, key in ledger.entries("effect"):
        keys[name, order].append(key)
    for (name, _), used in keys.items():
        effects = len(set(used)) if name == "stamp" else len(used)  # a service would drop a repeated key
        counts["repeated effects"] += effects - 1
        counts["idempotent reruns"] += len(used) - effects
    counts["missing effects"] = sum((name, order) not in keys for _, order in acknowledged for name in TOOLS)
    counts["invalid requests"] = len(rig.server.faults)
    counts["requests not rebuilt"] = sum(each.body not in rebuilt for each in rig.server.requests)
    counts["messages"], counts["effects"] = len(acknowledged), len(keys)
    counts["requests"] = len(rig.server.requests)
    counts["reconciled"], counts["resolved"] = map(ledger.read().count, ["reconciled", "resolved"])
    return counts


def campaign(kills, seed, lying=False):
    dice, counts = random.Random(seed), Counter()
    for first in range(0, kills, KILLS_A_STORE):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(Path(folder))
            rig.ledger = ReportingLedger(rig.ledger.path)
            with rig.server:
                agent = desk(rig, lying)
                for life in range(first, min(first + KILLS_A_STORE, kills)):
                    kill_once(rig, agent, life, dice)
                    counts["kills"] += 1
                asyncio.run(host(rig, agent))
            counts.update(audit(rig))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    counts = campaign(arguments.kills, arguments.seed)
    for name in (*WORK, *FAULTS):
        print(f"{counts[name]:>9,}  {name}")
    return int(any(counts[name] for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
