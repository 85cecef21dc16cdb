import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import desk
import pytest
from back_ends import BACK_ENDS, on_postgres_too
from click.testing import CliRunner

from repertory import ActorSystem
from repertory.cli import main
from repertory.codecs import layout
from repertory.runtime.stores import Batch, open_store
from tests.stores.postgres import PASSWORD
from tests.waiting import until

APP = "desk:system"
HOSTILE = "[bold]x[/] \x1b[2J\x1b]0;title\x07 \x9b31m \r \u202e"


@pytest.fixture(autouse=True)
def environment(store, monkeypatch):
    monkeypatch.setenv("REPERTORY_STORE", store)
    monkeypatch.setenv("REPERTORY_TOKEN", "a-token-for-these-tests")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(*arguments, code=0, input=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False, color=True)
    assert result.exit_code == code, result.output
    return result


def data(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def heed_interrupts():
    """A background job passes on an ignored SIGINT, and Ray a blocked one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def process(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "repertory.cli", *arguments], **options)


@pytest.fixture(params=["module", pytest.param("url", marks=pytest.mark.slow)])
def app(request):
    if request.param == "module":
        yield APP
        return
    with process("serve", APP, "--port", "0", stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stderr.readline())[0]
        finally:
            server.terminate()
    assert server.returncode == 0


@on_postgres_too
def test_finding_and_answering_an_approval(app):
    assert "needs approval" in run("send", app, "support/a", "clerk refund 7", code=3).stderr
    assert re.search(r"support/a +agent +suspended", run("ls", "--status", "suspended").stdout)
    [waiting] = data("pending")
    call = waiting["call"]["call_id"]
    for listing in (run("pending"), run("show", "support/a")):
        assert call in listing.stdout and desk.CARD not in listing.stdout

    assert run("approve", app, "support/a", call, "--by", "kim").stdout == "done: done: refunded 7\n"
    assert "approved by kim" in run("show", "support/a", waiting["execution_id"]).stdout
    assert data("reject", app, "support/a", call, code=1)["error"]["code"] == "refused"
    assert data("pending") == []


def test_rejecting_cancelling_and_retrying(app):
    call = data("send", app, "support/a", "refund 7", code=3)["pending"][0]["call_id"]
    assert "too dear" in run("reject", app, "support/a", call, "--reason", "too dear").stdout
    later = run("send", app, "support/a", "hi", "--after", "2d").stdout.strip()
    assert "timer in 1d" in run("ls").stdout
    assert data("cancel", app, "support/a", later) == {"cancelled": True}
    assert data("cancel", app, "support/a") == {"cancelled": False}

    failed = run("send", app, "support/a", "use broken", code=1)
    assert "warehouse is down" in failed.stderr and 'File "' not in failed.stderr
    assert [each["address"] for each in data("ls", "--status", "failed")] == ["support/a"]
    execution = data("show", "support/a")["executions"][-1]["outcome"]["execution_id"]
    assert data("retry", app, "support/a", execution)["status"] == "completed"
    assert data("ls", "--status", "failed") == []


def test_a_workflow(app):
    run("send", app, "shipping/1", "--data", "-", input='{"item": "tea"}', code=3)
    assert re.search(r"state\S* *\S*packed", run("show", "shipping/1").stdout)
    assert json.loads(run("signal", app, "shipping/1", "shipped").stdout) == {"item": "tea"}
    assert (
        run("graph", APP).stdout
        == run("graph", "desk:shipping").stdout
        == desk.shipping.mermaid().rstrip() + "\n"
    )


@on_postgres_too
def test_an_addresss_life(app):
    run("send", app, "support/a", "hi")
    history = run("export", "support/a").stdout
    run("import", app, "support/b", "-", input=history)
    run("fork", app, "support/b", "support/c")
    assert run("export", "support/c").stdout == history
    run("close", app, "support/b", "--yes")
    assert "closed" in run("send", app, "support/b", "hi", code=1).stderr

    run("purge", app, "support/a", input="n\n", code=1)
    run("purge", app, "support/a", input="y\n")
    run("purge", app, "support/a", "--yes", code=4)
    assert data("expire", app, "--older-than", "0s", "--dry-run") == ["support/b", "support/c"]
    assert data("expire", app, "--older-than", "1d", "--yes") == {"purged": 0}
    assert data("expire", app, "--older-than", "0s", "--prefix", "support/b", "--yes") == {"purged": 1}
    assert [each["address"] for each in data("ls")] == ["support/c"]
    assert data("release", app, "--all") == data("release", app, "support/c") == {"released": 0}


def test_chat(app):
    typed = "hello\nclerk refund 7\ny\nuse broken\nrefund 8\nlater\nstill there?\nn\ntoo dear\n"
    shown = run("chat", app, "support/a", input=typed).output
    order = [
        "you said hello",
        "needs approval",
        "done: done: refunded 7",
        "warehouse",
        "is suspended",
        "too dear",
    ]
    assert re.search(".*".join([*order, "you said still there"]), shown, re.DOTALL), shown
    assert shown.count("you said hello") == 1


@pytest.mark.slow
@on_postgres_too
def test_backup_release_and_copy(store, tmp_path, monkeypatch):
    for name in "abc":
        run("send", APP, f"support/{name}", "refund 7", code=3)
    with desk.system():
        run("backup", tmp_path / "saved")
        assert "owned by" in run("copy", store, tmp_path / "moved", code=5).stderr
        assert "URL" in run("send", APP, "support/a", "hi", code=5).stderr
    assert "not empty" in run("backup", tmp_path / "saved", code=1).stderr

    moved = f"sqlite:///{tmp_path}/moved.db"
    run("copy", tmp_path / "saved", moved)
    monkeypatch.setenv("REPERTORY_STORE", moved)
    assert run("ls").stdout.count("held by a backup") == 3
    assert data("release", APP, "support/b") == {"released": 1}
    assert data("release", APP, "--all") == {"released": 2}
    assert {each["status"] for each in data("ls")} == {"suspended"}
    assert data("verify")["damaged"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize("store", BACK_ENDS, indirect=True)
def test_work_goes_on_in_a_copy_between_any_two_back_ends(store, target, new_store, monkeypatch):
    [call] = data("send", APP, "support/a", f"clerk refund {'7' * 9000}", code=3)["pending"]
    before, moved = (data("show", "support/a"), data("verify")), new_store(target)
    run("copy", store, moved)
    monkeypatch.setenv("REPERTORY_STORE", moved)
    assert (data("show", "support/a"), data("verify")) == before
    assert run("approve", APP, "support/a", call["call_id"]).stdout.startswith("done: done: refunded 777")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_no_error_shows_a_database_password(store, new_store):
    run("send", APP, "support/a", "hi")
    with socket.socket() as deaf, desk.system():
        deaf.bind(("127.0.0.1", 0))
        unreachable = re.sub(r":\d+/", f":{deaf.getsockname()[1]}/", store)
        broken = [
            new_store("postgres"),
            store.replace("/postgres?", "/absent?"),
            store.replace("@", "-wrong@"),
            unreachable,
        ]
        broken += [store.replace("postgresql", "nosuch"), store.replace("//", "/"), store.replace("@", "/@")]
        commands = [["ls", "--store", each] for each in broken]
        commands += [["backup", store], ["copy", store, broken[0]], ["send", APP, "support/a", "hi"]]
        commands += [["purge", store, "support/a", "--yes"], ["serve", store]]
        for command in commands:
            result = CliRunner().invoke(main, ["--verbose", *command], catch_exceptions=False)
            assert result.exit_code and "error: " in result.output, command
            assert PASSWORD not in result.output, command


@on_postgres_too
def test_request_is_exact_and_verify_finds_damage(store):
    [support] = desk.agents()
    with ActorSystem(store, [support]) as system:
        for name in "abc":
            system.ref(f"support/{name}").ask("clerk \x9b").get()
    assert run("request", "support/c", "--raw").stdout_bytes == support.model.requests[-1].body
    assert "conversation 1" in run("request", "support/c").stdout
    assert data("verify") | {"facts": 0} == {"addresses": 6, "facts": 0, "requests": 9, "damaged": {}}

    opened = open_store(store)
    opened.commit([Batch(records={layout.header_key("support/a"): b"rubbish"})])
    opened.close()
    found = data("verify", code=1)
    assert (found["addresses"], list(found["damaged"])) == (6, ["support/a"])


def test_stored_text_is_only_text():
    address = "support/[red]\x9b\u202e"
    outputs = [run("send", APP, address, HOSTILE), run("send", APP, address, f"refund {HOSTILE}", code=3)]
    execution = data("show", address)["executions"][0]
    assert execution["input"] == HOSTILE
    for command in (
        ["ls"],
        ["pending"],
        ["show", address],
        ["show", address, execution["outcome"]["execution_id"]],
        ["request", address, "--full"],
    ):
        outputs += [run(*command), run(*command, "--json")]
    outputs += [
        run("export", address),
        run("chat", APP, address, input="y\n"),
        run("show", f"{address}!", code=4),
    ]
    for output in outputs:
        unstyled = re.sub(r"\x1b\[\d\d?m", "", output.output)
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", unstyled)
        assert "[bold]x[/]" in unstyled or "[red]" in unstyled


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["ls"], 1, "no store"),
        (["send", "desk", "support/a", "hi"], 2, "MODULE:NAME"),
        (["send", "no_such_module:x", "support/a", "hi"], 2, "No module"),
        (["send", "desk:CARD", "support/a", "hi"], 2, "not an ActorSystem"),
        (["send", APP, "alice", "hi"], 2, "not an address"),
        (["send", APP, "nobody/a", "hi"], 4, "no definition"),
        (["send", APP, "shipping/1", "{", "--data"], 2, "cannot be read"),
        (["send", APP, "support/a", "hi", "--context", "{"], 2, "--context"),
        (["expire", APP, "--older-than", "30"], 2, "30d"),
        (["release", APP], 2, "--all"),
        (["graph", APP, "support"], 4, "shipping"),
    ],
)
def test_mistakes_are_explained(arguments, code, said):
    assert said in run(*arguments, code=code).stderr


def test_a_command_resumes_only_the_address_that_it_names(store):
    with ActorSystem(store, desk.agents()) as system:
        execution = system.ref("support/other").tell("hi", after=0.2).get()
    until(lambda: all((each.get("due") or 0) < time.time() for each in data("ls")))
    before = data("show", "support/other", execution)
    run("send", APP, "support/a", "hi")
    assert data("show", "support/other", execution) == before


@pytest.mark.slow
def test_a_call_lost_in_a_crash_is_resolved():
    assert process("send", APP, "support/a", "clerk use die").wait(60) == 9
    run("send", APP, "support/a", "hi", code=3)
    [waiting] = data("pending")
    resolve = ["resolve", APP, "support/a", waiting["call"]["call_id"]]
    assert process(*resolve, "not_performed").wait(60) == 9
    run("send", APP, "support/a", "hi", code=3)
    assert "(round 2)" in run("pending").stdout
    assert process(*resolve, "not_performed").wait(60) == 1  # as if it were sent again
    assert process(*resolve, "not_performed", "--round", "2").wait(60) == 9
    run("send", APP, "support/a", "hi", code=3)
    resolved = run(*resolve, "succeeded", "--result", '"ok"')
    assert resolved.stdout == "done: done: ok\n"


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_cancels_the_reply():
    ours, theirs = pty.openpty()

    def expect(text):
        seen = b""
        while text not in seen:
            seen += os.read(ours, 1)

    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with process("chat", APP, "support/a", preexec_fn=heed_interrupts, **terminal) as chat:
        os.close(theirs)
        try:
            expect(b"> ")
            os.write(ours, b"use linger\n")
            expect(b"linger {}")
            chat.send_signal(signal.SIGINT)
            expect(b"Cancelled.")
            expect(b"> ")
            os.write(ours, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(ours)
    assert data("show", "support/a")["executions"][0]["outcome"]["standing"]["status"] == "cancelled"


def test_help_imports_nothing_heavy():
    heavy = {"rich", "aiohttp", "opentelemetry", "starlette"}
    code = f"import sys, repertory.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
