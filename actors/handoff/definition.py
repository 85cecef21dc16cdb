"""`Handoff` and `HandoffRunner`: which agents may pass a conversation to which."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from repertory.actors.agent.definition import Agent, submit_to_model
from repertory.actors.definition import Definition, Services
from repertory.codecs.addresses import check_name
from repertory.codecs.commands import Submit
from repertory.codecs.errors import DefinitionError
from repertory.codecs.handoff import HandoffPolicy, Offer
from repertory.codecs.values import plain
from repertory.runtime.behaviour import Behaviour

_MOST_HOPS = 20


@dataclass(frozen=True, eq=False)
class Handoff:
    """An edge. The source's model sees it as the tool `transfer_to_<target>`."""

    source: Agent[Any]
    target: Agent[Any]
    description: str = ""
    """When to take the edge. By default, the target's own description."""
    policy: HandoffPolicy | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, Agent) or not isinstance(self.target, Agent):
            raise DefinitionError("a handoff goes from one Agent to another")
        if self.source.name == self.target.name:
            raise DefinitionError(f"{self.source.name} cannot hand off to itself")
        if not isinstance(self.description, str) or not isinstance(self.policy, HandoffPolicy | None):
            raise DefinitionError("a handoff's description is a text, and its policy a HandoffPolicy")
        if check_name(self.offer.tool, "a tool's") in self.source.tools_by_name:
            raise DefinitionError(f"{self.source.name} already has a tool named {self.offer.tool!r}")

    @cached_property
    def offer(self) -> Offer:
        when = plain(self.description or self.target.description, "a handoff's description")
        description = f"Hand the conversation over to {self.target.name}. Make no other call with it. {when}"
        return Offer(self.target.name, description.strip(), self.policy or HandoffPolicy())


@dataclass(frozen=True, eq=False)
class HandoffRunner(Definition[Any]):
    """A conversation that starts with `main`, and stays with whichever agent was last handed it."""

    name: str
    main: Agent[Any]
    handoffs: Sequence[Handoff] = ()
    _: KW_ONLY
    max_hops: int = _MOST_HOPS
    """In one turn."""
    version: str = ""

    def __post_init__(self) -> None:
        check_name(self.name, "a runner's")
        object.__setattr__(self, "handoffs", tuple(self.handoffs))
        object.__setattr__(self, "version", str(self.version))
        if not isinstance(self.main, Agent) or not all(isinstance(each, Handoff) for each in self.handoffs):
            raise DefinitionError(f"{self.name} takes an Agent as main, and a list of Handoff")
        if type(self.max_hops) is not int or not 1 <= self.max_hops <= _MOST_HOPS:
            raise DefinitionError(f"max_hops of {self.name} must be 1 to {_MOST_HOPS}, not {self.max_hops!r}")
        _ = self.offers  # read now, so that a mistake is reported where it was made

    @cached_property
    def offers(self) -> Mapping[str, Mapping[str, Offer]]:
        """For each of its agents, the edges that leave it, by target."""
        offers: dict[str, dict[str, Offer]] = {agent.name: {} for agent in self.uses()}
        for edge in self.handoffs:
            if edge.target.name in offers[edge.source.name]:
                raise DefinitionError(
                    f"{self.name} has two handoffs from {edge.source.name} to {edge.target.name}"
                )
            offers[edge.source.name][edge.target.name] = edge.offer
        return offers

    def uses(self) -> Iterable[Agent[Any]]:
        return [self.main, *(agent for edge in self.handoffs for agent in (edge.source, edge.target))]

    def behaviour(self, services: Services) -> Behaviour[Any]:
        from repertory.actors.handoff.behaviour import RunnerBehaviour

        return RunnerBehaviour(services, self)

    def submit(self, message: Any) -> Submit:
        return submit_to_model(message)
