"""`Ref`: how a host talks to one address. Every call returns a `Future` at once."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Generic, Literal, TypedDict, Unpack, get_args

import msgspec
from msgspec.structs import replace

from repertory.actors.agent.history import items_from
from repertory.actors.agent.knowledge import knowledge_item
from repertory.actors.definition import Definition, Output
from repertory.codecs import commands, lifecycle
from repertory.codecs.addresses import CHILD, check_address, check_id
from repertory.codecs.commands import Decide, IfBusy, Outcome, Overview, Submit, Verdict
from repertory.codecs.context import CARRIED, CONVERSATION, KNOWLEDGE, SUMMARY, Edit
from repertory.codecs.errors import InputError
from repertory.codecs.record import Record
from repertory.codecs.values import plain, seconds
from repertory.codecs.workflow import Visit
from repertory.host import Host
from repertory.persistence import JournalEntry, ModelCall, TranscriptMessage
from repertory.result import Result
from repertory.runtime.future import Future
from repertory.streams import Stream

_OUR_IDS = 64  # bytes


class SendOptions(TypedDict, total=False):
    if_busy: IfBusy
    deadline: float | timedelta | None
    """Cancel the execution if it has not ended this long after the message was due."""


class ActorStatus(msgspec.Struct, frozen=True):
    address: str
    status: str
    """That of the current execution, or `idle`."""
    current: Result[Any] | None
    queued: list[str]
    scheduled: dict[str, float]
    """Delayed messages: execution id, and when it is due."""
    closed: bool


def address_of(where: str | Definition[Any], identity: str | None) -> str:
    if isinstance(where, Definition):
        return f"{where.name}/{'' if identity is None else identity}"
    if identity is not None:
        raise InputError(f"write one address, {f'{where}/{identity}'!r:.80}, or give a definition and an id")
    return where


class Ref(Generic[Output]):
    def __init__(self, host: Host, address: str) -> None:
        self._host = host
        self.address = check_address(address)

    def __repr__(self) -> str:
        return f"<Ref {self.address}>"

    # Sending

    def ask(
        self, message: Any, key: str | None = None, context: Any = None, **options: Unpack[SendOptions]
    ) -> Future[Result[Output]]:
        """Settles when the execution ends or comes to rest. The same `key` again joins that execution."""
        return self._follow(self._submit(message, key, context, None, **options))

    def tell(
        self,
        message: Any,
        key: str | None = None,
        context: Any = None,
        *,
        after: float | timedelta | None = None,
        **options: Unpack[SendOptions],
    ) -> Future[str]:
        """Settles with the execution's id when the message is durable."""
        return self._send(self._submit(message, key, context, after, **options))

    def stream(
        self, message: Any, key: str | None = None, context: Any = None, **options: Unpack[SendOptions]
    ) -> Stream[Output]:
        """Like `ask`, with typed events along the way. The last one has `.result`."""
        submit = replace(self._submit(message, key, context, None, **options), stream=True)
        return Stream(self._host, self._own_address(), submit)

    def signal(
        self, event: str, payload: Any = None, *, key: str | None = None, wait: str = ""
    ) -> Future[Result[Output]]:
        """Give a workflow an event. With `wait`, from a `Result`, it is refused once that wait is over."""
        key = None if key is None else check_id(key, "the key")
        wait = wait and check_id(wait, "wait")
        return self._follow(
            commands.Signal(check_id(event, "the event"), plain(payload, "the payload"), key, wait)
        )

    # Answering for calls

    def approve(
        self, call_id: str, *, by: str = "", arguments: Mapping[str, Any] | None = None
    ) -> Future[Result[Output]]:
        """`arguments`, if given, replace the model's."""
        if not isinstance(arguments, Mapping | None):
            raise InputError("edited arguments must be a dict")
        return self._decide(call_id, "approved", by, "", None if arguments is None else dict(arguments))

    def reject(self, call_id: str, reason: str = "", *, by: str = "") -> Future[Result[Output]]:
        return self._decide(call_id, "rejected", by, reason, None)

    def resolve(
        self,
        call_id: str,
        outcome: Literal["succeeded", "failed", "not_performed"],
        result: Any = None,
        *,
        by: str = "",
        round: int | None = None,
    ) -> Future[Result[Output]]:
        """Say what became of a call whose outcome is unknown. `not_performed` runs it.

        Running one call yet again takes its pending `round`, so that a resent answer cannot do it.
        """
        if not (round is None or (type(round) is int and 0 < round < 2**32)):
            raise InputError(f"round is that of the pending call, not {round!r:.80}")
        if outcome not in ("succeeded", "failed", "not_performed"):
            raise InputError(f"the outcome is succeeded, failed or not_performed, not {outcome!r}")
        return self._decide(call_id, outcome, by, "", result, round)

    # Executions

    def result(self, execution_id: str) -> Future[Result[Output]]:
        """Follow an execution, or read how it ended."""
        return self._follow(commands.Watch(check_id(execution_id, "an execution id", _OUR_IDS)))

    def cancel(self, execution_id: str | None = None) -> Future[bool]:
        """Cancel the current execution, or the named one. Settles with whether there was one to cancel."""
        named = "" if execution_id is None else check_id(execution_id, "an execution id", _OUR_IDS)
        return self._send(commands.Cancel(named))

    def retry(self, execution_id: str) -> Future[Result[Output]]:
        """Continue the last execution, which failed, from its last commit."""
        return self._follow(commands.Retry(check_id(execution_id, "an execution id", _OUR_IDS)))

    def status(self) -> Future[ActorStatus]:
        return self._host._send(self.address, commands.Inspect(), False, self._status)

    # What an agent knows. Each settles like `tell`, and takes effect in order with the executions.

    def create(
        self, history: Any = (), knowledge: Iterable[str | tuple[str, Mapping[str, Any]]] = ()
    ) -> Future[None]:
        """Start a new address with a Chat Completions history (objects, JSON or JSON Lines) and knowledge."""
        texts = [knowledge] if isinstance(knowledge, str) else knowledge
        items = [
            knowledge_item(*each) if isinstance(each, tuple) else knowledge_item(each, None) for each in texts
        ]
        return self._send(commands.Create(items_from(history), tuple(items)))

    def add_knowledge(
        self, text: str, metadata: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> Future[str]:
        key = None if key is None else check_id(key, "the key")
        return self._send(Submit(edits=(Edit(KNOWLEDGE, (knowledge_item(text, metadata),)),), key=key))

    def clear_knowledge(self) -> Future[str]:
        return self._clear(KNOWLEDGE)

    def clear_transcript(self) -> Future[str]:
        return self._clear(CONVERSATION, SUMMARY, CARRIED)

    def reset_context(self) -> Future[str]:
        return self._clear(CONVERSATION, SUMMARY, CARRIED, KNOWLEDGE)

    # The address's life

    def close(self) -> Future[None]:
        """Take no new message, for good. What was accepted runs to its end, and all stays readable."""
        return self._send(lifecycle.Close())

    def fork(self, address: str, *, after: str | None = None) -> "Future[Ref[Any]]":
        """Start a new address with this conversation and knowledge: as now, or `after` an execution."""
        target = Ref[Any](self._host, address)
        target._own_address()
        content = self._host._query("content", self.address, after)
        return content.then(lambda create: self._host._send(target.address, create, False, lambda _: target))

    def purge(self, *, idle_for: float | timedelta | None = None) -> Future[bool]:
        """Stop and erase the address and its children. Settles with whether there was anything to erase.

        With `idle_for`, only if it has had nothing to do for that long.
        """
        return self._send(lifecycle.Purge(seconds(idle_for, "idle_for")))

    def release(self) -> Future[bool]:
        """Let work that a backup holds go on. Settles with whether any was held."""
        return self._send(lifecycle.Release())

    # Reading. To page, pass the last item's `position` as `after`.

    def transcript(
        self, after: int | None = None, limit: int | None = None
    ) -> Future[list[TranscriptMessage]]:
        """A page never parts a call from its results, so it may be longer than `limit`."""
        return self._host._query("transcript", self.address, after, limit)

    def journal(self, after: int | None = None, limit: int | None = None) -> Future[list[JournalEntry]]:
        return self._host._query("journal", self.address, after, limit)

    def model_calls(self, after: int | None = None, limit: int | None = None) -> Future[list[ModelCall]]:
        return self._host._query("model_calls", self.address, after, limit)

    def history(self, after: int | None = None, limit: int | None = None) -> Future[list[Visit]]:
        """The states that a workflow instance has entered, each with the changes made in it."""
        return self._host._query("history", self.address, after, limit)

    def export(self) -> Future[list[dict[str, Any]]]:
        """The transcript in Chat Completions form, as `create` takes it."""
        return self._host._query("export", self.address)

    def events(self, after: int | None = None) -> Stream[Output]:
        """Events across executions until a purge or shutdown: from now on, or after a position."""
        if after is not None and (type(after) is not int or after < 0):
            raise InputError(f"after is the position of an event, not {after!r}")
        return Stream(self._host, self.address, after=after)

    def _submit(
        self,
        message: Any,
        key: str | None,
        context: Any,
        after: float | timedelta | None,
        if_busy: IfBusy = "queue",
        deadline: float | timedelta | None = None,
    ) -> Submit:
        submit = self._host._submit(self.address, message)
        if key is None and context is None and after is None and deadline is None and if_busy == "queue":
            return submit
        if if_busy not in get_args(IfBusy):
            raise InputError(f"if_busy is queue, reject or interrupt, not {if_busy!r}")
        if after and if_busy != "queue":
            raise InputError("a delayed message always queues, so it takes no if_busy")
        return replace(
            submit,
            key=None if key is None else check_id(key, "the key"),
            context=plain(context, "the context"),
            if_busy=if_busy,
            after=seconds(after, "after"),
            timeout=seconds(deadline, "deadline"),
        )

    def _decide(
        self, call_id: str, verdict: Verdict, by: str, reason: str, value: Any, round: int | None = None
    ) -> Future[Result[Output]]:
        call_id, by = check_id(call_id, "a call id", _OUR_IDS), by and check_id(by, "by")
        return self._follow(
            Decide(call_id, verdict, by, plain(str(reason), "the reason"), plain(value, "the value"), round)
        )

    def _clear(self, *shelves: str) -> Future[str]:
        return self._send(Submit(edits=tuple(Edit(shelf, clear=True) for shelf in shelves)))

    def _own_address(self) -> str:
        if self.address[0] == CHILD:
            raise InputError(f"{self.address} is a child's address; send to the address that started it")
        return self.address

    def _send(self, command: Record) -> Future[Any]:
        return self._host._send(self._own_address(), command, False, None)

    def _follow(self, command: Record) -> Future[Result[Output]]:
        address = self.address if type(command) is commands.Watch else self._own_address()
        return self._host._send(address, command, True, self._result)

    def _result(self, outcome: Outcome) -> Result[Output]:
        if outcome.failure is not None:
            raise outcome.failure.error(outcome.execution_id)
        return Result(outcome, self._host.definitions)

    def _status(self, overview: Overview) -> ActorStatus:
        current = None if overview.current is None else Result[Any](overview.current, self._host.definitions)
        status = current.status if current else "idle"
        return ActorStatus(
            self.address, status, current, list(overview.queued), overview.scheduled, overview.closed
        )
