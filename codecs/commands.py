"""What hosts and actors send to an address, and the answers. All of it can cross a wire."""

from typing import Any, Literal

from repertory.codecs.context import Edit, Item
from repertory.codecs.errors import Failure
from repertory.codecs.handoff import Seat, Transfer
from repertory.codecs.messages import File, Text, Usage
from repertory.codecs.record import Record, Value

Status = Literal[
    "running",
    "queued",
    "suspended",
    "resolution_required",
    "waiting",
    "retrying",
    "blocked",
    "completed",
    "failed",
    "cancelled",
]
Verdict = Literal["approved", "rejected", "succeeded", "failed", "not_performed"]
IfBusy = Literal["queue", "reject", "interrupt"]


class Pending(Value):
    """A call that waits for a person: to be approved, or to have its unknown outcome resolved."""

    call_id: str
    tool: str
    arguments: Any
    needs: Literal["approval", "resolution"]
    address: str  # where the call is; it is answered at the address that the host used
    reason: str = ""
    round: int = 1  # how many times this call has waited for a person
    expires: float | None = None


class Standing(Value):
    """How an unfinished execution stands."""

    status: Status = "running"
    reason: str = ""
    pending: tuple[Pending, ...] = ()
    wait: str = ""  # names a workflow's current wait, for `signal(wait=)`


class Outcome(Record, tag="outcome"):
    """An execution's end, or its rest."""

    address: str
    execution_id: str
    standing: Standing
    output: Any = None
    usage: Usage = Usage()
    context: Any = None
    agent: str = ""  # who answered, where that is not the address's own definition
    failure: Failure | None = None
    transfer: Transfer | None = None  # to a handoff runner, in place of an output
    state: str = ""  # where an unfinished workflow is
    fields: Any = None  # and what it holds; not in the journal's `Stood`, which would repeat them

    @property
    def ended(self) -> bool:
        return self.standing.status in ("completed", "failed", "cancelled")


class Overview(Record, tag="overview"):
    """The answer to `Inspect`."""

    address: str
    current: Outcome | None = None
    queued: tuple[str, ...] = ()
    scheduled: dict[str, float] = {}
    closed: bool = False


class Parent(Value):
    address: str
    execution_id: str
    request: str
    keeps: bool = False  # it will ask this child again


class Submit(Record, tag="submit"):
    """A new input: the only message that a bound refuses."""

    input: Any = None
    parts: tuple[Text | File, ...] = ()  # in place of `input`, when there are files
    edits: tuple[Edit, ...] = ()
    key: str | None = None
    context: Any = None
    if_busy: IfBusy = "queue"
    after: float | None = None  # seconds until it joins the queue
    timeout: float | None = None  # seconds from then until its deadline
    deadline: float | None = None  # a parent's
    stream: bool = False
    trace: str = ""  # a W3C traceparent
    screened: tuple[str, ...] = ()  # the definitions whose input filters have run; "" is the system
    execution_id: str = ""  # reserved by a parent
    parent: Parent | None = None
    chain: tuple[str, ...] = ()  # its ancestors, from the host's address down
    seat: Seat | None = None  # from a handoff runner
    resumes: str = ""  # an agent's last execution: if that failed, this one goes on from where it stopped

    @property
    def only_edits(self) -> bool:
        return bool(self.edits) and self.input is None and not self.parts


class Create(Record, tag="create"):
    """Give an address that has never been used its history and knowledge."""

    history: tuple[Item, ...] = ()
    knowledge: tuple[Item, ...] = ()


class Decide(Record, tag="decide"):
    call_id: str
    verdict: Verdict
    by: str = ""
    reason: str = ""
    value: Any = None  # edited arguments, or the result of a resolved call
    round: int | None = None  # if given, no other round is answered


class Signal(Record, tag="signal"):
    event: str
    payload: Any = None
    key: str | None = None
    wait: str = ""


class Cancel(Record, tag="cancel"):
    execution_id: str = ""


class Retry(Record, tag="retry"):
    execution_id: str


class Watch(Record, tag="watch"):
    execution_id: str


class Inspect(Record, tag="inspect"):
    pass


class Report(Record, tag="report"):
    """From a child to its parent. `position` orders one child's reports."""

    request: str
    position: int
    outcome: Outcome


class Notice(Record, tag="notice"):
    """From an actor to the host's `on_result`."""

    key: str
    outcome: Outcome


Mail = Submit | Decide | Signal | Cancel | Report | Notice
"""What an outbox can hold. A receiver drops a repeat of any of these by the ids inside it."""


class Sent(Record, tag="sent"):
    to: str
    mail: Mail


class Delivered(Record, tag="delivered"):
    """The oldest mail for `to` was taken, or was refused for good."""

    to: str
    refusal: Failure | None = None
