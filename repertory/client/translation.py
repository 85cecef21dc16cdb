"""A `Ref`'s commands as operations of the API, and their answers as a `Ref` expects them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from repertory import api
from repertory.codecs import commands, lifecycle
from repertory.codecs.commands import Submit
from repertory.codecs.workflow import Visit
from repertory.queries.views import JournalEntry

Operation = tuple[str, api.Arguments]

NOTHING = api.Arguments()


def _message(submit: Submit, follow: bool) -> Operation:
    fields = submit.input, submit.parts, submit.key, submit.context, submit.if_busy, submit.timeout
    if follow:
        return "ask", api.Ask(*fields, submit.trace)
    return "tell", api.Tell(*fields, submit.trace, submit.after)


def _decision(decide: commands.Decide, follow: bool) -> Operation:
    if decide.verdict == "approved":
        return "approve", api.Approve(decide.call_id, decide.value, decide.by)
    if decide.verdict == "rejected":
        return "reject", api.Reject(decide.call_id, decide.reason, decide.by)
    return "resolve", api.Resolve(decide.call_id, decide.verdict, decide.value, decide.by, decide.round)


OPERATIONS: dict[type, Callable[[Any, bool], Operation]] = {
    Submit: _message,
    commands.Decide: _decision,
    commands.Signal: lambda it, _: ("signal", api.Signal(it.event, it.payload, it.key, it.wait)),
    commands.Watch: lambda it, _: ("result", api.Execution(it.execution_id)),
    commands.Retry: lambda it, _: ("retry", api.Execution(it.execution_id)),
    commands.Cancel: lambda it, _: ("cancel", api.Cancel(it.execution_id or None)),
    commands.Inspect: lambda it, _: ("status", NOTHING),
    lifecycle.Close: lambda it, _: ("close", NOTHING),
    lifecycle.Release: lambda it, _: ("release", NOTHING),
    lifecycle.Purge: lambda it, _: ("purge", api.Purge(it.idle_for)),
}

_ANSWERS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    **dict.fromkeys(
        ("ask", "signal", "approve", "reject", "resolve", "result", "retry"), (api.Result, api.Result.outcome)
    ),
    **dict.fromkeys(
        ("tell", "add_knowledge", "clear_knowledge", "clear_transcript", "reset_context"),
        (api.Accepted, lambda accepted: accepted.execution_id),
    ),
    **dict.fromkeys(("cancel", "purge", "release"), (api.Changed, lambda answer: answer.changed)),
    "status": (api.Actor, api.Actor.overview),
    "transcript": (list[api.Said], lambda page: [said.local() for said in page]),
    "model_calls": (list[api.Request], lambda page: [request.local() for request in page]),
    "journal": (list[JournalEntry], api.typed_journal),
    "history": (list[Visit], list),
    "export": (list[dict[str, Any]], list),
}


def answer_to(operation: str) -> tuple[Any, Callable[[Any], Any]]:
    """The type of its answer, and what turns that into the value of a local call."""
    return _ANSWERS.get(operation, (api.Done, lambda done: None))


@cache
def decoder(answer_type: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(answer_type)
