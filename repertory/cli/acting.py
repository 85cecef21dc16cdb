"""Commands that act on one address."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import click

from repertory import api
from repertory.cli import options
from repertory.cli.terminal import AT_REST, exit_code, note, say, say_call, say_json, text_of
from repertory.codecs.errors import InputError, RepertoryError
from repertory.ref import Ref
from repertory.result import Result
from repertory.runtime.future import Future


def _following(command: options.Command) -> options.Command:
    """Adds what `_follow` takes."""
    return options.address(options.timeout(options.as_json(command)))


@click.command()
@_following
@click.argument("message")
@click.option("--data", is_flag=True, help="MESSAGE is JSON, such as a workflow's initial fields.")
@click.option("--key", help="The same key again joins the first execution.")
@click.option("--context", type=options.json, help="JSON for tools and hooks.")
@click.option("--no-wait", is_flag=True, help="Print the execution's id once the message is durable.")
@click.option("--after", type=options.duration, help="Delay the message. It implies --no-wait.")
def send(
    message: str, data: bool, key: str | None, context: Any, no_wait: bool, after: float | None, **common: Any
) -> None:
    """Send a message and print the result. A MESSAGE of - is read from stdin."""
    try:
        text = sys.stdin.read() if message == "-" else message
        value = options.json(text) if data else text
    except ValueError as error:
        raise InputError(f"the message cannot be read: {error}") from None
    if not no_wait and after is None:
        return _follow(lambda ref: ref.ask(value, key, context), **common)
    with ref_at(common["app"], common["token"], common["address"]) as ref:
        execution_id = ref.tell(value, key, context, after=after).get(common["timeout"])
    say_json({"execution_id": execution_id}) if common["as_json"] else say(execution_id)


@click.command()
@_following
@click.argument("call")
@click.option("--arguments", type=options.json, help="A JSON object to use in place of the model's.")
@options.by
def approve(call: str, arguments: Any, by: str, **common: Any) -> None:
    """Let a call run."""
    _follow(lambda ref: ref.approve(call, by=by, arguments=arguments), **common)


@click.command()
@_following
@click.argument("call")
@click.option("--reason", default="", help="What the model is told.")
@options.by
def reject(call: str, reason: str, by: str, **common: Any) -> None:
    """Refuse a call."""
    _follow(lambda ref: ref.reject(call, reason, by=by), **common)


@click.command()
@_following
@click.argument("call")
@click.argument("outcome", type=click.Choice(["succeeded", "failed", "not_performed"]))
@click.option("--result", type=options.json, help="What the call returned, or why it failed.")
@click.option("--round", "round_", type=int, help="The pending round, to run one call yet again.")
@options.by
def resolve(call: str, outcome: Any, result: Any, round_: int | None, by: str, **common: Any) -> None:
    """Say what became of a call whose outcome is unknown.

    not_performed runs it.
    """
    _follow(lambda ref: ref.resolve(call, outcome, result, by=by, round=round_), **common)


@click.command()
@_following
@click.argument("event")
@click.option("--payload", type=options.json)
@click.option("--key", help="The same key again is not delivered twice.")
def signal(event: str, payload: Any, key: str | None, **common: Any) -> None:
    """Give a workflow an event."""
    _follow(lambda ref: ref.signal(event, payload, key=key), **common)


@click.command()
@_following
@click.argument("execution")
def retry(execution: str, **common: Any) -> None:
    """Continue the last execution, which failed."""
    _follow(lambda ref: ref.retry(execution), **common)


@click.command()
@options.address
@click.argument("execution", required=False)
@options.as_json
def cancel(app: str, token: str | None, address: str, execution: str | None, as_json: bool) -> None:
    """Cancel the current execution, or the named one."""
    with ref_at(app, token, address) as ref:
        done = ref.cancel(execution).get()
    report(as_json, "Cancelled." if done else "There was nothing to cancel.", cancelled=done)


@click.command("import")
@options.address
@click.argument("file", type=click.File("rb"))
@options.as_json
def import_(app: str, token: str | None, address: str, file: BinaryIO, as_json: bool) -> None:
    """Start a new address with a history.

    FILE holds Chat Completions messages, as JSON or JSON Lines.
    """
    history = file.read()
    with ref_at(app, token, address) as ref:
        ref.create(history=history).get()
    report(as_json, f"Created {address}.", created=address)


@click.command()
@options.address
@click.argument("new_address")
@click.option("--after", metavar="EXECUTION", help="Take the conversation as it was when this one ended.")
@options.as_json
def fork(
    app: str, token: str | None, address: str, new_address: str, after: str | None, as_json: bool
) -> None:
    """Start a new address with a copy of a conversation."""
    with ref_at(app, token, address) as ref:
        ref.fork(new_address, after=after).get()
    report(as_json, f"Created {new_address}.", created=new_address)


@click.command()
@options.address
@options.yes
@options.as_json
def close(app: str, token: str | None, address: str, yes: bool, as_json: bool) -> None:
    """Make an address refuse new messages, for good."""
    if not yes:
        click.confirm(f"Close {address!r}? It cannot be reopened", abort=True, err=True)
    with ref_at(app, token, address) as ref:
        ref.close().get()
    report(as_json, f"Closed {address}.", closed=address)


@contextmanager
def ref_at(app: str, token: str | None, address: str) -> Iterator[Ref[Any]]:
    with options.opened(app, token) as host:
        yield host.ref(address)


def report(as_json: bool, sentence: str, **fields: Any) -> None:
    say_json(fields) if as_json else say(sentence)


def say_rest(result: Result[Any]) -> None:
    note(f"{result.execution_id} is {result.status}" + (f": {result.reason}" if result.reason else ""))


def _follow(
    act: Callable[[Ref[Any]], Future[Result[Any]]],
    app: str,
    token: str | None,
    address: str,
    timeout: float | None,
    as_json: bool,
) -> None:
    try:
        with ref_at(app, token, address) as ref:
            result = act(ref).get(timeout)
    except RepertoryError as error:
        if as_json:
            say_json(api.Refusal(api.Problem.of(error)))
            raise SystemExit(exit_code(error)) from None
        if error.execution_id:
            note(f"In execution {error.execution_id}:")
        raise
    if as_json:
        say_json(api.Result.of(result))
    elif result.status == "completed":
        say(text_of(result.outcome.output))
    else:
        say_rest(result)
        for call in result.pending:
            say_call(call, err=True)
    if result.status != "completed":
        raise SystemExit(AT_REST)


COMMANDS = [send, approve, reject, resolve, signal, cancel, retry, import_, fork, close]
