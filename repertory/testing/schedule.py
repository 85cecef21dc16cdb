"""What goes wrong in one simulated run, and when. All of it follows from the seed."""

import random
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, get_args

Fault = Literal[
    "crash",  # kill -9
    "restart",  # close with a short grace period, and open again
    "evict",
    "stall",  # a commit, a read, an effect or a delivery takes seconds
    "read_fails",
    "commit_fails",
    "commit_in_doubt",  # it lands, and reports failure
    "delivery_lost",
    "receipt_lost",
    "delivery_repeated",  # a copy arrives later, perhaps after newer mail or a restart
    "model_fails",
    "model_malformed",
]
FAULTS: tuple[Fault, ...] = get_args(Fault)

_MOST_FAULTS = 16  # in one run; at 20 crashes the runtime gives up even on an idempotent call


class Schedule:
    """With a `plan`, faults strike at the points that it names. Without one, at random."""

    def __init__(
        self, seed: int, faults: Collection[Fault] = FAULTS, plan: Mapping[int, Fault] | None = None
    ) -> None:
        self.seed, self.faults, self.plan = seed, faults, plan
        self.random = chance = random.Random(seed)
        self.local_store = seed % 2 == 0
        self.snapshot_every = chance.choice((1, 3, 10, 256))
        self.points: list[tuple[Fault, ...]] = []
        """For each point passed, the faults that could strike there."""
        self.struck: Counter[str] = Counter()
        self.healed = False
        # Each run has its own mix: a fault that is always present can hide what another would show.
        self._mix = [fault for fault in FAULTS if chance.random() < 0.6 and fault in faults] or list(faults)
        self._rate = chance.choice((0.005, 0.02, 0.05, 0.15))
        self._left = _MOST_FAULTS

    def __str__(self) -> str:
        if self.plan is not None:
            return f"seed={self.seed}, plan={dict(self.plan)}"
        return f"seed={self.seed}" + ("" if self.faults == FAULTS else f", faults={list(self.faults)}")

    def strike(self, possible: tuple[Fault, ...]) -> Fault | None:
        """Pass a point, and say what goes wrong there."""
        if self.healed:
            return None
        self.points.append(possible)
        fault = self._draw(possible) if self.plan is None else self.plan.get(len(self.points) - 1)
        if fault is not None:
            self.struck[fault] += 1
        return fault

    def latency(self) -> float:
        """Mostly under a millisecond, with a tail long enough to change what overtakes what."""
        return 0.0001 + 0.02 * self.random.random() ** 8

    def _draw(self, possible: tuple[Fault, ...]) -> Fault | None:
        if not self._left or self.random.random() >= self._rate:
            return None
        choices = [fault for fault in possible if fault in self._mix]
        self._left -= bool(choices)
        return self.random.choice(choices) if choices else None
