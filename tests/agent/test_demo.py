import pytest

from repertory import demo
from repertory.testing import call
from repertory.testing.strict_server import Status

REFUND = call("refund", order="A17")


@pytest.fixture
def with_model(rig, monkeypatch, capsys):
    def run(*script):
        rig.script += script
        monkeypatch.setenv("OPENAI_BASE_URL", rig.server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        return demo.main("openai:strict"), " ".join(capsys.readouterr().out.split())

    return run


def test_the_stand_in_is_named_and_the_refund_happens_once(capsys):
    assert demo.main(None) == 0
    shown = capsys.readouterr().out
    assert "scripted stand-in" in shown and "Payments made: 1. The refund happened once." in shown
    assert shown.index("call_started") < shown.rindex("SIGKILL") < shown.index("call_ended")


@pytest.mark.slow
def test_a_model_that_asks_twice_is_paid_once_and_cannot_steer_the_terminal(with_model):
    status, shown = with_model([REFUND, REFUND], REFUND, "[red]Done\x1b[2J")
    assert status == 0 and "[red]Done\\x1b[2J" in shown


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "why"), [("No.", "did not call the tool"), (Status(401, "bad"), "bad")])
def test_a_run_that_leaves_the_story_says_why(with_model, answer, why):
    status, shown = with_model(answer)
    assert status == 1 and why in shown
