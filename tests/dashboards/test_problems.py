"""Problems: their sums, their states, regressions, and what retention and erasure leave of them."""

import random
import re

import pytest
from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.waste import WastedCall
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.upkeep import DAY
from tests.support.story import Story, loop


def problems(server, **query):
    return server.get("/api/problems", **query)["problems"]


def act(server, problem, verb, note=""):
    return server.http.post(f"/api/problems/{problem['id']}/{verb}", json={"note": note})


def history(server, problem):
    return [(each["action"], each["note"]) for each in server.get(f"/api/problems/{problem['id']}")["history"]]


def pressing(server):
    return [each["service"] for each in server.get("/api/overview")["pressing"]["problems"]]


def wasted_call(alert, usd):
    return WastedCall(
        alert.id, 0, "span", alert.id, alert.problem_id, "", alert.service, "", ms(alert.created), usd, usd
    )


def stored(server, name, **fields):
    given = {"rule": "tool_loop", "severity": "warning", "service": "shop", "summary": "", "advice": ""} | fields
    return Alert(id=name, created=server.now, updated=server.now, **given)


def test_a_problem_sums_its_alerts_and_unknown_waste_is_not_zero(start):
    server = start()
    server.send(loop(user="ann", service_version="1"), loop(user="ann", service_version="1"))
    server.wait(60).send(worst := loop(9, user="bob", service_version="2"), loop(model="unheard-of"))
    server.send(loop(service="other", model="unheard-of"))
    shop, other = problems(server)
    own = server.get("/api/alerts", problem=shop["id"])["alerts"]
    assert (shop["alert_count"], shop["runs"], shop["users"], shop["alerts_with_unknown_waste"]) == (4, 4, 2, 1)
    assert shop["wasted_usd"] == pytest.approx(sum(alert["wasted_usd"] or 0 for alert in own))
    assert [(each["version"], each["alert_count"]) for each in shop["versions"]] == [("2", 1), ("1", 2)]
    assert shop["first_seen_at"] < shop["last_seen_at"]
    assert problems(server, version="2") == [shop]
    details = server.get(f"/api/problems/{shop['id']}")
    assert details["worst_runs"][0]["trace_id"] == worst.trace_id
    assert sum(point["alerts"] for point in details["trend"]) == 4
    assert {alert["problem_id"] for alert in server.hook.alerts} == {shop["id"], other["id"]}
    assert other["wasted_usd"] is None and "$0" not in server.page(f"/problems/{other['id']}")


def test_a_versions_first_alert_is_not_called_a_deploy(start):
    server = start().send(loop(service_version="1"))
    shown = server.page(f"/problems/{problems(server)[0]['id']}")
    assert "first alert</span>" in shown and "Deploys" not in shown


def test_the_schema_gives_an_older_row_the_problem_of_its_alert(stores):
    chance, letters = random.Random(0), ["", "a", " ", "61", "é", "'", "\\", "界", "\0"]
    names = "service", "environment", "rule", "tool", "cause"
    rows = [{"id": str(n)} | {name: "".join(chance.choices(letters, k=2)) for name in names} for n in range(200)]
    stores.database.insert("alert_records", rows)
    found = {row["id"]: row["problem_id"] for row in stores.database.rows("SELECT id, problem_id FROM alert_records")}
    assert found == {row["id"]: Alert(**row, severity="info", summary="", advice="").problem_id for row in rows}
    assert len(set(found.values())) == len({tuple(row[name] for name in names) for row in rows})


def test_notes_are_kept_and_a_double_click_is_one_action(start):
    server = start().send(loop())
    [problem] = problems(server)
    for verb, note in [("acknowledge", "mine"), ("acknowledge", "mine"), ("acknowledge", "more"), ("resolve", "")]:
        act(server, problem, verb, note).raise_for_status()
    refused = [
        act(server, problem, "acknowledge"),
        act(server, problem, "note"),
        act(server, problem, "note", "x" * 1001),
    ]
    assert all(each.is_client_error for each in refused)
    assert act(server, {"id": "none"}, "resolve").status_code == 404
    assert act(server, problem, "reopen", "<b>no</b>").json()["state"] == "open"
    server.restart()
    expected = [("acknowledged", "mine"), ("noted", "more"), ("resolved", ""), ("reopened", "<b>no</b>")]
    assert history(server, problem) == expected
    assert "&lt;b&gt;no" in server.page(f"/problems/{problem['id']}")


def test_only_a_run_that_began_after_the_resolution_is_a_regression(start):
    server = start().send(loop())
    going = Story(at=server.now + 3600).call()  # its agent's clock is ahead
    [problem] = problems(server.send(going))
    late = loop(at=server.now - 30)
    act(server, problem, "resolve")
    server.wait(5).send(going.call(times=3).finish(), late)
    assert [(each["state"], each["alert_count"]) for each in problems(server)] == [("resolved", 3)]

    server.send(loop(at=server.now, service_version="2.1")).send(loop(at=server.now, service_version="2.2"))
    [back] = problems(server, state="regressed")
    assert (back["state"], back["regression"]["version"]) == ("open", "2.1")
    assert history(server, problem) == [("resolved", ""), ("regressed", "")]
    assert "regression in 2.1" in server.page("/")


