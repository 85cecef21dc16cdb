"""What a case runs on: an interface, a store and a model. As a script, it serves that model on every wire."""

import asyncio
import gc
import json
import re
import secrets
import socket
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from bench.script import API_KEY
from bench.workloads import check
from repertory import ActorSystem, Agent, Anthropic, Future, OpenAIChat, OpenAIResponses, Ref, connect
from repertory.events import Finished
from repertory.testing import FunctionModel, call

WIRES: dict[str, Callable[..., Any]] = {
    "chat": OpenAIChat,
    "responses": OpenAIResponses,
    "anthropic": Anthropic,
}
_ORDER = re.compile(rb"Order (\w+): (\d+) calls of (\d+), (\d+) words")
_TOKEN = secrets.token_hex()


def order(name: object, calls: int = 0, size: int = 0, words: int = 1) -> str:
    """A message that has the model call `fetch` so often, and then answer."""
    return f"Order {name}: {calls} calls of {size}, {words} words"


def answer(name: object, words: int = 1) -> str:
    return " ".join([f"done{name}"] * words)


def fetched(name: str, size: int) -> str:
    return f"Fetched {name}:".ljust(size, "x")


def obey(body: bytes) -> Any:
    """The model. It reads any wire format, and answers only when the request holds every result."""
    match = _ORDER.match(body, body.rfind(b"Order "))
    assert match
    name, (calls, size, words) = match[1].decode(), map(int, match.groups()[1:])
    results = body.count(fetched(name, 0).encode(), match.end())
    if calls and not results:
        return [call("fetch", name=name, size=size) for _ in range(calls)]
    check(results, calls)
    return answer(name, words)


def scripted(function: Callable[[bytes], Any]) -> FunctionModel:
    model = FunctionModel(lambda request: function(request.body))
    model.requests = deque(maxlen=0)  # type: ignore[assignment]
    return model


@dataclass
class Rig:
    via: str  # an interface, a wire or a store; the other two are async, in process and LMDB
    store: str
    model_url: str
    cpu: float = 0.0
    wall: float = 0.0

    def agent(self, name: str = "agent", **options: Any) -> Agent[Any]:
        wire = WIRES.get(self.via)
        model = wire("strict", base_url=self.model_url, api_key=API_KEY) if wire else scripted(obey)
        return Agent(name, model, instructions="Be brief.", **options)

    @asynccontextmanager
    async def open(self, *definitions: Any, **options: Any) -> AsyncIterator[None]:
        system = ActorSystem(self.store, definitions, **options)
        async with AsyncExitStack() as stack:
            self._host: Any = system
            if self.via == "blocking":
                stack.enter_context(system)
            else:
                await stack.enter_async_context(system)
            if self.via in ("http", "cli"):
                self._url = await stack.enter_async_context(_served(system))
                self._host = await stack.enter_async_context(connect(self._url, _TOKEN, definitions))
            yield

    @contextmanager
    def timed(self) -> Iterator[None]:
        gc.collect()
        cpu, wall = time.process_time(), time.perf_counter()
        yield
        self.cpu, self.wall = time.process_time() - cpu, time.perf_counter() - wall

    def ref(self, address: str) -> Ref[Any]:
        ref: Ref[Any] = self._host.ref(address)
        return ref

    async def wait(self, future: Future[Any]) -> Any:
        return future.get() if self.via == "blocking" else await future

    async def ask(self, address: str, message: Any) -> Any:
        """The output. The command line gives it as JSON data, and the others as its type."""
        if self.via == "cli":
            data = [] if isinstance(message, str) else ["--data"]
            command = ["send", self._url, address, "-", "--token", _TOKEN, "--json", *data]
            return json.loads(await cli(*command, text=json.dumps(message) if data else message))["output"]
        if self.via == "stream":
            *_, last = [event async for event in self.ref(address).stream(message)]
            assert isinstance(last, Finished)
            return last.result.output
        return (await self.wait(self.ref(address).ask(message))).output


async def cli(*arguments: str, text: str = "") -> str:
    """In this process, so that its CPU counts and Python's start does not."""
    from click.testing import CliRunner

    from repertory.cli import main

    result = await asyncio.to_thread(CliRunner().invoke, main, arguments, text, catch_exceptions=False)
    check((result.exit_code, result.exit_code and result.output), (0, 0))
    return result.stdout


@asynccontextmanager
async def _served(system: ActorSystem) -> AsyncIterator[str]:
    import uvicorn

    from repertory.server import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(system, token=_TOKEN), lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


if __name__ == "__main__":
    from repertory.testing import StrictServer

    with StrictServer(lambda request: obey(request.body)) as strict:
        strict.requests = deque(maxlen=0)  # type: ignore[assignment]
        print(strict.url, flush=True)
        sys.stdin.read()
