"""`loopwatch import`, against a whole server in this process."""

import json
from datetime import datetime
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from loopwatch.cli import app, importing
from loopwatch.errors import UserError
from loopwatch.importing import spool
from loopwatch_collector.otlp.to_json import write_document
from tests.alerts.test_problem_messages import act
from tests.support.recordings import load
from tests.support.story import NOON, Story, loop, report, spans_of

DAY = 86_400
TABLES = "span_facts", "span_content", "calls", "trace_totals", "alert_records", "wasted_calls", "deliveries"


@pytest.fixture
def run_import(monkeypatch, tmp_path):
    """Runs the command, and returns what it printed. `before` is called with the path of each request."""

    def run(server, *stories, before=lambda path: None):
        def send(method, path, body):
            before(path)
            content = body if isinstance(body, bytes) else json.dumps(body)
            answer = server.http.post(path, content=content, headers={"Content-Type": "application/json"})
            return answer.raise_for_status().json()

        monkeypatch.setattr(importing, "Api", lambda settings, url: SimpleNamespace(send=send))
        (path := tmp_path / "traces.json").write_text(json.dumps(write_document(spans_of(*stories))))
        return CliRunner().invoke(app, ["import", str(path)], catch_exceptions=False).stdout

    return run


def every_alert(server):
    return server.get("/api/alerts", range="365d")["alerts"]


def latest_rows(server):
    final = {table: "" if table.startswith("span") else "FINAL" for table in TABLES}
    sql = "SELECT * EXCEPT revision FROM {} {} ORDER BY ALL"
    return {table: server.stores.database.rows(sql.format(table, final[table])) for table in TABLES}


def test_runs_alerts_and_waste_are_dated_when_they_happened_and_a_second_import_adds_nothing(start, run_import):
    server, stories = start(), [loop(at=NOON - 3 * DAY), Story(at=NOON - 2 * DAY).user("Hi").call().finish()]
    printed = run_import(server, *stories)
    [alert] = every_alert(server)
    assert datetime.fromisoformat(alert["created_at"]).timestamp() == pytest.approx(NOON - 3 * DAY, abs=60)
    assert (alert["state"], alert["wasted_usd"]) == ("ended", report(*stories).wasted_usd)
    [wasted] = server.stores.waste.over_time(0, server.now, "", "", DAY)
    assert wasted["at"] == (NOON - 3 * DAY) // DAY * DAY
    summary, link = printed.splitlines()[-2:]
    assert summary.startswith("2 runs from ")
    assert "1 problem, and $" in summary
    assert "Tool loop" in server.page(link)
    assert alert["problem_id"] in printed

    stored = latest_rows(server)
    again = run_import(server.wait(100), *stories)
    assert f"Added 0 spans. The server already had {len(spans_of(*stories))}." in again
    assert again.splitlines()[-2:] == [summary, link]
    assert latest_rows(server) == stored


