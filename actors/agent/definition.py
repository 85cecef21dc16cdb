"""`Agent`: an immutable description of a model, its instructions and its tools."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from repertory.actors.agent.budget import estimate_tokens
from repertory.actors.agent.output import OutputType
from repertory.actors.agent.policy import ContextPolicy
from repertory.actors.agent.tools import FunctionTool, Tool, ToolOptions, by_name
from repertory.actors.agent.toolsets import ToolSet
from repertory.actors.definition import Definition, Services
from repertory.actors.filters import Filters
from repertory.actors.models import Model, model_from
from repertory.codecs.addresses import check_name
from repertory.codecs.commands import Submit
from repertory.codecs.errors import DefinitionError, InputError, LimitError
from repertory.codecs.messages import File, Text
from repertory.codecs.values import MAX_BYTES, plain, seconds
from repertory.runtime.behaviour import Behaviour

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Output = TypeVar("Output", default=str)
else:
    from repertory.actors.definition import Output

Models = str | Model | Sequence[str | Model]
FILE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


@dataclass(frozen=True, eq=False)
class Agent(Definition[Output]):
    name: str
    model: Models
    """A model, or a list in which each is the fallback of the one before."""
    _: KW_ONLY
    instructions: str | Callable[..., Any] = ""
    """Text, or a function from a `ToolContext` to text."""
    tools: Sequence[Tool | ToolSet | Callable[..., Any]] = ()
    output_type: type[Output] | None = None
    description: str = ""
    """Shown to a model that can delegate or hand off to this agent."""
    version: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the provider's request, such as `temperature`, over those of the model."""
    context_window: int | None = None
    max_output_tokens: int | None = None
    context_policy: ContextPolicy | None = None
    estimate: Callable[[str], int] = estimate_tokens
    before_llm_input: Sequence[Callable[..., Any]] = ()
    filters: Filters = field(default_factory=Filters)
    max_model_calls: int = 10
    max_tool_calls: int | None = None
    max_total_tokens: int | None = None
    retry_for: float | timedelta = 3600.0
    """How long an outage of the model may last before the execution fails."""

    def __post_init__(self) -> None:
        check_name(self.name, "an agent's")
        seconds(self.retry_for, "retry_for")
        for limit in ("context_window", "max_output_tokens", "max_model_calls", "max_total_tokens"):
            value = getattr(self, limit)
            if value is not None and (type(value) is not int or value < 1):
                raise DefinitionError(f"{limit} of {self.name} must be a positive integer, not {value!r}")
        if not isinstance(self.instructions, str) and not callable(self.instructions):
            raise DefinitionError(f"the instructions of {self.name} must be text or a function")
        if not hasattr(self.tools, "__iter__"):
            raise DefinitionError(f"the tools of {self.name} must be a list, not {self.tools!r:.80}")
        object.__setattr__(self, "version", str(self.version))
        object.__setattr__(self, "settings", plain(dict(self.settings), f"the settings of {self.name}"))
        object.__setattr__(self, "tools", tuple(map(_as_tool, self.tools)))
        # Read now, so that a mistake is reported where it was made.
        _ = self.models, self.tools_by_name, self.typed_output

    @cached_property
    def models(self) -> Sequence[Model]:
        return models_from(self.model)

    @cached_property
    def tools_by_name(self) -> Mapping[str, Tool]:
        """Aliases included; the tools of a set are not."""
        return by_name([each for each in self.tools if isinstance(each, Tool)], self.name)

    @cached_property
    def typed_output(self) -> OutputType | None:
        return None if self.output_type in (None, str) else OutputType(self.output_type, self.name)

    def as_tool(self, *, share_knowledge: bool = False, **options: Unpack[ToolOptions]) -> Tool:
        """A tool with which a model delegates a request to a fresh child of this agent."""
        return AgentTool(self, share_knowledge, **options)

    def uses(self) -> Iterable[Definition[Any]]:
        return [each.agent for each in self.tools if isinstance(each, AgentTool)]

    def behaviour(self, services: Services) -> Behaviour[Any]:
        from repertory.actors.agent.behaviour import AgentBehaviour

        return AgentBehaviour(services, self)

    def submit(self, message: Any) -> Submit:
        return submit_to_model(message)

    def output(self, data: Any) -> Output:
        output: Output = data if self.typed_output is None else self.typed_output.load(data)
        return output


class AgentTool(FunctionTool):
    """It runs no function: the agent asks a child, and holds no thread while it waits."""

    def __init__(self, agent: Agent[Any], share_knowledge: bool, **options: Unpack[ToolOptions]) -> None:
        if stray := options.keys() & {"idempotent", "reconcile", "max_concurrency", "timeout"}:
            raise DefinitionError(f"as_tool takes no {min(stray)!r}: a child is durable by itself")
        self.agent, self.share_knowledge = agent, share_knowledge
        options.setdefault("name", agent.name)
        options.setdefault("description", agent.description or f"Ask the {agent.name} agent.")
        super().__init__(_request, **options)


def _request(input: str) -> None:
    """Delegate.

    Args:
        input: The whole request. The agent sees nothing else of this conversation.
    """


def models_from(models: Models) -> Sequence[Model]:
    listed = models if isinstance(models, list | tuple) else [models]
    if not listed:
        raise DefinitionError("a list of models must hold at least one")
    return tuple(map(model_from, listed))  # type: ignore[arg-type]


def submit_to_model(message: Any) -> Submit:
    """Text, a file, or a list of both."""
    if isinstance(message, str):
        return Submit(plain(message, "the message"))
    parts = [message] if isinstance(message, File) else message
    if not (isinstance(parts, list | tuple) and parts and all(isinstance(p, str | File) for p in parts)):
        raise InputError(f"an agent takes text, a File or a list of those, not {message!r:.80}")
    checked = tuple(
        _file(part) if isinstance(part, File) else Text(plain(part, "the message")) for part in parts
    )
    if sum(len(p.data if isinstance(p, File) else p.text.encode()) for p in checked) > MAX_BYTES:
        raise LimitError(f"the message and its files are larger than {MAX_BYTES:,} bytes")
    return Submit(parts=checked)


def _file(file: File) -> File:
    if file.media_type not in FILE_TYPES:
        raise InputError(f"a model cannot be sent {file.media_type!r}; use one of {', '.join(FILE_TYPES)}")
    if not isinstance(file.data, bytes | bytearray | memoryview) or not file.data:
        raise InputError("a File's data must be its bytes")
    return File(bytes(file.data), file.media_type, plain(str(file.name), "a file's name"))


def _as_tool(candidate: Any) -> Tool | ToolSet:
    if isinstance(candidate, Definition):
        raise DefinitionError(f"to delegate to {candidate.name}, list {candidate.name}.as_tool()")
    return candidate if isinstance(candidate, Tool | ToolSet) else FunctionTool(candidate)
