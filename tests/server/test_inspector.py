"""The inspector in a real Chromium."""

import os
import re
import shutil

import pytest
from http_kit import TOKEN, WAIT, running
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from repertory.server import create_app
from tests.waiting import until

pytestmark = pytest.mark.slow
expect.set_options(timeout=WAIT * 1000)

OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip)("no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE.split(), "--no-first-run"])


@pytest.fixture
def page(browser, url, shop):
    """A signed-in tab, in which no script may throw, break the policy or ask another host."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(WAIT * 1000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url)
    )
    page.goto(f"{url}/#token={TOKEN}")
    expect(page.get_by_role("heading", name="Actors")).to_be_visible()
    assert TOKEN not in page.url
    yield page
    page.close()
    assert faults == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_approve_a_childs_call_and_see_the_run_finish(page, system):
    ref = system.ref("support/approver")
    execution_id = ref.ask("delegate").get(WAIT).execution_id
    page.get_by_role("searchbox").fill("appr")
    page.get_by_role("link", name="support/approver").click()
    expect(page.locator(".child .step").last).to_contain_text("needs approval")
    button(page, "Approve").click()
    expect(page.locator(".summary .pill")).to_have_text("completed")
    expect(page.locator(".child")).to_contain_text("approved by inspector")
    expect(page.get_by_text("done: done: refunded 5")).to_be_visible()
    assert ref.result(execution_id).get(WAIT).output == "done: done: refunded 5"


def test_the_inbox_rejects_and_resolves(page, system):
    rejected, resolved = system.ref("support/rejected"), system.ref("support/resolved")
    first = rejected.ask("refund").get(WAIT)
    page.get_by_role("link", name="Inbox").click()
    page.get_by_label("Reason, if you reject").fill("too much")
    second = resolved.ask("ship").get(WAIT)
    page.get_by_label("Its result or error").fill('{"parcel": 9007199254740993}')
    button(page, "Reject").click()  # the list was redrawn meanwhile, and kept the reason
    expect(button(page, "Reject")).to_have_count(0)
    button(page, "It succeeded").click()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert "too much" in rejected.result(first.execution_id).get(WAIT).output
    assert "9007199254740993" in resolved.result(second.execution_id).get(WAIT).output


def test_the_inbox_runs_a_call_again_in_each_round(page, system):
    ref = system.ref("support/rounds")
    ref.ask("ship").get(WAIT)
    page.get_by_role("link", name="Inbox").click()
    for number in (2, 3):
        button(page, "It never ran: run it").click()
        until(lambda number=number: [it.round for it in ref.status().get(WAIT).current.pending] == [number])
    ref.cancel().get(WAIT)


def test_markup_stays_text_on_every_page(page, system):
    def stays_text():
        expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("main :is(img, script), main b:text-is('bold')").count() == 0
        assert page.title() != "ran"

    ref = system.ref(f"support/{MARKUP}")
    ref.ask(MARKUP).get(WAIT)
    stays_text()
    page.get_by_role("link", name="bold").click()
    expect(page.locator(".step").nth(1)).to_contain_text(f"echo {MARKUP}")
    stays_text()
    page.get_by_role("link", name="Model calls").click()
    page.locator("a.call").click()
    page.get_by_text("The exact request").click()
    expect(page.locator("pre")).to_contain_text("onerror")
    stays_text()
    call_id = ref.ask("refund").get(WAIT).pending[0].call_id
    page.get_by_role("link", name="Inbox").click()
    expect(button(page, "Approve")).to_be_visible()
    stays_text()
    ref.reject(call_id).get(WAIT)


def test_a_streamed_reply_shows_as_it_comes(page, system, shop, url):
    ref = system.ref("support/streamed")
    ref.ask("hi").get(WAIT)
    page.goto(f"{url}/#actor?address=support/streamed")
    expect(page.get_by_text("echo hi")).to_be_visible()
    ref.stream("dictate")
    expect(page.locator(".steps")).to_contain_text("<i>so far</i> <i>so far</i>")
    shop.go.set()
    expect(page.locator(".summary .pill")).to_have_text("completed")
    expect(page.locator(".step").nth(1).locator(".text")).to_have_text("the whole reply")


def test_a_workflows_graph_follows_its_state(page, system, url):
    system.ref("order/drawn").ask({"item": "lamp"}).get(WAIT)
    page.goto(f"{url}/#actor?address=order/drawn")
    expect(page.locator(".state.current")).to_have_text("unpaid")
    page.get_by_label("Event").fill("pay")
    page.get_by_label("Payload").fill("7")
    button(page, "Signal").click()
    expect(page.locator(".state.current")).to_have_text("END")
    expect(page.locator(".edge.taken")).to_have_count(1)


def test_signing_in_to_a_read_only_app_under_a_prefix(page, system):
    ref = system.ref("support/watched")
    [call] = ref.ask("refund").get(WAIT).pending
    with running(Starlette(routes=[Mount("/a/b", create_app(system, token="other", read_only=True))])) as url:
        page.goto(f"{url}/a/b#actor?address=support/watched")
        page.get_by_label("Token").fill("other")
        button(page, "Open the inspector").click()
        expect(page.get_by_text("needs approval")).to_be_visible()
        assert page.get_by_role("button").count() == 0
        ref.approve(call.call_id).get(WAIT)
        expect(page.locator(".summary .pill")).to_have_text("completed")
    expect(page.locator("body")).to_have_class(re.compile("offline"))
