"""The simulator itself, and the rest of the kit."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from repertory import Agent, OpenAIChat, errors
from repertory.testing import FunctionModel, ScriptedModel, Violation, call, crash_everywhere, simulate

STORIES = """
import hashlib
from scenarios_agents import random_operations
from repertory.testing import simulate

async def scenario(sim):
    await random_operations(sim, 25)
    print(hashlib.sha256(repr((sim.story.lines(), list(sim.store.dump()))).encode()).hexdigest())

simulate(scenario, 4)
"""


def python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_a_seed_gives_the_same_story_and_bytes_in_another_process():
    first = python(STORIES, PYTHONHASHSEED="1")
    assert len(set(first)) == 4
    assert python(STORIES, PYTHONHASHSEED="2") == first


def test_the_kit_needs_neither_hypothesis_nor_pytest():
    python("import sys; sys.modules.update(hypothesis=None, pytest=None); from repertory.testing import *")


def test_a_kill_runs_no_cleanup_and_a_day_takes_no_thread():
    async def scenario(sim):
        seen, threads = [], threading.active_count()

        async def hold():
            try:
                seen.append("in")
                await asyncio.sleep(10)
            finally:
                seen.append("cleanup")

        await sim.open([Agent("a", ScriptedModel([call("hold"), "done"]), tools=[hold])])
        await sim.ref("a/1").tell("go")
        await asyncio.sleep(1)
        await sim.crash()
        began = sim.now
        await asyncio.sleep(86_400)
        assert (seen, round(sim.now - began)) == (["in"], 86_400)
        assert threading.active_count() <= threads
        assert "cut short" in (await sim.ref("a/1").transcript())[2].text

    simulate(scenario, 2, faults=[])


async def counted_twice(sim):
    calls = []
    await sim.open([Agent("a", FunctionModel(lambda request: calls.append(1) or "hi"))])
    sim.always(lambda: len(calls) < 2)
    await sim.ref("a/1").ask("go")


@pytest.mark.parametrize("explore", [crash_everywhere, simulate])
def test_a_failure_is_a_short_story_that_says_how_to_repeat_it(explore):
    with pytest.raises(Violation, match="the invariant <lambda> is false") as first:
        explore(counted_twice)
    story = str(first.value)
    assert len(story.splitlines()) < 50
    assert "!! " in story
    with pytest.raises(Violation) as again:
        eval(story.rpartition("To run it again: ")[2])
    assert str(again.value) == story


def test_a_scenario_that_hangs_is_told_so():
    async def scenario(sim):
        await sim.open([])
        await asyncio.Event().wait()

    with pytest.raises(Violation, match="the scenario never ends"):
        simulate(scenario)


def test_a_real_model_is_refused_and_can_be_swapped():
    agent = Agent("a", OpenAIChat("real", base_url="http://127.0.0.1:9/v1"))

    async def swapped(sim):
        await sim.open([agent], models=ScriptedModel(["hi"]))
        assert (await sim.ref("a/1").ask("go")).output == "hi"

    simulate(swapped, 5)
    with pytest.raises(Violation, match="give a stand-in with models="):
        simulate(lambda sim: sim.open([agent]))
    with pytest.raises(errors.InputError, match="no fault 'flood'"):
        simulate(swapped, faults=["flood"])


def test_the_fixtures(actor_system, strict_server):
    server = strict_server(["one", "two"])
    agent = Agent("a", server.model())
    assert actor_system([agent]).ref("a/1").ask("first").get().output == "one"
    assert actor_system([agent]).ref("a/1").ask("second").get().output == "two"
    assert len(server.requests[-1].json["messages"]) == 3
