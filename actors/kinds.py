"""The kinds of actor. A stored actor names its kind, so it can be read with no definition."""

from collections.abc import Callable
from typing import Any

from repertory.actors.agent.behaviour import AgentBehaviour
from repertory.actors.definition import Services
from repertory.actors.executions import Executions
from repertory.actors.handoff.behaviour import RunnerBehaviour
from repertory.actors.workflow.behaviour import WorkflowBehaviour
from repertory.codecs.addresses import name_of
from repertory.runtime.behaviour import Behaviour

_ALL: list[type[Executions[Any, Any]]] = [
    AgentBehaviour,
    WorkflowBehaviour,
    RunnerBehaviour,
]
KINDS = {behaviour.kind: behaviour for behaviour in _ALL}


def behaviours(services: Services) -> Callable[[str, str | None], Behaviour[Any]]:
    """How the shell finds the behaviour for an address, given its stored kind if it has one."""
    defined = {name: definition.behaviour(services) for name, definition in services.definitions.items()}

    def behaviour_of(address: str, kind: str | None) -> Behaviour[Any]:
        behaviour = defined.get(name_of(address))
        if behaviour is not None and kind in (None, behaviour.kind):
            return behaviour
        return Executions(services) if kind is None else KINDS[kind](services)

    return behaviour_of
