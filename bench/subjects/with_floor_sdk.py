"""The floor with the peers' HTTP client. Its distance from the floor is what that client costs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from bench.subjects import Ask, Setting
from bench.subjects.sdk import openai_client
from bench.subjects.with_floor import TOOLS, Message, bare_loop, group_commit


@asynccontextmanager
async def chat(setting: Setting) -> AsyncIterator[Ask]:
    async def complete(history: list[Any]) -> Message:
        completion = await client.chat.completions.create(model="chat", messages=history, tools=TOOLS)
        return completion.choices[0].message.to_dict()

    async with openai_client(setting) as client, group_commit(setting.folder) as commit:
        yield bare_loop(commit, complete, encoded=False)
