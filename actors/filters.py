"""Filters change or block text before it is stored."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from repertory.codecs.commands import Submit
from repertory.codecs.errors import CallbackError, FilteredError
from repertory.codecs.messages import Text
from repertory.codecs.values import plain
from repertory.runtime.effects import run_callback
from repertory.runtime.world import World

Filter = Callable[[str], str | Awaitable[str]]


@dataclass(frozen=True)
class Filters:
    """Each filter takes a text and returns the text to keep, or raises `FilteredError` to block it."""

    input: Sequence[Filter] = ()
    output: Sequence[Filter] = ()
    tool_result: Sequence[Filter] = ()


async def filtered(world: World, filters: Sequence[Filter], text: str) -> str:
    for each in filters:
        name = getattr(each, "__name__", type(each).__name__)
        try:
            text = await run_callback(world, each, text)
        except FilteredError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            # The exception's own message may quote the text that was to be kept off the disk.
            raise CallbackError(f"filter {name} raised {type(error).__name__}") from error
        if not isinstance(text, str):
            raise CallbackError(f"filter {name} returned {type(text).__name__}; return the text to keep")
    kept: str = plain(text, "a filter's text")
    return kept


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or bool(task.cancelling())


def screening(
    world: World, submit: Submit, owners: dict[str, Filters], fields: Collection[str] = ()
) -> Awaitable[Submit] | None:
    """Run the input filters of those `owners` ("" is the system) that have not seen this input.

    Of a workflow's input, they see each text within `fields`.
    """
    due = {name: each.input for name, each in owners.items() if each.input and name not in submit.screened}
    if not due or submit.only_edits:
        return None
    filters = [each for listed in due.values() for each in listed]

    async def kept(value: Any) -> Any:
        if type(value) is dict:
            return {key: await kept(each) for key, each in value.items()}
        if type(value) is list:
            return [await kept(each) for each in value]
        return await filtered(world, filters, value) if type(value) is str else value

    async def screen() -> Submit:
        if fields:
            text = {name: await kept(each) if name in fields else each for name, each in submit.input.items()}
        else:
            text = await kept(submit.input)
        parts = [Text(await filtered(world, filters, p.text)) if type(p) is Text else p for p in submit.parts]
        return replace(submit, input=text, parts=tuple(parts), screened=(*submit.screened, *due))

    return screen()
