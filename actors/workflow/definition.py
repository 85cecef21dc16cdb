"""`Workflow`: a state machine over typed fields. It is built up, and fixed once a system takes it."""

from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import msgspec

from repertory.actors.definition import Definition, Output, Services
from repertory.actors.workflow.fields import Fields, names_in
from repertory.actors.workflow.functions import (
    Action,
    ActionCall,
    ActionOptions,
    Inline,
    check_count,
    guarded,
)
from repertory.actors.workflow.graph import AFTER, AUTOMATIC, FAILURE, ON, Asking, State, Transition, connect
from repertory.codecs.addresses import check_id, check_name
from repertory.codecs.commands import Submit
from repertory.codecs.errors import DefinitionError, InputError, OutputError
from repertory.codecs.shapes import Shape
from repertory.codecs.values import digest, seconds
from repertory.codecs.workflow import END, Graph
from repertory.runtime.behaviour import Behaviour

Code = Callable[..., Any]
Migrate = Callable[[str, str, dict[str, Any]], tuple[str, dict[str, Any]]]


class WorkflowOptions(TypedDict, total=False):
    max_steps: int
    """How many states a run may enter between two rests. The default is 100."""
    idempotent: bool
    """The default for its actions."""
    append: Collection[str]
    """List fields to which an update adds items."""
    merge: Collection[str]
    """Dict fields into which an update is merged."""
    filtered: Collection[str]
    """Fields whose texts in a caller's message pass the system's input filters before they are stored."""
    early: Collection[str]
    """Events that are kept when they come before a state can use them."""
    input: Callable[[Any], Any]
    """From a caller's message to the initial fields."""
    version: str
    migrate: Migrate
    """From the version, state and fields of a run under another version, to today's state and fields."""
    description: str


