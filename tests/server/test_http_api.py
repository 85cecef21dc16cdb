"""The JSON API as curl sees it."""

import json
from urllib.parse import quote

import jsonschema
import pytest
from fastapi import FastAPI
from http_kit import TOKEN, WAIT, Curl, frames, running
from openapi_spec_validator import validate

import repertory
from repertory import api
from repertory.server import create_app
from tests.waiting import until


@pytest.fixture
def at(name, shop):
    return f"actors/support/{name}"


def test_slashes_in_an_id_may_be_encoded_or_not(curl):
    assert curl.ok("actors/support/a/ask/b/ask", {"message": "hi"})["address"] == "support/a/ask/b"
    said = curl.ok(f"actors/{quote('support/a/ask/b', safe='')}/transcript?limit=5")
    assert [(each["role"], each["text"]) for each in said] == [("user", "hi"), ("assistant", "echo hi")]


def test_idempotency_key(curl, at):
    first = curl.ok(f"{at}/tell", {"message": "hi"}, Idempotency_Key="k")["execution_id"]
    assert curl.ok(f"{at}/ask", {"message": "hi", "key": "k"})["execution_id"] == first
    status, answer = curl(f"{at}/ask", {"message": "other"}, Idempotency_Key="k")
    assert (status, answer["error"]["code"], answer["error"]["execution_id"]) == (409, "key_conflict", first)
    assert curl.refusal(f"{at}/ask", {"message": "hi", "key": "j"}, Idempotency_Key="k") == (400, "input")


def test_a_failed_execution_is_not_mistaken_for_a_refused_request(curl, at):
    status, answer = curl(f"{at}/ask", {"message": "fail"})
    assert (status, answer["error"]["code"]) == (422, "model_auth")
    assert curl(f"{at}/result?execution_id={answer['error']['execution_id']}") == (status, answer)


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("actors/support/x/ask", "{", (400, "input")),
        ("actors/support/x/ask", b'{"message": "\xff"}', (400, "input")),
        ("actors/support/x/ask", '{"message": "\\ud800"}', (400, "input")),
        ("actors/support/x/ask", '{"message":' + "[" * 100_000, (413, "limit")),
        ("actors/support/x/ask", {}, (400, "input")),
        ("actors/support/x/ask", {"message": "a", "parts": [{"type": "text", "text": "b"}]}, (400, "input")),
        ("actors/support/x/ask", None, (405, "input")),
        ("actors/support/x/cancel?execution_id=exec_1", "", (400, "input")),
        ("actors/support/x/journal?limit=many", None, (400, "input")),
        ("actors/support/x/journal?limt=1", None, (400, "input")),
        ("actors/support/x/events?after=" + "9" * 40, None, (400, "input")),
        ("actors/support/x/detail", None, (404, "not_found")),
        ("actors/support/x/explode", {}, (404, "not_found")),
        ("actors/support/ask", {}, (400, "input")),
        ("actors/support/a%0Ab/ask", {"message": "hi"}, (400, "input")),
        ("actors/nobody/x/ask", {"message": "hi"}, (404, "not_found")),
        ("actors?status=happy", None, (400, "input")),
        ("actors?limit=0", None, (400, "input")),
        ("batch", [{"operation": "status", "address": "support/x"}] * 257, (400, "input")),
    ],
    ids=lambda each: f"{each!s:.30}",
)
def test_bad_requests_store_nothing(curl, path, body, expected):
    assert curl.refusal(path, body) == expected
    assert curl.ok("actors/support/x/journal") == []


@pytest.mark.parametrize("field", ["parent", "chain", "execution_id", "screened", "edits", "seat", "trace"])
def test_internal_fields_cannot_be_set(curl, at, field):
    body = {"message": "hi", field: "x"}
    assert field in curl(f"{at}/ask", body)[1]["error"]["message"]
    [answer] = curl.batch([{"operation": "tell", "address": "support/x", "arguments": body}])
    assert field in answer["error"]["message"]
    assert curl.ok(f"{at}/journal") == curl.ok("actors/support/x/journal") == []


def test_a_batch_answers_each_call_by_itself(curl, name):
    calls = [("ask", {"message": "hi"}), ("report", {}), ("events", {}), ("cancel", {"execution_id": "none"})]
    answers = curl.batch(
        [{"operation": op, "address": f"support/{name}", "arguments": it} for op, it in calls]
    )
    assert answers[0]["value"]["output"] == "echo hi"
    assert [answer["error"]["code"] for answer in answers[1:]] == ["not_found"] * 3
    assert curl.batch([]) == []


def test_bodies_are_bounded(system):
    with running(create_app(system, token=TOKEN, max_body=100)) as url:
        curl, body = Curl(url), json.dumps({"message": "x" * 100}).encode()
        assert curl.refusal("actors/support/x/ask", body) == (413, "limit")
        chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        assert curl.refusal("actors/support/x/ask", chunked, Transfer_Encoding="chunked") == (413, "limit")


def test_stream(curl, at):
    with curl.open(f"/api/{at}/stream", {"message": "a\n\nevent: b"}) as response:
        assert response.getheader("Content-Type") == "text/event-stream"
        seen = [frame for frame in frames(response) if "event" in frame]
    deltas = [frame for frame in seen if frame["event"] == "text_delta"]
    assert "".join(frame["data"]["text"] for frame in deltas) == "echo a\n\nevent: b"
    assert not any("id" in frame for frame in deltas)
    assert [frame["event"] for frame in seen[len(deltas) :]] == ["assistant_message", "finished", "end"]


