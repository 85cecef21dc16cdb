"""A scripted Chat Completions server on loopback. It prints its URL and serves until stdin closes.

The base URL is `<url>/<milliseconds of delay>/v1`, and the model's name picks one of SCRIPTS.
"""

import asyncio
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from typing import Any, cast

import httptools
import msgspec
import uvloop
from msgspec.json import encode

from bench import script

QUESTION = re.compile(r"Question ([\w-]+)/(\d+) ")
TURN_ROLES = ["user", "assistant", "tool", "assistant"]
USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
# After the first token, so that the time to see it does not include parsing the others.
PAUSE_SECONDS = 0.01
serial = count()


class Part(msgspec.Struct):
    text: str


class Message(msgspec.Struct, gc=False):
    role: str
    content: str | list[Part] | None = None
    tool_calls: msgspec.Raw = msgspec.Raw()


class Function(msgspec.Struct):
    name: str
    parameters: msgspec.Raw = msgspec.Raw()


class Tool(msgspec.Struct):
    function: Function


class Request(msgspec.Struct):
    model: str
    messages: list[Message]
    tools: list[Tool] = []
    stream: bool = False


class Call(msgspec.Struct):
    name: str
    arguments: str


Reply = Call | list[str]
decode_request = msgspec.json.Decoder(Request).decode


def texts(messages: list[Message]) -> list[str]:
    return [
        m.content if isinstance(m.content, str) else "".join([p.text for p in m.content]) if m.content else ""
        for m in messages
    ]


def last_question(said: list[str]) -> tuple[str, int]:
    for text in reversed(said):
        if match := QUESTION.search(text):
            return match[1], int(match[2])
    raise ValueError("the request holds no question")


@lru_cache(maxsize=4096)
def turn_texts(conversation: str, turn: int) -> tuple[str, ...]:
    result = script.value(f"{conversation}/{turn}")
    return script.question(conversation, turn), "", result, script.answer(conversation, turn)


def chat(request: Request) -> Reply:
    """Call `lookup`, then answer, but only if the instructions, the tool and every message were sent."""
    (instructions, *said), history = texts(request.messages), request.messages[1:]
    if script.INSTRUCTIONS not in instructions or [t.function.name for t in request.tools] != ["lookup"]:
        raise ValueError("the instructions or the tool are missing")
    conversation, turn = last_question(said)
    has_result = history[-1].role == "tool"
    length = 4 * turn + (3 if has_result else 1)
    expected: list[str] = []
    for earlier in range(turn + 1):
        expected += turn_texts(conversation, earlier)
    if (
        said != expected[:length]
        or [m.role for m in history] != (TURN_ROLES * (turn + 1))[:length]
        or not all(b'"lookup"' in bytes(m.tool_calls) for m in history[1::4])
    ):
        raise ValueError(f"wrong history in {conversation}/{turn}: {len(history)} messages, {length} due")
    return [expected[-1]] if has_result else Call("lookup", f'{{"key": "{conversation}/{turn}"}}')


def triage(request: Request) -> Reply:
    """Call the only tool, which transfers the conversation."""
    [tool] = request.tools
    wanted = b'"responsibility"' in bytes(tool.function.parameters)
    return Call(tool.function.name, '{"responsibility": "Answer."}' if wanted else "{}")


def answer(request: Request) -> Reply:
    """Answer the last question, in whichever message it arrived."""
    return [script.answer(*last_question(texts(request.messages)))]


def recite(request: Request) -> Reply:
    """Say as many tokens as the last message, a number, asks for."""
    return script.tokens(int(texts(request.messages)[-1]))


SCRIPTS: dict[str, Callable[[Request], Reply]] = {f.__name__: f for f in (chat, triage, answer, recite)}


def render(request: Request, reply: Reply) -> tuple[bytes, bytes]:
    """The response as two writes: up to the first token, and the rest, which only a stream has."""
    number = next(serial)
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": request.model}
    message: dict[str, Any] = {"role": "assistant", "content": None}
    if isinstance(reply, Call):
        call = {"id": f"call_{number}", "type": "function", "function": reply}
        message["tool_calls"] = [call | {"index": 0} if request.stream else call]
        finish, later = "tool_calls", []
    else:
        message["content"] = reply[0] if request.stream else "".join(reply)
        finish, later = "stop", reply[1:]
    if not request.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return whole(
            b"200 OK", head | {"object": "chat.completion", "choices": [choice], "usage": USAGE}
        ), b""

    def event(**fields: object) -> bytes:
        return chunk(b"data: %s\n\n" % encode(head | {"object": "chat.completion.chunk"} | fields))

    def delta(content: object, reason: str | None = None) -> bytes:
        return event(choices=[{"index": 0, "delta": content, "finish_reason": reason}])

    start = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    end = [delta({}, finish), event(choices=[], usage=USAGE), chunk(b"data: [DONE]\n\n"), chunk(b"")]
    return start + delta(message), b"".join([delta({"content": token}) for token in later] + end)


def whole(status: bytes, document: object) -> bytes:
    body = encode(document)
    headers = b"content-type: application/json\r\ncontent-length: %d" % len(body)
    return b"HTTP/1.1 %s\r\n%s\r\n\r\n%s" % (status, headers, body)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.parser = httptools.HttpRequestParser(self)
        self.url = self.body = b""

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        try:
            delay = int(self.url.split(b"/")[1]) / 1000
            request = decode_request(self.body)
            first, rest = render(request, SCRIPTS[request.model](request))
        except (ValueError, LookupError) as error:
            delay, first, rest = 0, whole(b"400 Bad Request", {"error": {"message": repr(error)}}), b""
        self.url = self.body = b""
        self.send(first, delay)
        if rest:
            self.send(rest, delay + PAUSE_SECONDS)

    def send(self, data: bytes, delay: float) -> None:
        if delay:
            asyncio.get_running_loop().call_later(delay, self.send, data, 0)
        elif not self.transport.is_closing():
            self.transport.write(data)


async def serve() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(serve())
