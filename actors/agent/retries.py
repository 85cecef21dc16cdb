"""Which of an agent's models to try, and when.

Each model gets a few quick tries, in the order listed. Then the execution rests, and they take turns.
"""

from collections.abc import Sequence

from repertory.actors.agent.planning import Planner
from repertory.actors.agent.state import AgentState
from repertory.actors.state import RUNNING
from repertory.codecs import errors
from repertory.codecs.commands import Standing
from repertory.runtime.effects import Pool
from repertory.runtime.step import Step

_QUICK_TRIES = 3
_FIRST_DELAY = 0.2
_LONGEST_DELAY = 60.0
_LONGEST_QUIET_WAIT = 3.0  # a caller is told of any longer one


class Retries:
    def __init__(self, planners: Sequence[Planner], patience: float) -> None:
        self._planners, self._patience = list(planners), patience
        self._quick = _QUICK_TRIES * len(planners)

    def standing(self, step: Step[AgentState], resume_at: float | None = None) -> Standing:
        """While an attempt runs, or until `resume_at`."""
        turn = step.state.turn
        resting = turn.failures >= self._quick
        if resume_at is not None and not resting:
            told = step.state.execution.standing.status == "retrying"
            resting = told or resume_at - step.now > _LONGEST_QUIET_WAIT
        if not resting:
            return RUNNING
        return Standing("retrying", turn.cause if turn.failures else "the provider asked for a pause")

    def choose(self, step: Step[AgentState]) -> tuple[Planner, Pool]:
        failures, planners = step.state.turn.failures, self._planners
        if len(planners) == 1:
            return planners[0], _pool(step, planners[0])
        first = failures // _QUICK_TRIES if failures < self._quick else failures % len(planners)
        choices = [(each, _pool(step, each)) for each in planners[first:] + planners[:first]]
        return min(choices, key=lambda choice: max(choice[1].held_until, step.now + _LONGEST_QUIET_WAIT))

    def after(
        self, step: Step[AgentState], planner: Planner, error: errors.ModelError
    ) -> tuple[float | None, int]:
        """When to try again, if at all; and how many tries this failure used up."""
        turn = step.state.turn
        passing = error.transient or isinstance(error, errors.MalformedReplyError)
        has_fallback = planner is not self._planners[-1] and not isinstance(error, errors.ModelRefusalError)
        if turn.failures < self._quick and has_fallback and not passing:
            return step.now, _QUICK_TRIES - turn.failures % _QUICK_TRIES
        if turn.failures + 1 < self._quick and passing:
            doublings = turn.failures % _QUICK_TRIES
        elif (error.transient or has_fallback) and step.now - turn.failing_since < self._patience:
            doublings = min(turn.failures + 1 - self._quick + _QUICK_TRIES, 16)
        else:
            return None, 1
        delay = min(_FIRST_DELAY * 2**doublings, _LONGEST_DELAY) * step.shell.world.random.uniform(0.5, 1.0)
        if pause := min(error.details.get("retry_after") or 0.0, max(self._patience, _LONGEST_QUIET_WAIT)):
            pool = _pool(step, planner)
            pool.held_until = max(pool.held_until, step.now + pause)
            delay += pause if len(self._planners) == 1 else 0.0
        return float(step.now + delay), 1


def _pool(step: Step[AgentState], planner: Planner) -> Pool:
    return step.shell.pool(planner.model.identity, planner.model.max_concurrency)
