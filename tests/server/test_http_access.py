"""The token, the host's hook, and other sites."""

import pytest
from http_kit import TOKEN, WAIT, Curl, running
from starlette.exceptions import HTTPException

import repertory
from repertory import errors
from repertory.server import Grant, create_app


async def own_addresses(request, access):
    user = request.cookies.get("user") or request.headers.get("authorization", "").removeprefix("Bearer ")
    if not user:
        raise HTTPException(401, "sign in")
    if user == "crash":
        raise RuntimeError("a secret")
    if user == "sloppy":
        return "no"
    if user == "guest":
        return not access.writes
    if not access.address or access.address.endswith(f"-{user}"):
        return Grant(context={"user": user}, by=user)


@pytest.fixture(scope="module")
def hooked(system):
    app = create_app(system, auth=own_addresses, hosts=["agents.example"], origins=["https://app.example"])
    with running(app) as url:
        yield url


def user(url, name):
    return Curl(url, {"Cookie": f"user={name}"})


@pytest.mark.parametrize("options", [{}, {"token": ""}, {"token": "a b"}, {"token": "t", "hosts": "a.b"}])
def test_an_app_is_never_open(system, options):
    with pytest.raises(errors.InputError):
        create_app(system, **options)


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}é"])
def test_every_path_needs_the_token(curl, url, header):
    stranger = Curl(url, {"Authorization": header} if header else {})
    for path, item in [*curl.ok("openapi.json")["paths"].items(), ("/api/openapi.json", {})]:
        path = path.format(address="support/x").removeprefix("/api/") + f"?token={TOKEN}"
        assert stranger.refusal(path, "{}" if "post" in item else None) == (401, "unauthorized")


def test_the_client_is_told_of_a_wrong_token(url):
    with repertory.connect(url, "wrong") as connection:
        with pytest.raises(errors.UnauthorizedError):
            connection.ref("support/x").ask("hi").get(WAIT)
        with pytest.raises(errors.UnauthorizedError):
            next(connection.ref("support/x").events())


def test_the_hook_guards_every_operation(curl, hooked):
    ann = user(hooked, "ann")
    for path, item in curl.ok("openapi.json")["paths"].items():
        if "{address}" in path:
            path = path.format(address="support/x-bob").removeprefix("/api/")
            assert ann.refusal(path, "{}" if "post" in item else None) == (403, "forbidden")
            operation = path.rpartition("/")[2]
            [answer] = ann.batch([{"operation": operation, "address": "support/x-bob"}])
            refused = "not_found" if operation in ("stream", "events") else "forbidden"
            assert answer["error"]["code"] == refused
    answers = ann.batch([{"operation": "status", "address": f"support/x-{name}"} for name in ("ann", "bob")])
    assert (answers[0]["value"]["status"], answers[1]["error"]["code"]) == ("idle", "forbidden")
    assert user(hooked, "guest").ok("actors/support/x-bob/journal") == []
    assert user(hooked, "guest").refusal("actors/support/x-bob/purge", {}) == (403, "forbidden")
    assert Curl(hooked, {}).refusal("actors") == (401, "unauthorized")


@pytest.mark.parametrize("query", ["content", "request", "head", "addresses", "pending", "_journal"])
def test_only_the_listed_queries_can_be_reached(hooked, query):
    ann = user(hooked, "ann")
    assert ann.refusal(f"actors/support/x-ann/{query}") == (404, "not_found")
    assert ann.batch([{"operation": query, "address": "support/x-ann"}])[0]["error"]["code"] == "not_found"


@pytest.mark.parametrize("name", ["crash", "sloppy"])
def test_a_broken_hook_allows_and_reveals_nothing(hooked, name, caplog):
    status, answer = user(hooked, name)("actors/support/broken/ask", {"message": "hi"})
    assert (status, answer["error"]["message"]) == (500, "the server failed; its log says why")
    assert "An HTTP request failed" in caplog.text
    assert user(hooked, "guest").ok("actors/support/broken/journal") == []


