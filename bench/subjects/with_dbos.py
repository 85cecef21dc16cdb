"""Pydantic AI with DBOS: a turn is a workflow, and each model call and tool call is a step."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, contextmanager
from typing import Any

from dbos import DBOS
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from bench.script import INSTRUCTIONS, lookup
from bench.subjects import Ask, Count, Setting, Stream
from bench.subjects.sdk import openai_client


@contextmanager
def launched(setting: Setting) -> Iterator[None]:
    if not (url := setting.postgres_url):
        url = f"sqlite:///{setting.folder}/dbos.db"
        # Faster than DBOS's default journal, just as synced, and what the other peers choose for themselves.
        with closing(sqlite3.connect(f"{setting.folder}/dbos.db")) as database:
            database.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


@asynccontextmanager
async def open_ask(
    setting: Setting, name: str, tools: list[Any], on_events: Any = None
) -> AsyncIterator[Ask]:
    # Pydantic AI has no session store. The history stays in memory and is an input of the workflow,
    # which DBOS needs to recover a turn.
    histories: dict[str, list[Any]] = defaultdict(list)

    @DBOS.workflow()
    async def turn(conversation: str, text: str, history: list[Any]) -> tuple[str, list[Any]]:
        result = await agent.run(text, message_history=history, deps=conversation)
        return result.output, result.new_messages()

    async def ask(conversation: str, text: str) -> str:
        output, messages = await turn(conversation, text, histories[conversation])
        histories[conversation] += messages
        return output

    async with openai_client(setting) as client:
        model = OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))
        durability = DBOSDurability(event_stream_handler=on_events)
        agent = Agent(model, name=name, instructions=INSTRUCTIONS, tools=tools, capabilities=[durability])
        with launched(setting):
            yield ask


def chat(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return open_ask(setting, "chat", [DBOS.step()(lookup)])


def chat_postgres(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return chat(setting)


@asynccontextmanager
async def stream(setting: Setting) -> AsyncIterator[Stream]:
    listeners: dict[str, Callable[[str], None]] = {}

    async def on_events(context: Any, events: AsyncIterator[Any]) -> None:
        on_text = listeners[context.deps]
        async for event in events:
            if isinstance(event, PartStartEvent):
                on_text(event.part.content)
            elif isinstance(event, PartDeltaEvent):
                on_text(event.delta.content_delta)

    async def listen(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        listeners[conversation] = on_text
        await ask(conversation, text)

    async with open_ask(setting, "recite", [], on_events) as ask:
        yield listen


@asynccontextmanager
async def counter(setting: Setting) -> AsyncIterator[Count]:
    @DBOS.step()
    def step(count: int) -> int:
        return count + 1

    @DBOS.workflow()
    def run(steps: int) -> int:
        count = 0
        while count < steps:
            count = step(count)
        return count

    with launched(setting):
        yield lambda instance, steps: asyncio.to_thread(run, steps)
