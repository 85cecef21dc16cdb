import os

import pytest


@pytest.fixture(autouse=True)
def no_ambient_provider(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY", "false")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
