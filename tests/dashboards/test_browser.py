"""A real server in a real browser."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from loopwatch_collector.extract.dialects.common import GUARDED_RUN, OBEYED, STOPPED
from loopwatch_collector.otlp.to_json import write_document
from tests.support import circling
from tests.support.receivers import Receiver
from tests.support.servers import Server, eventually
from tests.support.story import Story, loop, spans_of

PHONE, DESK = {"width": 375, "height": 760}, {"width": 1360, "height": 860}
INGEST = {"Authorization": "Bearer write-only"}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokens = {"LOOPWATCH_INGEST_TOKEN": "write-only", "LOOPWATCH_ADMIN_TOKEN": "read-all"}
    with (
        Receiver() as slack,
        Server(tmp_path_factory.mktemp("server"), LOOPWATCH_SLACK_WEBHOOK_URL=slack.url, **tokens) as running,
    ):
        running.slack = slack
        yield running


@pytest.fixture
def open_page(browser):
    problems = []

    def open_page(url, viewport=DESK, **options):
        page = browser.new_context(viewport=viewport, **options).new_page()
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.goto(url)
        page.get_by_label("Token").fill("read-all")
        page.keyboard.press("Enter")
        page.wait_for_url(url)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert problems == []


def slack_link(server, story):
    before = len(server.slack.messages)
    server.http.post("/v1/traces", json=story.otlp(), headers=INGEST).raise_for_status()
    # An earlier test's message may still be on its way.
    is_ours = re.compile("|".join({span.trace_id for span in story.spans})).search
    texts = eventually(lambda: list(filter(is_ours, map(json.dumps, server.slack.messages[before:]))))
    return re.search(r"<([^|<]+)\|Open the alert>", texts[0])[1]


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_welcome_page_notices_the_first_span(server, open_page):
    page = open_page(f"{server.url}/")
    expect(page.get_by_role("heading", name="Send the first span")).to_be_visible()
    server.http.post("/v1/traces", json=Story().finish().otlp(), headers=INGEST)
    expect(page.get_by_role("heading", name="Overview")).to_be_visible()


@pytest.mark.parametrize("viewport", [DESK, PHONE], ids=["desk", "phone"])
def test_from_slack_to_the_prompt_diff_then_acknowledge_and_silence(server, open_page, viewport):
    service = f"shop-{viewport['width']}"
    page = open_page(slack_link(server, loop(6, service=service)), viewport)
    expect(page.get_by_role("heading", level=1)).to_have_text(
        "search was called 6 times in a row with the same arguments."
    )
    expect(page.locator(".calls pre")).to_have_text(["Nothing found."] * 6)
    assert fits(page)

    page.get_by_role("link", name="Prompt diff").nth(2).click()
    expect(page.get_by_text("Since the previous model call")).to_be_in_viewport()
    expect(page.locator(".diff .message.added").last).to_contain_text("Nothing found.")
    page.locator("a.row", has_text="search").first.click()
    expect(page.get_by_text("recovered from the model's output")).to_be_in_viewport()
    page.get_by_role("link", name="Model call 1").click()
    expect(page.locator("#details h2")).to_contain_text("Model call 1")
    assert fits(page)

    page.get_by_role("link", name="Tool loop").click()
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator(".eyebrow")).to_contain_text("acknowledged")
    page.get_by_text("Silence", exact=True).click()
    page.get_by_label("Reason").fill("A fix is on its way")
    assert fits(page)
    page.get_by_role("button", name="Add silence").click()
    expect(page.locator(".eyebrow")).to_contain_text("silenced")
    assert {"service": service, "rule": "tool_loop", "tool": "search"} in [
        each["matchers"] for each in server.get("/api/silences")["silences"]
    ]


def test_keyboard_folds_theme_and_filters(server, open_page):
    slack_link(server, story := loop(5, service="keys"))
    page = open_page(f"{server.url}/traces/{story.trace_id}", color_scheme="dark")
    page.locator("a.row").first.focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#details h2")).to_contain_text("Model call 1")
    page.locator("summary.row").press("Enter")
    expect(page.locator(".repeats a.row").first).to_be_hidden()

    dark = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Switch between light and dark").click()
    page.get_by_role("link", name="Traces").click()
    page.wait_for_url("**/traces*")
    expect(page.locator("body")).not_to_have_css("background-color", dark)
    page.get_by_role("link", name="7d").click()
    page.locator("[name=service]").select_option("keys")
    page.wait_for_url("**/traces?range=7d&service=keys")
    page.get_by_role("link", name="Cost", exact=True).first.click()
    page.wait_for_url("**/cost?range=7d&service=keys")


def test_span_text_stays_text_on_every_page(server, open_page):
    text = "\"'><img id=injected src=x onerror=alert(1)>" + "x" * 150
    story = (
        Story(text, conversation=text, model=text, user=text, agent=text)
        .user(text)
        .call(text, {text: text}, error=text, times=3)
    )
    page = open_page(link := slack_link(server, story.finish()), PHONE)
    eventually(lambda: server.get("/api/traces", service=text)["traces"])
    paths = [
        "/",
        "/alerts",
        "/traces",
        "/tools",
        "/cost?by=user",
        f"/tools/calls?tool={text}",
        f"/traces/{story.trace_id}?span={story.spans[2].span_id}",
    ]
    for url in (link, *(server.url + path for path in paths)):
        page.goto(url)
        assert "<img id=injected" in page.locator("main").text_content()
        assert page.locator("#injected").count() == 0 and fits(page), url


def test_circles_show_their_evidence_as_text_on_a_phone_in_the_dark(server, open_page):
    text = "\"'><img id=injected src=x onerror=alert(1)>" + "".join(map(str, range(40)))
    page = open_page(slack_link(server, circling.reworded_call(Story("reworded"))), PHONE, color_scheme="dark")
    expect(page.locator(".circle mark").first).to_have_text("rules")
    assert fits(page)
    for story in (
        circling.handoff_cycle(Story("handed"), agents=(text, "tech")),
        circling.chat_circle(Story("talked"), lines={text: text, "reviewer": "Thank you!"}),
        circling.repeated_text(Story("chanted"), text),
        circling.model_error(Story("failed"), error=text),
    ):
        page.goto(slack_link(server, story))
        expect(page.locator(".circle")).to_contain_text("<img id=injected")
        assert page.locator("#injected").count() == 0 and fits(page), page.url


def test_a_small_window_cuts_off_no_column_and_no_figure(server, open_page):
    slack_link(server, story := loop(4, service="customer-support-agent"))
    page = open_page(f"{server.url}/tools/calls?tool=search", {"width": 1000, "height": 700})
    assert page.locator(".scroll").evaluate("table => table.scrollWidth <= table.clientWidth")
    page.goto(f"{server.url}/traces/{story.trace_id}")
    assert page.locator(".figure dd").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")


def test_the_chart_of_turns_names_its_last_turn_at_its_end(server, open_page):
    page = open_page(slack_link(server, loop(4, service="ticks")))
    plot, last = (page.locator(f"#learning {part}").bounding_box() for part in (".plot", ".ticks > :last-child"))
    assert last["x"] + last["width"] == pytest.approx(plot["x"] + plot["width"], abs=2)


def test_a_run_is_stopped_and_its_service_paused_from_a_phone(server, open_page):
    story = Story("runaway")
    story.about[GUARDED_RUN] = "a"
    page = open_page(slack_link(server, story.call(times=4)), PHONE)
    page.get_by_role("button", name="Stop this run").click()
    expect(page.get_by_role("status")).to_contain_text("Asked to stop by the admin")
    [order] = server.http.get("/v1/orders?service=runaway", headers=INGEST).json()["orders"]
    story.span("guard stopped the run", {STOPPED: "stop", OBEYED: order["id"]})
    server.http.post("/v1/traces", json=story.otlp(), headers=INGEST).raise_for_status()
    expect(page.get_by_role("status")).to_contain_text("Stopped")

    page.goto(f"{server.url}/")
    page.get_by_text(re.compile("Pause (a|the) service")).click()
    page.get_by_label("Service to pause").select_option("runaway")
    assert fits(page)
    page.get_by_role("button", name="Pause", exact=True).click()
    expect(page.get_by_text("runaway is paused")).to_be_visible()
    assert fits(page)
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_text("runaway is paused")).to_have_count(0)


def fits_both(page):
    page.set_viewport_size(DESK)
    on_desk = fits(page)
    page.set_viewport_size(PHONE)
    return on_desk and fits(page)


def click_on_both(element):
    """An action can be taken only once, so the desk shows that the click would land, and the phone makes it."""
    element.page.set_viewport_size(DESK)
    element.click(trial=True)
    element.page.set_viewport_size(PHONE)
    element.click()


def test_300_loops_are_one_problem_and_one_click_and_its_return_is_a_regression(server, open_page):
    service = "crowd"

    def deploy(version, loops):
        runs = [loop(service=service, service_version=version, user=f"u{n % 40}", at=time.time()) for n in range(loops)]
        server.http.post("/v1/traces", json=write_document(spans_of(*runs)), headers=INGEST).raise_for_status()
        eventually(lambda: server.get("/api/alerts", service=service, version=version, offset=loops - 1)["alerts"])

    deploy("1.4", 300)
    page = open_page(f"{server.url}/?service={service}", PHONE)
    expect(page.locator(".problems li")).to_contain_text(["300 alerts · 40 users"])
    assert fits_both(page)
    click_on_both(page.get_by_role("button", name="Acknowledge"))
    expect(page.locator(".problems li")).to_have_count(0)

    click_on_both(page.get_by_role("link", name="1 acknowledged"))
    assert fits_both(page)
    click_on_both(page.get_by_role("link", name="Tool loop on search"))
    for note, button in ("The index is down", "Add note"), ("Rolled back", "Resolve"):
        page.get_by_role("textbox", name="Note").fill(note)
        click_on_both(page.get_by_role("button", name=button))
        expect(page.locator(".history li").first).to_contain_text(note)
    deploy("1.5", 1)
    page.reload()
    expect(page.locator(".eyebrow")).to_contain_text("regression in 1.5")
    expect(page.locator(".history .note")).to_have_text(["Rolled back", "The index is down"])
    assert fits_both(page)

    assert [each["version"] for each in server.alerts(service=service, state="unacknowledged")] == ["1.5"]
    for button in "Acknowledge", "Reopen":  # so that all of its alerts need someone
        page.get_by_role("button", name=button).click()
    expect(page.locator(".history li").first).to_contain_text("Reopened")
    click_on_both(page.get_by_role("link", name="All its alerts"))
    page.locator("[name=version]").select_option("1.4")
    expect(page.get_by_role("heading", level=2)).to_contain_text("300 alerts")
    page.locator("[name=state]").select_option("unacknowledged")
    page.wait_for_url("**/alerts?*state=unacknowledged*")
    for viewport, remaining in (DESK, 299), (PHONE, 298):
        page.set_viewport_size(viewport)
        button = page.locator(".alerts button").nth(30)
        button.click(trial=True)  # scrolls to it, and waits until the page takes taps again
        place = page.evaluate("scrollY")
        button.click()
        expect(page.get_by_role("heading", level=2)).to_contain_text(f"{remaining} alerts")
        page.wait_for_load_state()
        assert page.evaluate("scrollY") == place > 0 and fits(page)
    click_on_both(page.get_by_role("button", name="Acknowledge all 298"))
    expect(page.get_by_text("No alert matches")).to_be_visible()
    [left] = server.alerts(service=service, state="unacknowledged")
    assert left["version"] == "1.5"

    page.goto(f"{server.url}/alerts/{left['id']}")
    page.get_by_role("textbox", name="Note").fill("Mine")
    click_on_both(page.get_by_role("button", name="Acknowledge"))
    click_on_both(page.get_by_role("button", name="Undo acknowledgement"))
    expect(page.locator(".history li")).to_contain_text(["undone by the admin", "Mine"])
    assert fits_both(page)
