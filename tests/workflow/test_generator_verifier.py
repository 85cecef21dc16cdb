import json
from dataclasses import dataclass

import pytest
from workflow_kit import WAIT, Gates, agent, until

from repertory import ActorSystem, Agent, GeneratorVerifier, Persistence, errors, tool
from repertory.patterns import Citation, Draft, LowConfidenceError, Review, Verified
from repertory.testing import ScriptedModel, call


def draft(output="answer", confidence=0.9, **more):
    return json.dumps({"output": output, "confidence": confidence, **more})


def review(approved=True, confidence=0.9, feedback=""):
    return json.dumps({"approved": approved, "confidence": confidence, "feedback": feedback})


def verifier(drafts, reviews, **options):
    writer, checker = (
        each if isinstance(each, Agent) else Agent(name, model=ScriptedModel(each))
        for name, each in (("writer", drafts), ("checker", reviews))
    )
    return GeneratorVerifier(
        "verified",
        draft=writer,
        review=checker,
        draft_prompt=lambda question, feedback: f"{question}|{feedback}",
        review_prompt=lambda question, text, citations: f"{question}|{text}|{[c.source for c in citations]}",
        **options,
    )


def run(folder, drafts, reviews, **options):
    with ActorSystem(folder, [verifier(drafts, reviews, **options)]) as system:
        return system.ref("verified/1").ask("why?").get(WAIT).output


def test_feedback_goes_round_and_no_history_leaks_between_runs(tmp_path):
    cited = draft("second", 0.8, citations=[{"source": "book", "quote": "so"}])
    writer = Agent("writer", model=ScriptedModel([draft("first"), cited, draft()]))
    checker = Agent("checker", model=ScriptedModel([review(False, feedback="cite"), review(), review()]))
    with ActorSystem(tmp_path, [verifier(writer, checker)]) as system:
        result = system.ref("verified/1").ask("why?").get(WAIT)
        system.ref("verified/1").ask("how?").get(WAIT)
    assert result.output == Verified("second", 0.8, [Citation("book", "so")], 2, ["cite", ""], True)
    assert result.usage.model_calls == 4
    sent = [[m.text for m in request.messages if m.role == "user"] for request in writer.model.requests]
    assert sent == [["why?|None"], ["why?|None", "why?|cite"], ["how?|None"]]
    assert checker.model.requests[1].messages[-1].text == "why?|second|['book']"


@pytest.mark.parametrize(
    ("drafted", "reviewed", "output", "confidence", "trusted"),
    [
        (draft(confidence=0.7), review(), "answer", 0.7, True),
        (draft(), review(confidence=0.69), "answer", 0.69, False),
        (draft(confidence=1), review(False, 1), "answer", 1, False),
        (draft(), review("true"), "answer", 0.9, False),
        (draft(), review(1), "answer", 0.9, False),
        (draft(confidence=85), review(confidence=10**30), "answer", 1, True),
        (draft(confidence=-1), review(), "answer", 0, False),
        (draft(confidence=True), review(), "answer", 0, False),
        (draft(confidence="high"), review(), "answer", 0, False),
        (f"Here:\n```json\n{draft('a ``` b')}\n```\nDone.", f"```\n{review()}\n```", "a ``` b", 0.9, True),
        (f"```json\n{draft({'a': 1})}\n``` or ```other```", review(), {"a": 1}, 0.9, True),
        ("just prose", review(), "just prose", 0, False),
        ("[1]", review(), "[1]", 0, False),
        ("[" * 5000, review(), "[" * 5000, 0, False),
        (draft(), "Looks good!", "answer", 0, False),
        (draft(), '{"approved": true, "confidence": NaN}', "answer", 0, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_trusted(tmp_path, drafted, reviewed, output, confidence, trusted):
    result = run(tmp_path, [drafted], [reviewed], max_iterations=0)
    assert (result.output, result.confidence, result.trusted) == (output, confidence, trusted)
    assert result.iterations == 1


def test_malformed_citations_are_dropped(tmp_path):
    listed = [
        {"source": "a"},
        {"source": 1},
        {"quote": "q"},
        {"source": " "},
        None,
        "b",
        {"source": "c", "p": 1},
    ]
    assert run(tmp_path, [draft(citations=listed)], [review()]).citations == [Citation("a"), Citation("c")]
    assert run(tmp_path, [draft(citations="abc")], [review()]).citations == []


def test_an_untrusted_result_is_raised_the_same_after_a_restart(tmp_path):
    flow = verifier([draft()] * 3, [review(False, feedback="no")] * 3, raise_if_untrusted=True)
    for _ in range(2):
        with ActorSystem(tmp_path, [flow]) as system, pytest.raises(LowConfidenceError) as raised:
            system.ref("verified/1").ask("why?", key="k").get(WAIT)
        assert raised.value.result == Verified("answer", 0.9, [], 3, ["no"] * 3, False)


def test_own_parsers_are_clamped_and_their_exceptions_fail_the_run(tmp_path):
    parsers = {"parse_draft": lambda text: Draft(text.upper(), 5), "parse_review": lambda _: Review(True, 2)}
    assert run(tmp_path, ["a"], ["b"], **parsers) == Verified("A", 1, [], 1, [""], True)
    with pytest.raises(errors.CallbackError, match="ValueError"):
        run(tmp_path, [draft()], ["b"], parse_review=int)


def test_agents_may_have_output_types(tmp_path):
    @dataclass
    class Verdict:
        approved: bool
        confidence: float

    assert run(tmp_path, [draft()], agent("checker", lambda _: review(), output_type=Verdict)).trusted


def test_an_agents_error_or_a_deadline_fails_the_run(tmp_path):
    with pytest.raises(errors.AuthError, match="no key"):
        run(tmp_path, [draft()], [errors.AuthError("no key")])
    stuck = agent("writer", lambda messages: Gates().through("never"))
    with ActorSystem(tmp_path, [verifier(stuck, [])]) as system, Persistence(tmp_path) as stored:
        with pytest.raises(errors.DeadlineError):
            system.ref("verified/2").ask("why?", deadline=0.1).get(WAIT)
        until(lambda: stored.addresses("~", "running") == [])


def test_an_approval_suspends_it(tmp_path):
    @tool(requires_approval=True)
    def search() -> str:
        return "found"

    flow = verifier(
        Agent("writer", model=ScriptedModel([call("search"), draft()]), tools=[search]), [review()]
    )
    with ActorSystem(tmp_path, [flow]) as system:
        result = system.ref("verified/1").ask("why?").get(WAIT)
    assert result.status == "suspended"
    with ActorSystem(tmp_path, [flow]) as system:
        assert system.ref("verified/1").approve(result.pending[0].call_id).get(WAIT).output.trusted


@pytest.mark.parametrize("options", [{"threshold": 70}, {"max_iterations": 2.5}, {"parse_draft": "json"}])
def test_bad_options(options):
    with pytest.raises(errors.DefinitionError):
        verifier([], [], **options)
