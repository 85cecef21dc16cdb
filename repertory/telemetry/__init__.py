"""OpenTelemetry traces and metrics, by the GenAI conventions. It needs the `otel` extra."""

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError("Telemetry needs `pip install 'repertory[otel]'`.") from error

from repertory.codecs.commands import Submit
from repertory.codecs.record import Record
from repertory.runtime.shell import Shell
from repertory.telemetry.meters import Meters
from repertory.telemetry.spans import Spans, stamped

__all__ = ["Telemetry"]


class Telemetry:
    """Pass it as `ActorSystem(telemetry=)`. The providers default to the global ones.

    With `content`, spans hold instructions, messages, arguments and results, but no redacted parameter.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("repertory", tracer_provider=tracer_provider)
        self._meters = Meters(metrics.get_meter("repertory", meter_provider=meter_provider))
        self._content = content

    def __getstate__(self) -> dict[str, bool]:
        return {"content": self._content}

    def __setstate__(self, state: dict[str, bool]) -> None:
        """On a cluster's host it uses that process's global providers."""
        Telemetry.__init__(self, content=state["content"])

    def attach(self, shell: Shell) -> None:
        spans = Spans(self._tracer, self._meters, self._content)
        shell.feeds.observers.append(spans.committed)
        shell.on_stop = spans.stop
        shell.instrument = spans.instrument
        self._meters.watch(shell)

    def stamp(self, address: str, command: Record) -> Record:
        """Store the sender's trace with a new message, so that all work on it joins that trace."""
        return stamped(self._tracer, address, command) if type(command) is Submit else command
