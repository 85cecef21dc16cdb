"""Every operation of the API, in one table. Each acts through `Ref` and reads through `Persistence`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

from msgspec.structs import astuple, replace
from starlette.requests import Request

from repertory import api
from repertory.codecs.addresses import check_address
from repertory.codecs.commands import Submit
from repertory.codecs.errors import InputError
from repertory.codecs.messages import File, Usage
from repertory.codecs.workflow import Graph, Visit
from repertory.host import Host
from repertory.queries import views
from repertory.ref import Ref
from repertory.server.access import Gate, Grant
from repertory.streams import EVENT_BITS, Stream

_SCAN = 500


class _Sender(Ref[Any]):
    """Its messages carry the trace of a remote caller."""

    def __init__(self, host: Host, address: str, traceparent: str) -> None:
        super().__init__(host, address)
        self._traceparent = traceparent

    def _submit(self, *arguments: Any, **options: Any) -> Submit:
        return replace(super()._submit(*arguments, **options), trace=self._traceparent)


class Caller(NamedTuple):
    """A request that has been granted one operation."""

    host: Host
    gate: Gate
    request: Request
    address: str
    grant: Grant

    @property
    def ref(self) -> Ref[Any]:
        return Ref(self.host, self.address)

    def by(self, claimed: str) -> str:
        return claimed if self.grant.by is None else self.grant.by


class Events(NamedTuple):
    stream: Stream[Any]
    after: int | None = None  # set if they go on across executions


@dataclass(frozen=True)
class Operation:
    method: Literal["GET", "POST"]
    name: str
    summary: str
    arguments: type[api.Arguments]
    start: Callable[[Caller, Any], Awaitable[Any]]
    """Calls reach the host in the order in which they are started."""
    answer: Any
    view: Callable[[Any], Any] = lambda value: value

    @property
    def writes(self) -> bool:
        return self.method == "POST"


def _send(method: Callable[..., Any], caller: Caller, ask: api.Ask, **options: Any) -> Any:
    """`method` is `Ref.ask`, `Ref.tell` or `Ref.stream`."""
    if ask.parts and ask.message is not None:
        raise InputError("give message or parts, not both")
    message = [part if isinstance(part, File) else part.text for part in ask.parts] or ask.message
    context = ask.context if caller.grant.context is None else caller.grant.context
    sender = _Sender(caller.host, caller.address, ask.traceparent)
    return method(sender, message, ask.key, context, if_busy=ask.if_busy, deadline=ask.deadline, **options)


async def _stream(caller: Caller, ask: api.Ask) -> Events:
    return Events(_send(Ref.stream, caller, ask))


async def _events(caller: Caller, since: api.Since) -> Events:
    """The present becomes a position, so that a client that has seen no event yet can still rejoin."""
    after = since.after
    if after is None:
        after = await caller.host._query("head", caller.address) << EVENT_BITS
    return Events(caller.ref.events(after), after)


def _create(caller: Caller, create: api.Create) -> Awaitable[None]:
    return caller.ref.create(create.history, [(each.text, each.metadata or {}) for each in create.knowledge])


async def _fork(caller: Caller, fork: api.Fork) -> None:
    await caller.gate.grant(caller.request, "create", check_address(fork.to), True)
    await caller.ref.fork(fork.to, after=fork.after)


def _following(name: str, summary: str, arguments: Any, start: Callable[[Caller, Any], Any]) -> Operation:
    return Operation("POST", name, summary, arguments, start, api.Result, api.Result.of)


def _telling(name: str, summary: str, arguments: Any, start: Callable[[Caller, Any], Any]) -> Operation:
    return Operation("POST", name, summary, arguments, start, api.Accepted, api.Accepted)


def _changing(name: str, summary: str, arguments: Any, start: Callable[[Caller, Any], Any]) -> Operation:
    return Operation("POST", name, summary, arguments, start, api.Changed, api.Changed)


def _doing(name: str, summary: str, arguments: Any, start: Callable[[Caller, Any], Any]) -> Operation:
    return Operation("POST", name, summary, arguments, start, api.Done, lambda _: api.Done())


def _reading(
    name: str, summary: str, arguments: Any, answer: Any, query: str = "", each: Any = None
) -> Operation:
    """The fields of `arguments` are those of the query, in order."""

    def start(caller: Caller, given: api.Arguments) -> Awaitable[Any]:
        return caller.host._query(query or name, caller.address, *astuple(given))

    return Operation(
        "GET", name, summary, arguments, start, answer, lambda it: list(map(each, it)) if each else it
    )


async def _listed(
    caller: Caller, name: str, listing: api.Listing, page: Callable[[str | None, int], Awaitable[list[Any]]]
) -> list[Any]:
    """A full page of what the caller may see, so that paging never has to name an address that it may not."""
    found: list[list[Any]] = []
    after, size = listing.after, listing.limit
    while not await caller.request.is_disconnected() and (rows := await page(after, size)):
        for after, group in groupby(rows, lambda row: row.address):
            if await caller.gate.ask(caller.request, name, after):
                found.append(list(group))
            if len(found) == listing.limit:
                return [row for group in found for row in group]
        size = _SCAN
    return [row for group in found for row in group]


def _actors(caller: Caller, search: api.Search) -> Awaitable[list[Any]]:
    page = partial(caller.host._query, "addresses", search.prefix, search.status, search.kind)
    return _listed(caller, "actors", search, page)


def _pending(caller: Caller, listing: api.Listing) -> Awaitable[list[Any]]:
    return _listed(caller, "pending", listing, partial(caller.host._query, "pending", listing.prefix))


async def _info(caller: Caller, _: api.Arguments) -> api.Info:
    return api.Info(caller.gate.read_only, await caller.host._query("definitions"))


_OF_AN_ADDRESS = (
    _following(
        "ask",
        "Send a message, and wait until its execution ends or rests",
        api.Ask,
        partial(_send, Ref.ask),
    ),
    _telling(
        "tell",
        "Send a message, and wait until it is durable",
        api.Tell,
        lambda caller, it: _send(Ref.tell, caller, it, after=it.after),
    ),
    Operation("POST", "stream", "Send a message, and follow its execution", api.Ask, _stream, Events),
    _following(
        "signal",
        "Give a workflow an event",
        api.Signal,
        lambda caller, it: caller.ref.signal(it.event, it.payload, key=it.key, wait=it.wait),
    ),
    _following(
        "approve",
        "Let a call run",
        api.Approve,
        lambda caller, it: caller.ref.approve(it.call_id, by=caller.by(it.by), arguments=it.arguments),
    ),
    _following(
        "reject",
        "Refuse a call",
        api.Reject,
        lambda caller, it: caller.ref.reject(it.call_id, it.reason, by=caller.by(it.by)),
    ),
    _following(
        "resolve",
        "Say what became of a call whose outcome is unknown",
        api.Resolve,
        lambda caller, it: caller.ref.resolve(
            it.call_id, it.outcome, it.result, by=caller.by(it.by), round=it.round
        ),
    ),
    _following(
        "retry",
        "Continue the last execution, which failed",
        api.Execution,
        lambda caller, it: caller.ref.retry(it.execution_id),
    ),
    _changing("cancel", "Cancel an execution", api.Cancel, lambda c, it: c.ref.cancel(it.execution_id)),
    _changing("purge", "Erase an address", api.Purge, lambda c, it: c.ref.purge(idle_for=it.idle_for)),
    _changing("release", "Let work that a backup holds go on", api.Arguments, lambda c, _: c.ref.release()),
    _doing("close", "Take no new message, for good", api.Arguments, lambda c, _: c.ref.close()),
    _doing("fork", "Start a new address with this conversation", api.Fork, _fork),
    _doing("create", "Start a new address with history and knowledge", api.Create, _create),
    _telling(
        "add_knowledge",
        "Add to what an agent knows",
        api.AddKnowledge,
        lambda caller, it: caller.ref.add_knowledge(it.text, it.metadata, key=it.key),
    ),
    _telling("clear_knowledge", "Hide the knowledge", api.Arguments, lambda c, _: c.ref.clear_knowledge()),
    _telling("clear_transcript", "Hide the transcript", api.Arguments, lambda c, _: c.ref.clear_transcript()),
    _telling("reset_context", "Hide both", api.Arguments, lambda c, _: c.ref.reset_context()),
    Operation(
        "GET",
        "result",
        "Wait until an execution ends or rests, or read how it ended",
        api.Execution,
        lambda caller, it: caller.ref.result(it.execution_id),
        api.Result,
        api.Result.of,
    ),
    Operation(
        "GET",
        "status",
        "The current execution and the queue",
        api.Arguments,
        lambda caller, _: caller.ref.status(),
        api.Actor,
        api.Actor.of,
    ),
    Operation("GET", "events", "Follow an address across executions", api.Since, _events, Events),
    _reading("transcript", "The conversation", api.Page, list[api.Said], each=api.Said.of),
    _reading("export", "The conversation in Chat Completions form", api.Arguments, list[dict[str, Any]]),
    _reading("journal", "Every fact, as stored", api.Page, list[views.JournalEntry]),
    _reading("model_calls", "The exact requests", api.Page, list[api.Request], each=api.Request.of),
    _reading("detail", "What the store holds of an address", api.Arguments, views.AddressDetail, "address"),
    _reading("executions", "The executions", api.Latest, list[views.ExecutionInfo]),
    _reading("execution", "One execution, without waiting", api.Execution, views.ExecutionInfo),
    _reading("timeline", "The facts of one execution", api.Timeline, list[views.JournalEntry]),
    _reading("children", "What was asked of children", api.Children, list[views.ChildInfo]),
    _reading("manifests", "The model calls, without their bodies", api.Latest, list[views.ModelCallInfo]),
    _reading("model_call", "What one model call sent and left out", api.Position, views.ModelCallDetail),
    _reading("history", "The states that a workflow has entered", api.Page, list[Visit]),
    _reading("graph", "A workflow's states and transitions", api.Arguments, Graph),
    _reading("usage", "Tokens and calls in all", api.Arguments, Usage),
)

_OF_THE_SYSTEM = (
    Operation("GET", "info", "What this server is", api.Arguments, _info, api.Info),
    Operation("GET", "actors", "List addresses", api.Search, _actors, list[views.AddressInfo]),
    Operation(
        "GET", "pending", "List the calls that wait for a person", api.Listing, _pending, list[views.Waiting]
    ),
)

OF_AN_ADDRESS = {operation.name: operation for operation in _OF_AN_ADDRESS}
OF_THE_SYSTEM = {operation.name: operation for operation in _OF_THE_SYSTEM}
