"""How an address, an execution and a model call are laid out for a person."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from repertory.actors.agent.state import input_message
from repertory.cli.terminal import brief, counted, heading, say, say_call, table, text_of, when
from repertory.codecs import agent, facts
from repertory.codecs.commands import Outcome
from repertory.codecs.context import Manifest, Span
from repertory.codecs.messages import Usage
from repertory.queries import views
from repertory.queries.model_calls import text_of as message_text


def remark(info: views.AddressInfo) -> str:
    if info.held:
        return "held by a backup"
    if info.failed:
        return "its last execution failed"
    timer = info.due and f"timer {when(info.due)}"
    return "; ".join(
        each for each in (brief(info.reason, 100), info.pending and "needs a person", timer) if each
    )


def address(
    address: views.AddressDetail,
    executions: Sequence[views.ExecutionInfo],
    model_calls: Sequence[views.ModelCallInfo],
    children: Sequence[views.ChildInfo],
    usage: Usage,
) -> None:
    info, current = address.info, address.current
    say(info.address, bold=True)
    _fields(
        kind=info.kind,
        status=info.status + (", closed" if address.closed and info.status != "closed" else ""),
        reason=info.reason,
        active=when(info.updated),
        timer=info.due and when(info.due),
        root=address.root,
        queued=len(address.queued),
        scheduled=len(address.scheduled),
        outbox=", ".join(f"{count} for {to}" for to, count in address.outbox.items()),
        agent=current and current.agent,
        state=current and current.state,
        fields=current and current.fields and brief(current.fields, 400),
        usage=_usage(usage),
    )
    if current is not None:
        _pending(current)
    if executions:
        heading("Executions")
        rows = [
            (e.outcome.execution_id, e.outcome.standing.status, when(e.accepted), _exchange(e))
            for e in executions
        ]
        table(("id", "status", "accepted", "input and result"), rows)
    _children(children)
    if model_calls:
        heading("Model calls")
        table(
            ("position", "model", "when", "tokens", "sent", "left out", "result"), map(_call_row, model_calls)
        )


def execution(
    execution: views.ExecutionInfo,
    timeline: Sequence[views.JournalEntry],
    children: Sequence[views.ChildInfo],
) -> None:
    outcome = execution.outcome
    say(f"{outcome.execution_id} at {outcome.address}", bold=True)
    _fields(
        status=outcome.standing.status,
        accepted=when(execution.accepted),
        key=execution.key,
        parent=execution.parent,
        input=execution.input,
        result=_result(outcome),
        usage=_usage(outcome.usage),
    )
    _pending(outcome)
    heading("Timeline")
    rows = [
        (str(e.position), f"{e.at - execution.accepted:.3f}s", e.type, brief(_gist(e.fact), 200))
        for e in timeline
    ]
    table(("position", "after", "fact", "detail"), rows)
    _children(children)


def model_call(call: views.ModelCallDetail, full: bool) -> None:
    info, setup, change = call.info, call.setup, call.change
    say(f"Model call {info.position}" + (", a summary" if info.summarises else ""), bold=True)
    budget = "" if info.budget is None else f" of a budget of {info.budget:,}"
    count = f"; the provider counted {info.usage.input_tokens:,}" if info.usage else ""
    _fields(
        model=f"{info.model} ({setup.wire})",
        when=when(info.at),
        tokens=f"about {info.tokens:,}{budget}{count}",
        tools=", ".join(tool.name for tool in setup.tools),
        settings=setup.settings,
    )
    heading("Sent (+ marks what the call before did not send)")
    given = f"system: {setup.instructions}" if setup.instructions else ""
    _items([views.ContextItem("instructions, tools", -1, "", call.setup_tokens, given), *call.sent], full)
    if call.omitted:
        shown = call.omitted if full else call.omitted[-10:]
        heading(
            f"Left out: {counted(info.omitted, 'item')}"
            + (len(shown) < info.omitted) * f", the newest {len(shown)}"
        )
        _items(shown, full)
    if change is not None:
        heading(f"Since call {change.previous}")
        _fields(
            added=_spans(change.added),
            dropped=_spans(change.dropped),
            changed=", ".join(change.setup),
            tokens=f"{change.tokens:+,}",
        )
    heading("Reply")
    say(info.failure.message if info.failure else call.reply or "(none)")


def _fields(**fields: Any) -> None:
    for name, value in fields.items():
        if value:
            say(f"  {name:10}", end="", dim=True)
            say(text_of(value).replace("\n", "\n" + " " * 12))


def _pending(outcome: Outcome) -> None:
    if outcome.standing.pending:
        heading("Pending")
        for call in outcome.standing.pending:
            say_call(call)


def _children(children: Sequence[views.ChildInfo]) -> None:
    if children:
        heading("Children")
        rows = [
            (e.address, e.outcome.standing.status, brief(_result(e.outcome)))
            if e.outcome
            else (e.address, "asked", "")
            for e in children
        ]
        table(("address", "status", "result"), rows)


def _items(items: Sequence[views.ContextItem], full: bool) -> None:
    rows = [
        (
            "+" if item.new else "",
            item.shelf if item.position < 0 else f"{item.shelf} {item.position}",
            item.tokens,
            item.text if full else brief(item.text, 100),
        )
        for item in items
    ]
    table(("", "item", "tokens", "text"), rows)


def _call_row(call: views.ModelCallInfo) -> tuple[Any, ...]:
    result = "no reply" if call.seconds is None else f"replied in {call.seconds:.2f}s"
    result = brief(call.failure.message) if call.failure else result
    return str(call.position), call.model, when(call.at), call.tokens, call.sent, call.omitted, result


def _exchange(execution: views.ExecutionInfo) -> str:
    given = "(an edit)" if execution.input is None else brief(execution.input, 40)
    result = brief(_result(execution.outcome), 80)
    return f"{given} → {result}" if result else given


def _result(outcome: Outcome) -> Any:
    if outcome.failure is not None:
        return outcome.failure.message
    return outcome.standing.reason if outcome.output is None else outcome.output


def _usage(usage: Usage) -> str:
    calls = f"{counted(usage.model_calls, 'model call')}, {counted(usage.tool_calls, 'tool call')}"
    return f"{calls}, {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"


def _spans(spans: Sequence[Span]) -> str:
    return ", ".join(f"{s.shelf} {s.start}" + (s.stop - s.start > 1) * f"-{s.stop - 1}" for s in spans)


_GISTS: Mapping[type, Callable[[Any], Any]] = {
    facts.Accepted: lambda fact: (
        message_text(input_message(fact.submit)) if not fact.submit.only_edits else ""
    ),
    facts.Started: lambda fact: fact.version and f"version {fact.version}",
    facts.Stood: lambda fact: f"{fact.outcome.standing.status} {fact.outcome.standing.reason}",
    facts.Ended: lambda fact: fact.outcome.standing.status,
    facts.CallGated: lambda fact: f"{fact.pending.tool} {fact.pending.call_id}",
    facts.CallUnknown: lambda fact: fact.pending.reason,
    facts.CallStarted: lambda fact: fact.call_id + (fact.attempt > 1) * f", attempt {fact.attempt}",
    facts.CallEnded: lambda fact: fact.failure.message if fact.failure else fact.error or fact.value,
    facts.Decided: lambda fact: (
        f"{fact.decision.verdict} by {fact.decision.by or '?'} {fact.decision.reason}"
    ),
    facts.ChildAsked: lambda fact: fact.address,
    facts.ChildStood: lambda fact: f"{fact.standing.status} {fact.standing.reason}",
    facts.ChildEnded: lambda fact: _result(fact.outcome),
    Manifest: lambda fact: f"about {fact.tokens:,} tokens",
    agent.Replied: lambda fact: message_text(fact.message),
    agent.ResultsEntered: lambda fact: counted(len(fact.messages), "result"),
    agent.ModelFailed: lambda fact: fact.failure.message,
}


def _gist(fact: Any) -> Any:
    if type(fact) in _GISTS:
        return _GISTS[type(fact)](fact)
    fields = msgspec.to_builtins(fact)
    return ", ".join(f"{name}={text_of(value)}" for name, value in fields.items() if name != "type")
