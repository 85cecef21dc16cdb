"""A host is killed for real, in the middle of its work. This file is that host too."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from workflow_kit import WAIT, Gates, agent, completed, notes, until

from repertory import END, NOT_PERFORMED, ActorSystem
from repertory.workflow import Ask


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def charging(effects, fatal=False):
    """One workflow for each rule. In a fatal host, `charge` hangs after its effect."""

    def effect(ctx, name):
        with open(effects, "a") as file:
            print(ctx.address, name, ctx.idempotency_key, file=file)
        return {"log": [name]}

    async def charge(ctx):
        done = effect(ctx, "charge")
        if fatal:
            await asyncio.Event().wait()
        return done

    rules = {
        "plain": {},
        "idempotent": {"idempotent": True},
        "found": {"reconcile": lambda state: {"log": ["found"]}},
        "missing": {"reconcile": lambda: NOT_PERFORMED},
    }
    flows = []
    for name, options in rules.items():
        flow = (
            notes(name)
            .state("reserve", lambda ctx: effect(ctx, "reserve"))
            .state("charge", charge, **options)
        )
        flows.append(flow.transition("reserve", "charge").transition("charge", END))
    return flows


def branching(gates):
    branch = agent("branch", lambda messages: gates.through(messages[-1].text))
    flow = notes().ask_state(
        "ask",
        lambda: [Ask(branch, name) for name in "abc"],
        uses=[branch],
        on_reply=lambda state, reply: {"log": [reply.output.upper()]},
        join=lambda state, replies: {"log": [reply.output for reply in replies]},
    )
    return flow.transition("ask", END)


def replies(ref):
    return len(ref.status().get(WAIT).current.fields["log"])


def killed_while_charging(folder):
    effects = folder / "effects"
    effects.touch()
    system = ActorSystem(folder / "store", charging(effects, fatal=True)).start()
    for name in system.definitions:
        system.ref(f"{name}/1").tell({}, key="k")
    until(lambda: effects.read_text().count(" charge ") == 4)


def killed_among_branches(folder):
    gates = Gates()
    ref = ActorSystem(folder / "store", [branching(gates)]).start().ref("flow/1")
    ref.tell({}, key="k").get(WAIT)
    gates.open("b")
    until(lambda: len(gates.entered) == 3 and replies(ref) == 1)


def kill(host, folder):
    done = subprocess.run([sys.executable, __file__, host.__name__, folder], timeout=2 * WAIT)
    assert done.returncode == -signal.SIGKILL


@pytest.mark.timeout(240)
def test_an_action_in_flight_follows_the_rule_for_tools(tmp_path):
    kill(killed_while_charging, tmp_path)
    with ActorSystem(tmp_path / "store", charging(tmp_path / "effects")) as system:
        results = {name: system.ref(f"{name}/1").ask({}, key="k").get(WAIT) for name in system.definitions}
        (pending,) = results["plain"].pending
        assert (results["plain"].status, pending.tool) == ("resolution_required", "charge")
        results["plain"] = (
            system.ref("plain/1").resolve(pending.call_id, "succeeded", {"log": ["said"]}).get(WAIT)
        )
    lines = (tmp_path / "effects").read_text().splitlines()
    found = {
        name: (result.output.log, sum(line.startswith(f"{name}/1 charge") for line in lines))
        for name, result in results.items()
    }
    assert found == {
        "plain": (["reserve", "said"], 1),
        "idempotent": (["reserve", "charge"], 2),
        "found": (["reserve", "found"], 1),
        "missing": (["reserve", "charge"], 2),
    }
    assert (len(lines), len(set(lines))) == (10, 8)  # a repeat has the same key, and `reserve` has none


@pytest.mark.timeout(240)
def test_branches_that_finish_in_the_other_order_each_get_their_own_result(tmp_path):
    kill(killed_among_branches, tmp_path)
    gates = Gates()
    with ActorSystem(tmp_path / "store", [branching(gates)]) as system:
        ref = system.ref("flow/1")
        gates.open("c")
        until(lambda: replies(ref) == 2)
        gates.open("a")
        assert completed(ref, ref.tell({}, key="k").get(WAIT)).output.log == list("BCAabc")
    assert sorted(gates.entered) == ["a", "c"]


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    die()
