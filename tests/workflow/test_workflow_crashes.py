"""Every point of one workflow that has each kind of state. Random graphs are in tests/simulation."""

import pytest

from repertory.testing import crash_everywhere
from tests.simulation.scenarios_workflows import (
    one_of_each_state,
    scenario_a_parent_is_retried_or_cancelled,
    scenario_generator_verifier,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", [one_of_each_state, scenario_generator_verifier, scenario_a_parent_is_retried_or_cancelled]
)
def test_a_crash_or_a_failed_commit_at_every_point(scenario):
    assert crash_everywhere(scenario).faults["crash"] > 10
