"""The states and transitions of a workflow, and the checks that make it fit to run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from repertory.actors.definition import Definition
from repertory.actors.workflow.functions import ActionCall, Function, Inline
from repertory.codecs.envelope import builtins_of
from repertory.codecs.errors import DefinitionError
from repertory.codecs.shapes import Shape
from repertory.codecs.workflow import END, Edge, Node

AUTOMATIC, AFTER, FAILURE = "", "after", "failure"
ON = "on "  # and the event's name


@dataclass
class Transition:
    source: str
    target: str
    trigger: str
    guard: Inline | None
    action: ActionCall | None
    after: float | Inline | None
    payload: Shape | None = None

    def __post_init__(self) -> None:
        takers: list[Function | None] = [self.guard, self.action.main if self.action else None]
        hints = [each.extra_hint() for each in takers if each and self.trigger.startswith(ON)]
        if typed := [hint for hint in hints if hint is not Any]:
            if typed[0] != typed[-1]:
                raise DefinitionError(f"the guard and the action {self.trigger} take different payloads")
            self.payload = Shape(typed[0], f"the payload {self.trigger}")

    def load(self, payload: Any) -> Any:
        return builtins_of(payload) if self.payload is None else self.payload.load(payload)

    def edge(self) -> Edge:
        label = self.trigger.removeprefix(ON)
        if self.trigger == FAILURE:
            label = "on failure"
        elif self.after is not None:
            label += " a delay" if isinstance(self.after, Inline) else f" {_span(self.after)}"
        if self.guard is not None:
            name = getattr(self.guard.function, "__name__", "")
            label += f" (if {name.strip('_')})" if name.isidentifier() else " (guarded)"
        return Edge(self.source, self.target, label.strip())


@dataclass
class Asking:
    ask: Inline
    uses: tuple[Definition[Any], ...]
    on_reply: Inline | None
    join: Inline | None
    until: Inline | None
    max_concurrency: int
    keeps_errors: bool
    timeout: float | None


@dataclass
class State:
    name: str
    entry: ActionCall | None
    exit: ActionCall | None
    waits: bool = False
    asking: Asking | None = None
    ways: dict[str, list[Transition]] = field(default_factory=dict)  # by trigger, in the order defined

    @property
    def events(self) -> list[str]:
        return [trigger.removeprefix(ON) for trigger in self.ways if trigger.startswith(ON)]

    def node(self) -> Node:
        if self.asking is not None:
            return Node(self.name, "ask", tuple(each.name for each in self.asking.uses))
        return Node(self.name, "wait" if self.waits else "action")


def connect(name: str, states: dict[str, State], transitions: Iterable[Transition]) -> None:
    """Give each state its ways out, or say why the graph cannot run."""
    if not states:
        raise DefinitionError(f"workflow {name} has no state")
    for state in states.values():
        state.ways = {}
    for way in transitions:
        for end in (way.source,) if way.target == END else (way.source, way.target):
            if end not in states:
                raise DefinitionError(f"workflow {name} has no state {end!r}; it has: {', '.join(states)}")
        earlier = states[way.source].ways.setdefault(way.trigger, [])
        if earlier and earlier[-1].guard is None and way.trigger != AFTER:
            raise DefinitionError(
                f"in {name}, {way.source} -> {way.target} is never taken: the one before it has no guard"
            )
        earlier.append(way)
    for state in states.values():
        if fault := _fault(state):
            raise DefinitionError(f"state {state.name!r} of {name} {fault}")


def _fault(state: State) -> str:
    automatic, listens = state.ways.get(AUTOMATIC), bool(state.events or AFTER in state.ways)
    if state.waits and not listens:
        return "has no way out; give it a transition with on= or after="
    if state.waits and automatic and automatic[-1].guard is None:
        return "would never wait, since an automatic transition from it has no guard"
    if listens and not state.waits and state.asking is None:
        return "has a transition with on= or after=, so it must be a wait_state"
    if not state.waits and not automatic:
        return "has no way out; give it a transition to another state or to END"
    return ""


def _span(seconds: float) -> str:
    if seconds < 60 or seconds >= timedelta.max.total_seconds():
        return f"{seconds:g} s"
    return str(timedelta(seconds=seconds)).removesuffix(", 0:00:00")