def test_the_hook_sets_the_context_and_the_approver(hooked):
    with repertory.connect(hooked, "ann") as connection:
        ref = connection.ref("support/grant-ann")
        assert list(ref.stream("hi", context={"user": "root"}))[-1].result.context == {"user": "ann"}
        result = ref.ask("refund", context={"user": "root"}).get(WAIT)
        assert result.context == {"user": "ann"}
        ref.approve(result.pending[0].call_id, by="root").get(WAIT)
        ref.reject(ref.ask("refund").get(WAIT).pending[0].call_id, by="root").get(WAIT)
        ref.resolve(ref.ask("ship").get(WAIT).pending[0].call_id, "failed", by="root").get(WAIT)
        assert [it.fact.decision.by for it in ref.journal().get(WAIT) if it.type == "decided"] == ["ann"] * 3
        assert ref.result(ref.tell("hi", context={"user": "root"}).get(WAIT)).get(WAIT).context == {
            "user": "ann"
        }


def test_a_child_is_authorised_as_its_root(hooked):
    ann, bob = user(hooked, "ann"), user(hooked, "bob")
    child = ann.ok("actors/support/parent-ann/ask", {"message": "delegate"})["pending"][0]["address"]
    assert ann.ok(f"actors/{child}/transcript")[0]["text"] == "refund"
    assert bob.refusal(f"actors/{child}/transcript") == (403, "forbidden")
    assert ann.refusal(f"actors/~clerk/{'0' * 32}/transcript") == (403, "forbidden")
    assert ann.refusal(f"actors/{child}/tell", {"message": "hi"}) == (400, "input")
    assert [each["address"] for each in ann.ok("actors?prefix=~")] == [child]
    assert bob.ok("actors?prefix=~") == []


def test_a_fork_needs_its_target_too(hooked):
    ann = user(hooked, "ann")
    ann.ok("actors/support/source-ann/ask", {"message": "hi"})
    assert ann.refusal("actors/support/source-ann/fork", {"to": "support/copy-bob"}) == (403, "forbidden")
    assert ann.ok("actors/support/source-ann/fork", {"to": "support/copy-ann"}) == {}


@pytest.mark.parametrize("listing", ["actors", "pending"])
def test_listings_give_full_pages_of_what_is_allowed(system, hooked, listing):
    def page(query=""):
        return [each["address"] for each in ann.ok(f"{listing}?prefix=support/{listing}&limit=2{query}")]

    ann, addresses = user(hooked, "ann"), []
    for number, name in enumerate(["bob", "bob", "bob", "ann", "bob", "ann", "ann", "bob"]):
        addresses.append(f"support/{listing}{number}-{name}")
        system.ref(addresses[-1]).ask("refund").get(WAIT)
    assert page() == [addresses[3], addresses[5]]
    assert page(f"&after={addresses[5]}") == [addresses[6]]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example", "Sec_Fetch_Site": "cross-site"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec_Fetch_Site": "same-site"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:80", "Origin": "http://rebound.example:80"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "agents.example", "Origin": "https://agents.example"}, 200),
        ({"Host": "localhost:1", "Origin": "https://agents.example", "Sec_Fetch_Site": "same-origin"}, 200),
        ({"Origin": "https://app.example", "Sec_Fetch_Site": "cross-site"}, 200),
        ({"Host": "[::1]:8765"}, 200),
    ],
)
def test_another_site_cannot_use_a_browsers_cookie(hooked, headers, status):
    ann = user(hooked, "ann")
    assert ann("actors/support/site-ann/cancel", "", Content_Type="text/plain", **headers)[0] == status
    assert ann("actors/support/site-ann/journal", **headers)[0] == status


def test_a_hook_alone_answers_to_no_domain_name_by_default(system):
    with running(create_app(system, auth=lambda request, access: True)) as url:
        assert Curl(url, {})("info")[0] == 200
        assert Curl(url, {}).refusal("info", Host="rebound.example") == (403, "forbidden")


def test_read_only(system):
    with running(create_app(system, token=TOKEN, read_only=True)) as url:
        curl = Curl(url)
        assert curl.ok("info")["read_only"]
        assert curl.refusal("actors/support/x/ask", {"message": "hi"}) == (403, "forbidden")
        assert curl.batch([{"operation": "purge", "address": "support/x"}])[0]["error"]["code"] == "forbidden"


@pytest.mark.parametrize("path", ["/", "/static/main.js", "/api/info", "/static/../app.py"])
def test_every_response_has_a_strict_policy(curl, path):
    with curl.open(path) as response:
        assert response.status == (404 if ".." in path else 200)
        policy = response.getheader("Content-Security-Policy")
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert response.getheader("Access-Control-Allow-Origin") is None
