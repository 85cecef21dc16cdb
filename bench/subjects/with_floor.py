"""The floor: a bare loop over aiohttp, msgspec and LMDB. A turn is two HTTP calls and four synced commits."""

import asyncio
import queue
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import lmdb
from msgspec import Raw
from msgspec.json import decode, encode

from bench.script import INSTRUCTIONS, lookup
from bench.subjects import Ask, Setting

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": PARAMETERS}}]
Message = dict[str, Any]
Commit = Callable[[bytes, bytes], Awaitable[None]]


@asynccontextmanager
async def group_commit(folder: str) -> AsyncIterator[Commit]:
    """One thread writes all that is waiting in one synced transaction."""
    loop = asyncio.get_running_loop()
    waiting: queue.SimpleQueue[tuple[bytes, bytes, asyncio.Future[None]] | None] = queue.SimpleQueue()

    def settle(futures: list[asyncio.Future[None]]) -> None:
        for future in futures:
            future.set_result(None)

    def write() -> None:
        with lmdb.open(folder, map_size=2**32) as store:
            while first := waiting.get():
                batch = [first, *filter(None, (waiting.get() for _ in range(waiting.qsize())))]
                with store.begin(write=True) as transaction:
                    transaction.cursor().putmulti([(key, value) for key, value, _ in batch])
                loop.call_soon_threadsafe(settle, [future for *_, future in batch])

    def commit(key: bytes, value: bytes) -> asyncio.Future[None]:
        future = loop.create_future()
        waiting.put((key, value, future))
        return future

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    yield commit
    waiting.put(None)
    writer.join()


def bare_loop(commit: Commit, complete: Callable[[list[Any]], Awaitable[Message]], encoded: bool) -> Ask:
    """`complete` gets the history as JSON fragments when `encoded`, and otherwise as dicts."""
    histories: dict[str, list[Any]] = defaultdict(lambda: [{"role": "system", "content": INSTRUCTIONS}])

    async def ask(conversation: str, text: str) -> str:
        history = histories[conversation]

        async def record(message: Message) -> Message:
            data = encode(message)
            history.append(Raw(data) if encoded else message)
            await commit(f"{conversation}/{len(history):06}".encode(), data)
            return message

        await record({"role": "user", "content": text})
        [call] = (await record(await complete(history)))["tool_calls"]
        result = await lookup(**decode(call["function"]["arguments"]))
        await record({"role": "tool", "tool_call_id": call["id"], "content": result})
        return str((await record(await complete(history)))["content"])

    return ask


@asynccontextmanager
async def chat(setting: Setting) -> AsyncIterator[Ask]:
    import aiohttp  # here, so that the SDK's floor does not pay for it in `cold`

    url, headers = f"{setting.model_url}/chat/completions", {"content-type": "application/json"}

    async def complete(history: list[Any]) -> Message:
        body = encode({"model": "chat", "messages": history, "tools": TOOLS})
        async with session.post(url, data=body, headers=headers, raise_for_status=True) as response:
            message: Message = decode(await response.read())["choices"][0]["message"]
            return message

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        group_commit(setting.folder) as commit,
    ):
        yield bare_loop(commit, complete, encoded=True)
