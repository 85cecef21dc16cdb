"""What a host defines, and what a system gives every behaviour."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from repertory.actors.filters import Filters
from repertory.actors.models import Model
from repertory.codecs.commands import Pending, Submit
from repertory.codecs.errors import DefinitionError, NotFoundError
from repertory.codecs.values import plain
from repertory.runtime.behaviour import Behaviour

if TYPE_CHECKING:
    from repertory.actors.calls import ToolContext

Output = TypeVar("Output", covariant=True)
ApprovalPolicy = Callable[["ToolContext", Pending], Literal["allow", "ask", "reject"] | None]


class Definition(Generic[Output]):
    """An agent, a workflow or any other thing whose instances have addresses."""

    name: str
    version: str = ""

    def uses(self) -> Iterable["Definition[Any]"]:
        """The definitions that it brings along."""
        return ()

    def behaviour(self, services: "Services") -> Behaviour[Any]:
        raise NotImplementedError

    def submit(self, message: Any) -> Submit:
        """A caller's message in its stored form, or an `InputError`."""
        return Submit(plain(message, "the message"))

    def output(self, data: Any) -> Output:
        """A stored output as callers see it."""
        output: Output = data
        return output


@dataclass(frozen=True)
class Services:
    definitions: Mapping[str, Definition[Any]] = field(default_factory=dict)
    deps: Any = None
    notifies: bool = False
    filters: Filters = field(default_factory=Filters)
    before_llm_input: Sequence[Callable[..., Any]] = ()
    approval: ApprovalPolicy | None = None
    models: Callable[[str], Sequence[Model] | None] = lambda name: None

    def definition(self, name: str) -> Definition[Any]:
        if name not in self.definitions:
            known = ", ".join(sorted(self.definitions)) or "none"
            raise NotFoundError(f"no definition is named {name!r}; this system has: {known}")
        return self.definitions[name]


def gather(definitions: Iterable[Definition[Any]]) -> dict[str, Definition[Any]]:
    """The definitions, and all that they use, by name."""
    found: dict[str, Definition[Any]] = {}
    waiting = list(definitions)
    while waiting:
        definition = waiting.pop(0)
        if not isinstance(definition, Definition):
            raise DefinitionError(f"{definition!r:.80} is not an agent, a workflow or another definition")
        if definition.name not in found:
            found[definition.name] = definition
            waiting += definition.uses()
        elif found[definition.name] is not definition:
            raise DefinitionError(f"two different definitions are named {definition.name!r}")
    return found
