"""A conversation in the terminal."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from repertory.cli import options
from repertory.cli.acting import ref_at, say_rest
from repertory.cli.terminal import brief, complain, note, say, say_call, text_of
from repertory.codecs.addresses import name_of
from repertory.codecs.commands import Pending
from repertory.codecs.errors import RepertoryError
from repertory.codecs.events import AssistantMessage, Event, TextDelta, ToolCall, ToolResult
from repertory.ref import Ref
from repertory.result import Result
from repertory.runtime.future import Future
from repertory.streams import Finished

Answer = Callable[[], Future[Result[Any]]]

_LAST_EVENTS = 2.0  # seconds that they may lag behind the result


@click.command()
@options.address
@click.option("--context", type=options.json, help="JSON for tools and hooks.")
@options.by
def chat(app: str, token: str | None, address: str, context: Any, by: str) -> None:
    """Talk to an agent, and answer for its calls."""
    if sys.stdin.isatty():
        import readline  # noqa: F401  (it gives `input` editing and history)
    with ref_at(app, token, address) as ref, contextlib.suppress(EOFError, click.Abort):
        talk, current = _Chat(ref, context, by), ref.status().get().current
        note(f"Talking to {address}. Ctrl-C cancels a reply, and Ctrl-D leaves.")
        if current is not None:
            talk.turn(lambda: current)
        while True:
            if message := input("> ").strip():
                talk.turn(partial(talk.ask, message))
    say()


class _Chat:
    def __init__(self, ref: Ref[Any], context: Any, by: str) -> None:
        self._ref, self._context, self._by = ref, context, by
        self._printer = _Printer()

    def turn(self, begin: Callable[[], Result[Any]]) -> None:
        self._printer = _Printer()
        try:
            result = begin()
            if result.status == "queued":  # behind a call that was left for later
                say_rest(result)
                result = self._ref.status().get().current or result
            while result.pending and (answer := self._prompt(result.pending[0])):
                result = asyncio.run(self._follow(answer))
        except KeyboardInterrupt:
            say()
            return note("Cancelled." if self._ref.cancel().get() else "It had already ended.")
        except RepertoryError as error:
            self._printer.end_line()
            return complain(str(error))
        if result.status != "completed":
            say_rest(result)
        elif result.outcome.output != self._printer.said:
            say(text_of(result.outcome.output))

    def ask(self, message: str) -> Result[Any]:
        for event in self._ref.stream(message, context=self._context):
            self._printer.show(event)
        assert isinstance(event, Finished)
        return event.result

    async def _follow(self, answer: Answer) -> Result[Any]:
        events = self._ref.events()

        async def show() -> None:
            async for event in events:
                self._printer.show(event)
                if isinstance(event, Finished):
                    return

        showing = asyncio.create_task(show())
        try:
            result = await answer()
            await asyncio.wait([showing], timeout=_LAST_EVENTS)
            return result
        finally:
            showing.cancel()
            events.close()

    def _prompt(self, call: Pending) -> Answer | None:
        ref, by = self._ref, self._by
        say_call(call)
        if call.needs == "approval":
            choice = _choose("Run it?", "y", "n", "later")
            if choice == "n":
                return partial(ref.reject, call.call_id, input("Why not? "), by=by)
            return partial(ref.approve, call.call_id, by=by) if choice == "y" else None
        choice = _choose("What became of it?", "succeeded", "failed", "not_performed", "later")
        if choice == "later":
            return None
        result = None if choice == "not_performed" else input("What should the model be told? ")
        return partial(ref.resolve, call.call_id, choice, result, by=by, round=call.round)


def _choose(question: str, *choices: str) -> Any:
    return click.prompt(question, type=click.Choice(choices, case_sensitive=False), prompt_suffix=" ")


class _Printer:
    def __init__(self) -> None:
        self.said = ""  # the last whole reply
        self._line: tuple[str, int] | None = None  # the model call and attempt whose text is being printed
        self._streamed: dict[str, str] = {}

    def show(self, event: Event) -> None:
        if isinstance(event, TextDelta):
            if self._line != (event.model_call, event.attempt):
                self._begin_line(event, event.model_call, event.attempt)
            self._streamed[event.model_call] += event.text
            say(event.text, end="")
        elif isinstance(event, AssistantMessage):
            if self._streamed.pop(event.model_call, None) != event.text:
                self._begin_line(event, event.model_call, 0)
                say(event.text, end="")
            self.said = event.text
            self.end_line()
        elif isinstance(event, ToolCall):
            self.end_line()
            say(f"  {brief(event.tool)} {brief(event.arguments, 100)}", dim=True)
        elif isinstance(event, ToolResult):
            self.end_line()
            say(f"  → {brief(event.error or event.result, 100)}", dim=True)

    def end_line(self) -> None:
        if self._line is not None:
            self._line = None
            say()

    def _begin_line(self, event: Event, model_call: str, attempt: int) -> None:
        self.end_line()
        self._line, self._streamed[model_call] = (model_call, attempt), ""
        say(f"{name_of(event.address)}: ", end="", fg="cyan")
