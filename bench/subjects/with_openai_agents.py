"""OpenAI Agents with SQLiteSession."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from bench.script import INSTRUCTIONS, lookup
from bench.subjects import Ask, Dispatch, Setting, Stream
from bench.subjects.sdk import openai_client

set_tracing_disabled(True)


def agent_for(client: AsyncOpenAI, model: str, **options: Any) -> Agent:
    return Agent(model, instructions=INSTRUCTIONS, model=OpenAIChatCompletionsModel(model, client), **options)


@contextmanager
def open_sessions(setting: Setting) -> Iterator[Callable[[str], SQLiteSession]]:
    sessions: dict[str, SQLiteSession] = {}

    def session(conversation: str) -> SQLiteSession:
        if conversation not in sessions:
            sessions[conversation] = SQLiteSession(conversation, f"{setting.folder}/sessions.db")
        return sessions[conversation]

    yield session
    for opened in sessions.values():
        opened.close()


@asynccontextmanager
async def open_ask(setting: Setting, build: Callable[[AsyncOpenAI], Agent]) -> AsyncIterator[Ask]:
    async def ask(conversation: str, text: str) -> str:
        return (await Runner.run(agent, text, session=session(conversation))).final_output

    async with openai_client(setting) as client:
        agent = build(client)
        with open_sessions(setting) as session:
            yield ask


def chat(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return open_ask(setting, lambda client: agent_for(client, "chat", tools=[function_tool(lookup)]))


def handoff(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return open_ask(
        setting, lambda client: agent_for(client, "triage", handoffs=[agent_for(client, "answer")])
    )


@asynccontextmanager
async def dispatch(setting: Setting) -> AsyncIterator[Dispatch]:
    async def send(parent: str, questions: list[str]) -> list[str]:
        return await asyncio.gather(*(ask(f"{parent}/{n}", text) for n, text in enumerate(questions)))

    async with open_ask(setting, lambda client: agent_for(client, "answer")) as ask:
        yield send


@asynccontextmanager
async def stream(setting: Setting) -> AsyncIterator[Stream]:
    async def listen(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        async for event in Runner.run_streamed(agent, text, session=session(conversation)).stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                on_text(event.data.delta)

    async with openai_client(setting) as client:
        agent = agent_for(client, "recite")
        with open_sessions(setting) as session:
            yield listen
