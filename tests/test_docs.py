"""Every example runs, and so does every Python block of the manual."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if BLOCK.search(page.read_text())]


def run(script, folder, **variables):
    clean = {
        name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "ANTHROPIC"))
    }
    # Nothing listens on port 9, so a block that called a real provider would fail.
    nowhere = {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1", "ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=clean | nowhere | variables,
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script_of(page, folder):
    script = folder / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    return script


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    run(example, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page(page, tmp_path):
    run(script_of(page, tmp_path), tmp_path)


def test_the_readme_example_runs_as_written(tmp_path):
    from repertory.testing import StrictServer, call

    with StrictServer([call("refund", order="7", cents=1200), "Order 7 is refunded."]) as server:
        printed = run(script_of(ROOT / "README.md", tmp_path), tmp_path, OPENAI_BASE_URL=server.url)
    assert printed.endswith("Order 7 is refunded.\n")
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
