"""A real store, a strict model server, and a ledger of effects that outlives a killed process."""

import json
import os
import signal
import time
import traceback
from collections import deque

import pytest

from repertory import ActorSystem, Agent, Persistence
from repertory.testing import call
from repertory.testing.strict_server import StrictServer
from tests.waiting import until as until

PATIENCE = 60
ALICE = "desk/alice"


def calling(*names, **with_arguments):
    """A message that `obey` answers with these calls. An item may be a (name, arguments) pair."""
    pairs = [(name, {}) if isinstance(name, str) else name for name in names]
    return "call " + json.dumps([*pairs, *with_arguments.items()])


def obey(request):
    """Makes the calls that a message asks for, repeats their results, and echoes anything else."""
    messages, results = request.json["messages"], []
    while messages[-1]["role"] == "tool":
        results.insert(0, messages.pop()["content"])
    if results:
        return " | ".join(results)
    text = messages[-1]["content"]
    if text.startswith("call "):
        return [call(name, json.dumps(arguments)) for name, arguments in json.loads(text[5:])]
    return f"echo: {text}"


def ended(ref, execution_id):
    """The result of an execution that goes on by itself after it has come to rest."""
    until(lambda: ref.result(execution_id).get(PATIENCE).status == "completed")
    return ref.result(execution_id).get(PATIENCE)


def facts(ref, kind):
    return [entry.fact for entry in ref.journal().get(PATIENCE) if entry.type == kind]


def said(ref, role):
    return [message.text for message in ref.transcript().get(PATIENCE) if message.role == role]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fork(function):
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2 * PATIENCE)  # so that a failed test leaves no process behind
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Ledger:
    """Each line is one write, so a kill cannot tear it."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def write(self, line):
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def read(self):
        return self.path.read_text().splitlines()


class Rig:
    def __init__(self, folder):
        self.store = folder / "store"
        self.ledger = Ledger(folder / "ledger")
        self.script = deque()  # answers that come before `obey`'s; None leaves one to it
        self.server = StrictServer(lambda request: (self.script and self.script.popleft()) or obey(request))

    def agent(self, *tools, name="desk", **options):
        options.setdefault("model", self.server.model())
        return Agent(name, tools=tools, **options)

    def open(self, *definitions, **options):
        return ActorSystem(self.store, definitions, **options)

    def effect(self, name):
        """A plain tool that only writes its name in the ledger."""

        def function():
            self.ledger.write(name)
            return f"{name} done"

        function.__name__ = name
        return function

    def killed(self, definition, scenario, **options):
        """Run `scenario(alice)` in a process of its own, which something in it has to SIGKILL."""

        def host():
            with self.open(definition, **options) as system:
                scenario(system.ref(ALICE))
                time.sleep(PATIENCE)

        assert exit_code(fork(host)) == -signal.SIGKILL

    def journal_has(self, kind, count=1):
        with Persistence(self.store) as stored:
            return [entry.type for entry in stored.journal(ALICE)].count(kind) >= count

    def still_answers(self, *definitions, address=ALICE):
        """After a restart one more message is answered, and its request is rebuilt byte for byte."""
        with self.open(*definitions) as system:
            ref = system.ref(address)
            assert ref.ask("one more").get(PATIENCE).output == "echo: one more"
            calls = ref.model_calls().get(PATIENCE)
        assert all(each.exact for each in calls)
        assert calls[-1].request in [request.body for request in self.server.requests]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    with rig.server:
        yield rig
    assert rig.server.faults == []
