"""Running a scenario under many schedules."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from repertory.codecs.errors import InputError
from repertory.testing.schedule import FAULTS, Fault, Schedule
from repertory.testing.simulation import Simulation

Scenario = Callable[[Simulation], Awaitable[object]]

_CRASHES: tuple[Fault, ...] = ("crash", "commit_fails", "commit_in_doubt")


@dataclass
class Report:
    """What some runs, all of which passed, went through."""

    schedules: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    checked: Counter[str] = field(default_factory=Counter)
    """Messages, calls, requests and facts."""

    def add(self, other: "Report") -> None:
        self.schedules += other.schedules
        self.faults += other.faults
        self.checked += other.checked


def simulate(
    scenario: Scenario,
    seeds: int | Iterable[int] = 100,
    *,
    seed: int | None = None,
    faults: Collection[Fault] = FAULTS,
    plan: Mapping[int, Fault] | None = None,
) -> Report:
    """Run `scenario` under random faults, once for each seed. The first failure raises a `Violation`."""
    _check(faults)
    report = Report()
    for each in [seed] if seed is not None else range(seeds) if isinstance(seeds, int) else seeds:
        report.add(_run(scenario, Schedule(each, faults, plan)))
    return report


def crash_everywhere(
    scenario: Scenario, *, faults: Collection[Fault] = _CRASHES, depth: int = 1, seeds: Iterable[int] = (0, 1)
) -> Report:
    """Run `scenario` once without faults, then once for each of `faults` at each point where it can strike.

    At `depth=2` each of those runs is followed by one for each later point, recovery's among them.
    An even seed runs as on LMDB, and an odd one as on a remote store.
    """
    _check(faults)
    report = Report()

    def explore(seed: int, plan: dict[int, Fault]) -> None:
        schedule = Schedule(seed, plan=plan)
        report.add(_run(scenario, schedule))
        if len(plan) < depth:
            for point in range(max(plan, default=-1) + 1, len(schedule.points)):
                for fault in schedule.points[point]:
                    if fault in faults:
                        explore(seed, {**plan, point: fault})

    for seed in seeds:
        explore(seed, {})
    return report


def _run(scenario: Scenario, schedule: Schedule) -> Report:
    async def whole() -> None:
        await scenario(sim)
        await sim.conclude()

    with Simulation(schedule, getattr(scenario, "__name__", "scenario")) as sim:
        sim.run(whole())
    return Report(1, schedule.struck, sim.ledger.counts)


def _check(faults: Collection[Fault]) -> None:
    if unknown := set(faults) - set(FAULTS):
        raise InputError(f"there is no fault {min(unknown)!r}; use: {', '.join(FAULTS)}")
