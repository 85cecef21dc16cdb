"""What holds for a child, whichever pattern started it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from together_kit import PATTERNS, WAIT, Stuck, agent, behind_triage, paying, texts

from repertory import ActorSystem, Filters, Persistence, ToolContext, errors, tool
from repertory.events import ApprovalNeeded, TextDelta, ToolCall, ToolResult
from repertory.testing import call


@pytest.fixture(params=PATTERNS)
def pattern(request):
    return PATTERNS[request.param]


def using(function):
    def answer(messages):
        return messages[-1].text if messages[-1].role == "tool" else call(function.__name__)

    return agent("worker", answer, tools=[function])


def model_requests(system):
    agents = [each for each in system.definitions.values() if hasattr(each, "model")]
    return [request for each in agents for request in each.model.requests]


def test_an_approval_is_answered_at_the_hosts_address_after_a_restart(tmp_path, pattern):
    paid = []
    top = pattern.around(paying("worker", paid))
    with ActorSystem(tmp_path, [top]) as system:
        waiting = system.ref(top, "a").ask(pattern.message).get()
    [pending] = waiting.pending
    assert (waiting.status, pending.tool, paid) == ("suspended", "pay", [])
    assert waiting.usage.model_calls == len(model_requests(system))
    with Persistence(tmp_path) as stored:
        assert len(stored.pending()) == 1
    with ActorSystem(tmp_path, [top]) as system:
        result = system.ref(top, "a").approve(pending.call_id).get()
        assert system.ref(top, "a").approve(pending.call_id).get().execution_id == result.execution_id
    requests = model_requests(system)
    assert "paid " in repr(result.output) and len(paid) == result.usage.tool_calls == 1
    assert result.usage.model_calls == len(requests) == 2 + pattern.other_model_calls
    assert result.usage.input_tokens == sum(len(each.body) // 4 for each in requests)
    with ActorSystem(tmp_path, [top]) as system:
        assert system.ref(top, "a").ask(pattern.message).get().status == "suspended"


def test_a_late_approval_after_cancelling_is_refused(tmp_path, pattern):
    paid = []
    top = pattern.around(paying("worker", paid))
    with ActorSystem(tmp_path, [top]) as system:
        ref = system.ref(top, "a")
        [pending] = ref.ask(pattern.message).get().pending
        ref.cancel()
        [fresh] = ref.ask(pattern.message).get().pending
        with pytest.raises(errors.RefusedError):
            ref.approve(pending.call_id).get()
        assert "not today" in repr(ref.reject(fresh.call_id, "not today").get().output)
    assert paid == []


KILLED = """
import os, signal, sys
from test_every_pattern import PATTERNS, ActorSystem, using

def charge():
    os.kill(os.getpid(), signal.SIGKILL)

pattern = PATTERNS[sys.argv[2]]
top = pattern.around(using(charge))
with ActorSystem(sys.argv[1], [top]) as system:
    system.ref(top, "a").ask(pattern.message, key="k").get()
"""


@pytest.mark.parametrize(
    "name", [each if each == "nested" else pytest.param(each, marks=pytest.mark.slow) for each in PATTERNS]
)
def test_a_call_cut_short_by_a_kill_is_resolved_at_the_hosts_address(tmp_path, name):
    def charge():
        pytest.fail("it ran again")

    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, name], cwd=Path(__file__).parent)
    assert killed.returncode == -signal.SIGKILL
    pattern = PATTERNS[name]
    top = pattern.around(using(charge))
    with ActorSystem(tmp_path, [top]) as system:
        ref = system.ref(top, "a")
        waiting = ref.ask(pattern.message, key="k").get(WAIT)
        assert waiting.status == "resolution_required"
        result = ref.resolve(waiting.pending[0].call_id, "succeeded", result="charged").get()
    assert "charged" in repr(result.output)
    assert result.usage.model_calls == 2 + pattern.other_model_calls
    assert len(model_requests(system)) == result.usage.model_calls - waiting.usage.model_calls


@pytest.mark.parametrize("name", ["handoff", "dispatch", "team", "findings"])
def test_a_retry_goes_on_from_the_failure_also_through_a_runner(tmp_path, name):
    ran, replies = [], iter([call("note"), errors.AuthError("no key"), "finished"])
    worker = agent("worker", lambda messages: next(replies), tools=[tool(lambda: ran.append(1), name="note")])
    pattern, desk = PATTERNS[name], behind_triage(worker)
    top = desk if name == "handoff" else pattern.around(desk)
    with ActorSystem(tmp_path, [top]) as system:
        with pytest.raises(errors.AuthError) as caught:
            system.ref(top, "a").ask(pattern.message).get()
        assert "finished" in repr(system.ref(top, "a").retry(caught.value.execution_id).get().output)
    assert ran == [1] and texts(worker) == texts(worker, -2)


@pytest.mark.parametrize("name", ["handoff", "delegation", "dispatch", "team", "findings"])
def test_the_systems_input_filters_run_before_anything_is_stored(tmp_path, name):
    top = PATTERNS[name].around(agent("worker", lambda messages: "ok"))
    message = ["card 4242", ["again 4242"]] if name == "dispatch" else "card 4242"
    hiding = Filters(input=[lambda text: text.replace(" 4242", " *")])
    with ActorSystem(tmp_path, [top], filters=hiding) as system:
        system.ref(top, "a").ask(message).get()
        journal = repr(system.ref(top, "a").journal().get())
    assert "card *" in journal and " 4242" not in journal


def test_cancellation_flows_down(tmp_path, pattern):
    stuck = Stuck()
    top = pattern.around(agent("worker", stuck.wait))
    with ActorSystem(tmp_path, [top]) as system:
        run = system.ref(top, "a").ask(pattern.message)
        assert stuck.entered.wait(WAIT) and system.ref(top, "a").cancel().get()
        assert stuck.cancelled.wait(WAIT)
        with pytest.raises(errors.CancelledError):
            run.get()


def test_the_childs_events_appear_in_the_stream_and_its_tools_see_the_context(tmp_path, pattern):
    def whose(ctx: ToolContext) -> str:
        return f"for {ctx.context['tenant']}"

    top = pattern.around(using(whose))
    with ActorSystem(tmp_path, [top]) as system:
        events = list(system.ref(top, "a").stream(pattern.message, context={"tenant": "acme"}))
    own = [event for event in events if event.address.startswith("~worker/")]
    assert [type(event) for event in own[:2]] == [ToolCall, ToolResult]
    assert "".join(event.text for event in own if isinstance(event, TextDelta)) == "for acme"
    assert events[-1].result.status == "completed"


def test_a_stream_ends_at_the_childs_approval(tmp_path, pattern):
    top = pattern.around(paying("worker", []))
    with ActorSystem(tmp_path, [top]) as system:
        events = list(system.ref(top, "a").stream(pattern.message))
    assert [e.pending for e in events if isinstance(e, ApprovalNeeded)] == events[-1].result.pending != []
