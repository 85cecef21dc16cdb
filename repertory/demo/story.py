"""Runs the host, kills it, runs it again, and shows the evidence."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from repertory.codecs import agent, facts
from repertory.demo.host import ADDRESS, MESSAGE, payments
from repertory.persistence import JournalEntry, Persistence


class _Derailed(Exception):
    """The run left the story, as one with a real model can."""


def main(model: str | None = None) -> int:
    """Returns the exit status: 0 if the refund was paid exactly once."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("A support agent is killed in the middle of a refund.", style="bold")
    console.print(f"Model: {model or 'a scripted stand-in; pass --model to use a real one'}", style="dim")
    with tempfile.TemporaryDirectory(prefix="repertory-demo-") as name:
        folder = Path(name)
        (folder / "ledger").touch()
        try:
            killed_at = _first_life(console, folder, model)
            _second_life(console, folder, model)
        except _Derailed as why:
            console.print(f"\nThe demo stopped: {why}", style="bold red")
            return 1
        return _evidence(console, folder, killed_at)


def _first_life(console: Console, folder: Path, model: str | None) -> int:
    """Returns the length of the journal at the kill."""
    with _host(folder, model) as host:
        _heading(console, f"1. Process {host.pid} hosts {ADDRESS} on LMDB")
        _line(console, "alice", MESSAGE)
        pending = _expect(host, "suspended")
        _line(
            console,
            "agent",
            f"{pending['tool']}({json.dumps(pending['arguments'])}) waits for approval",
            "yellow",
        )
        print("manager", file=host.stdin, flush=True)
        _line(console, "manager", "approves")
        _expect(host, "paid")
        _line(console, "refund", "has paid, and has not returned yet")
    _line(console, "SIGKILL", f"process {host.pid} dies inside the tool", "bold red")
    with Persistence(folder / "store") as stored:
        return stored.head(ADDRESS)


def _second_life(console: Console, folder: Path, model: str | None) -> None:
    with _host(folder, model) as host:
        _heading(console, f"2. Process {host.pid} opens the same store")
        found = _expect(host, "reconciled")["found"]
        _line(console, "runtime", "finds a call with no result, and asks what became of it")
        _line(console, "reconcile", f"finds {'the' if found else 'no'} payment under the call's key")
        _line(console, "agent", _printable(_expect(host, "completed")["output"]), "green")
        host.wait()


def _evidence(console: Console, folder: Path, killed_at: int) -> int:
    with Persistence(folder / "store") as stored:
        journal = stored.journal(ADDRESS)
    _heading(console, "3. The journal")
    table = Table.grid(padding=(0, 2))
    for entry in journal:
        if entry.position == killed_at:
            table.add_row("", "SIGKILL", style="bold red")
        style = "bold" if isinstance(entry.fact, facts.CallStarted | facts.CallEnded) else "dim"
        table.add_row(f"{entry.position:2}", entry.type, Text(_detail(entry)), style=style)
    console.print(Padding.indent(table, 3))
    _heading(console, "4. The payment provider's own ledger")
    paid = payments(folder)
    for payment in paid:
        console.print(f"   refund of order {_printable(payment['order'])}, key {payment['key']}")
    started = [entry.fact.call_id for entry in journal if isinstance(entry.fact, facts.CallStarted)]
    once = len(paid) == 1 and started == [paid[0]["key"]]
    verdict = "The refund happened once." if once else "The refund did NOT happen exactly once."
    counts = f"Calls started: {len(started)}. Payments made: {len(paid)}."
    console.print(f"\n{counts} {verdict}", style="bold green" if once else "bold red")
    return 0 if once else 1


@contextmanager
def _host(folder: Path, model: str | None) -> Iterator["subprocess.Popen[str]"]:
    """The host's process, which is killed with SIGKILL on the way out."""
    code = "from repertory.demo.host import main; main()"
    command = [sys.executable, "-P", "-c", code, str(folder), model or ""]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as host:
        try:
            yield host
        finally:
            host.kill()


def _expect(host: "subprocess.Popen[str]", event: str) -> dict[str, Any]:
    assert host.stdout is not None
    line = host.stdout.readline()
    report: dict[str, Any] = json.loads(line) if line else {"event": "failed", "error": "its host exited"}
    if report["event"] == event:
        return report
    if report["event"] == "completed":
        raise _Derailed(f"the model did not call the tool, and said {report['output']!r}")
    raise _Derailed(_printable(report.get("error", line)))


def _detail(entry: JournalEntry) -> str:
    match entry.fact:
        case facts.Accepted(submit=submit):
            detail = submit.input
        case agent.Replied(message=message):
            detail = ", ".join(f"{each.name}({each.arguments})" for each in message.calls) or message.text
        case facts.Stood(outcome=outcome) | facts.Ended(outcome=outcome):
            detail = outcome.standing.status
        case facts.Decided(decision=decision):
            detail = decision.verdict + (decision.by and f" by {decision.by}")
        case facts.CallStarted(call_id=call_id, attempt=attempt):
            detail = f"attempt {attempt}, key {call_id}"
        case facts.CallEnded(value=value, error=error):
            detail = error or value
        case _:
            detail = ""
    return _printable(str(detail))


def _heading(console: Console, text: str) -> None:
    console.print(f"\n{text}", style="bold cyan")


def _line(console: Console, who: str, text: str, style: str = "") -> None:
    console.print(Text.assemble((f"   {who:<11}", "bold"), text, style=style))


def _printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
