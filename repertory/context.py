"""Choosing what a model call sees: policies, and what hooks are given."""

from repertory.actors.agent.budget import estimate_tokens
from repertory.actors.agent.knowledge import LlmInput
from repertory.actors.agent.policies import Compaction, DefaultPolicy
from repertory.actors.agent.policy import (
    Candidate,
    Candidates,
    ContextPolicy,
    ContextRequest,
    Plan,
    Summarise,
)

__all__ = [
    "Candidate",
    "Candidates",
    "Compaction",
    "ContextPolicy",
    "ContextRequest",
    "DefaultPolicy",
    "LlmInput",
    "Plan",
    "Summarise",
    "estimate_tokens",
]
