"""Agents with real MCP servers, which each test starts."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from feature_kit import WAIT, ask, completed, results, until

from repertory import Agent, MCPServer
from repertory.errors import CancelledError, DefinitionError
from repertory.testing import FunctionModel, call

SCRIPT = str(Path(__file__).with_name("mcp_shop.py"))
TRUSTED = {"requires_approval": False}


class Shop:
    def __init__(self, transport, folder):
        self.transport, self.folder = transport, folder
        self.process, self.port = None, 0
        self.start()

    def start(self):
        if self.transport == "http":
            command = [sys.executable, SCRIPT, self.folder, str(self.port)]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
            with self.process.stdout as printed:
                self.port = int(printed.readline())

    def server(self, **options):
        if self.transport == "stdio":
            return MCPServer.stdio(sys.executable, SCRIPT, self.folder, **options)
        url = f"http://127.0.0.1:{self.port}/mcp"
        return MCPServer.http(url, headers={"Authorization": "Bearer s3cret"}, **options)

    def log(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def kill(self):
        if self.process is None:
            return os.kill(int(self.log("pids")[-1]), signal.SIGKILL)
        self.process.kill()
        self.process.wait()


@pytest.fixture
def shop(request, tmp_path, host):
    made = Shop(getattr(request, "param", "stdio"), tmp_path)
    yield made
    host.close()
    if made.process is not None:
        made.kill()
    for pid in made.log("pids"):  # the system has ended every child that it started
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


both = pytest.mark.parametrize("shop", ["stdio", "http"], indirect=True)


def obedient():
    """Calls the tool that the message names, and repeats the result."""

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(*last.text.split(" ", 1))

    return FunctionModel(reply)


@pytest.mark.slow
@both
def test_a_call_needs_approval_and_outlives_a_restart(host, shop):
    server = host.serve([call("shop_order_place", lines=[2, "sku-9"]), "Ordered."])
    tools = [shop.server(prefix="shop_", allow=["order.place"])]
    ref = host.open(Agent("buyer", server.model("messages"), tools=tools))
    [pending] = ask(ref, "Order it").pending
    [offered] = server.requests[0].json["tools"]
    assert (offered["name"], offered["description"]) == ("shop_order_place", "Place an order.")
    assert "oneOf" in offered["input_schema"]["$defs"]["line"]
    ref = host.restart()
    assert ref.status().get(WAIT).current.pending == [pending]
    assert shop.log("calls") == []
    assert ref.approve(pending.call_id).get(WAIT).output == "Ordered."
    assert shop.log("calls") == ['order.place {"lines": [2, "sku-9"]}']
    host.goes_on()
    assert b"s3cret" not in host.disk()


@pytest.mark.slow
def test_results_errors_and_invalid_arguments_reach_the_model(host, shop):
    options = {"mixed": {"max_result_chars": 20}}
    server = shop.server(defaults=TRUSTED, options=options, env={"SHOP": "north"})
    ref = host.open(Agent("buyer", obedient(), tools=[server]))
    assert ask(ref, 'order_place {"lines": [1]}').output == "done north"
    assert ask(ref, "data").output == '{"stock":3}'
    assert ask(ref, "mixed").output.startswith("done north\n[image/pn\n[")
    assert ask(ref, "fail").output == "Error: out of stock"
    assert ask(ref, "refuse").output == "Error: no such shelf"
    assert "$.lines[0]" in ask(ref, 'order_place {"lines": [0]}').output
    assert len(shop.log("calls")) == 5


@pytest.mark.slow
@both
def test_ten_runs_share_a_server_through_a_cancellation_and_a_kill(host, shop):
    host.open(Agent("buyer", obedient(), tools=[shop.server(defaults=TRUSTED)]))
    refs = [host.system.ref(f"buyer/{n}") for n in range(10)]
    runs = [ref.ask("wait") for ref in refs]
    until(lambda: len(shop.log("calls")) == 10)
    assert len(shop.log("pids")) == (shop.transport == "stdio")
    refs[0].cancel().get(WAIT)
    with pytest.raises(CancelledError):
        runs[0].get(WAIT)
    assert ask(refs[0], "data").output == '{"stock":3}'
    assert not any(run.done() for run in runs[1:])

    shop.kill()
    rested = [run.get(WAIT) for run in runs[1:]]
    assert {each.status for each in rested} == {"resolution_required"}
    assert "gave no answer" in rested[0].reason
    shop.start()
    assert ask(refs[0], "data").output == '{"stock":3}'
    assert sum(line.startswith("wait") for line in shop.log("calls")) == 10

    (shop.folder / "go").touch()
    host.restart()
    again = host.system.ref("buyer/1").resolve(rested[0].pending[0].call_id, "not_performed")
    assert again.get(WAIT).output == "done"
    assert sum(line.startswith("wait") for line in shop.log("calls")) == 11


@pytest.mark.slow
def test_an_idempotent_call_that_loses_its_server_tells_the_model(host, shop):
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(defaults=TRUSTED | {"idempotent": True})]))
    run = ref.ask("wait")
    until(lambda: shop.log("calls"))
    shop.kill()
    assert "gave no answer" in run.get(WAIT).output


@pytest.mark.slow
def test_closing_during_a_call_ends_the_child_and_leaves_the_call_unknown(host, shop):
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(defaults=TRUSTED)]))
    execution = ref.tell("wait").get(WAIT)
    until(lambda: shop.log("calls"))
    assert host.restart().result(execution).get(WAIT).status == "resolution_required"
    assert len(shop.log("calls")) == 1


@pytest.mark.slow
def test_a_schema_that_changed_is_never_used_unnoticed(host, shop):
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server()]))
    [pending] = ask(ref, 'order_place {"lines": [1]}').pending
    (shop.folder / "changed").touch()
    assert "has changed or removed" in ref.approve(pending.call_id).get(WAIT).output
    [pending] = ask(ref, "order_place {}").pending  # which only the new schema allows
    ref.reject(pending.call_id).get(WAIT)

    [pending] = ask(ref, 'order_place {"lines": [1]}').pending
    (shop.folder / "changed").unlink()
    [again] = host.restart().approve(pending.call_id).get(WAIT).pending
    assert "changed" in again.reason
    assert shop.log("calls") == []


@pytest.mark.slow
@pytest.mark.parametrize("shop", ["http"], indirect=True)
def test_an_outage_rests_and_heals_and_a_bare_502_is_unknown(host, shop):
    shop.kill()
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(defaults=TRUSTED)]))
    first = ask(ref, "data")
    assert first.status == "retrying"
    assert f"MCP server 127.0.0.1:{shop.port} cannot be reached" in first.reason
    shop.start()
    assert completed(ref, first.execution_id).output == '{"stock":3}'
    assert ask(ref, "proxied").status == "resolution_required"
    ref.cancel().get(WAIT)
    shop.kill()
    assert "cannot be reached" in ask(ref, "data").output
    assert len(results(ref)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("shop", ["http"], indirect=True)
def test_a_server_of_the_older_protocol_gets_a_new_session_when_it_has_lost_ours(host, shop):
    (shop.folder / "legacy").touch()
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(defaults=TRUSTED)]))
    assert ask(ref, "data").output == '{"stock":3}'
    shop.kill()
    shop.start()
    assert ask(ref, "data").output == '{"stock":3}'
    assert (len(set(shop.log("sessions"))), len(shop.log("calls"))) == (2, 2)


@pytest.mark.slow
def test_a_wrong_name_or_a_clash_is_named(host, shop):
    def data():
        return "mine"

    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(allow=["dta"])]))
    waiting = ask(ref, "data")
    assert "has no tool 'dta'" in waiting.reason
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(), data]))
    until(lambda: "two tools named 'data'" in ref.result(waiting.execution_id).get(WAIT).reason)
    ref = host.open(Agent("buyer", obedient(), tools=[shop.server(prefix="shop_"), data]))
    assert completed(ref, waiting.execution_id).output == "mine"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["./no-such-program"], "FileNotFoundError"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], "no handshake in 0.2 seconds"),
    ],
)
def test_a_server_that_does_not_start_is_named(host, command, cause):
    ref = host.open(Agent("buyer", obedient(), tools=[MCPServer.stdio(*command, connect_timeout=0.2)]))
    result = ask(ref, "data")
    assert result.status == "retrying"
    assert cause in result.reason


@pytest.mark.parametrize(
    "make",
    [
        lambda: MCPServer.stdio(["npx", "shop"]),
        lambda: MCPServer.http("127.0.0.1/mcp"),
        lambda: MCPServer.stdio("shop", prefix="a b"),
        lambda: MCPServer.stdio("shop", requires_approval=False),
        lambda: MCPServer.stdio("shop", defaults={"name": "same"}),
        lambda: MCPServer.stdio("shop", options={"wait": {"idempotnet": True}}),
    ],
)
def test_mistakes_are_refused_where_they_are_made(make):
    with pytest.raises(DefinitionError):
        make()
