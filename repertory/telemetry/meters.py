"""Metrics: of the shell, and of model calls."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from weakref import WeakSet

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from repertory.codecs.messages import Usage
from repertory.runtime.shell import Shell

_LAG_EVERY = 1.0  # seconds
_SHORT = [0.0001 * 2**n for n in range(16)]
# These two are the conventions' own.
_DURATIONS = [0.01 * 2**n for n in range(14)]
_TOKENS = [4.0**n for n in range(14)]


def _letters(shell: Shell) -> int:
    return sum(len(actor.actor_inbox.letters) for actor in list(shell.actors.values()))


def _longest_queue(shell: Shell) -> int:
    return max((actor.backlog for actor in list(shell.actors.values())), default=0)


# An exporter's thread reads these, so they only take lengths and copies.
_GAUGES: Mapping[str, tuple[str, str, Callable[[Shell], int]]] = {
    "repertory.actors": ("{actor}", "Actors in memory", lambda shell: len(shell.actors)),
    "repertory.mailbox.messages": ("{message}", "Messages that no actor has looked at yet", _letters),
    "repertory.backlog": ("{message}", "Accepted messages, queued or running", lambda shell: shell.backlog),
    "repertory.backlog.max": ("{message}", "The backlog of the busiest address", _longest_queue),
    "repertory.effects": ("{effect}", "Calls and deliveries in flight", lambda shell: len(shell.running)),
    "repertory.threads": ("{thread}", "Threads held by tools and actions", lambda shell: shell.threads.used),
}


class Meters:
    def __init__(self, meter: Meter) -> None:
        self._shells: WeakSet[Shell] = WeakSet()
        for name, (unit, description, read) in _GAUGES.items():
            meter.create_observable_gauge(name, [partial(self._observe, read)], unit, description)

        def histogram(name: str, unit: str, description: str, bounds: list[float]) -> Callable[..., None]:
            made = meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=bounds)
            return made.record

        self._lag = histogram("repertory.loop.lag", "s", "How late the event loop runs a timer", _SHORT)
        self._commit_time = histogram("repertory.commit.duration", "s", "Time of a group commit", _SHORT)
        self._commit_size = histogram(
            "repertory.commit.size", "{step}", "Actors' steps in a group commit", [2.0**n for n in range(12)]
        )
        self._duration = histogram(
            "gen_ai.client.operation.duration", "s", "Time of a model call", _DURATIONS
        )
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens of a model call", _TOKENS)

    def watch(self, shell: Shell) -> None:
        self._shells.add(shell)
        shell.on_commit = self._committed
        self._time_loop(shell, None)

    def model_call(self, attributes: Mapping[str, str], seconds: float, usage: Usage | None) -> None:
        self._duration(seconds, attributes)
        if usage is not None:
            self._tokens(usage.input_tokens, {**attributes, "gen_ai.token.type": "input"})
            self._tokens(usage.output_tokens, {**attributes, "gen_ai.token.type": "output"})

    def _committed(self, steps: int, seconds: float) -> None:
        self._commit_size(steps)
        self._commit_time(seconds)

    def _time_loop(self, shell: Shell, due: float | None) -> None:
        now = shell.loop.time()
        if due is not None:
            self._lag(max(now - due, 0.0))
        shell.later(_LAG_EVERY, partial(self._time_loop, shell, now + _LAG_EVERY))

    def _observe(self, read: Callable[[Shell], int], options: CallbackOptions) -> Iterable[Observation]:
        running = [shell for shell in list(self._shells) if not shell.stopped]
        return [Observation(sum(map(read, running)))] if running else []
