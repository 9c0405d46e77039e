"""A trace's page in a real browser, over one store."""

import json

import pytest
from playwright.sync_api import expect

from loopwatch_collector.otlp import from_json
from loopwatch_collector.otlp.to_json import write_document
from tests.dashboards.test_alert_traces import replays
from tests.dashboards.test_browser import DESK, PHONE, fits
from tests.support.servers import Server, eventually
from tests.support.story import Story, fired, spans_of

on_both = pytest.mark.parametrize("viewport", [DESK, PHONE], ids=["desk", "phone"])
CYCLE = "read_file", "run_tests", "search_docs"
LONG = "a_very_long_name" * 15


def long_run():
    """2,000 calls, with a loop at the start and a cycle far down. Each prompt is larger than the last."""
    story = Story("long", history=3).call("search", times=110)
    for n in range(890):
        story.tokens += 1
        if 800 <= n < 824:
            story.call(CYCLE[n % 3], {"path": "a"}, f"From {CYCLE[n % 3]}.")
        else:
            story.call("get_page", {"page": n}, f"Page {n}.")
    return story.finish()


def edited_prompts():
    story, rules = Story("edited"), "Be kind. " * 400
    for n in range(150):
        story.user(f"Note {n}")
    story.user(f"{rules}Today is Monday. {rules}").answer()
    story.prompt = story.prompt[:1]
    for n in range(150):
        story.user(f"Remark {n}")
    return story.user(f"{rules}Today is Friday. {rules}").finish()


def stuck_late():
    story = Story("late", history=3)
    for n in range(150):
        story.call("get_page", {"page": n}, f"Page {n}.")
    return story.call("search", times=3).finish()


def long_names():
    story = Story(LONG, agent=LONG, user=LONG, model=f"gpt-4o-mini-{LONG}").user(LONG * 9)
    return story.call(LONG, {"q": LONG}, error=LONG, call_id=LONG).finish()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        running.long, running.edited = long_run(), edited_prompts()
        running.late, running.named = stuck_late(), long_names()
        spans = spans_of(running.long, running.edited, running.late, running.named, *replays(2))
        running.http.post("/v1/traces", json=write_document(spans)).raise_for_status()
        eventually(lambda: len(running.alerts(rule="tool_loop")) == 3 and running.alerts(rule="duplicate_id"))
        yield running


@pytest.fixture
def open_page(browser, server):
    problems, pages = [], []

    def open_page(path, viewport=DESK):
        pages.append(page := browser.new_page(viewport=viewport))
        page.on("pageerror", problems.append)
        page.goto(server.url + path)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def is_opened_on(page, span_id):
    expect(page.locator(".row[aria-current]")).to_have_attribute("data-span", span_id)
    expect(page.locator(".row[aria-current]")).to_be_in_viewport()
    expect(page.locator("#details h2")).to_be_in_viewport()
    return span_id in page.locator("#details").text_content() and fits(page)


@on_both
def test_a_long_trace_opens_on_the_alert_that_led_there(server, open_page, viewport):
    [cycle] = [alert for alert in server.alerts(rule="tool_loop") if alert["tool"] in CYCLE]
    page = open_page(f"/alerts/{cycle['id']}", viewport)
    page.locator("a.button", has_text="Open the trace").click()
    assert is_opened_on(page, cycle["evidence"]["spans"][0]["span_id"])
    expect(page.locator("main > .notice").first).to_contain_text(cycle["summary"])
    fold = page.locator(".repeats > summary .name > span").last
    assert set(fold.text_content().split(", ")) == set(CYCLE)
    assert fold.evaluate("name => name.scrollWidth <= name.clientWidth")
    marked = page.eval_on_selector_all(".growth a:has(.bad)", "bars => bars.map(bar => bar.textContent)")
    assert marked[0].startswith("Call 1:") and marked[-1].startswith("Call 932:")


@on_both
def test_a_link_opens_on_its_span_inside_a_fold(server, open_page, viewport):
    span_id = server.long.spans[2 * (110 + 815) + 1].span_id
    page = open_page(f"/traces/{server.long.trace_id}?span={span_id}", viewport)
    assert is_opened_on(page, span_id)
    assert page.locator(".repeats .row[aria-current]").count() == 1


def test_a_long_fold_gets_its_rows_when_it_is_opened(server, open_page):
    page = open_page(f"/traces/{server.long.trace_id}")
    last_repeat = page.locator(f"a.row[data-span='{server.long.spans[219].span_id}']")
    assert last_repeat.count() == 0
    page.locator(".repeats > summary").first.click()
    last_repeat.click()
    assert is_opened_on(page, server.long.spans[219].span_id)


def test_a_replay_is_on_the_page_and_in_the_download(server, open_page):
    [alert] = server.alerts(rule="duplicate_id")
    page = open_page(f"/traces/{alert['trace_id']}", PHONE)
    expect(page.locator(".waterfall #details")).to_be_visible()
    expect(page.locator(".run-start")).to_have_count(2)
    page.locator("a.row", has_text="duplicate").last.click()
    assert is_opened_on(page, alert["evidence"]["spans"][1]["span_id"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download OTLP").click()
    spans = from_json.traces_in(json.loads(download.value.path().read_text())).spans
    assert fired(spans) == [("duplicate_id", "replayed", 2)]


def test_the_prompt_diff_shows_a_far_change_and_says_what_it_left_out(server, open_page):
    page = open_page(f"/traces/{server.edited.trace_id}?span={server.edited.spans[1].span_id}", PHONE)
    expect(page.locator(".diff ins").last).to_contain_text("Today is Friday")
    expect(page.locator(".diff .left-out")).to_contain_text("Left out here: 51 changed messages")
    assert fits(page)


@on_both
def test_a_long_run_opens_on_its_stuck_point_from_the_list_and_from_search(server, open_page, viewport):
    page, first_search = open_page("/traces?service=late", viewport), server.late.spans[301].span_id
    page.locator(".runs a").click()
    assert is_opened_on(page, first_search)
    page.goto(f"{server.url}/search?q={server.late.trace_id}")
    assert is_opened_on(page, first_search)


@on_both
def test_long_names_leave_the_figures_in_view(server, open_page, viewport):
    page = open_page(f"/traces?service={LONG}", viewport)
    expect(page.locator("td.pinned")).to_be_in_viewport(ratio=0.99)
    for path in "/traces", "/tools", f"/tools/calls?tool={LONG}", f"/traces/{server.named.trace_id}":
        page.goto(server.url + path)
        assert fits(page), path
        scrolls = page.eval_on_selector_all(".scroll", "all => all.some(each => each.scrollWidth > each.clientWidth)")
        assert viewport is PHONE or not scrolls, path
