"""A shop's definitions, and servers on loopback."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

import uvicorn

from repertory import END, Agent, File, ToolContext, Workflow, tool
from repertory.errors import AuthError, OutcomeUnknownError
from repertory.testing import FunctionModel, call
from tests.waiting import until

TOKEN = "test-token"
WAIT = 60


@tool(requires_approval=True)
def refund(ctx: ToolContext, cents: int) -> str:
    """Refund."""
    return f"refunded {cents}"


def ship() -> str:
    """Its outcome is never known."""
    raise OutcomeUnknownError("the courier hung up")


@dataclass
class Price:
    cents: int


@dataclass
class Order:
    item: str
    paid: int = 0


def pay(state: Order, payload) -> dict:
    return {"paid": payload}


class Shop:
    """The support agent echoes, unless the message is one of the words in `think`."""

    def __init__(self):
        self.go, self.holding = threading.Event(), threading.Event()

        def hold() -> str:
            """Wait for the test."""
            self.holding.set()
            self.go.wait(WAIT)
            return "held"

        clerk = Agent("clerk", FunctionModel(self.think), tools=[refund])
        self.support = Agent(
            "support", FunctionModel(self.think), tools=[refund, ship, hold, clerk.as_tool()]
        )
        self.pricer = Agent("pricer", FunctionModel(lambda _: '{"cents": 5}'), output_type=Price)
        self.order = Workflow("order", Order)
        self.order.wait_state("unpaid")
        self.order.transition("unpaid", END, on="pay", action=pay)
        self.definitions = [self.support, self.pricer, self.order]

    def think(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return f"done: {last.text}"
        if last.text == "fail" and not self.go.is_set():
            return AuthError("no credit", status=402)
        if last.text == "dictate":
            return self.dictate(request)
        if files := [part for part in last.parts if isinstance(part, File)]:
            return f"{last.text} {len(files[0].data)} {files[0].data[:2]!r}"
        calls = {
            "refund": call("refund", cents=5),
            "ship": call("ship"),
            "hold": call("hold"),
            "delegate": call("clerk", input="refund"),
        }
        return calls.get(last.text.partition(" ")[0], f"echo {last.text}")

    async def dictate(self, request):
        while not self.go.is_set():
            request.on_delta("text", "<i>so far</i> ")
            await asyncio.sleep(0.1)
        return "the whole reply"


@contextmanager
def running(app, port=0):
    """Serves `app` on a thread, and gives its URL."""
    config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=0)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            until(lambda: server.started)
            server.should_exit = True
            thread.join(WAIT)


class Curl:
    def __init__(self, url, headers=None):
        self.url = urlsplit(url)
        self.headers = {"Authorization": f"Bearer {TOKEN}"} if headers is None else headers

    def open(self, path, body=None, method=None, **headers):
        """A POST if there is a body. Keyword arguments are headers."""
        connection = HTTPConnection(self.url.netloc, timeout=WAIT)
        sent = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        data = json.dumps(body) if isinstance(body, dict | list) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, self.url.path + path, data, sent | {"Connection": "close"})
        return connection.getresponse()

    def __call__(self, path, body=None, **options):
        with self.open(f"/api/{path}", body, **options) as response:
            return response.status, json.load(response)

    def ok(self, path, body=None, **options):
        status, answer = self(path, body, **options)
        assert status == 200, answer
        return answer

    def refusal(self, path, body=None, **options):
        status, answer = self(path, body, **options)
        return status, answer["error"]["code"]

    def batch(self, calls, **options):
        with self.open("/api/batch", calls, **options) as response:
            answers = [json.loads(line) for line in response if line.strip()]
        return sorted(answers, key=lambda answer: answer["call"])


def frames(response):
    """Server-sent events as dicts of their fields. A comment has the field ""."""
    fields = {}
    for line in response:
        if line == b"\n":
            yield fields
            fields = {}
        else:
            name, _, value = line.decode().rstrip("\n").partition(":")
            fields[name] = json.loads(value) if name == "data" else value.strip()
