"""What crosses HTTP. The server, the client and the OpenAPI document all use these types."""

import re
from functools import cache
from typing import Annotated, Any, Literal, Self, Union

import msgspec

from repertory.codecs.commands import IfBusy, Outcome, Overview, Pending, Standing, Status
from repertory.codecs.context import Manifest
from repertory.codecs.envelope import any_record
from repertory.codecs.errors import Failure, InputError, RepertoryError
from repertory.codecs.messages import File, Message, Setup, Text, Usage
from repertory.codecs.record import Value
from repertory.events import Event, Finished
from repertory.queries.views import JournalEntry, ModelCall, TranscriptMessage
from repertory.ref import ActorStatus
from repertory.result import Result as LocalResult

TOKEN_VARIABLE = "REPERTORY_TOKEN"
HOST, PORT = "127.0.0.1", 8765
MAX_BATCH = 256
KEEP_ALIVE_SECONDS = 15.0

PageSize = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Traceparent = Annotated[str, msgspec.Meta(pattern="^[0-9a-f-]*$", max_length=55)]


def check_token(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
        raise InputError("a token is one or more printable ASCII characters, with no space")
    return token


# Arguments. A caller can say no more than these hold, so it can reach no internal field.


class Arguments(Value, forbid_unknown_fields=True):
    """No arguments."""


class Ask(Arguments):
    """Give `message`, or `parts` when there are files. `deadline` is in seconds.

    `traceparent` is the sender's W3C trace context.
    """

    message: Any = None
    parts: tuple[Text | File, ...] = ()
    key: str | None = None
    context: Any = None
    if_busy: IfBusy = "queue"
    deadline: float | None = None
    traceparent: Traceparent = ""


class Tell(Ask):
    """Like `Ask`. `after` delays the message by that many seconds."""

    after: float | None = None


class Signal(Arguments):
    event: str
    payload: Any = None
    key: str | None = None
    wait: str = ""


class Approve(Arguments):
    """`arguments`, if given, replace the model's."""

    call_id: str
    arguments: dict[str, Any] | None = None
    by: str = ""


class Reject(Arguments):
    call_id: str
    reason: str = ""
    by: str = ""


class Resolve(Arguments):
    """To run a call yet again, give its pending `round`."""

    call_id: str
    outcome: Literal["succeeded", "failed", "not_performed"]
    result: Any = None
    by: str = ""
    round: int | None = None


class Execution(Arguments):
    execution_id: str


class Cancel(Arguments):
    """With no `execution_id`, the current execution."""

    execution_id: str | None = None


class Knowledge(Arguments):
    text: str
    metadata: dict[str, Any] | None = None


class AddKnowledge(Knowledge):
    key: str | None = None


class Create(Arguments):
    """`history` is a list of Chat Completions messages."""

    history: Any = ()
    knowledge: tuple[Knowledge, ...] = ()


class Fork(Arguments):
    """`to` is the new address. `after` names an execution; without it, the fork is of the present."""

    to: str
    after: str | None = None


class Purge(Arguments):
    """With `idle_for`, only if the address has had nothing to do for that many seconds."""

    idle_for: float | None = None


class Page(Arguments):
    """To page, pass the last item's `position` as `after`."""

    after: int | None = None
    limit: int | None = None


class Since(Arguments):
    """`after` is an event's position, or 0 for all events. Without it, they start now."""

    after: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] | None = None


class Latest(Arguments):
    """Pages like `Page`, from either end."""

    after: int | None = None
    limit: PageSize = 100
    newest_first: bool = False


class Timeline(Arguments):
    execution_id: str
    after: int | None = None
    limit: int | None = None


class Children(Arguments):
    execution_id: str | None = None
    after: int | None = None
    limit: PageSize = 100


class Position(Arguments):
    """A model call's position in the journal. Without it, the last call."""

    position: int | None = None


class Listing(Arguments):
    """`prefix` is like `support/` or `support/al`. To page, pass the last item's `address` as `after`."""

    prefix: str = ""
    after: str | None = None
    limit: PageSize = 100


class Search(Listing):
    """Pages like `Listing`. Children are listed under the prefix `~`."""

    status: str | None = None
    kind: str | None = None


# Answers


