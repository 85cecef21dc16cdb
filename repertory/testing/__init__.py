"""The test kit. Hypothesis strategies are in `repertory.testing.strategies`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from repertory.actors.models.scripted import FunctionModel, ScriptedModel, call
from repertory.replay import replay

if TYPE_CHECKING:
    from repertory.testing.explore import Report, crash_everywhere, simulate
    from repertory.testing.schedule import FAULTS
    from repertory.testing.simulation import Simulation
    from repertory.testing.story import Violation
    from repertory.testing.strict import request_fault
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

# Every run of pytest loads this package for its fixtures, so these are imported when they are used.
_MODULES = {
    "FAULTS": "schedule",
    "Report": "explore",
    "Simulation": "simulation",
    "StrictServer": "strict_server",
    "Violation": "story",
    "crash_everywhere": "explore",
    "request_fault": "strict",
    "simulate": "explore",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
