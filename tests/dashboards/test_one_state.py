"""Alerts and their problem have one state between them."""

import json

import pytest
from msgspec.structs import replace

from tests.dashboards.test_mcp import result_of
from tests.dashboards.test_problems import act, history, problems, stored
from tests.support.story import loop


def with_alerts(server, names, **fields):
    server.wait(1).alerting.outbox.record([(None, stored(server, name, **fields)) for name in names], server.now)
    return problems(server)[0]


def on_alert(server, name, verb, note=""):
    return server.http.post(f"/api/alerts/{name}/{verb}", json={"note": note}).raise_for_status().json()


def state(server):
    """The problem's state and the alerts that need someone, which rows, filters and counts must agree on."""
    alerts, overview = server.alerts, server.get("/api/overview")
    waiting = sorted(alert["id"] for alert in alerts if alert["needs_someone"])
    assert sorted(alert["id"] for alert in server.get("/api/alerts", state="unacknowledged")["alerts"]) == waiting
    assert server.get("/api/alerts", state="acknowledged")["alerts"] == [
        each for each in alerts if each["acknowledged"]
    ]
    assert (overview["unacknowledged_alerts"], overview["pressing"]["total"]) == (len(waiting), bool(waiting))
    [problem_id] = {alert["problem_id"] for alert in alerts}
    return server.stores.problems.statuses([problem_id])[problem_id].state, "".join(waiting)


def test_a_problems_acknowledgement_covers_its_alerts_until_it_is_outgrown(start):
    server = start()
    act(server, with_alerts(server, "a"), "acknowledge", "Index is down")
    with_alerts(server, "b")
    assert state(server) == ("acknowledged", "")
    for path in "/alerts", "/alerts/b", "/problems":
        assert "the admin" in (page := server.page(path)) and "Index is down" in page
    listed = json.loads(result_of(server, "list_alerts")[1])["alerts"]
    assert [(each["acknowledged"], each["acknowledgement"]["note"]) for each in listed] == [(True, "Index is down")] * 2

    with_alerts(server, "c", severity="critical")
    assert state(server) == ("acknowledged", "bc")
    server.http.post("/api/alerts/acknowledge", json={"note": "Still mine"})
    assert state(server) == ("acknowledged", "") and problems(server)[0]["acknowledgement"]["note"] == "Still mine"


def test_the_last_alert_acknowledges_its_problem_and_an_undo_shows_on_both_sides(start):
    server = start()
    act(server, problem := with_alerts(server, "ab"), "note", "Seen")
    on_alert(server, "a", "acknowledge", "First")
    assert state(server) == ("open", "b")
    assert on_alert(server, "b", "acknowledge", "Last")["problem_state"] == "acknowledged"
    act(server, problem, "note", "More")
    with_alerts(server, "c")
    assert state(server) == ("acknowledged", "")
    on_alert(server, "b", "unacknowledge", "Not mine")
    assert state(server) == ("open", "b")
    assert [[each["note"] for each in server.get(f"/api/alerts/{name}")["history"]] for name in "ac"] == [
        ["First"],
        ["Last"],
    ]
    assert history(server, problem)[1:] == [("acknowledged", "Last"), ("noted", "More"), ("reopened", "Not mine")]
    on_alert(server, "b", "acknowledge")
    act(server, problem, "reopen")
    assert state(server) == ("open", "abc")


@pytest.mark.slow
def test_an_alert_that_outgrows_its_own_acknowledgement_needs_someone_again(start):
    server = start()
    with_alerts(server, "a", cost_usd=1)
    on_alert(server, "a", "acknowledge")
    server.stores.alerts.write([stored(server, "a", cost_usd=10)])
    server.stores.acknowledgements.complete_problems()
    assert state(server) == ("acknowledged", "a")
    on_alert(server, "a", "acknowledge")
    assert state(server) == ("acknowledged", "")


@pytest.mark.slow
def test_after_a_regression_only_the_new_alerts_need_someone(start):
    server = start()
    act(server, problem := with_alerts(server, "a"), "resolve")
    assert state(server) == ("resolved", "")
    assert on_alert(server, "a", "acknowledge")["acknowledged"] and state(server) == ("resolved", "")
    with_alerts(server, "b")
    assert state(server) == ("open", "b")
    on_alert(server, "b", "acknowledge", "Again")
    assert state(server) == ("acknowledged", "") and history(server, problem)[-1] == ("acknowledged", "Again")


@pytest.mark.slow
def test_a_problem_is_acknowledged_when_its_last_waiting_alert_is_disproved(start):
    server = start()
    problem = with_alerts(server, "ab")
    on_alert(server, "a", "acknowledge", "Mine")
    server.stores.alerts.write([replace(stored(server, "b"), state="retracted")])
    for _ in range(2):
        server.stores.acknowledgements.complete_problems()
    assert state(server) == ("acknowledged", "") and history(server, problem) == [("acknowledged", "Mine")]


@pytest.mark.slow
def test_acknowledging_every_alert_stops_the_messages_as_the_problems_button_does(start):
    server = start().send(loop())
    on_alert(server, server.alerts[0]["id"], "acknowledge")
    assert server.send(*(loop() for _ in range(8))).wait(301).titles == ["Tool loop in shop"]
    assert server.send(loop()).wait(1).titles[1:] == ["Grown since acknowledged: Tool loop in shop"]


@pytest.mark.slow
def test_erasing_an_alert_takes_the_note_that_it_gave_its_problem(start):
    server = start().send(story := loop())
    on_alert(server, server.alerts[0]["id"], "acknowledge", "Ann is upset")
    server.send(loop()).http.post("/api/erase", json={"kind": "trace", "name": story.trace_id})
    assert history(server, problems(server)[0]) == [("acknowledged", "")]