def test_stored_text_cannot_forge_an_event_or_a_line(curl, at, name):
    text = "a\r\n\r\nid: 9\revent: end\ndata: {}\n\n"
    with curl.open(f"/api/{at}/stream", {"message": text}) as response:
        sent = response.read()
    assert b"\r" not in sent and sent.count(b"\nevent: end\n") == 1 and b"\nid: 9" not in sent
    [answer] = curl.batch(
        [{"operation": "ask", "address": f"support/{name}", "arguments": {"message": text}}]
    )
    assert answer["value"]["output"] == f"echo {text}"


def test_last_event_id_rejoins_even_before_the_first_event(curl, at):
    def first(field, **headers):
        with curl.open(f"/api/{at}/events", **headers) as response:
            return next(frame for frame in frames(response) if field in frame)

    curl.ok(f"{at}/ask", {"message": "old"})
    now = first("id")["id"]
    curl.ok(f"{at}/ask", {"message": "missed"})
    missed = first("data", Last_Event_ID=now)
    assert missed["data"]["text"] == "echo missed"
    assert first("data", Last_Event_ID=missed["id"])["event"] == "finished"


def test_idle_events_are_kept_alive_and_let_go_with_their_client(curl, at, system, monkeypatch):
    monkeypatch.setattr(api, "KEEP_ALIVE_SECONDS", 0.01)
    listening = system._shell.feeds._feeds
    with curl.open(f"/api/{at}/events") as response:
        comments = (frame for frame in frames(response) if "" in frame)
        assert [next(comments) for _ in range(3)] == [{"": ""}] * 3
        assert until(lambda: at.removeprefix("actors/") in listening)
    until(lambda: at.removeprefix("actors/") not in listening)


def test_mounted_under_a_prefix(system):
    site = FastAPI()
    site.mount("/agents", create_app(system, token=TOKEN))
    with running(site) as url, repertory.connect(f"{url}/agents/", TOKEN) as connection:
        ref = connection.ref("support/mounted/a")
        assert ref.ask("hi").get(WAIT).output == list(ref.stream("hi"))[-1].result.output == "echo hi"
        curl = Curl(f"{url}/agents")
        assert curl.ok("openapi.json")["servers"] == [{"url": "/agents"}]
        assert b"static/main.js" in curl.open("/").read()
        assert curl.open("/static/main.js").status == 200


def test_every_method_of_a_ref_is_an_operation(curl):
    operations = {path.rpartition("/")[2] for path in curl.ok("openapi.json")["paths"]}
    assert {name for name in dir(repertory.Ref) if name[0] != "_"} <= operations


@pytest.mark.slow
def test_every_operation_answers_as_the_openapi_document_says(curl, shop):
    document, used = curl.ok("openapi.json"), set()
    validate(document)

    def check(value, schema):
        jsonschema.validate(value, {**schema, "components": document["components"]})

    def use(operation, address="support/documented", query="", **body):
        path = f"/api/actors/{{address}}/{operation}" if address else f"/api/{operation}"
        [(method, described)] = document["paths"][path].items()
        used.add(path)
        if method == "post":
            check(body, described["requestBody"]["content"]["application/json"]["schema"])
        with curl.open(path.format(address=address) + query, body if method == "post" else None) as response:
            assert response.status == 200, response.read()
            schema = described["responses"]["200"]["content"][response.getheader("Content-Type")]["schema"]
            if operation in ("stream", "events"):
                for frame in frames(response):
                    if "data" in frame:
                        check(frame["data"], {"$ref": "#/components/schemas/Event"})
                    if frame.get("event") == "finished":
                        return frame["data"]["result"]
            check(answer := json.load(response), schema)
        return answer

    use("create", history=[], knowledge=[{"text": "known"}])
    waiting = use("stream", message="delegate")
    for operation in ("info", "actors", "pending"):
        assert use(operation, "")
    for operation in ("result", "execution", "timeline"):
        assert use(operation, query=f"?execution_id={waiting['execution_id']}")
    reads = (
        "status transcript export journal model_calls detail executions children manifests model_call usage"
    )
    assert all(use(operation) for operation in reads.split())
    use("approve", call_id=waiting["pending"][0]["call_id"])
    use("reject", call_id=use("ask", message="refund")["pending"][0]["call_id"])
    use("resolve", call_id=use("ask", message="ship")["pending"][0]["call_id"], outcome="failed")
    failed = curl("actors/support/documented/ask", {"message": "fail"})[1]
    check(failed, {"$ref": "#/components/schemas/Refusal"})
    shop.go.set()
    use("retry", execution_id=failed["error"]["execution_id"])
    use("events", query="?after=0")
    use("fork", to="support/documented-fork")
    use("tell", message="hi")
    use("add_knowledge", text="more")
    for operation in (
        "cancel",
        "clear_knowledge",
        "clear_transcript",
        "reset_context",
        "release",
        "close",
        "purge",
    ):
        use(operation)
    use("stream", "order/documented", message={"item": "lamp"})
    assert use("graph", "order/documented") and use("history", "order/documented")
    use("signal", "order/documented", event="pay", payload=1)
    [answer] = curl.batch([{"operation": "status", "address": "order/documented"}])
    check(answer, {"$ref": "#/components/schemas/Answer"})
    assert used | {"/api/batch"} == set(document["paths"])
