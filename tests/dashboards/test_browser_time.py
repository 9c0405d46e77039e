"""Time, freshness and accessibility, in one browser on one store."""

import socket
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import pytest
import uvicorn
from axe_playwright_python.sync_playwright import Axe
from fastapi.routing import iter_route_contexts
from playwright.sync_api import expect

from loopwatch.demo.history import invent_history
from tests.support import circling
from tests.support.story import Story, loop
from tests.support.timeline import Timeline, empty

PHONE, DESK = {"width": 375, "height": 760}, {"width": 1360, "height": 860}
MORNING = {"from": "2026-12-01T06:00:00Z", "to": "2026-12-01T09:00:00Z"}
IN_THE_MORNING = "?from={from}&to={to}".format(**MORNING)
FOR_PROGRAMS = ("/api/", "/v1/", "/mcp", "/metrics", "/healthz", "/openapi.json")
LAYOUTS = ("tool_loop", "agent_loop", "duplicate_write")  # of an alert's page
BUDGET = {"name": "services", "spend_by": "service", "above": 1000, "window": "day"}
TOKEN = "a-token-for-the-admin"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def timeline(embedded_stores):
    with Timeline(empty(embedded_stores), {"custom_rules": [BUDGET]}) as timeline:
        yield timeline


@contextmanager
def serving(timeline, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server = uvicorn.Server(uvicorn.Config(timeline.service.app(), lifespan="off", log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url(timeline):
    invent_history(timeline.stores, timeline.now)
    for version in "1.4", "1.5", "1.4":
        timeline.send(loop(at=timeline.now, service_version=version, deployment_environment="prod")).wait(1800)
    timeline.send(circling.model_error(Story("failing", at=timeline.now)))
    with serving(timeline) as address:
        yield address


@pytest.fixture
def open_page(browser):
    errors = []

    def open_page(address, viewport=DESK, moved_clock=False, **options):
        page = browser.new_context(viewport=viewport, **options).new_page()
        page.on("pageerror", errors.append)
        if moved_clock:
            page.clock.install()
        page.goto(address)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert errors == []


def query_of(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def follow(page, element):
    with page.expect_navigation():
        element.click()
    return query_of(page)


def tick(page):
    with page.expect_request(page.url):
        page.clock.fast_forward(5000)


def faults_of(page):
    page.evaluate(Axe().axe_script)
    # What passed stays in the browser, because it is slow to carry over.
    run_axe = "options => axe.run(options).then(results => results.violations)"
    found = []
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        # Only colours differ in the dark.
        only = {"runOnly": ["color-contrast", "link-in-text-block"]} if scheme == "dark" else {}
        violations = page.evaluate(run_axe, {"resultTypes": ["violations"]} | only)
        found += [
            f"{urlsplit(page.url).path} {scheme} {each['id']}: {node['html'][:150]} {node['failureSummary']}"
            for each in violations
            for node in each["nodes"][:3]
            if node["impact"] in ("serious", "critical")
        ]
    return found


def test_the_first_page_has_an_install_step_and_copy_buttons(timeline, open_page):
    """It comes first, while the store is empty."""
    with serving(timeline) as address:
        page = open_page(address, moved_clock=True, permissions=["clipboard-read", "clipboard-write"])
        page.get_by_role("button", name="Copy").first.click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()").startswith("pip install ")
        assert faults_of(page) == []
        timeline.send(Story(at=timeline.now).finish())
        tick(page)
        expect(page.get_by_role("heading", name="Overview")).to_be_visible()


def test_the_picker_and_the_times_are_in_the_readers_zone(url, open_page):
    page = open_page(f"{url}/?range=7d", PHONE, timezone_id="Asia/Kolkata")
    page.locator(".picker summary").click()
    page.locator("[name=from]").fill("2026-12-01T11:30")
    page.locator("[name=to]").fill("2026-12-01T14:30")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert follow(page, page.get_by_role("button", name="Show this range")) == MORNING
    expect(page.locator("#fixed-range")).to_contain_text("2026-12-01 11:30:00 GMT+5:30 to 2026-12-01 14:30:00 GMT+5:30")
    expect(page.locator(".ticks time").first).to_have_text("11:30 GMT+5:30")
    assert page.locator("main[data-refresh]").count() == 0

    assert follow(page, page.get_by_role("link", name="Traces", exact=True)) == MORNING
    with page.expect_navigation():
        page.locator("[name=service]").select_option("billing-agent")
    assert query_of(page) == MORNING | {"service": "billing-agent"}
    assert follow(page, page.locator("tbody a").first).items() >= MORNING.items()
    assert follow(page, page.get_by_role("link", name="Alerts", exact=True)).items() >= MORNING.items()
    assert follow(page, page.get_by_role("link", name="7d")) == {"range": "7d", "service": "billing-agent"}


def test_with_no_script_times_are_in_utc_and_the_picker_works(url, open_page):
    page = open_page(url, java_script_enabled=False, timezone_id="Asia/Kolkata")
    page.locator(".picker summary").click()
    for name, time in MORNING.items():
        page.locator(f"[name={name}]").fill(time)
    page.get_by_role("button", name="Show this range").click()
    expect(page.locator("#fixed-range")).to_contain_text("2026-12-01 06:00:00 UTC to 2026-12-01 09:00:00 UTC")


def test_a_fixed_link_does_not_drift(url, timeline, open_page):
    page = open_page(f"{url}/?range=1h")
    figures = page.locator(".figures").inner_text()
    follow(page, page.get_by_role("link", name="Pin this range"))
    timeline.wait(3600).send(loop(at=timeline.now, service="later"))
    page.reload()
    assert page.locator(".figures").inner_text() == figures
    assert follow(page, page.get_by_role("link", name="Back to now")) == {}


def test_bars_deploys_and_figures_are_links(url, open_page):
    page = open_page(f"{url}/?service=shop")
    labels = page.locator(".chart").first.locator(".label a")
    expect(labels).to_have_text(["1.5 · prod", "Rollback to 1.4 · prod"])
    assert follow(page, labels.first).keys() == {"service", "environment", "from", "to"}
    follow(page, page.get_by_role("link", name="Loops: 1"))
    expect(page.locator(".alerts .version")).to_have_text(["1.5"])
    page.go_back()
    follow(page, page.locator(".column").first)
    expect(page.locator("tbody tr")).to_have_count(1)


def test_back_shows_the_filter_of_the_rows(url, open_page):
    page = open_page(f"{url}/alerts?state=ended")
    with page.expect_navigation():
        page.locator("[name=state]").select_option("open")
    page.go_back()
    expect(page.locator("[name=state]")).to_have_value("ended")


def test_a_page_says_when_it_is_paused_or_the_server_is_gone(url, timeline, open_page):
    with serving(timeline) as address:
        page = open_page(address, moved_clock=True)
        notice = page.locator("#freshness")
        page.get_by_role("heading", name="Overview").select_text()
        expect(notice).to_contain_text("paused while text is selected")
        page.evaluate("getSelection().removeAllRanges()")
        expect(notice).to_be_empty()
        page.locator("[data-filters] [name=service]").focus()
        expect(notice).to_contain_text("paused while a filter has focus")
        page.locator("[data-filters] [name=service]").blur()
        expect(notice).to_be_empty()
    tick(page)
    expect(notice).to_contain_text("The server can't be reached")
    with serving(timeline, urlsplit(address).port):
        tick(page)
        expect(notice).to_be_empty()


def test_a_refresh_keeps_a_tables_place(url, open_page):
    page = open_page(url, {"width": 160, "height": 760}, moved_clock=True)
    table = page.locator(".scroll").last
    place = table.evaluate("table => { table.dataset.old = ''; table.scrollLeft = 15; return table.scrollLeft }")
    tick(page)
    expect(page.locator("[data-old]")).to_have_count(0)
    assert table.evaluate("table => table.scrollLeft") == place > 0


@pytest.mark.parametrize("path", ["/", "/cost?by=conversation", "/traces"])
def test_a_phone_cuts_no_cost(url, open_page, path):
    costs = open_page(url + path, PHONE).locator("td, .figure dd").filter(has_text="$")
    is_whole = """each => each.scrollWidth <= each.clientWidth
        && each.getBoundingClientRect().right <= each.closest(".card").getBoundingClientRect().right"""
    assert set(costs.evaluate_all(f"all => all.map({is_whole})")) == {True}


def test_axe_finds_nothing_serious_on_any_page(url, timeline, open_page):
    alerts = {alert["rule"]: alert for alert in timeline.alerts}
    alert = alerts["tool_loop"]
    span = timeline.get(f"/api/traces/{alert['trace_id']}")["tool_calls"][1]
    examples = {
        "alert_id": alert["id"],
        "problem_id": alert["problem_id"],
        "trace_id": alert["trace_id"],
        "name": "slack",
    }
    # A new route is covered by itself, unless it needs an example here.
    special = {
        "/alerts/{alert_id}": [f"/alerts/{each['id']}" for each in map(alerts.get, LAYOUTS)],
        "/tools/calls": ["/tools/calls?tool=search"],
        "/rules/{name}": ["/rules/tool_loop", "/rules/agent_loop"],
        "/traces/{trace_id}/spans/{span_id}": [f"/traces/{alert['trace_id']}?span={span['span_id']}"],
        "/login": [],  # only a server with people has it, so it has a test of its own
        "/search": ["/search?q=search"],
        "/": ["/", f"/{IN_THE_MORNING}", "/?from=never"],
    }
    page, faults = open_page(url), []
    routes = [route.path for route in iter_route_contexts(timeline.http.app.routes) if "GET" in (route.methods or ())]
    for route in (route for route in routes if not route.startswith(FOR_PROGRAMS)):
        for path in special[route] if route in special else [route.format(**examples)]:
            assert page.goto(url + path).ok or "never" in path, path
            faults += faults_of(page)
    assert "/cost" in routes and not faults, "\n".join(faults)


def test_axe_finds_nothing_serious_in_logging_in(timeline, open_page):
    timeline.restart(admin_token=TOKEN)
    with serving(timeline) as address:
        page = open_page(f"{address}/login")
        assert faults_of(page) == []
        page.locator("form.login").evaluate("form => form.action = '/silences'")
        for _ in "an action while logged out", "logging in":
            page.get_by_label("Token").fill(TOKEN)
            follow(page, page.locator("form.login button"))
        expect(page.locator(".tried")).to_be_visible()
        assert faults_of(page) == []


@pytest.mark.parametrize("viewport", [DESK, PHONE], ids=["desk", "phone"])
def test_a_charts_labels_stand_at_their_times(url, open_page, viewport):
    page = open_page(f"{url}/?to=2026-12-01T12:00:00Z", viewport, timezone_id="Asia/Kolkata")
    expect(page.locator(".ticks time").first).to_contain_text("GMT+5:30")
    plot = page.locator(".plot").first.bounding_box()
    labels = [label.bounding_box() for label in page.locator(".ticks").first.locator("time").all()]
    times = [label.get_attribute("datetime") for label in page.locator(".ticks").first.locator("time").all()]
    assert times == [f"2026-{each}:00:00Z" for each in ("11-30T12", "11-30T20", "12-01T04", "12-01T12")]
    anchors = [box["x"] + box["width"] * side for box, side in zip(labels, (0, 0.5, 0.5, 1), strict=True)]
    assert anchors == [pytest.approx(plot["x"] + plot["width"] * part / 3, abs=2) for part in range(4)]
    assert labels[0]["x"] + labels[0]["width"] < labels[1]["x"]
