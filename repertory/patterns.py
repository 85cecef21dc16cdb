"""Ways for agents to work together. Each is a `Workflow`, so its instances have addresses."""

from repertory.actors.patterns.answers import Answer
from repertory.actors.patterns.dispatch import Dispatch
from repertory.actors.patterns.generator_verifier import (
    Citation,
    Draft,
    GeneratorVerifier,
    LowConfidenceError,
    Review,
    Verified,
)
from repertory.actors.patterns.shared_findings import Finding, FindingsResult, SharedFindings
from repertory.actors.patterns.team import Task, TaskOutcome, Team, TeamPlan, TeamResult

__all__ = [
    "Answer",
    "Citation",
    "Dispatch",
    "Draft",
    "Finding",
    "FindingsResult",
    "GeneratorVerifier",
    "LowConfidenceError",
    "Review",
    "SharedFindings",
    "Task",
    "TaskOutcome",
    "Team",
    "TeamPlan",
    "TeamResult",
    "Verified",
]
