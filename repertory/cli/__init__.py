"""The `repertory` command."""

import logging
import os
import sys
from typing import Any

import click

from repertory.cli import acting, chat, reading, serving, upkeep
from repertory.cli.terminal import SafeFormatter, complain, exit_code
from repertory.codecs.errors import RepertoryError

_SECTIONS = {
    "Read a store": reading.COMMANDS,
    "Act on an address": [chat.chat, *acting.COMMANDS],
    "Look after a store": upkeep.COMMANDS,
    "Run": serving.COMMANDS,
}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RepertoryError as error:
            if ctx.params["verbose"]:
                logging.getLogger("repertory").exception("The command failed")
            complain(str(error))
            raise SystemExit(exit_code(error)) from None
        except KeyboardInterrupt:
            complain("interrupted")
            raise SystemExit(130) from None
        except BrokenPipeError:  # as with `| head`; the flush at exit must not raise it again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:8}", each.get_short_help_str(66)) for each in commands])


@click.group(
    cls=_Commands,
    commands=[each for commands in _SECTIONS.values() for each in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="repertory")
@click.option("-v", "--verbose", is_flag=True, help="Show tracebacks.")
@click.pass_context
def main(ctx: click.Context, verbose: bool) -> None:
    """Run, inspect and look after durable agents and workflows.

    Commands that read take --store, and work beside a running host. Commands that act take an APP:
    MODULE:NAME, which names an ActorSystem or a function that returns one, or a running server's URL.
    """
    handler, log = logging.StreamHandler(), logging.getLogger("repertory")
    handler.setFormatter(SafeFormatter(tracebacks=verbose or ctx.invoked_subcommand == "serve"))
    log.addHandler(handler)
    ctx.call_on_close(lambda: log.removeHandler(handler))
