"""Handling problems in a real browser: double taps, typed notes and old pages."""

import pytest
from playwright.sync_api import expect

from tests.dashboards.test_browser import DESK, PHONE, fits
from tests.support.servers import Server, eventually
from tests.support.story import Story


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context(viewport=PHONE, has_touch=True) as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        yield page
    assert errors == []


def alerts_of(server, service, tools=("search",)):
    for tool in tools:
        server.send(Story(service).call(tool, times=3).finish())
    eventually(lambda: len(server.alerts(service=service)) == len(tools))
    return server.alerts(service=service)


@pytest.mark.parametrize(("path", "viewport"), [("/", PHONE), ("/problems", PHONE), ("/problems", DESK)])
def test_a_second_tap_on_resolve_takes_no_other_problem_and_the_first_can_be_undone(server, page, path, viewport):
    service = f"taps{len(path)}-{viewport['width']}"
    alerts_of(server, service, ["search", "lookup", "browse"])

    def states():
        return sorted(each["state"] for each in server.get("/api/problems", service=service)["problems"])

    page.set_viewport_size(viewport)
    page.goto(f"{server.url}{path}?service={service}")
    (button := page.get_by_role("button", name="Resolve").nth(1)).scroll_into_view_if_needed()
    box = button.bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.touchscreen.tap(*spot)
    expect(page.get_by_role("status")).to_contain_text("Resolved: Tool loop on")
    expect(page.locator(".settling")).to_have_count(0)
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).className", spot) == "acted"
    page.touchscreen.tap(*spot)
    assert states() == ["open", "open", "resolved"] and fits(page)
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="Resolve")).to_have_count(3)
    assert states() == ["open"] * 3


def test_a_page_takes_no_tap_just_after_an_action(server, page):
    alerts_of(server, "slides", ["search", "lookup"])
    page.clock.install()
    page.goto(f"{server.url}/alerts?service=slides&state=unacknowledged")
    page.clock.pause_at(page.evaluate("Date.now() / 1000") + 60)
    button = page.get_by_role("button", name="Acknowledge", exact=True)
    button.first.tap()
    expect(button).to_have_count(1)
    is_hit = """button => {
        const { x, y } = button.getBoundingClientRect();
        return document.elementFromPoint(x + 9, y + 9) === button;
    }"""
    page.wait_for_load_state()
    assert not button.evaluate(is_hit)
    page.clock.run_for(1000)
    assert button.evaluate(is_hit)


def test_enter_only_adds_the_note(server, page):
    [alert] = alerts_of(server, "enter")
    note = page.get_by_role("textbox", name="Note")
    page.goto(f"{server.url}/alerts?service=enter")
    note.fill("Not yet")
    note.press("Enter")
    for path in f"/alerts/{alert['id']}", f"/problems/{alert['problem_id']}":
        page.goto(server.url + path)
        note.fill("Looking")
        note.press("Enter")
        expect(page.locator(".history li")).to_contain_text(["Noted"])
        expect(note).to_have_value("")
    assert server.alerts(service="enter")[0]["needs_someone"]


def test_a_typed_note_outlasts_a_refresh_a_reload_and_a_refusal(server, page):
    [alert] = alerts_of(server, "drafts")
    note, problem = page.get_by_role("textbox", name="Note"), f"/problems/{alert['problem_id']}"
    page.goto(f"{server.url}/alerts/{alert['id']}")
    note.fill("Half a thought")
    note.blur()
    # An alert's page refreshes only while its run is being stopped.
    page.evaluate("document.querySelector('main').dataset.refresh = 0.1; dispatchEvent(new Event('DOMContentLoaded'))")
    expect(page.locator("main[data-refresh]")).to_have_count(0)
    expect(note).to_have_value("Half a thought")

    page.goto(server.url + problem)
    note.fill("Rolled back")
    page.reload()
    for verb in "resolve", "reopen":
        server.http.post(f"/api{problem}/{verb}")
    page.get_by_role("button", name="Resolve").click()
    expect(page.get_by_text("the admin reopened it")).to_be_visible()
    expect(page.get_by_label("What you typed")).to_have_value("Rolled back")
    assert fits(page)
    page.get_by_role("link", name="Go back").click()
    page.get_by_role("button", name="Resolve").click()
    expect(page.locator(".history .note")).to_have_text(["Rolled back"])
    expect(note).to_have_value("")


def test_a_problem_is_silenced_from_its_page(server, page):
    own, _ = alerts_of(server, "hushed", ["search", "lookup"])
    page.goto(f"{server.url}/problems/{own['problem_id']}")
    page.get_by_text("Silence", exact=True).click()
    page.get_by_label("Reason").fill("A fix is on its way")
    assert fits(page)
    page.get_by_role("button", name="Add silence").click()
    expect(page.locator(".silenced")).to_contain_text("one problem service: hushed")
    assert [each["id"] for each in server.alerts(service="hushed") if each["silenced_by"]] == [own["id"]] and fits(page)
