"""The facts that every kind of actor records: executions, calls and children."""

from typing import Any

from repertory.codecs.commands import Decide, Outcome, Pending, Standing, Submit
from repertory.codecs.errors import Failure
from repertory.codecs.messages import Usage
from repertory.codecs.record import Record


class Accepted(Record, tag="accepted"):
    execution_id: str
    submit: Submit
    fingerprint: str = ""  # of the content of a keyed message
    due: float | None = None
    deadline: float | None = None


class Queued(Record, tag="queued"):
    """A delayed message came due."""

    execution_id: str


class Started(Record, tag="started"):
    execution_id: str
    version: str = ""


class Retried(Record, tag="retried"):
    """The execution that failed last is the current one again."""

    execution_id: str
    deadline: float | None = None


class Stood(Record, tag="stood"):
    """The current execution came to rest, went on, or has something new pending."""

    outcome: Outcome


class Ended(Record, tag="ended"):
    outcome: Outcome
    fingerprint: str = ""
    trace: str = ""


class CallGated(Record, tag="call_gated"):
    pending: Pending
    schema: str = ""  # a digest of the tool's schema as the approver saw it


class CallAllowed(Record, tag="call_allowed"):
    """A predicate or policy found that the call needs no approval."""

    call_id: str


class Decided(Record, tag="decided"):
    execution_id: str
    decision: Decide
    request: str = ""  # the child that it was passed on to


class CallStarted(Record, tag="call_started"):
    call_id: str
    attempt: int = 1
    due: float | None = None  # its timeout


class CallUnknown(Record, tag="call_unknown"):
    pending: Pending


class CallNotPerformed(Record, tag="call_not_performed"):
    """`reconcile` found that the attempt had no effect."""

    call_id: str


class CallEnded(Record, tag="call_ended"):
    """A raw result: a value, an `error` that the model is told, or a `failure` of the execution."""

    call_id: str
    value: Any = None
    error: str | None = None
    failure: Failure | None = None


class LateResult(Record, tag="late_result"):
    """A result for an attempt that was over. It is kept, and changes nothing."""

    result: CallEnded


class ChildAsked(Record, tag="child_asked"):
    request: str
    address: str
    execution_id: str


class ChildStood(Record, tag="child_stood"):
    request: str
    position: int
    standing: Standing
    usage: Usage = Usage()  # so far


class ChildEnded(Record, tag="child_ended"):
    request: str
    outcome: Outcome
