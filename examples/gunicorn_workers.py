"""Four gunicorn workers share one host, which owns the store.

In production these are two services:

    repertory serve gunicorn_workers:system
    gunicorn --workers 4 gunicorn_workers:app

Run as a script, this starts both, and talks to one conversation through every worker.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path

import repertory
from repertory.server import serve
from repertory.testing import FunctionModel

# The host
counter = repertory.Agent("counter", FunctionModel(lambda request: str(len(request.messages) // 2 + 1)))
system = repertory.ActorSystem(os.environ.get("STORE", "./data"), [counter])

# The workers. A connection may be made before gunicorn forks; the token comes from $REPERTORY_TOKEN.
agents = repertory.connect(os.environ.get("HOST_URL", "http://127.0.0.1:8765"))


def app(environ, start_response):
    turn = agents.ref("counter/shared").ask("Which turn is this?").get().output
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"{os.getpid()} {turn}".encode()]


def visit(port: int) -> list[str]:
    browser = HTTPConnection("127.0.0.1", port, timeout=60)
    browser.request("GET", "/")
    return browser.getresponse().read().decode().split()


def demonstrate(stack: ExitStack) -> None:
    def start(*arguments: str, **options) -> subprocess.Popen:
        process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], text=True, **options))
        stack.callback(process.terminate)
        return process

    os.environ["STORE"] = stack.enter_context(tempfile.TemporaryDirectory())
    os.environ["REPERTORY_TOKEN"] = secrets.token_urlsafe()
    host = start(__file__, "host", stderr=subprocess.PIPE)
    os.environ["HOST_URL"] = host.stderr.readline().split()[-1]
    door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    options = ["--workers=4", "--preload", f"--bind=fd://{door.fileno()}", "--no-control-socket"]
    start(
        "-m",
        "gunicorn",
        *options,
        "gunicorn_workers:app",
        cwd=Path(__file__).parent,
        pass_fds=[door.fileno()],
    )

    answers, visitors = [], stack.enter_context(ThreadPoolExecutor(8))
    while len({worker for worker, _ in answers}) < 4:
        answers += visitors.map(visit, [door.getsockname()[1]] * 8)
    assert sorted(int(turn) for _, turn in answers) == list(range(1, len(answers) + 1))
    print(f"4 workers took {len(answers)} turns of one conversation, each turn once")


if __name__ == "__main__":
    if sys.argv[1:] == ["host"]:
        serve(system, port=0)
    else:
        with ExitStack() as stack:
            demonstrate(stack)
