"""A workflow's facts, the events made from them, and its graph as plain data."""

from typing import Any, Literal

from repertory.codecs.commands import Signal, Submit
from repertory.codecs.errors import Failure
from repertory.codecs.events import Event
from repertory.codecs.record import Record, Value

END = "END"
"""The target of a transition that completes the run."""


class Change(Value):
    """Updates sorted by how they merge, so that applying them needs no definition."""

    replaced: dict[str, Any] = {}
    appended: dict[str, list[Any]] = {}
    merged: dict[str, dict[str, Any]] = {}

    def onto(self, fields: dict[str, Any]) -> dict[str, Any]:
        """New fields. The old ones are untouched, so effects and callers may go on reading them."""
        changed = {**fields, **self.replaced}
        for name, items in self.appended.items():
            changed[name] = [*(changed.get(name) or ()), *items]
        for name, entries in self.merged.items():
            changed[name] = {**(changed.get(name) or {}), **entries}
        return changed


NO_CHANGE = Change()


class Opened(Record, tag="workflow_opened"):
    """The run's fields are its input and these defaults, which are computed only once."""

    defaults: dict[str, Any] = {}


class Charted(Record, tag="workflow_charted"):
    """From here on the instance follows the `Graph` in this blob."""

    graph: str


class Migrated(Record, tag="workflow_migrated"):
    version: str
    state: str
    target: str
    fields: dict[str, Any]

    def renamed(self, action: str, state: str, target: str) -> str:
        """An action is named `STATE`, `STATE exit` or `STATE -> TARGET ...`, and follows its states."""
        rest = action.removeprefix(state).replace(f" -> {target}", f" -> {self.target}", 1)
        return self.state + rest


class Entered(Record, tag="workflow_entered"):
    state: str
    visit: str = ""  # names this stay in the state: its wait, and the call of its entry action
    acts: bool = False
    source: str = ""
    trigger: str = ""


class Leaving(Record, tag="workflow_leaving"):
    """A transition was chosen that uses a signal or has actions to run. Others go straight to `Entered`."""

    target: str
    trigger: str = ""
    calls: dict[str, str] = {}  # call id: the name of the action, in the order in which they run
    signal: int | None = None  # its place among the kept ones


class Acted(Record, tag="workflow_acted"):
    """The result of the first action owed is merged."""

    change: Change = NO_CHANGE


class BackedOff(Record, tag="workflow_backed_off"):
    """The first action owed failed, and runs again at `due`."""

    due: float
    cause: str


class Stumbled(Record, tag="workflow_stumbled"):
    """The state's work failed for good. A transition on failure may take it from here."""

    failure: Failure


class Waited(Record, tag="workflow_waited"):
    """The state takes events from now on, and its timers count from `since`."""

    since: float


class Signalled(Record, tag="workflow_signalled"):
    execution_id: str
    signal: Signal
    request: str = ""  # the child that it was passed on to


class SignalReturned(Record, tag="workflow_signal_returned"):
    """The child refused it, so its key counts as unused."""

    wait: str


class Request(Value):
    name: str
    submit: Submit
    member: str = ""
    tag: Any = None
    depth: int = 0  # how many replies led up to it


class Asked(Record, tag="workflow_asked"):
    """What a state's `ask` returned or, with `reply`, what its `on_reply` made of that child's answer."""

    requests: tuple[Request, ...] = ()
    change: Change = NO_CHANGE
    single: bool = False
    reply: int | None = None


class Joined(Record, tag="workflow_joined"):
    change: Change = NO_CHANGE


class StateEntered(Event, tag="state_entered"):
    """`trigger` is empty for an automatic transition, or `on EVENT`, `after` or `failure`."""

    state: str
    source: str
    trigger: str
    position: int | None = None


class FieldsUpdated(Event, tag="fields_updated"):
    """`change.onto(fields)` gives the fields after it."""

    change: Change
    position: int | None = None


class Visit(Value):
    """One stay in a state. A run's first has no `source`."""

    position: int
    at: float
    state: str
    source: str
    trigger: str
    changes: list[Change]
    """All that were made until the next state was entered."""


class Node(Value):
    name: str
    kind: Literal["action", "wait", "ask"]
    uses: tuple[str, ...] = ()


class Edge(Value):
    source: str
    target: str
    label: str = ""


class Graph(Value):
    """The first node is the initial state. `END` is a target, but no node."""

    name: str
    version: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]

    def mermaid(self, current: str | None = None) -> str:
        # Names stay in labels, since Mermaid reads some words (`state`, `note`) and `-` as syntax.
        ids = {END: "[*]"} | {node.name: f"s{index}" for index, node in enumerate(self.nodes)}
        lines = ["stateDiagram-v2"]
        for node in self.nodes:
            note = {"action": "", "wait": " (waits)", "ask": f" (asks {', '.join(node.uses) or 'others'})"}
            lines.append(f'state "{_escaped(node.name + note[node.kind])}" as {ids[node.name]}')
        lines.append("[*] --> s0")
        for edge in self.edges:
            label = f": {_escaped(edge.label)}" if edge.label else ""
            lines.append(f"{ids[edge.source]} --> {ids[edge.target]}{label}")
        if current in ids and current != END:
            lines += ["classDef current fill:#fde68a,color:#000", f"class {ids[current]} current"]
        return "\n    ".join(lines)


def _escaped(text: str) -> str:
    """Mermaid takes `#59;` for a character that it would otherwise read as syntax."""
    return "".join(each if each.isalnum() or each in " _-.,()" else f"#{ord(each)};" for each in text)
