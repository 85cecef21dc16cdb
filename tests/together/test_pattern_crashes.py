"""Each pattern in the simulator, which also checks the store's own promises after every run."""

import pytest
from together_kit import PATTERNS, Stuck, agent, paying

from repertory import errors
from repertory.testing import crash_everywhere, simulate


def paying_once(pattern):
    async def scenario(sim):
        paid = []
        top = pattern.around(paying("worker", paid))
        await sim.open([top])
        result = await sim.finish(await sim.ref(f"{top.name}/a").ask(pattern.message))
        assert len(paid) == 1 and "paid " in repr(result.output)
        assert (result.usage.model_calls, result.usage.tool_calls) == (2 + pattern.other_model_calls, 1)

    return scenario


def test_a_crash_at_any_point_of_a_handoff_starts_the_target_once():
    assert crash_everywhere(paying_once(PATTERNS["handoff"]), faults=["crash"], seeds=[0]).schedules > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_a_crash_or_a_failed_commit_at_any_point(name):
    assert crash_everywhere(paying_once(PATTERNS[name])).faults["crash"] > 40


@pytest.mark.parametrize("name", PATTERNS)
def test_a_deadline_flows_down(name):
    async def scenario(sim):
        stuck = Stuck()
        top = PATTERNS[name].around(agent("worker", stuck.wait))
        await sim.open([top])
        with pytest.raises(errors.DeadlineError):
            await sim.ref(f"{top.name}/a").ask(PATTERNS[name].message, deadline=600)
        await sim.settle()
        assert stuck.cancelled.is_set()

    simulate(scenario, 1, faults=())
