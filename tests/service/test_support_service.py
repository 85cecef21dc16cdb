"""The example service, through a deploy in which two processes overlap on one socket and one store."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import count

import pytest
import uvicorn

from examples.support_service import create_app
from repertory import Persistence
from repertory.testing import call
from repertory.testing.strict_server import Status
from tests.agent.rig import PATIENCE, exit_code, fork, until


class Backend:
    def __init__(self, ledger):
        self.ledger = ledger

    def pay(self, tenant, order, key):
        self.ledger.write(f"paying {tenant} {order}")
        until(lambda: "the bank answers" in self.ledger.read())

    def page(self, tenant, text, key):
        self.ledger.write(f"page {tenant}: {text}")


class Service:
    def __init__(self, rig):
        self.rig, self.processes = rig, []
        self.listener = socket.create_server(("127.0.0.1", 0))

    def start(self):
        def serve():
            ledger = self.rig.ledger
            app = create_app(self.rig.store, Backend(ledger), self.rig.server.model(max_concurrency=4))
            # Requests in flight are cut short, so that only `grace` protects the tool.
            config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0)
            ledger.write(f"starting {os.getpid()}")
            uvicorn.Server(config).run([self.listener])

        self.processes.append(pid := fork(serve))
        until(lambda: f"starting {pid}" in self.rig.ledger.read())
        return pid

    def wait(self, pid):
        self.processes.remove(pid)
        assert exit_code(pid) in (0, -signal.SIGTERM)

    def request(self, method, path, tenant="acme", **body):
        connection = HTTPConnection(*self.listener.getsockname(), timeout=PATIENCE)
        headers = {"X-Tenant": tenant, "X-User": "manager", "Content-Type": "application/json"}
        try:
            connection.request(method, f"/chats/{path}", json.dumps(body) if body else None, headers)
            response = connection.getresponse()
            data = response.read()
            return response.status, json.loads(data) if response.status != 500 else data
        except ConnectionError:
            return 503, None
        finally:
            connection.close()

    def insist(self, *arguments, **body):
        """As a client does: send again after a broken connection or a server that is going away."""
        return until(lambda: (answer := self.request(*arguments, **body))[0] not in (500, 503) and answer)[1]

    def ask(self, chat, text, **options):
        sent = self.insist("POST", f"{chat}/messages", text=text, key=text, **options)
        return self.insist("GET", f"{chat}/executions/{sent['execution_id']}")


@pytest.fixture
def service(rig):
    service = Service(rig)
    yield service
    service.listener.close()
    for pid in service.processes:
        os.kill(pid, signal.SIGKILL)
        exit_code(pid)


def test_a_deploy_loses_no_message_and_leaves_no_unknown_outcome(rig, service):
    deployed, sent = threading.Event(), {"acme": [], "globex": []}

    def chatter(tenant):
        for number in count():
            last = deployed.is_set()
            text = f"{tenant} {number}"
            execution_id = service.insist("POST", "2/messages", tenant, text=text, key=text)["execution_id"]
            sent[tenant].append(text)
            assert service.insist("GET", f"2/executions/{execution_id}", tenant)["output"] == f"echo: {text}"
            if last:
                return

    old = service.start()
    rig.script.append(call("refund", order="A17"))
    call_id = service.ask(1, "Refund A17")["pending"][0]["call_id"]
    until(lambda: "page acme: support/acme/1 is suspended" in rig.ledger.read())
    with ThreadPoolExecutor(3) as pool:
        try:
            chats = [pool.submit(chatter, tenant) for tenant in sent]
            approval = pool.submit(service.request, "POST", f"1/calls/{call_id}/approve")
            until(lambda: "paying acme A17" in rig.ledger.read() and all(sent.values()))
            service.start()
            os.kill(old, signal.SIGTERM)
            assert approval.result()[0] >= 500  # the old process is draining, with the tool still running
            rig.ledger.write("the bank answers")
            service.wait(old)
        finally:
            deployed.set()
    for chat in chats:
        chat.result()

    assert service.insist("POST", f"1/calls/{call_id}/approve")["output"] == "Order A17 is refunded."
    assert len(service.insist("GET", "1")["scheduled"]) == 1
    assert rig.ledger.read().count("paying acme A17") == 1
    with Persistence(rig.store) as stored:
        assert "call_unknown" not in [entry.type for entry in stored.journal("support/acme/1")]
        for tenant, texts in sent.items():
            turns = [each for text in texts for each in (text, f"echo: {text}")]
            assert [message.text for message in stored.transcript(f"support/{tenant}/2")] == turns


def test_busy_retry_follow_up_and_tenants_over_http(rig, service):
    service.start()
    rig.script.append(call("refund", order="A17"))
    waiting = service.ask(1, "Refund A17")
    assert service.request("GET", "1")[1]["current"] == waiting
    approve = f"1/calls/{waiting['pending'][0]['call_id']}/approve"
    assert service.request("POST", approve, "globex")[0] == 409
    assert service.request("POST", "1/messages", text="hi", key="a", if_busy="reject")[1]["code"] == "busy"
    assert service.ask(1, "never mind", if_busy="interrupt")["output"] == "echo: never mind"
    assert service.request("POST", approve)[0] == 409

    rig.script.append(Status(401))
    failed = service.ask(1, "hello")
    assert failed["code"] == "model_auth"
    assert service.insist("POST", f"1/executions/{failed['execution_id']}/retry")["output"] == "echo: hello"
    assert service.ask(1, "later", after=3600)["status"] == "queued"
    assert rig.server.requests[-1].json["messages"][0]["content"] == "You work for acme."
