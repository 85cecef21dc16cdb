"""What only a connection has: threads, forks, closing, and a server that goes away."""

import asyncio
import gc
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from http_kit import TOKEN, WAIT, running
from starlette.responses import RedirectResponse

import repertory
from repertory import ActorSystem, errors
from repertory.server import create_app
from tests.waiting import until


def said(ref):
    ref.ask("last").get(WAIT)
    return [message.text for message in ref.transcript().get(WAIT) if message.role == "user"][:-1]


def test_without_definitions_an_output_is_json_data(url, monkeypatch):
    monkeypatch.setenv("REPERTORY_TOKEN", TOKEN)
    with repertory.connect(url) as connection:
        assert connection.ref("pricer/1").ask("?").get(WAIT).output == {"cents": 5}


@pytest.mark.parametrize(
    "url",
    ["", "localhost:8765", "ftp://127.0.0.1", "http://me:secret@127.0.0.1", "http://:secret@127.0.0.1", None],
)
def test_a_bad_url(url):
    with pytest.raises(errors.InputError) as error:
        repertory.connect(url)
    assert "secret" not in str(error.value)


def test_threads_share_a_connection_and_each_keeps_its_order(url, name):
    with repertory.connect(url, TOKEN) as connection, ThreadPoolExecutor(4) as pool:
        ref = connection.ref(f"support/{name}")
        list(pool.map(lambda thread: [ref.tell(f"{thread} {n}") for n in range(20)], "abcd"))
        texts = said(ref)
    for thread in "abcd":
        assert [text for text in texts if text[0] == thread] == [f"{thread} {n}" for n in range(20)]


def test_closing_delivers_tells_and_stops_waiting_for_asks(url, system, shop, name):
    async def main():
        async with repertory.connect(url, TOKEN) as connection:
            ref = connection.ref(f"support/{name}")
            return ref, ref.ask("hold"), ref.events(), [ref.tell(str(n)) for n in range(5)]

    ref, asked, events, told = asyncio.run(main())
    assert all(future.get(0).startswith("exec_") for future in told)
    for attempt in (lambda: asked.get(0), lambda: ref.tell("late")):
        with pytest.raises(errors.ClosedError):
            attempt()
    assert list(events) == []
    shop.go.set()
    assert said(system.ref(ref.address)) == ["hold", *"01234"]


def test_a_forgotten_connection_delivers_and_then_lets_go_of_its_thread(url, name):
    before = set(threading.enumerate())
    assert repertory.connect(url, TOKEN).ref(f"support/{name}").tell("hi").get(WAIT)
    started = [each for each in set(threading.enumerate()) - before if each.name == "repertory-client"]
    until(lambda: gc.collect() >= 0 and not any(each.is_alive() for each in started))


def test_closing_a_stream_ends_it_at_both_sides(url, system, name):
    listening = system._shell.feeds._feeds
    with repertory.connect(url, TOKEN) as connection, ThreadPoolExecutor(1) as pool:
        events = connection.ref(f"support/{name}").events()
        reading = pool.submit(list, events)
        until(lambda: f"support/{name}" in listening)
        events.close()
        assert reading.result(WAIT) == []
        until(lambda: f"support/{name}" not in listening)


FORKS = """
import os, sys, repertory
assert "aiohttp" not in sys.modules and "repertory.client" not in sys.modules
ref = repertory.connect(sys.argv[1]).ref("support/forked")
events = ref.events()
ref.ask("parent").get(60)
for n in range(2):
    if (pid := os.fork()) == 0:
        ref.tell(f"child {n}")  # leaving the process delivers it
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0
ref.ask("parent again").get(60)
while getattr(next(events), "text", "") != "echo parent again":
    pass
"""


@pytest.mark.slow
def test_a_connection_works_on_both_sides_of_a_fork(url, system):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKS, url]
    done = subprocess.run(
        command, env=os.environ | {"REPERTORY_TOKEN": TOKEN}, capture_output=True, timeout=100
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert said(system.ref("support/forked")) == ["parent", "child 0", "child 1", "parent again"]


def test_nothing_is_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with repertory.connect(f"http://127.0.0.1:{reserved.getsockname()[1]}", TOKEN) as connection:
            with pytest.raises(errors.UnreachableError):
                connection.ref("support/x").ask("hi").get(WAIT)
            with pytest.raises(errors.UnreachableError):
                next(connection.ref("support/x").events())


def test_a_redirect_is_not_followed(url):
    with (
        running(RedirectResponse(f"{url}/api/batch", 307)) as other,
        repertory.connect(other, TOKEN) as connection,
        pytest.raises(errors.UnreachableError, match="307"),
    ):
        connection.ref("support/x").ask("hi").get(WAIT)


def test_a_broken_connection_fails_an_ask_and_events_rejoin(system, shop, name):
    app = create_app(system, token=TOKEN)
    with running(app) as url:
        connection = repertory.connect(url, TOKEN)
        ref = connection.ref(f"support/{name}")
        events, asked = ref.events(), ref.ask("hold", key="k")
        assert next(events).tool == "hold"
    with pytest.raises(errors.UnreachableError):
        asked.get(WAIT)
    shop.go.set()
    with running(app, int(url.rpartition(":")[2])), connection:
        assert ref.ask("hold", key="k").get(WAIT).output == "done: held"
        assert [type(next(events)).__name__ for _ in range(3)] == [
            "ToolResult",
            "AssistantMessage",
            "Finished",
        ]


def test_a_closed_system_says_so(tmp_path, shop):
    system = ActorSystem(tmp_path, shop.definitions).start()
    with running(create_app(system, token=TOKEN)) as url, repertory.connect(url, TOKEN) as connection:
        ref = connection.ref("support/x")
        events = ref.events()
        ref.ask("hi").get(WAIT)
        assert next(events).text == "echo hi"
        system.close()
        assert len(list(events)) <= 1
        with pytest.raises(errors.ClosedError):
            ref.ask("hi").get(WAIT)
