"""The `repertory` command."""

import click


@click.group()
def main() -> None:
    """Run, inspect and look after durable agents and workflows."""


@main.command()
@click.option("--model", help="A real model, such as openai:gpt-5-mini. The default needs no key.")
def demo(model: str | None) -> None:
    """Watch an agent be killed and carry on."""
    from repertory.demo import main

    raise SystemExit(main(model))
