"""`serve` and its kin, in processes of their own."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from http_kit import TOKEN, WAIT, Curl, frames

import repertory
from repertory import ActorSystem, Persistence, errors
from repertory.server import serve
from tests.waiting import until

HERE = Path(__file__).parent
HOST = """
import asyncio, contextlib, os, socket, sys, uvicorn
from repertory import ActorSystem, Agent
from repertory.server import create_app, serve, serve_inspector
from repertory.testing import ScriptedModel, call

async def slow() -> str:
    '''Ends when the test says so.'''
    while not os.path.exists(sys.argv[1] + "/go"):
        await asyncio.sleep(0.01)
    return "in time"

agent = Agent("a", ScriptedModel([call("slow"), "done"]), tools=[slow])
system = ActorSystem(sys.argv[1] + "/store", [agent], grace=60)
"""
MOUNTED = """
from starlette.applications import Starlette
from starlette.routing import Mount

@contextlib.asynccontextmanager
async def lifespan(app):
    async with system:
        yield
    print("closed", flush=True)

listener = socket.create_server(("127.0.0.1", 0))
print(f"at http://127.0.0.1:{listener.getsockname()[1]}/agents\\n", file=sys.stderr, flush=True)
site = Starlette(routes=[Mount("/agents", create_app(system, token="test-token"))], lifespan=lifespan)
uvicorn.Server(uvicorn.Config(site, log_config=None)).run([listener])
"""


@contextmanager
def host(code, folder, token=TOKEN):
    command, pipe = [sys.executable, "-c", HOST + code, str(folder)], subprocess.PIPE
    environment = os.environ | {"REPERTORY_TOKEN": token}
    with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process, process.stderr.readline().split()[-1], process.stderr.readline().strip()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("code", "number"),
    [
        ("serve(system, port=0)", signal.SIGTERM),
        pytest.param("serve(system.start(), port=0)", signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_a_signal_gives_tools_their_grace_while_clients_listen(tmp_path, code, number):
    with host(code, tmp_path, token="") as (process, url, link):
        token = link.partition("#token=")[2]
        assert url.startswith("http://127.0.0.1:") and len(token) >= 32
        curl = Curl(url, {"Authorization": f"Bearer {token}"})
        with curl.open("/api/actors/a/1/events"), repertory.connect(url, token) as connection:
            ref = connection.ref("a/1")
            stream = ref.stream("go")
            until(lambda: "call_started" in [entry.type for entry in ref.journal().get(WAIT)])
            process.send_signal(number)
            until(lambda: curl("actors/a/1/tell", {"message": "late", "if_busy": "reject"})[0] == 503)
            (tmp_path / "go").touch()
            with pytest.raises(errors.ClosedError):
                list(stream)
            assert (process.wait(WAIT), process.stderr.read()) == (0, "")
    with Persistence(tmp_path / "store") as store:
        assert [entry.fact.value for entry in store.journal("a/1") if entry.type == "call_ended"] == [
            "in time"
        ]


@pytest.mark.slow
def test_a_listening_client_does_not_hold_up_a_hosts_own_uvicorn(tmp_path):
    with host(MOUNTED, tmp_path) as (process, url, _), Curl(url).open("/api/actors/a/1/events") as response:
        assert response.status == 200
        process.terminate()
        assert process.communicate(timeout=WAIT)[0] == "closed\n"


@pytest.mark.slow
def test_the_inspector_reads_beside_the_owner(tmp_path, shop):
    code = "serve_inspector(sys.argv[1] + '/store', port=0)"
    with (
        ActorSystem(tmp_path / "store", shop.definitions) as system,
        host(code, tmp_path) as (process, url, link),
    ):
        curl = Curl(url)
        assert TOKEN not in link
        with curl.open("/api/actors/support/1/events") as response:
            [call] = system.ref("support/1").ask("refund").get(WAIT).pending
            assert next(frame["data"] for frame in frames(response) if "data" in frame)["tool"] == "refund"
            assert curl.ok("pending")[0]["call"]["call_id"] == call.call_id
            assert curl.refusal("actors/support/1/approve", {"call_id": call.call_id}) == (403, "forbidden")
            process.terminate()
            assert (process.wait(WAIT), process.stderr.read()) == (0, "")


def test_a_port_in_use_leaves_the_store_alone(tmp_path, shop):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(errors.InputError, match="cannot listen"),
    ):
        serve(ActorSystem(tmp_path / "store", shop.definitions), port=taken.getsockname()[1])
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_four_gunicorn_workers_share_one_host(tmp_path):
    command = [sys.executable, HERE.parents[1] / "examples" / "gunicorn_workers.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "4 workers took" in done.stdout
    assert done.stderr.count("Booting worker") == 4
