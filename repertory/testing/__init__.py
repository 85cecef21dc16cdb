"""The test kit. Hypothesis strategies are in `repertory.testing.strategies`."""

from typing import TYPE_CHECKING, Any

from repertory.actors.models.scripted import FunctionModel, ScriptedModel, call
from repertory.replay import replay
from repertory.testing.explore import Report, crash_everywhere, simulate
from repertory.testing.schedule import FAULTS
from repertory.testing.simulation import Simulation
from repertory.testing.story import Violation
from repertory.testing.strict import request_fault

if TYPE_CHECKING:
    from repertory.testing.strict_server import StrictServer

__all__ = [
    "FAULTS",
    "FunctionModel",
    "Report",
    "ScriptedModel",
    "Simulation",
    "StrictServer",
    "Violation",
    "call",
    "crash_everywhere",
    "replay",
    "request_fault",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name != "StrictServer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from repertory.testing.strict_server import StrictServer  # aiohttp's server is slow to import

    return StrictServer
