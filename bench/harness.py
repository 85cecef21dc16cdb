"""The processes of a run: the peers' environment, the model server, and one worker for each sample."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.subjects import Setting
from bench.workloads import WORKLOADS, Figures

BENCH = Path(__file__).parent
PEERS_VENV = BENCH / ".venv-peers"
PEERS_PYTHON = str(PEERS_VENV / "bin" / "python")
PRODUCT = "repertory"
SUBJECTS = {
    path.stem.removeprefix("with_").replace("_", "-"): path
    for path in sorted(BENCH.glob("subjects/with_*.py"))
}
PEERS = [name for name in SUBJECTS if not name.startswith((PRODUCT, "floor"))]
TIMEOUT_SECONDS = 600

# Built from nothing, so that no key, proxy or tracing endpoint of the caller's reaches a subject.
ENVIRONMENT = {name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ} | {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class SubjectError(Exception):
    """A subject crashed, hung or gave a wrong answer."""


def implements(subject: str, workload: str) -> bool:
    """Reads the source, because the subject's imports may exist only in another environment."""
    if subject == "langgraph-delta" and workload != "long":  # it differs only in how history is stored
        return False
    if subject == "repertory-http" and workload not in ("turn", "load"):  # the others would miss its server
        return False
    definition = rf"^(async )?def {WORKLOADS[workload].needs}\("
    return bool(re.search(definition, SUBJECTS[subject].read_text(), re.MULTILINE))


def install_peers() -> None:
    requirements, installed = BENCH / "requirements-peers.txt", PEERS_VENV / "installed.txt"
    if installed.exists() and installed.read_text() == requirements.read_text():
        return
    print(f"Installing the peers into {PEERS_VENV}", file=sys.stderr)
    venv.create(PEERS_VENV, clear=True, symlinks=True, with_pip=True)
    subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
    installed.write_text(requirements.read_text())


@contextmanager
def service(module: str, *arguments: str, python: str = PEERS_PYTHON) -> Iterator[str]:
    """Runs a module that prints a URL and ends when its stdin closes, and so never outlives the harness."""
    command, pipe = [python, "-m", module, *arguments], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=BENCH.parent) as process:
        assert process.stdout
        if not (url := process.stdout.readline().strip()):
            raise SystemExit(f"{module} did not start")
        yield url


def sample(subject: str, workload: str, model: str, postgres: str, quick: bool) -> Figures:
    """One measurement, in a new process on an empty store."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))
        database = stack.enter_context(service("bench.database", postgres)) if workload == "postgres" else ""
        model_url = f"{model}/{WORKLOADS[workload].delay_ms}/v1"
        setting = Setting(workload, model_url, folder, database, quick, time.monotonic())
        python = sys.executable if subject.startswith(PRODUCT) else PEERS_PYTHON
        try:
            worker = subprocess.run(
                [python, "-m", "bench.worker", SUBJECTS[subject].stem, json.dumps(setting)],
                cwd=BENCH.parent,
                env=ENVIRONMENT | {"OPENAI_BASE_URL": model_url},
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise SubjectError(f"no result in {TIMEOUT_SECONDS} s") from None
    if worker.returncode:
        raise SubjectError(f"exit code {worker.returncode}\n{worker.stderr[-2000:]}")
    figures: Figures = json.loads(worker.stdout.splitlines()[-1])
    return figures
