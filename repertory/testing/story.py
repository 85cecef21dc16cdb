"""What happened in a simulated run, told when a check fails."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from repertory.codecs.record import Record

_LAST_LINES = 30
_LONG_HASH = re.compile(r"\b(\w+_)?([0-9a-f]{6})[0-9a-f]{18,}")


class Violation(AssertionError):
    """A simulated run broke a promise or a scenario's own assertion. `check` names which."""

    def __init__(self, check: str, story: str) -> None:
        super().__init__(story)
        self.check = check


class Story:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._events: list[tuple[float, bool, str, tuple[Any, ...]]] = []

    def note(self, template: str, *values: Any, fault: bool = False) -> None:
        """Most runs pass, so nothing is formatted until it is read."""
        self._events.append((self._clock(), fault, template, values))

    def lines(self, last: int | None = None) -> list[str]:
        """Every line; or the `last` few, and before them only the faults."""
        first = 0 if last is None else len(self._events) - last
        lines: list[str] = []
        for index, (at, fault, template, values) in enumerate(self._events):
            if fault or index >= first:
                lines.append(f"{at:10.3f}s {'!!' if fault else '  '} {template.format(*map(_shown, values))}")
            elif not lines or lines[-1].strip() != "...":
                lines.append(f"{'...':>11}")
        return lines

    def violation(self, check: str, detail: str, again: str) -> Violation:
        told = "\n".join(self.lines(_LAST_LINES))
        return Violation(check, f"{check}: {detail}\n\n{told}\n\nTo run it again: {again}")


def _shown(value: Any) -> str:
    if isinstance(value, list):  # of facts
        return ", ".join(map(_fact, value))
    if isinstance(value, Record):
        fields = msgspec.to_builtins(value)
        value = " ".join([fields.pop("type"), *(f"{name}={each!r}" for name, each in fields.items())])
    text = str(value)
    text = _LONG_HASH.sub(r"\1\2", text if text.isprintable() else repr(text))
    return text if len(text) <= 160 else f"{text[:157]}..."


def _fact(fact: Any) -> str:
    tag: str = fact.__struct_config__.tag
    if hasattr(fact, "outcome"):
        return f"{tag} ({fact.outcome.standing.status})"
    return f"{tag} ({fact.decision.verdict})" if hasattr(fact, "decision") else tag
