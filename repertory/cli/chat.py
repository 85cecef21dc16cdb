"""A conversation in the terminal."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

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

_LAST_EVENTS = 0.5  # seconds that they may lag behind the result


@click.command()
@options.address
@click.option("--context", type=options.json, help="JSON for tools and hooks.")
@options.by
def chat(app: str, token: str | None, address: str, context: Any, by: str) -> None:
    """Talk to an agent, and answer for its calls."""
    if sys.stdin.isatty():
        import readline  # noqa: F401  (it gives `input` editing and history)
    with ref_at(app, token, address) as ref, contextlib.suppress(EOFError, KeyboardInterrupt, click.Abort):
        talk = _Chat(ref, context, by)
        talk.catch_up()
        note(f"Talking to {address}. Ctrl-C cancels a reply, and Ctrl-D leaves.")
        while True:
            if message := input("> ").strip():
                talk.send(message)
    say()


class _Chat:
    def __init__(self, ref: Ref[Any], context: Any, by: str) -> None:
        self._ref, self._context, self._by = ref, context, by
        self._printer = _Printer()

    def catch_up(self) -> bool:
        """Offer what was left for later. False if it still rests."""
        current = self._ref.status().get().current
        return current is None or self._conclude(lambda: current)

    def send(self, message: str) -> None:
        key = uuid4().hex
        try:
            self._conclude(partial(self._stream, message, key))
        except KeyboardInterrupt:
            say()
            own = self._ref.tell(message, key, self._context).get()  # the current one may be another's
            note("Cancelled." if self._ref.cancel(own).get() else "It had already ended.")

    def _stream(self, message: str, key: str) -> Result[Any]:
        for event in self._ref.stream(message, key, self._context):
            self._printer.show(event)
        assert isinstance(event, Finished)
        if event.result.status == "queued" and self.catch_up():
            return asyncio.run(self._follow(partial(self._ref.result, event.execution_id)))
        return event.result

    def _conclude(self, begin: Callable[[], Result[Any]]) -> bool:
        """Prompt for each pending call, and print how it ends. False if it rests instead."""
        try:
            result = begin()
            while result.pending and (answer := self._prompt(result.pending[0])):
                result = asyncio.run(self._follow(answer))
        except RepertoryError as error:
            self._printer.end_line()
            complain(str(error))
            return True
        said, self._printer = self._printer.said, _Printer()
        if result.status != "completed":
            say_rest(result)
        elif result.outcome.output != said:
            say(text_of(result.outcome.output))
        return result.status == "completed"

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
