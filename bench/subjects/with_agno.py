"""Agno with SqliteDb and the full history. It saves once a turn."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.run.agent import RunContentEvent

from bench.script import INSTRUCTIONS, lookup
from bench.subjects import Ask, Setting, Stream
from bench.subjects.sdk import openai_client


@asynccontextmanager
async def open_agent(setting: Setting, model: str, tools: list[Any]) -> AsyncIterator[Agent]:
    db = SqliteDb(db_file=f"{setting.folder}/agno.db")
    async with openai_client(setting) as client:
        yield Agent(
            model=OpenAIChat(id=model, async_client=client),
            instructions=INSTRUCTIONS,
            tools=tools,
            db=db,
            add_history_to_context=True,
            num_history_runs=10_000,
            cache_session=True,
            telemetry=False,
        )
    db.close()


@asynccontextmanager
async def chat(setting: Setting) -> AsyncIterator[Ask]:
    async def ask(conversation: str, text: str) -> str:
        return (await agent.arun(text, session_id=conversation)).content

    async with open_agent(setting, "chat", [lookup]) as agent:
        yield ask


@asynccontextmanager
async def stream(setting: Setting) -> AsyncIterator[Stream]:
    async def listen(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        async for event in agent.arun(text, session_id=conversation, stream=True):
            if isinstance(event, RunContentEvent) and event.content:
                on_text(event.content)

    async with open_agent(setting, "recite", []) as agent:
        yield listen
