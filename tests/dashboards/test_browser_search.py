"""The search box, the list of runs and the tools, in a real browser over one store."""

import re

import pytest
from playwright.sync_api import expect

from loopwatch_collector.otlp.to_json import write_document
from tests.support.recordings import load
from tests.support.servers import Server, eventually
from tests.support.story import Story, loop, spans_of

PHONE, DESK = {"width": 375, "height": 760}, {"width": 1360, "height": 860}
LOOP = loop(6, conversation="chat-5f1c9a77", user="customer-1")
SPLIT = Story("split", parent=False, user="customer-10").call("get_order", times=20).finish()
FLAKY = Story().call("get_invoice", error="down").call("get_invoice", {"n": 2}).finish()
BLIND = Story()
BLIND.tool, BLIND.call_id = "blind", ""
BLIND.execute().end()


@pytest.fixture(scope="module")
def site(tmp_path_factory, browser):
    with Server(tmp_path_factory.mktemp("server")) as server:
        spans = spans_of(LOOP, SPLIT, FLAKY, BLIND, load("recorded/smolagents/loop"))
        server.http.post("/v1/traces", json=write_document(spans)).raise_for_status()
        eventually(lambda: len(server.get("/api/traces")["traces"]) == 5)
        yield server, browser


@pytest.fixture
def page(site):
    server, browser = site
    with browser.new_context(base_url=server.url, viewport=DESK) as context:
        yield context.new_page()


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


@pytest.mark.parametrize("viewport", [DESK, PHONE], ids=["desk", "phone"])
def test_one_hit_opens_on_its_span_and_several_are_listed(page, viewport):
    page.set_viewport_size(viewport)
    page.goto("/cost?to=2020-01-01T00:00:00Z")
    search(page, f" {LOOP.call_id[:14].upper()}… ")
    assert page.url.endswith(f"/traces/{LOOP.trace_id}?span={LOOP.spans[-3].span_id}")
    expect(page.get_by_role("link", name=LOOP.call_id)).to_be_visible()

    search(page, "custom")
    expect(page.locator(".hits a")).to_have_text(["customer-1", "customer-10"])
    search(page, "INVOICE")
    expect(page.get_by_role("heading", level=1)).to_have_text("Calls of get_invoice")
    search(page, "<b>" + "x" * 200)
    expect(page.get_by_text("Nothing matches <b>xxx")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_trace_pages_link_finds_a_call_whose_span_has_no_id(site, page):
    [run] = [row for row in site[0].get("/api/traces")["traces"] if row["service"] not in ("shop", "split")]
    [tool, *_] = site[0].get("/api/tools", service=run["service"])["tools"]
    page.goto(f"/tools/calls?service={run['service']}&tool={tool['tool']}")
    page.locator("tbody a").first.click()
    link = page.get_by_role("link", name=re.compile("^call_[0-9a-f]{24}$"))
    call_id = link.inner_text()
    link.click()
    page.locator("tbody a").click()
    expect(page.get_by_role("link", name=call_id)).to_be_visible()


def test_a_split_run_is_one_row_and_the_tool_box_takes_part_of_a_name(page):
    page.goto("/traces")
    page.get_by_label("Tool", exact=True).fill("ORDER")
    page.keyboard.press("Enter")
    expect(page.locator(".matched")).to_contain_text("get_order")
    expect(page.locator("tbody tr", has_text="split")).to_contain_text(re.compile(r"41 traces.*21 / 20", re.DOTALL))


def test_tools_sort_by_their_rates_and_lead_to_failures_and_repeats(page):
    page.goto("/tools?service=shop")
    names, rows = page.locator("tbody code"), page.locator("tbody tr")
    page.get_by_role("link", name="Repeat rate").click()
    expect(page.locator("th[aria-sort]")).to_have_text("Repeat rate")
    expect(names).to_have_text(["search", "get_invoice", "blind"])
    expect(rows.last.locator("td").nth(6)).to_have_text("unknown")
    page.get_by_role("link", name="Error rate").click()
    expect(names.first).to_have_text("get_invoice")

    page.get_by_role("link", name="failures of get_invoice").click()
    expect(rows).to_contain_text(["failed"])
    expect(rows).to_have_count(1)
    page.get_by_role("link", name="All", exact=True).click()
    expect(rows).to_have_count(2)
    page.get_by_role("link", name="Repeats").click()
    expect(page.get_by_text("No known repeat")).to_be_visible()
