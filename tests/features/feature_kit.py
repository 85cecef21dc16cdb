"""A store that can be reopened, and strict servers that must never have refused a request."""

from contextlib import ExitStack

import pytest

from repertory import ActorSystem
from repertory.testing.strict_server import Status, StrictServer
from tests.waiting import until as until

WAIT = 60
LAST_WORD = "Are you still there?"
all_wires = pytest.mark.parametrize("wire", ["chat", "responses", "messages"])


class Host:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.system, self.servers = None, []

    def serve(self, script):
        """A server with these replies, or this function, that also answers `goes_on`."""
        replies = None if callable(script) else iter(script)

        def answer(request):
            if LAST_WORD.encode() in request.body:
                return "Yes."
            return script(request) if replies is None else next(replies, Status(400, "no reply is left"))

        self.servers.append(self._stack.enter_context(StrictServer(answer)))
        return self.servers[-1]

    def open(self, agent, **options):
        """Close the running system, if any, and return the same address in a new one."""
        self.close()
        self._last = agent, options
        self.system = ActorSystem(self.folder, [agent], **options).start()
        return self.system.ref(f"{agent.name}/one")

    def restart(self):
        agent, options = self._last
        return self.open(agent, **options)

    def goes_on(self):
        ref = self.restart()
        assert ask(ref, LAST_WORD).output == "Yes."
        assert all(each.exact for each in ref.model_calls().get(WAIT))

    def close(self):
        if self.system is not None:
            self.system.close(grace=0)

    def disk(self):
        self.close()
        return b"".join(path.read_bytes() for path in self.folder.rglob("*") if path.is_file())


@pytest.fixture
def host(tmp_path):
    with ExitStack() as stack:
        made = Host(tmp_path / "store", stack)
        stack.callback(made.close)
        yield made
        made.close()
        assert [fault for server in made.servers for fault in server.faults] == []


def ask(ref, message, **options):
    return ref.ask(message, **options).get(WAIT)


def said(ref):
    return [(each.role, each.text) for each in ref.transcript().get(WAIT)]


def results(ref):
    return [text for role, text in said(ref) if role == "tool"]


def seen(model, index=-1):
    """The texts in one request to a scripted model. Read them before its system closes."""
    return [message.text for message in model.requests[index].messages]


def completed(ref, execution_id):
    until(lambda: ref.result(execution_id).get(WAIT).status == "completed")
    return ref.result(execution_id).get(WAIT)


def turns(count, size=200):
    """A history in which each message starts with its role's letter and its turn."""
    return [
        {"role": role, "content": f"{role[0]}{turn} ".ljust(size, ".")}
        for turn in range(count)
        for role in ("user", "assistant")
    ]


def exchange(*answers, ids=None):
    ids = ids or [f"c{n}" for n in range(len(answers))]
    calls = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in ids]
    return [
        {"role": "assistant", "content": None, "tool_calls": calls},
        *(
            {"role": "tool", "content": text, "tool_call_id": id}
            for id, text in zip(ids, answers, strict=True)
        ),
    ]
