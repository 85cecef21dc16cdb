import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing

import pytest

from repertory.runtime.stores import open_store
from tests.stores.postgres import postgres, postgres_url  # noqa: F401

pytest.register_assert_rewrite("repertory.testing.conformance")

PRELUDE = """
import os, resource, signal, sys, time
from repertory.codecs.errors import *
from repertory.runtime.stores import *
where = sys.argv[1]
"""


@pytest.fixture(params=["lmdb", "sqlite", "postgres"])
def where(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else str(tmp_path / "store")


@pytest.fixture
def opened():
    """`open_store`, closed after the test."""
    with ExitStack() as stack:
        yield lambda where, **options: stack.enter_context(closing(open_store(where, **options)))


@pytest.fixture
def spawn():
    """Run code in a new process that has `where` set. The process is killed after the test."""
    with ExitStack() as stack:

        def start(where, code):
            command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), str(where)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def run(spawn):
    """The lines that code prints in a new process, which must end well."""

    def finish(where, code):
        process = spawn(where, code)
        lines = process.communicate()[0].splitlines()
        assert process.returncode == 0, lines
        return lines

    return finish