class Problem(msgspec.Struct, frozen=True):
    """A typed error. `code` is stable."""

    code: str
    message: str
    details: dict[str, Any] = {}
    execution_id: str | None = None

    @classmethod
    def of(cls, error: RepertoryError) -> Self:
        failure = error.failure()
        return cls(failure.code, failure.message, failure.details, error.execution_id)

    def failure(self) -> Failure:
        return Failure(self.code, self.message, self.details)

    def error(self) -> RepertoryError:
        return self.failure().error(self.execution_id)


class Refusal(msgspec.Struct, frozen=True):
    """The body of every response that is not a 200."""

    error: Problem


class Info(msgspec.Struct, frozen=True):
    """`definitions` gives the kind of each name that has an address in the store."""

    read_only: bool
    definitions: dict[str, str]


class Done(msgspec.Struct, frozen=True):
    """It is durable."""


class Accepted(msgspec.Struct, frozen=True):
    execution_id: str


class Changed(msgspec.Struct, frozen=True):
    """False if there was nothing to cancel, purge or release."""

    changed: bool


class Result(msgspec.Struct, frozen=True):
    """How an execution ended, or why it rests."""

    status: Status
    output: Any
    pending: tuple[Pending, ...]
    reason: str
    wait: str
    state: str
    fields: Any
    usage: Usage
    address: str
    execution_id: str
    agent: str
    context: Any
    error: Problem | None

    @classmethod
    def of(cls, result: LocalResult[Any]) -> Self:
        outcome, error = result.outcome, result.error
        standing = outcome.standing
        return cls(
            standing.status,
            outcome.output,
            standing.pending,
            standing.reason,
            standing.wait,
            outcome.state,
            outcome.fields,
            outcome.usage,
            outcome.address,
            outcome.execution_id,
            result.agent,
            outcome.context,
            Problem.of(error) if error else None,
        )

    def outcome(self) -> Outcome:
        standing = Standing(self.status, self.reason, self.pending, self.wait)
        rest = self.output, self.usage, self.context, self.agent, self.error.failure() if self.error else None
        return Outcome(self.address, self.execution_id, standing, *rest, state=self.state, fields=self.fields)


class Actor(msgspec.Struct, frozen=True):
    """`status` is that of the current execution, or `idle`."""

    address: str
    status: str
    current: Result | None
    queued: list[str]
    scheduled: dict[str, float]
    closed: bool

    @classmethod
    def of(cls, actor: ActorStatus) -> Self:
        current = Result.of(actor.current) if actor.current else None
        return cls(actor.address, actor.status, current, actor.queued, actor.scheduled, actor.closed)

    def overview(self) -> Overview:
        current = self.current.outcome() if self.current else None
        return Overview(self.address, current, tuple(self.queued), self.scheduled, self.closed)


class Said(msgspec.Struct, frozen=True):
    """One message of a transcript."""

    position: int
    role: str
    text: str
    message: Message

    @classmethod
    def of(cls, said: TranscriptMessage) -> Self:
        return cls(said.position, said.role, said.text, said.message)

    def local(self) -> TranscriptMessage:
        return TranscriptMessage(self.position, self.message)


class Request(msgspec.Struct, frozen=True):
    """One model call. `request` is its JSON body as text; `exact` says that it has the recorded digest."""

    position: int
    at: float
    manifest: Manifest
    setup: Setup
    request: str
    exact: bool

    @classmethod
    def of(cls, call: ModelCall) -> Self:
        return cls(call.position, call.at, call.manifest, call.setup, call.request.decode(), call.exact)

    def local(self) -> ModelCall:
        return ModelCall(self.position, self.at, self.manifest, self.setup, self.request.encode(), self.exact)


def typed_journal(entries: list[JournalEntry]) -> list[JournalEntry]:
    facts = msgspec.convert([entry.fact for entry in entries], list[any_record()])  # type: ignore[misc]
    return [JournalEntry(entry.position, entry.at, fact) for entry, fact in zip(entries, facts, strict=True)]


class FinishedEvent(msgspec.Struct, frozen=True, tag_field="type", tag="finished"):
    """An execution has ended or come to rest."""

    address: str
    execution_id: str
    result: Result
    position: int | None = None


@cache
def any_event() -> Any:
    return Union[(FinishedEvent, *(kind for kind in Event.__subclasses__() if kind is not Finished))]


# Batches


class Call(Arguments):
    """One operation on an address, with what its own request would hold."""

    operation: str
    address: str
    arguments: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"{}"))


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of a batch's response. `call` counts from 0."""

    call: int
    value: msgspec.Raw
    error: Problem | None = None
