"""Commands that read a store, with no definitions."""

import shlex
import sys
from typing import Any

import click

from repertory.cli import options, reports
from repertory.cli.terminal import note, safe, say, say_call, say_json, table, when
from repertory.persistence import Persistence
from repertory.queries.addresses import STATUSES

_limit = click.option(
    "--limit", type=click.IntRange(1), default=50, show_default=True, help="The size of a page."
)
_after = click.option("--after", metavar="ADDRESS", help="Start after this address.")


@click.command()
@click.argument("prefix", default="")
@options.store
@click.option("--status", type=click.Choice(STATUSES))
@click.option("--kind", help="Such as agent or workflow.")
@_after
@_limit
@options.as_json
def ls(
    prefix: str,
    store: str,
    status: str | None,
    kind: str | None,
    after: str | None,
    limit: int,
    as_json: bool,
) -> None:
    """List addresses. PREFIX is like support/ or support/al, or ~ for children."""
    with Persistence(store) as stored:
        found = stored.addresses(prefix, status, kind, after, limit + 1)
    page = found[:limit]
    if as_json:
        say_json(page)
    elif not page:
        note("No address matches.")
    else:
        rows = [(e.address, e.kind, e.status, when(e.updated), reports.remark(e)) for e in page]
        table(("address", "kind", "status", "active", "note"), rows)
    if len(found) > limit:
        _say_more(page[-1].address)


@click.command()
@click.argument("prefix", default="")
@options.store
@_after
@_limit
@options.as_json
def pending(prefix: str, store: str, after: str | None, limit: int, as_json: bool) -> None:
    """List the calls that wait for a person."""
    with Persistence(store) as stored:
        found = stored.pending(prefix, after, limit)
        more = bool(found and stored.pending(prefix, found[-1].address, 1))
    if as_json:
        say_json(found)
    elif not found:
        note("Nothing is pending.")
    else:
        for index, each in enumerate(found):
            if not index or found[index - 1].address != each.address:
                say(each.address, end="  ", bold=True)
                say(when(each.since), dim=True)
            say_call(each.call)
        note("Answer with: repertory approve|reject|resolve APP ADDRESS CALL")
    if more:
        _say_more(found[-1].address)


@click.command()
@click.argument("address")
@click.argument("execution", required=False)
@options.store
@click.option("--limit", type=click.IntRange(1), default=10, show_default=True, help="Rows in each table.")
@options.as_json
def show(address: str, execution: str | None, store: str, limit: int, as_json: bool) -> None:
    """Show how an address stands, or the timeline of one execution."""
    found: dict[str, Any]
    with Persistence(store) as stored:
        if execution is None:
            detail = stored.address(address)
            found = {
                "address": detail,
                "executions": stored.executions(address, None, limit, True)[::-1],
                "model_calls": stored.manifests(address, None, limit, True)[::-1],
                "children": stored.children(address, detail.current.execution_id) if detail.current else [],
                "usage": stored.usage(address),
            }
        else:
            found = {
                "execution": stored.execution(address, execution),
                "timeline": stored.timeline(address, execution),
                "children": stored.children(address, execution),
            }
    if as_json:
        say_json(found)
    else:
        (reports.address if execution is None else reports.execution)(**found)


@click.command()
@click.argument("address")
@click.argument("position", type=int, required=False)
@options.store
@click.option("--full", is_flag=True, help="Print whole texts.")
@click.option("--raw", is_flag=True, help="Print the exact body that was sent, redacted parameters too.")
@options.as_json
def request(address: str, position: int | None, store: str, full: bool, raw: bool, as_json: bool) -> None:
    """Show what a model call was sent, and what was left out.

    POSITION is from `show`. The default is the last call.
    """
    with Persistence(store) as stored:
        if raw:
            call = stored.request(address, position)
            click.echo(
                safe(call.request.decode()) if sys.stdout.isatty() else call.request, nl=sys.stdout.isatty()
            )
            exact = call.exact
        else:
            detail = stored.model_call(address, position)
            say_json(detail) if as_json else reports.model_call(detail, full)
            exact = detail.exact
    if not exact:
        note("This release renders the call's input to other bytes than were sent.")


@click.command()
@click.argument("address")
@options.store
def export(address: str, store: str) -> None:
    """Print a conversation as Chat Completions JSON."""
    with Persistence(store) as stored:
        stored.address(address)
        say_json(stored.export(address))


def _say_more(last: str) -> None:
    note(f"There are more. Go on with --after {shlex.quote(last)}")


COMMANDS = [ls, pending, show, request, export]
