import os

import pytest

from repertory import demo


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_with_a_real_model(monkeypatch, capsys):
    if not (url := os.environ.get("REPERTORY_LOCAL_MODEL_URL")):
        pytest.skip("REPERTORY_LOCAL_MODEL_URL does not name a model server")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url.rstrip('/')}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    status, shown = demo.main("openai:local"), capsys.readouterr().out
    assert status == 0, shown
    assert "A17" in shown.partition("own ledger")[2] and "stand-in" not in shown
