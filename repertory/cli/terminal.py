"""All that the commands print. Stored text is never markup, and its control codes are shown, not sent."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from repertory.codecs.commands import Pending
from repertory.codecs.errors import RepertoryError

FAILED, BAD_INPUT, AT_REST, NOT_FOUND, UNAVAILABLE = 1, 2, 3, 4, 5
_EXIT_CODES = {
    **dict.fromkeys(["input", "limit", "definition"], BAD_INPUT),
    "not_found": NOT_FOUND,
    **dict.fromkeys(["store_owned", "unreachable", "overloaded", "closed", "wait_timeout"], UNAVAILABLE),
}

# Controls but tab and newline; what reorders or splits lines; and what cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {
    "completed": "green",
    "running": "cyan",
    **dict.fromkeys(["suspended", "waiting", "retrying", "queued"], "yellow"),
    **dict.fromkeys(["failed", "blocked", "resolution_required"], "red"),
}
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def exit_code(error: RepertoryError) -> int:
    return _EXIT_CODES.get(error.code, FAILED)


def safe(text: str) -> str:
    """The escapes are JSON's, so JSON keeps its meaning."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def say(text: str = "", end: str = "\n", err: bool = False, **style: Any) -> None:
    click.echo((click.style(safe(text), **style) if style else safe(text)) + end, nl=False, err=err)


def note(text: str) -> None:
    say(text, err=True, dim=True)


def complain(text: str) -> None:
    say(f"error: {text}", err=True, fg="red")


def heading(text: str) -> None:
    say(f"\n{text}", bold=True)


def say_json(value: Any) -> None:
    say(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def text_of(value: Any) -> str:
    return (
        value
        if isinstance(value, str)
        else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    )


def brief(value: Any, width: int = 60) -> str:
    line = " ".join(text_of(value)[: width * 8].split())
    return line if len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def when(moment: float) -> str:
    distance = time.time() - moment
    unit, size = next(((unit, size) for unit, size in _UNITS if abs(distance) >= size), _UNITS[-1])
    amount = f"{int(abs(distance) / size)}{unit}"
    return f"{amount} ago" if distance >= 0 else f"in {amount}"


def say_call(call: Pending, err: bool = False) -> None:
    """Nothing is cut: a person may be about to approve it."""
    say(
        f"  {call.call_id} needs {call.needs}" + (call.round > 1) * f" (round {call.round})",
        err=err,
        fg="yellow",
    )
    say(f"    {call.tool} {text_of(call.arguments or {})}", err=err)
    for remark in (call.reason, call.expires and f"expires {when(call.expires)}"):
        if remark:
            say(f"    {brief(remark, 500)}", err=err, dim=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]], prose: int = 1) -> None:
    """The last `prose` columns may wrap. The others, which hold what people copy, are never cut."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console, grid = Console(), Table(box=None, pad_edge=False, header_style="dim")
    lines = [[f"{cell:,}" if type(cell) is int else safe(cell) for cell in row] for row in rows]
    needed = 0
    for index, name in enumerate(columns):
        wraps = index >= len(columns) - prose
        grid.add_column(name, no_wrap=not wraps, overflow="fold")
        needed += 2 + (
            12 if wraps else max(Text(cell).cell_len for cell in [name, *(r[index] for r in lines)])
        )
    for line in lines:
        cells = zip(columns, line, strict=True)
        grid.add_row(
            *[Text(cell, _COLOURS.get(cell, "") if name == "status" else "") for name, cell in cells]
        )
    console.width = max(console.width, needed) if console.is_terminal else 10_000
    with console.capture() as captured:
        console.print(grid)
    for row in captured.get().splitlines():
        click.echo(row.rstrip(), color=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the latest news. Off a terminal, a line is printed every ten seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(label)) as status:
            yield lambda news: status.update(Text(f"{label}: {safe(news)}"))
        return
    last = time.monotonic()

    def report(news: str) -> None:
        nonlocal last
        if time.monotonic() - last >= 10:
            last = time.monotonic()
            note(f"{label}: {news}")

    yield report


class SafeFormatter(logging.Formatter):
    def __init__(self, tracebacks: bool) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._tracebacks = tracebacks

    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record) if self._tracebacks else record.getMessage().partition("\n")[0])
