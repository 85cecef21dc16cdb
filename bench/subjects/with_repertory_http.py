"""Repertory behind `serve` in a process of its own, called through `repertory.connect`."""

import json
import secrets
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import repertory
from bench.script import lookup
from bench.subjects import Ask, Setting
from bench.subjects.with_repertory import agent_for


@asynccontextmanager
async def chat(setting: Setting) -> AsyncIterator[Ask]:
    async def ask(conversation: str, text: str) -> str:
        return (await connection.ref(f"chat/{conversation}").ask(text)).output

    token = secrets.token_hex()
    command = [sys.executable, "-m", __name__, json.dumps(setting), token]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            if "serving at" not in (line := server.stderr.readline()):
                raise RuntimeError(line + server.stderr.read())
            async with repertory.connect(line.split()[-1], token) as connection:
                yield ask
        finally:
            server.terminate()
            sys.stderr.write(server.communicate()[1])


if __name__ == "__main__":
    from repertory.server import serve

    given = Setting(*json.loads(sys.argv[1]))
    system = repertory.ActorSystem(given.folder, [agent_for(given, "chat", tools=[lookup])])
    serve(system, port=0, token=sys.argv[2])
