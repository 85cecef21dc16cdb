"""Commands that run or draw something."""

from importlib import import_module
from types import ModuleType
from typing import Any

import click

from repertory.api import HOST, PORT
from repertory.cli import options
from repertory.cli.terminal import say
from repertory.codecs.errors import InputError, NotFoundError
from repertory.system import ActorSystem


def _listening(command: options.Command) -> options.Command:
    host = click.option("--host", default=HOST, show_default=True)
    port = click.option("--port", type=click.IntRange(0, 65535), default=PORT, show_default=True)
    return host(port(options.token(command)))


@click.command()
@click.argument("app", metavar="MODULE:NAME")
@_listening
def serve(app: str, **listening: Any) -> None:
    """Run a system, with its HTTP API and inspector."""
    _server().serve(options.system(app), **listening)


@click.command()
@options.store
@_listening
def ui(store: str, **listening: Any) -> None:
    """Serve the inspector on a store, read-only."""
    _server().serve_inspector(store, **listening)


@click.command()
@click.argument("app", metavar="MODULE:NAME")
@click.argument("workflow", required=False)
def graph(app: str, workflow: str | None) -> None:
    """Print a workflow as a Mermaid diagram.

    MODULE:NAME is the workflow, or a system. WORKFLOW chooses one where a system has several.
    """
    found = options.load(app)
    among = found.definitions.values() if isinstance(found, ActorSystem) else [found]
    drawable = {each.name: each for each in among if hasattr(each, "mermaid")}
    chosen = [each for name, each in drawable.items() if workflow in (None, name)]
    if len(chosen) != 1:
        known = f"the workflows of {app} are: {', '.join(drawable) or 'none'}"
        raise InputError(f"name one; {known}") if chosen else NotFoundError(f"no such workflow; {known}")
    say(chosen[0].mermaid().rstrip())


@click.command()
@click.option("--model", help="A real model, such as openai:gpt-5-mini. The default needs no key.")
def demo(model: str | None) -> None:
    """Watch an agent be killed and carry on."""
    from repertory.demo import main

    raise SystemExit(main(model))


def _server() -> ModuleType:
    try:
        return import_module("repertory.server")
    except ImportError as error:
        raise click.ClickException(str(error)) from None


COMMANDS = [serve, ui, graph, demo]
