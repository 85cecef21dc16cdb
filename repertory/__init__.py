"""Durable LLM agents and workflows, as actors in your own process."""

from typing import TYPE_CHECKING

from repertory.actors.agent.definition import Agent
from repertory.actors.agent.mcp import MCPServer
from repertory.actors.agent.tools import tool
from repertory.actors.calls import NOT_PERFORMED, ToolContext
from repertory.actors.filters import Filters
from repertory.actors.handoff.definition import Handoff, HandoffRunner
from repertory.actors.models import Anthropic, OpenAIChat, OpenAIResponses
from repertory.actors.patterns.generator_verifier import GeneratorVerifier
from repertory.actors.workflow.definition import Workflow
from repertory.codecs.errors import RepertoryError, ToolError
from repertory.codecs.handoff import HandoffPolicy
from repertory.codecs.messages import File
from repertory.codecs.workflow import END
from repertory.persistence import Persistence
from repertory.ref import Ref
from repertory.result import Result
from repertory.runtime.future import Future
from repertory.runtime.shell import Limits
from repertory.system import ActorSystem

if TYPE_CHECKING:
    from repertory.client import connect
else:

    def __getattr__(name):  # the client's imports would slow every start
        if name != "connect":
            raise AttributeError(f"module 'repertory' has no attribute {name!r}")
        from repertory.client import connect

        return connect


__all__ = [
    "END",
    "NOT_PERFORMED",
    "ActorSystem",
    "Agent",
    "Anthropic",
    "File",
    "Filters",
    "Future",
    "GeneratorVerifier",
    "Handoff",
    "HandoffPolicy",
    "HandoffRunner",
    "Limits",
    "MCPServer",
    "OpenAIChat",
    "OpenAIResponses",
    "Persistence",
    "Ref",
    "RepertoryError",
    "Result",
    "ToolContext",
    "ToolError",
    "Workflow",
    "connect",
    "tool",
]
