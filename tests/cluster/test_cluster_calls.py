"""What a ref can do on two hosts while nothing fails. One cluster serves all of these."""

import asyncio
import os
import subprocess
import sys
import threading
from dataclasses import dataclass

import msgspec
import pytest

from repertory import END, ActorSystem, Agent, Handoff, HandoffRunner, ToolContext, Workflow
from repertory.errors import (
    CallFailedError,
    CancelledError,
    ClosedError,
    DefinitionError,
    InputError,
    KeyConflictError,
    NotFoundError,
    OwnershipError,
)
from repertory.events import TextDelta, ToolCall, ToolResult
from repertory.maintenance import expire
from repertory.testing import FunctionModel, call
from tests.cluster.cluster_kit import (
    WAIT,
    Office,
    address_on,
    eventually,
    holder_of,
    inputs_at,
    new_clerk,
    obey,
    say,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@dataclass
class Order:
    paid: bool = False


def definitions():
    clerk = new_clerk()
    triage = Agent("triage", FunctionModel(lambda request: call("transfer_to_expert", responsibility="all")))
    expert = Agent("expert", FunctionModel(lambda request: str(os.getpid())))
    boss = Agent("boss", FunctionModel(boss_model), tools=[clerk.as_tool()])
    order = Workflow("order", Order)
    order.wait_state("unpaid")
    order.state("pay", lambda state: {"paid": True})
    order.transition("unpaid", "pay", on="payment")
    order.transition("pay", END)
    return [clerk, boss, order, HandoffRunner("desk", main=triage, handoffs=[Handoff(triage, expert)])]


def boss_model(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("clerk", input=last.text)


@pytest.fixture(scope="module")
def office(tmp_path_factory):
    return Office(tmp_path_factory.mktemp("office"))


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.new_url()


@pytest.fixture(scope="module")
def cluster(Cluster, url, office):
    from ray import cloudpickle

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as if this file were a script

    def throw(text: str) -> str:
        raise ValueError(text)

    def by_closure(ctx: ToolContext, text: str) -> list[str]:
        return [type(event).__name__ for event in office.system.ref(text).stream("say hi")]

    local = Agent("local", FunctionModel(obey), tools=[throw, by_closure])
    office.system = Cluster(
        url, [*definitions(), local], office, on_result=office.note_result, frozen_after=30
    )
    with office.system:
        yield office.system


def test_addresses_are_spread_over_the_hosts(cluster):
    pids = [{say(cluster, address_on(host), "pid") for _ in range(4)} for host in (0, 1)]
    assert [len(each) for each in pids] == [1, 1] and pids[0] != pids[1]


def test_the_private_ray_is_on_loopback_and_has_no_api_server(cluster):
    import ray

    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert cluster.ray_address.startswith("127.0.0.1:")
    started = ray._private.worker._global_node.all_processes
    assert "raylet" in started and "dashboard" not in started


def test_keys_approvals_and_reads(cluster, office):
    ref = cluster.ref(address_on(1))
    suspended = ref.ask("refund 7", key="k").get(WAIT)
    assert ref.status().get(WAIT).status == suspended.status == "suspended"
    assert ref.approve(suspended.pending[0].call_id).get(WAIT).output == "refunded"
    assert ref.ask("refund 7", key="k").get(WAIT).execution_id == suspended.execution_id
    assert office.lines("refund") == ["refund 7"]
    assert [each.role for each in ref.transcript().get(WAIT)] == ["user", "assistant", "tool", "assistant"]
    assert [each.exact for each in ref.model_calls().get(WAIT)] == [True, True]


def test_errors_keep_their_type_and_execution(cluster, office):
    ref = cluster.ref(address_on(0, name="local"))
    execution_id = ref.tell("throw oops", key="k").get(WAIT)
    with pytest.raises(CallFailedError, match="oops"):
        ref.result(execution_id).get(WAIT)
    with pytest.raises(KeyConflictError) as conflict:
        ref.ask("say another", key="k").get(WAIT)
    assert conflict.value.execution_id == execution_id
    with pytest.raises(NotFoundError):
        ref.result("exec_none").get(WAIT)
    with pytest.raises(InputError):
        ref.journal(limit=-1).get(WAIT)


def test_cancel_takes_the_current_execution(cluster, office):
    ref = cluster.ref(address_on(0))
    held, queued = ref.ask("hold cancelled"), ref.ask("say next")
    holder_of(office, "cancelled")
    assert ref.cancel().get(WAIT) is True
    office.open_gate("cancelled")
    with pytest.raises(CancelledError):
        held.get(WAIT)
    assert queued.get(WAIT).output == "say next"


def test_each_threads_messages_stay_in_order(cluster):
    address = address_on(1)

    def send(thread):
        for future in [cluster.ref(address).ask(f"say {thread} {number}") for number in range(15)]:
            future.get(WAIT)

    threads = [threading.Thread(target=send, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    inputs = inputs_at(cluster, address)
    for name in "abc":
        assert [each for each in inputs if f" {name} " in each] == [f"say {name} {n}" for n in range(15)]


def test_a_tools_sends_and_timers_cross_hosts(cluster, office):
    sender, receiver = address_on(0), address_on(1)
    say(cluster, sender, f"forward {receiver} 0 sent1 sent2 sent3")
    say(cluster, sender, f"forward {receiver} 0.3 sent4")
    eventually(lambda: office.lines("charge sent4"))
    assert office.lines("charge sent") == [f"charge sent{number}" for number in (1, 2, 3, 4)]


def test_tools_ask_other_addresses_and_a_cycle_is_an_error(cluster):
    first, near, far, last = address_on(0), address_on(0), address_on(1), address_on(0)
    assert say(cluster, first, f"consult {far} consult {near} say hi") == "say hi"
    assert say(cluster, first, f"consult {first} say hi") == "deadlock"
    assert say(cluster, first, f"consult {far} consult {first} say hi") == "deadlock"
    assert say(cluster, far, f"consult {near} consult {last} consult {far} say hi") == "deadlock"
    assert "Finished" in say(cluster, address_on(0, name="local"), f"by_closure {far}")


def test_streams_and_events(cluster):
    ref = cluster.ref(address_on(1))
    watched = ref.events()
    events = list(ref.stream("charge streamed"))
    assert [type(each) for each in events if type(each) in (ToolCall, ToolResult)] == [ToolCall, ToolResult]
    assert "".join(each.text for each in events if type(each) is TextDelta) == events[-1].result.output
    stored = [each.position for each in events if each.position]
    for stream in watched, ref.events(0):
        positions = (each.position for each in stream if each.position)
        assert [next(positions) for _ in stored] == stored


def test_on_result_runs_on_the_host(cluster, office):
    execution_id = cluster.ref(address_on(1)).tell("say hi").get(WAIT)
    eventually(lambda: office.lines(f"result {execution_id} completed"))


@pytest.mark.parametrize("host", [0, 1])
def test_children_handoffs_and_workflows(cluster, host):
    pid = say(cluster, address_on(host), "pid")
    assert say(cluster, address_on(host, name="boss"), "pid") == pid
    desk = cluster.ref(address_on(host, name="desk"))
    answered = desk.ask("hi").get(WAIT)
    assert (answered.agent, answered.output) == ("expert", pid)
    order = cluster.ref(address_on(host, name="order"))
    assert order.ask({}).get(WAIT).status == "waiting"
    assert order.signal("payment").get(WAIT).output == Order(paid=True)


def test_listing_and_purging_cover_every_host(cluster):
    addresses = [address_on(host, name="local") for host in (0, 1)]
    for address in addresses:
        say(cluster, address, "say hi")
    assert expire(cluster, 0, prefix="~local/") == 0
    assert expire(cluster, 0, prefix="local/") >= 2
    assert [inputs_at(cluster, address) for address in addresses] == [[], []]


def test_another_process_attaches_and_leaves(cluster):
    addresses = [address_on(0), address_on(1)]
    code = f"""
from repertory.cluster import Cluster
from tests.cluster.cluster_kit import new_clerk
cluster = Cluster.attach([new_clerk()], ray_address={cluster.ray_address!r}).start()
for address in {addresses}:
    cluster.ref(address).tell("say attached")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=WAIT)
    assert done.returncode == 0, done.stderr
    for address in addresses:
        say(cluster, address, "say after")
        assert inputs_at(cluster, address) == ["say attached", "say after"]


def test_the_http_app_serves_an_attached_cluster(Cluster, cluster):
    import uvicorn

    from repertory import connect
    from repertory.server import create_app

    async def main():
        async with Cluster.attach(definitions) as attached:
            config = uvicorn.Config(create_app(attached, token="t" * 32), "127.0.0.1", 0, log_level="error")
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve())
            await asyncio.to_thread(eventually, lambda: server.started)
            try:
                await asyncio.to_thread(use, server.servers[0].sockets[0].getsockname()[1])
            finally:
                server.should_exit = True
                await serving

    def use(port):
        with connect(f"http://127.0.0.1:{port}", token="t" * 32) as client:
            for address in address_on(0), address_on(1):
                assert say(client, address, "pid") == say(cluster, address, "pid")
                assert list(client.ref(address).stream("say hi"))[-1].result.output == "say hi"

    asyncio.run(main())


def test_a_store_and_a_name_have_one_owner(Cluster, cluster, url):
    with pytest.raises(OwnershipError):
        ActorSystem(url, [new_clerk()]).start()
    with pytest.raises(OwnershipError, match="attach"):
        Cluster(url, [new_clerk()]).start()
    with pytest.raises(OwnershipError, match="pid"):
        Cluster(url, [new_clerk()], name="second").start()
    with pytest.raises(ClosedError, match="second"):
        Cluster.attach([new_clerk()], name="second").start()
    assert say(cluster, address_on(0), "say hi") == "say hi"


def test_mistakes_are_named(Cluster, postgres_url):
    with pytest.raises(InputError, match="postgresql"):
        Cluster("./data", [new_clerk()])
    with pytest.raises(InputError, match="1 to 64"):
        Cluster(postgres_url, [new_clerk()], hosts=65)
    with pytest.raises(DefinitionError, match="make_deps"):
        Cluster(postgres_url, [new_clerk()], threading.Lock(), name="mistaken").start()
    with pytest.raises(DefinitionError, match="Local is a Struct"):
        Cluster(postgres_url, [], msgspec.defstruct("Local", ["field"]), name="mistaken").start()
    with pytest.raises(DefinitionError, match="ZeroDivisionError"):
        Cluster(postgres_url, [new_clerk()], make_deps=lambda: 1 / 0, hosts=1, name="mistaken").start()
