"""Arguments that several commands share, and the opening of what they name."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

import repertory
from repertory.api import TOKEN_VARIABLE
from repertory.cli.terminal import note
from repertory.codecs.errors import DefinitionError, InputError, OwnershipError, RepertoryError, describe
from repertory.system import ActorSystem

Command = Callable[..., Any]

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def duration(text: str) -> float:
    """A unit is required: for retention, to take days for seconds would be costly."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)
    if found is None:
        raise ValueError(f"{text!r} is not a duration such as 90s, 15m, 12h, 30d or 2w")
    return float(found[1]) * _SECONDS[found[2]]


def json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{error}; a text needs its double quotes") from None


store = click.option(
    "--store",
    required=True,
    envvar="REPERTORY_STORE",
    show_envvar=True,
    metavar="PATH",
    help="A store's folder or SQL URL.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
token = click.option("--token", envvar=TOKEN_VARIABLE, show_envvar=True, help="The server's token.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
by = click.option("--by", envvar="USER", default="", show_envvar=True, help="Who decided.")
timeout = click.option("--timeout", type=duration, help="Stop waiting after this long. The work goes on.")


def app(command: Command) -> Command:
    return click.argument("app")(token(command))


def address(command: Command) -> Command:
    return app(click.argument("address")(command))


def load(name: str) -> Any:
    """What `MODULE:NAME` names; or, for a function, what it returns."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        given = "a store or URL" if "/" in name else repr(name)  # a store's URL may hold a password
        raise InputError(f"{given} is not MODULE:NAME, such as myapp.agents:system")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
        return found() if callable(found) else found
    except RepertoryError:
        raise
    except Exception as error:
        raise DefinitionError(f"{name} cannot be loaded: {describe(error)}") from error


def system(name: str) -> ActorSystem:
    found = load(name)
    if not isinstance(found, ActorSystem):
        raise InputError(f"{name} is a {type(found).__name__}, not an ActorSystem")
    return found


@contextmanager
def opened(app: str, token: str | None) -> Iterator[Any]:
    """A connection, or a system in which only the addresses that the command touches go on."""
    if app.startswith(("http://", "https://")):
        with repertory.connect(app, token=token) as connection:
            yield connection
        return
    if re.fullmatch(r".+:\d+/?", app):
        raise InputError(f"a server's URL needs its scheme: http://{app}")
    host = system(app)
    host._resume = False
    try:
        host.start()
    except OwnershipError as error:
        raise OwnershipError(f"{error} To act through a running server, give its URL as APP.") from None
    try:
        yield host
    except (KeyboardInterrupt, TimeoutError):
        note("Closing. Running tools have their grace period.")
        raise
    finally:
        host.close()