def test_it_finds_what_check_finds_also_where_a_run_is_split_over_requests(start, run_import, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SPANS_AT_ONCE", 12)
    server = start(retention={"facts_days": 36_500})
    stories = [load(name) for name in ("cases/two-workers", "recordings/autogen-otel-v2-events/loop")]
    chat = Story(conversation="c", at=NOON - DAY).user("Find it")
    for _ in range(8):
        chat.call().new_trace()
    run_import(server, *stories, chat)
    found = server.get("/api/alerts", range="3650d")["alerts"]
    assert sorted((each["summary"], each["wasted_usd"]) for each in found if each["state"] != "retracted") == sorted(
        (each.summary, each.wasted_usd) for each in report(*stories, chat).alerts
    )


STRICT = {
    "rules": {"tool_loop": {"stop": True}, "service_quiet": {"after": "1m"}},
    "custom_rules": [
        {"name": f"any_{view}", "sql": f"SELECT DISTINCT service, 'seen' AS summary FROM {view}"}
        for view in ("traces", "model_calls", "tool_calls", "alerts")
    ]
    + [{"name": "budget", "spend_by": "service", "window": "day", "above": 0.0001, "stop": True}],
}


def test_it_tells_no_channel_and_stops_nothing_also_after_a_restart_in_the_middle(start, run_import):
    server = start(**STRICT).wait(1)
    stories = [loop(at=server.now - 20) for _ in range(25)]  # within the engine's sweep, and today's budget

    def crash(path):
        if path.endswith("/judge"):
            server.restart(**STRICT)
            raise UserError("no server answers")

    with pytest.raises(UserError, match="run it again"):
        run_import(server, *stories, before=crash)
    assert every_alert(server.wait(2)) == []
    run_import(server, *stories)
    server.restart(**STRICT)
    server.wait(130, every=65)
    assert [alert["rule"] for alert in every_alert(server)] == ["tool_loop"] * 25
    assert (server.slack.messages, server.hook.messages) == ([], [])
    assert server.stores.database.value("SELECT count() FROM orders") == 0
    assert 'service="shop"' not in server.page("/metrics")

    server.send(loop(at=server.now - 20)).wait(61)
    assert {"budget", "any_traces", "any_alerts"} < {alert["rule"] for alert in every_alert(server)}


def test_a_live_run_that_arrives_meanwhile_is_told_and_so_is_an_imported_one_that_goes_on(start, run_import):
    server = start()
    old = Story("desk", at=server.now - 60).user("Find it").call(times=3)

    def live_run(path):
        if path.endswith("/findings"):
            server.send(loop(at=server.now - 20))

    run_import(server, loop(at=NOON - DAY), old, before=live_run)
    assert len(server.slack.messages) == 1
    imported = len(spans_of(old))
    server.send(spans_of(old.call(times=2))[imported:]).wait(15)
    assert len(server.slack.messages) == 2
    assert [alert["count"] for alert in every_alert(server) if alert["service"] == "desk"] == [5]


def test_it_reopens_no_resolved_problem_and_leaves_a_live_trace_alone(start, run_import):
    server, live = start(), loop()
    [alert] = server.send(live).alerts
    problem = f"/api/problems/{alert['problem_id']}"
    server.http.post(f"{problem}/resolve", json={}).raise_for_status()
    told = len(server.wait(600).slack.messages)
    printed = run_import(server, live, loop(at=server.now - 100))
    assert f"already had {len(spans_of(live))}." in printed
    assert (server.wait(10).get(problem)["state"], len(server.slack.messages)) == ("resolved", told)
    assert [each["state"] for each in every_alert(server)] == ["ended", "ended"]


@pytest.mark.parametrize("before", [("live", "ack", "import"), ("live", "import", "ack"), ("import", "ack", "live")])
def test_imported_alerts_neither_hasten_nor_delay_the_news_that_a_problem_has_grown(start, run_import, before):
    server = start()
    steps = {
        "live": lambda: server.send(loop()),
        "ack": lambda: act(server, "acknowledge"),
        "import": lambda: run_import(server, *(loop(at=NOON - DAY) for _ in range(10))),
    }
    for step in before:
        steps[step]()
    told = len(server.titles)
    assert server.send(*(loop() for _ in range(7))).wait(301).titles[told:] == []
    [title] = server.send(loop(), loop()).wait(1).titles[told:]
    assert title.startswith("Grown since acknowledged")


def test_it_brings_back_no_message_that_was_deleted_in_slack(start_with_app, slack, run_import):
    server = start_with_app().send(loop()).wait(6)
    slack.delete(slack.posts[0])
    run_import(server, loop(at=NOON - DAY))
    server.wait(6).wait(6)
    assert slack.messages == {}


def test_a_run_that_its_agent_sent_under_other_ids_is_not_counted_twice(start, run_import, monkeypatch):
    server, earlier = start().send(loop(at=NOON - 100)).wait(15), loop(at=NOON - 900)
    copy, each = loop(at=NOON - 100, service="export"), len(spans_of(earlier))
    monkeypatch.setattr(spool, "MAX_SPANS_AT_ONCE", 2 * each - 1)
    assert f"Added 0 spans. The server already had {each}." in run_import(server, copy)
    assert f"Added {each} spans. The server already had {each}." in run_import(server, earlier, copy)
    assert [alert["service"] for alert in every_alert(server)] == ["shop", "shop"]


def test_it_says_what_retention_drops_and_adds_that_once_retention_is_longer(start, run_import):
    server, stories = start(), [loop(at=NOON - days * DAY) for days in (1, 10, 40)]
    each = len(spans_of(stories[0]))

    def with_content():
        return [len(server.stores.spans.content_of([spans_of(story)[0].trace_id])) for story in stories]

    printed = run_import(server, *stories)
    assert f"Left out as too old: {each} spans. Raise retention.facts_days" in printed
    assert f"Stored without content: {each} spans. Raise retention.content_days" in printed
    assert (len(every_alert(server)), with_content()) == (2, [each, 0, 0])
    server.restart(retention={"facts_days": 60, "content_days": 60})
    assert "Raise" not in run_import(server, *stories)
    assert (len(every_alert(server)), with_content()) == (3, [each] * 3)


def test_secrets_are_masked_and_what_was_erased_stays_erased(start, run_import):
    server, key = start(), "sk-proj-" + "a1B2" * 12
    story = Story(at=NOON - DAY).user("Hi").call(result=f"Use {key}", times=3).finish()
    trace_id = spans_of(story)[0].trace_id
    run_import(server, story)
    stored = server.page(f"/api/traces/{trace_id}/otlp")
    assert "Use " in stored
    assert key not in stored
    server.http.post("/api/erase", json={"kind": "trace", "name": trace_id}).raise_for_status()
    assert f"Left out {len(spans_of(story))} spans of what was erased." in run_import(server, story, loop(service="b"))
    assert [alert["service"] for alert in every_alert(server)] == ["b"]


def test_the_server_refuses_what_is_no_list_of_spans(start):
    server, span = start(), {"trace_id": "1" * 32, "span_id": "1" * 16}
    deep = json.loads("[" * 40 + "]" * 40)
    for body in ({}, [span | {"trace_id": "x"}], [span | {"end": -1}], [span | {"attributes": {"a": deep}}]):
        answer = server.http.post("/api/import/spans", json=body)
        assert (answer.is_client_error, "not a list of spans" in answer.text) == (True, True)
    assert server.stores.spans.is_empty()