class Workflow(Definition[Output]):
    @overload
    def __init__(self, name: str, state: type[Output], **options: Unpack[WorkflowOptions]) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        state: type,
        *,
        output: Code,
        output_type: type[Output] | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        state: type,
        *,
        output: Code | None = None,
        output_type: Any = None,
        **options: Unpack[WorkflowOptions],
    ) -> None:
        """A run's output is its last state, or what `output` makes of that."""
        if unknown := options.keys() - WorkflowOptions.__annotations__.keys():
            raise DefinitionError(f"a workflow has no option {min(unknown)!r}")
        if output is None and output_type is not None:
            raise DefinitionError(f"output_type of {name} describes what output= returns; give both")
        self.name = check_name(name, "a workflow's")
        self.version, self.description = str(options.get("version", "")), options.get("description", "")
        self.max_steps = check_count(options.get("max_steps", 100), f"max_steps of {name}")
        self.fields = Fields(state, options.get("append", ()), options.get("merge", ()))
        self.filtered = self.fields.known(options.get("filtered", ()))
        self.early, self.migrate = names_in(options.get("early", ())), options.get("migrate")
        self.conclude = _inline(output, f"output of {name}")
        self.output_shape = Shape(Any if output_type is None else output_type, f"the output of {name}")
        self.states: dict[str, State] = {}
        self.actions: dict[str, tuple[ActionCall, Transition | None]] = {}
        self._input, self._idempotent = options.get("input"), options.get("idempotent", False)
        self._transitions: list[Transition] = []
        self._fixed = False

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    # Building

    def state(
        self,
        name: str,
        action: Code | None = None,
        *,
        exit: Code | Action | None = None,
        **options: Unpack[ActionOptions],
    ) -> Self:
        """Run `action(state)`, then take the first transition whose guard passes."""
        self._add(name, action, exit, options)
        return self

    def wait_state(
        self,
        name: str,
        action: Code | None = None,
        *,
        exit: Code | Action | None = None,
        **options: Unpack[ActionOptions],
    ) -> Self:
        """Run `action(state, wait)`, then rest until an event or a timer. `wait` is for `signal(wait=)`."""
        self._add(name, action, exit, options, waits=True)
        return self

    def ask_state(
        self,
        name: str,
        ask: Code,
        *,
        uses: Iterable[Definition[Any]] = (),
        join: Code | None = None,
        on_reply: Code | None = None,
        until: Code | None = None,
        max_concurrency: int = 64,
        on_error: Literal["raise", "keep"] = "raise",
        timeout: float | timedelta | None = None,
        exit: Code | Action | None = None,
    ) -> Self:
        """Ask the children that `ask(state)` names, and go on when they have answered or `until(state)`.

        `ask` and `on_reply(state, reply)` return an `Ask`, a dict of updates, or a list of those.
        `join(state, replies)` returns updates. All four are quick and have no effects.
        """
        if on_error not in ("raise", "keep"):
            raise DefinitionError(f"on_error is 'raise' or 'keep', not {on_error!r:.80}")
        used = (uses,) if isinstance(uses, Definition) else tuple(uses)
        if not all(isinstance(each, Definition) for each in used):
            raise DefinitionError(f"uses of {name} lists the agents and workflows that it asks")
        asking = Asking(
            Inline(ask, f"ask of {name}"),
            used,
            _inline(on_reply, f"on_reply of {name}", extra=True),
            _inline(join, f"join of {name}", extra=True),
            _inline(until, f"until of {name}"),
            check_count(max_concurrency, f"max_concurrency of {name}"),
            on_error == "keep",
            seconds(timeout, "timeout"),
        )
        self._add(name, None, exit, {}).asking = asking
        return self

    def transition(
        self,
        source: str,
        target: str,
        *,
        on: str | None = None,
        guard: Code | None = None,
        after: float | timedelta | Code | None = None,
        on_failure: bool = False,
        action: Code | None = None,
        **options: Unpack[ActionOptions],
    ) -> Self:
        """`guard` and `action` take the state, then the event's payload or the failure's error."""
        self._check_open()
        if (on is not None) + (after is not None) + bool(on_failure) > 1:
            raise DefinitionError(f"{source} -> {target} may have only one of on=, after= and on_failure=")
        trigger = FAILURE if on_failure else AUTOMATIC if after is None else AFTER
        if on is not None:
            trigger = ON + check_id(on, "an event's name")
        name, extra = f"{source} -> {target} {trigger}".strip(), trigger not in (AUTOMATIC, AFTER)
        twins = sum((t.source, t.target, t.trigger) == (source, target, trigger) for t in self._transitions)
        way = Transition(
            source,
            target,
            trigger,
            _inline(guard, f"the guard of {name}", extra),
            self._action(f"{name} ({twins + 1})" if twins else name, action, options, extra),
            Inline(after, f"after of {name}") if callable(after) else seconds(after, "after"),
        )
        self._transitions.append(way)
        if way.action is not None:
            self.actions[way.action.name] = way.action, way
        return self

    def _add(
        self,
        name: str,
        entry: Code | None,
        exit: Code | Action | None,
        options: ActionOptions,
        waits: bool = False,
    ) -> State:
        self._check_open()
        if check_name(name, "a state's") in self.states or name == END:
            raise DefinitionError(f"workflow {self.name} already has a state {name!r}")
        actions = self._action(name, entry, options, waits), self._action(f"{name} exit", exit, {}, False)
        self.actions.update({each.name: (each, None) for each in actions if each})
        self.states[name] = State(name, *actions, waits)
        return self.states[name]

    def _action(
        self, name: str, code: Code | Action | None, options: ActionOptions, extra: bool
    ) -> ActionCall | None:
        if code is None:
            if options:
                raise DefinitionError(f"{name} has no action for {min(options)}= to apply to")
            return None
        if isinstance(code, Definition):
            raise DefinitionError(f"to ask {code.name}, make {name} an ask_state")
        action = (
            Action(code.function, **code.options | options)
            if isinstance(code, Action)
            else Action(code, **options)
        )
        return ActionCall(name, action, self.fields, extra, self._idempotent)

    def _check_open(self) -> None:
        if self._fixed:
            raise DefinitionError(f"workflow {self.name} is in use by a system, and can no longer change")

    # Reading

    def graph(self) -> Graph:
        """Plain nodes and edges, or a `DefinitionError` if the workflow could not run."""
        if not self._fixed:
            connect(self.name, self.states, self._transitions)
        if stray := self.early - {event for state in self.states.values() for event in state.events}:
            raise DefinitionError(f"early= of {self.name} names {min(stray)!r}, which no transition takes")
        nodes = tuple(state.node() for state in self.states.values())
        return Graph(self.name, self.version, nodes, tuple(way.edge() for way in self._transitions))

    def mermaid(self, current: str | None = None) -> str:
        return self.graph().mermaid(current)

    @cached_property
    def chart(self) -> tuple[str, bytes]:
        """The graph as a blob: its name and content."""
        content = msgspec.json.encode(self.graph())
        return digest(content), content

    # What a system needs

    def uses(self) -> Iterable[Definition[Any]]:
        self.graph()
        self._fixed = True
        return [each for state in self.states.values() if state.asking for each in state.asking.uses]

    def behaviour(self, services: Services) -> Behaviour[Any]:
        from repertory.actors.workflow.behaviour import WorkflowBehaviour

        return WorkflowBehaviour(services, self)

    def submit(self, message: Any) -> Submit:
        if self._input is not None:
            message = guarded(f"input of {self.name}", partial(self._input, message))
        return Submit(self.fields.initial(message))

    def output(self, data: Any) -> Output:
        try:
            output: Output = (self.fields if self.conclude is None else self.output_shape).load(data)
        except InputError as error:
            raise OutputError(f"the stored output does not fit today's {self.name}: {error}") from None
        return output


def _inline(function: Code | None, what: str, extra: bool = False) -> Inline | None:
    return None if function is None else Inline(function, what, extra)
