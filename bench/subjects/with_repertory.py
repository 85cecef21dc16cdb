"""Repertory with its default settings, through its public names."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import repertory
from bench.script import API_KEY, INSTRUCTIONS, lookup
from bench.subjects import Ask, Count, Dispatch, Setting, Stream
from repertory import ActorSystem, Agent, OpenAIChat, patterns
from repertory.events import TextDelta


def agent_for(setting: Setting, name: str, **options: Any) -> Agent:
    model = OpenAIChat(name, base_url=setting.model_url, api_key=API_KEY)
    return Agent(name, model=model, instructions=INSTRUCTIONS, **options)


@asynccontextmanager
async def open_ask(setting: Setting, definition: Any) -> AsyncIterator[Callable[[str, Any], Any]]:
    async def ask(conversation: str, message: Any) -> Any:
        return (await system.ref(f"{definition.name}/{conversation}").ask(message)).output

    async with ActorSystem(setting.postgres_url or setting.folder, [definition]) as system:
        yield ask


def chat(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return open_ask(setting, agent_for(setting, "chat", tools=[lookup]))


def chat_postgres(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    return chat(setting)


def handoff(setting: Setting) -> AbstractAsyncContextManager[Ask]:
    triage = agent_for(setting, "triage")
    edge = repertory.Handoff(triage, agent_for(setting, "answer"), description="Transfer the conversation.")
    return open_ask(setting, repertory.HandoffRunner("desk", main=triage, handoffs=[edge]))


@asynccontextmanager
async def dispatch(setting: Setting) -> AsyncIterator[Dispatch]:
    async def send(parent: str, questions: list[str]) -> list[str]:
        return [answer.output for answer in await ask(parent, questions)]

    async with open_ask(setting, patterns.Dispatch("fan", agent_for(setting, "answer"))) as ask:
        yield send


@asynccontextmanager
async def stream(setting: Setting) -> AsyncIterator[Stream]:
    async def listen(conversation: str, text: str, on_text: Callable[[str], None]) -> None:
        async for event in system.ref(f"recite/{conversation}").stream(text):
            if isinstance(event, TextDelta):
                on_text(event.text)

    async with ActorSystem(setting.folder, [agent_for(setting, "recite")]) as system:
        yield listen


@asynccontextmanager
async def counter(setting: Setting) -> AsyncIterator[Count]:
    @dataclass
    class Counter:
        steps: int
        count: int = 0

    async def step(state: Counter) -> dict[str, int]:
        return {"count": state.count + 1}

    async def count(instance: str, steps: int) -> int:
        return (await ask(instance, {"steps": steps})).count

    workflow = repertory.Workflow("counter", Counter, max_steps=1000)
    workflow.state("step", step)
    workflow.transition("step", "step", guard=lambda state: state.count < state.steps)
    workflow.transition("step", repertory.END)
    async with open_ask(setting, workflow) as ask:
        yield count
