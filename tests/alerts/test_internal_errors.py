"""A bug of ours is shown, and costs no more than what failed."""

import dataclasses
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from loopwatch_alerts.engine.evaluation import isolation
from loopwatch_alerts.engine.periodic import periodic_rules
from loopwatch_alerts.notify import excerpts
from loopwatch_alerts.notify.channels import webhook
from loopwatch_alerts.rules import RULES
from loopwatch_collector import internal_errors
from loopwatch_collector.extract import span_facts as reading
from loopwatch_collector.store import runs
from tests.support.story import Story, loop


@pytest.fixture(autouse=True)
def as_in_production(monkeypatch):
    monkeypatch.setattr(internal_errors, "raise_errors", False)
    monkeypatch.setattr(internal_errors, "_reported", set())


@pytest.fixture
def is_shown(caplog):
    def check(server, task):
        assert f"could not {task}" in caplog.text and "Traceback" in caplog.text
        assert f'loopwatch_internal_errors_total{{task="{task}"}}' in server.page("/metrics")
        assert f"could not {task} (" in server.page("/status")
        return True

    return check


def poisoned(real):
    """The function, with a bug that anything of the service `poison` trips."""
    return lambda *given: 1 / 0 if "poison" in repr(given) else real(*given)


def break_rule(monkeypatch, name, service):
    real = RULES[name]

    def judge(runs, context):
        return 1 / 0 if service in {run.service for run in runs} else real.judge(runs, context)

    monkeypatch.setitem(RULES, name, dataclasses.replace(real, judge=judge))


def told(server):
    return sorted((alert["service"], alert["rule"]) for alert in server.hook.alerts)


def test_a_bug_in_a_rule_costs_that_rule_on_that_run(start, monkeypatch, is_shown):
    server, poison = start(), Story("poison").call(times=3).end("GraphRecursionError")
    break_rule(monkeypatch, "tool_loop", "poison")
    assert told(server.send(loop(), poison)) == [("poison", "step_limit"), ("shop", "tool_loop")]
    assert server.get("/api/overview")["totals"]["runs"] == 2
    assert is_shown(server, "run the rule tool_loop")
    errors = {rule["name"]: rule["error"] for rule in server.get("/api/status")["rules"] if rule["error"]}
    assert errors == {"tool_loop": "ZeroDivisionError"}


def test_a_rule_that_fails_retracts_nothing(start, monkeypatch):
    server, story = start(), Story().call(times=3)
    server.send(story)
    break_rule(monkeypatch, "tool_loop", "shop")
    assert [alert["state"] for alert in server.send(story.call()).alerts] == ["open"]


def test_a_bug_in_a_rule_over_time_stops_no_other(start, monkeypatch, is_shown):
    server = start(custom_rules=[{"name": name, "spend_by": "service", "above": 0} for name in ("poison", "spend")])
    monkeypatch.setattr(periodic_rules, "alert_of", poisoned(periodic_rules.alert_of))
    assert told(server.send(Story().finish())) == [("shop", "spend")]
    assert is_shown(server, "run the rule poison")


def test_a_bug_in_run_assembly_holds_up_no_other_trace_and_is_tried_again(start, monkeypatch, is_shown):
    server, real = start(), runs.runs_of
    with monkeypatch.context() as broken:
        broken.setattr(runs, "runs_of", lambda ts, p: 1 / 0 if "poison" in {t.service for t in ts} else real(ts, p))
        assert told(server.send(loop(), loop(service="poison"), loop())) == [("shop", "tool_loop")] * 2
    assert is_shown(server, "judge a trace")
    assert ("poison", "tool_loop") in told(server.wait(2))


def test_a_bug_in_totals_costs_no_alert(start, monkeypatch, is_shown):
    server = start()
    monkeypatch.setattr(isolation, "totals_of", lambda *given: 1 / 0)
    server.send(Story().ask("refund", {}, "call_0").execute().execute()).wait(12, every=6)
    assert told(server) == [("shop", "duplicate_id")]
    assert is_shown(server, "total a run")


def test_a_bug_in_reading_a_span_costs_no_other(start, monkeypatch, is_shown):
    server = start()
    monkeypatch.setattr(reading, "content_of", poisoned(reading.content_of))
    assert told(server.send(loop(), loop(service="poison"))) == [("shop", "tool_loop")]
    assert is_shown(server, "read a span")


def fail_in_a_worker():
    try:
        raise KeyError("private")
    except KeyError:
        internal_errors.report_internal_error("read a span")


def test_a_worker_process_hands_its_failures_to_the_server(start):
    server = start()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        internal_errors.add_failures(pool.submit(internal_errors.with_failures, fail_in_a_worker).result()[1])
    [shown] = server.get("/api/status")["internal_errors"]
    assert shown.items() >= {"task": "read a span", "error": "KeyError", "count": 1}.items()


def test_a_bug_in_a_channel_costs_no_other_alert_and_shows_no_address(start, monkeypatch, caplog, is_shown):
    server, real = start(), webhook.post

    def post(url, body, headers):
        if b"poison" in body:
            raise ValueError(url)
        real(url, body, headers)

    with monkeypatch.context() as broken:
        broken.setattr(webhook, "post", post)
        server.send(loop(service="poison"), loop(), loop()).wait(3, every=1)
    assert told(server) == [("shop", "tool_loop")] * 2
    assert is_shown(server, "write a message for webhook")
    assert server.hook.url not in caplog.text + server.page("/status")
    assert len(server.wait(10).hook.alerts) == 3


def test_a_bug_in_quoting_content_costs_only_the_content(start, receiver, monkeypatch, is_shown):
    server = start(channels={"trusted": {"type": "webhook", "url": receiver.url, "include_content": True}})
    monkeypatch.setattr(excerpts, "RunContent", None)
    assert is_shown(server.send(loop()), "quote content in a message")
    assert len(receiver.alerts) == 1


def test_a_job_that_fails_makes_the_server_unhealthy_until_it_runs_again(start, is_shown):
    server = start()
    server.alerting.scheduler.attempt("end idle alerts", lambda: 1 / 0)
    assert is_shown(server, "end idle alerts")
    assert server.http.get("/healthz").status_code == 503
    server.alerting.scheduler.attempt("end idle alerts", server.alerting.runs.end_idle_alerts)
    assert server.get("/healthz")["status"] == "ok"


def test_the_status_page_of_another_process_shows_an_error_for_a_day(start):
    server = start()
    server.alerting.scheduler.attempt("judge runs", lambda: 1 / 0)
    server.alerting.errors.save()
    server.restart()
    assert [each["task"] for each in server.get("/api/status")["internal_errors"]] == ["judge runs"]
    assert server.wait(90_000).get("/api/status")["internal_errors"] == []
