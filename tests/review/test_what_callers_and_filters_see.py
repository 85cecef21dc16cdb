"""Callers get copies, and a filter sees each text once."""

import pytest

from repertory import ActorSystem, Filters, GeneratorVerifier, tool
from repertory.events import ApprovalNeeded
from repertory.testing import call
from tests.together.together_kit import PATTERNS, Stuck, agent, paying

WAIT = 20


def test_arguments_edited_in_an_event_are_those_that_run(tmp_path):
    paid = []
    with ActorSystem(tmp_path, [paying("payer", paid)]) as system:
        ref = system.ref("payer/a")
        [pending] = [event.pending for event in ref.stream("rent") if isinstance(event, ApprovalNeeded)]
        pending.arguments["what"] = "half the rent"
        ref.approve(pending.call_id, arguments=pending.arguments).get(WAIT)
    assert paid == ["half the rent"]


def test_what_reconcile_raises_is_filtered(tmp_path):
    stuck = Stuck()

    def ask_the_bank():
        raise ValueError("no answer for card 4242")

    @tool(reconcile=ask_the_bank)
    async def pay() -> None:
        await stuck.wait()

    hiding = Filters(tool_result=[lambda text: text.replace("card 4242", "card *")])
    payer = agent("payer", lambda messages: call("pay"), tools=[pay], filters=hiding)
    with ActorSystem(tmp_path, [payer], grace=0) as system:
        execution_id = system.ref("payer/a").tell("go").get(WAIT)
        assert stuck.entered.wait(WAIT)
    with ActorSystem(tmp_path, [payer]) as system:
        result = system.ref("payer/a").result(execution_id).get(WAIT)
        assert result.status == "resolution_required" and "card *" in result.reason
        assert "card 4242" not in repr(system.ref("payer/a").journal().get(WAIT))


def verified(worker):
    return GeneratorVerifier(
        "checked",
        draft=worker,
        review=worker,
        draft_prompt=lambda request, feedback: f"Draft {request}",
        review_prompt=lambda request, draft, citations: f"Review {request}",
    )


@pytest.mark.parametrize("name", ["dispatch", "team", "findings", "verified"])
def test_input_filters_do_not_run_on_their_own_output(tmp_path, name):
    seen = []

    def escape(text):
        seen.append(text)
        return text.replace("&", "&amp;")

    around = verified if name == "verified" else PATTERNS[name].around
    top = around(agent("worker", lambda messages: "ok"))
    with ActorSystem(tmp_path, [top], filters=Filters(input=[escape])) as system:
        system.ref(top, "a").ask(["this & that"] if name == "dispatch" else "this & that").get(WAIT)
    assert [text for text in seen if "&" in text] == ["this & that"]