@pytest.mark.parametrize("change", [{"cause": "repeated_error"}, {"state": "retracted"}], ids=["cause", "retracted"])
def test_a_regression_is_withdrawn_when_its_last_alert_leaves_the_problem(start, change):
    server = start()
    server.alerting.outbox.record([(None, stored(server, "old"))], server.now)
    [problem] = problems(server)
    act(server, problem, "resolve")
    server.wait(5)
    new = server.alerting.outbox.record([(None, stored(server, name)) for name in "ab"], server.now)
    for alert, state in zip(new, ("open", "resolved"), strict=True):
        server.alerting.outbox.record([(alert, replace(alert, **change))], server.now)
        assert server.get(f"/api/problems/{problem['id']}")["state"] == state


@pytest.mark.slow
def test_the_overview_leads_with_the_costliest_and_never_hides_a_critical_problem(start):
    server = start()
    costly = [stored(server, str(n), service=f"s{n}", wasted_usd=n) for n in range(1, 11)]
    server.stores.waste.write([wasted_call(alert, alert.wasted_usd) for alert in costly])
    server.stores.alerts.write([*costly, stored(server, "cheap", service="refunds", severity="critical")])
    assert pressing(server) == ["s10", "s9", "s8", "s7", "s6", "s5", "refunds"]
    for problem in problems(server)[:9]:
        act(server, problem, "acknowledge")
    server.http.post("/api/alerts/1/acknowledge")
    assert pressing(server) == ["refunds"]
    server.stores.waste.write([wasted_call(costly[1], 20), wasted_call(costly[2], 29)])
    assert pressing(server) == ["s2", "refunds"]


def test_acting_on_all_that_match_leaves_other_and_later_alerts_alone(start):
    server = start()
    server.stores.alerts.write([stored(server, name, version=name[0]) for name in ("1a", "1b", "2a")])
    shown = server.now
    server.stores.alerts.write([stored(server.wait(5), "1c", version="1")])
    server.http.post("/alerts/acknowledge?version=1", data={"since": 0, "until": shown, "note": "bad deploy"})
    assert {alert.id for alert in server.stores.alerts.newest(AlertFilter(state="acknowledged"), 9)} == {"1a", "1b"}
    server.http.post("/api/alerts/1a/acknowledge", json={"note": "still"})
    assert server.http.post("/api/alerts/unacknowledge").json() == {"changed": 2}
    alert = server.get("/api/alerts/1a")
    assert (alert["acknowledged"], alert["acknowledgement"]) == (False, None)
    assert [(each["by"], each["note"]) for each in alert["history"]] == [
        ("the admin", note) for note in ("bad deploy", "still", "")
    ]


@pytest.mark.slow
def test_erasure_takes_a_note_that_holds_a_short_id_but_not_an_ordinary_word(start):
    server = start().send(loop(conversation="c-42"), loop(conversation="down"), loop())
    [shop] = problems(server)
    act(server, shop, "note", "Ann, in c-42, is upset")
    act(server, shop, "note", "The index is down")
    for name in ("c-42", "down"):
        server.http.post("/api/erase", json={"kind": "conversation", "name": name})
    assert history(server, shop) == [("noted", ""), ("noted", "The index is down")]


@pytest.mark.slow
def test_erasure_and_retention_take_problems_and_their_notes(start):
    server = start().send(loop(conversation="chat-with-ann"), loop(), gone := loop(service="gone"))
    [shop], [other] = problems(server, service="shop"), problems(server, service="gone")
    act(server, shop, "acknowledge", "See /traces?conversation=chat-with-ann.")
    act(server, shop, "note", "The index is down")
    act(server, other, "resolve", "Private")
    server.http.post("/api/erase", json={"kind": "conversation", "name": "chat-with-ann"})
    server.http.post("/api/erase", json={"kind": "trace", "name": gone.trace_id})
    assert [(each["id"], each["state"], each["alert_count"]) for each in problems(server)] == [
        (shop["id"], "acknowledged", 1)
    ]
    assert history(server, shop) == [("acknowledged", ""), ("noted", "The index is down")]
    assert server.stores.database.value("SELECT count() FROM histories") == 2

    server.wait(20 * DAY).send(loop(at=server.now)).wait(20 * DAY).alerting.expire()
    assert len(history(server, shop)) == 2
    server.wait(11 * DAY).alerting.expire()
    assert problems(server) == [] and server.stores.database.value("SELECT count() FROM histories") == 0


def test_pages_say_running_and_unresolved_where_the_api_says_open(start):
    server = start().send(Story().call(times=3))
    [alert] = server.alerts
    assert alert["state"] == alert["problem_state"] == "open"
    assert ">running<" in server.page("/alerts?state=open") and ">unresolved<" in server.page("/problems?state=open")
    for path in ("/", "/alerts", "/problems", f"/alerts/{alert['id']}", f"/problems/{alert['problem_id']}"):
        shown = re.sub(r"<pre [^>]*hidden>[^<]*", "", server.page(path))  # the Markdown to copy has the API's values
        assert not re.search(r">[^<]*\bopen\b", shown), path
