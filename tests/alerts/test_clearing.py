"""A change of settings resolves the problems that it would have kept quiet, and no others."""

import pytest

from loopwatch.config.settings import Settings
from tests.alerts.rules.test_budgets import BUDGET, MODEL, spend
from tests.dashboards.test_problems import act, history, problems
from tests.support.servers import Server, eventually
from tests.support.story import Story, loop


def clear(server):
    while server.alerting.clear_quieted():
        pass
    return {problem["service"]: problem["state"] for problem in problems(server)}


def apply(server, **settings):
    server.service.apply(Settings(slack_webhook_url=server.slack.url, **settings))
    return clear(server)


def quieting(server):
    """The setting that the longest loop of the service `shop` is offered."""
    alert = max(server.get("/api/alerts", service="shop")["alerts"], key=lambda each: each["count"])
    return server.get(f"/api/alerts/{alert['id']}/quiet")["setting"]["services"]["shop"]


def test_only_a_problem_whose_every_alert_would_be_quiet_is_cleared(start):
    server = start().send(loop(4), loop(3), loop(12, service="mixed"), loop(service="untouched"))
    server.send(loop(service="mixed"))
    setting = quieting(server)
    states = apply(server, services={"shop": setting, "mixed": setting})
    assert states == {"shop": "resolved", "mixed": "open", "untouched": "open"}
    [problem] = problems(server, service="shop")
    assert "settings were changed" in server.page(f"/problems/{problem['id']}")
    assert server.get("/api/alerts", service="shop", state="unacknowledged")["alerts"] == []

    act(server, problem, "reopen")
    server.restart(services={"shop": setting})
    assert clear(server)["shop"] == "open"


@pytest.mark.slow
@pytest.mark.parametrize("turns_before", [1, 3], ids=["a run that had no alert", "the run that was cleared"])
def test_a_run_in_flight_that_passes_the_new_setting_is_told(start, turns_before):
    going = Story().call(times=turns_before)
    server = start().send(loop(), going)
    assert apply(server, services={"shop": quieting(server)}) == {"shop": "resolved"}
    assert clear(server.send(going.call(times=9)).wait(5)) == {"shop": "open"}
    assert server.titles[1:] == ["Regression: Tool loop in shop"]
    assert [each["count"] for each in server.alerts if each["needs_someone"]] == [turns_before + 9]


@pytest.mark.slow
def test_a_cleared_run_that_only_ends_stays_cleared(start):
    server = start().send(going := Story().call(times=3))
    apply(server, services={"shop": quieting(server)})
    server.send(going.finish()).wait(400)
    assert history(server, problems(server)[0]) == [("cleared", "")]


@pytest.mark.slow
def test_a_run_that_cannot_be_judged_again_is_cleared_only_if_its_rule_is_off(start):
    server = start().send(loop())
    setting = quieting(server)
    server.stores.database.command("TRUNCATE TABLE span_facts")
    assert apply(server, services={"shop": setting}) == {"shop": "open"}
    server.restart(services={"shop": {"ignore": True}})
    assert clear(server) == {"shop": "resolved"}


@pytest.mark.slow
def test_a_budgets_problem_is_cleared_once_a_higher_limit_has_ended_its_alert(start):
    settings = MODEL | {"rules": {"cost_per_trace": False}}
    server = spend(start(custom_rules=[BUDGET], **settings), "acme", 3)
    for limit, expected in (2.5, "open"), (9, "resolved"):
        assert {*apply(server, custom_rules=[BUDGET | {"limits": {"acme": limit}}], **settings).values()} == {"open"}
        assert {*clear(server.wait(20, every=10)).values()} == {expected}


@pytest.mark.slow
def test_a_server_clears_a_problem_when_its_file_changes(tmp_path):
    (file := tmp_path / "loopwatch.yaml").write_text("rules: { tool_loop: true }\n")
    with Server(tmp_path, "--config", file) as server:
        server.send(loop())
        [alert] = eventually(server.alerts)
        file.write_text(file.read_text() + server.get(f"/api/alerts/{alert['id']}/quiet")["yaml"])
        eventually(lambda: server.get("/api/problems", state="resolved")["problems"])
