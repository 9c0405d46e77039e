"""One regression is one alert, for as long as the costly version runs."""

import re

import pytest

from tests.support.priced_runs import PricedStory, priced_runs

HOUR = 3600


def runs(count, version, calls=1, **options):
    return priced_runs(count, calls, service_version=version, **options)


def states(server):
    return [(alert["version"], alert["state"]) for alert in server.alerts]


def test_it_outlasts_a_quiet_night_and_a_restart_and_ends_after_a_rollback(start):
    server = start().send(*runs(20, "1.0")).wait(60)
    assert states(server.send(*runs(19, "1.1", tokens=9000)).wait(11)) == []
    assert states(server.send(*runs(1, "1.1", tokens=9000)).wait(11)) == [("1.1", "open")]
    server.wait(10 * HOUR).restart()
    assert states(server.wait(11).send(*runs(2, "1.1", tokens=9000)).wait(11)) == [("1.1", "open")]
    [alert] = server.alerts
    quiet = server.get(f"/api/alerts/{alert['id']}/quiet")["setting"]
    assert quiet == {"services": {"shop": {"rules": {"cost_regression": {"factor": 3.2}}}}}
    for settings, removed in (({}, 0), (quiet, 1)):
        answer = server.http.post("/api/backtest", json={"settings": settings, "since": "1d"}).json()
        assert (len(answer["added"]), len(answer["removed"])) == (0, removed)
    assert states(server.wait(2 * HOUR).send(*runs(1, "1.0")).wait(11)) == [("1.1", "ended")]
    assert server.titles == [server.titles[0]]


def test_with_no_versions_the_last_hour_is_compared(start):
    server = start().send(*priced_runs(20, 1)).wait(2 * HOUR).send(*priced_runs(20, 1, model="o1")).wait(11)
    [alert] = server.alerts
    assert alert["summary"].startswith("In the last hour, a run costs 6 times as much as before")
    assert states(server.wait(2 * HOUR).send(*priced_runs(20, 1)).wait(11)) == [("", "ended")]


def test_a_shift_between_agents_a_new_price_and_another_environment_are_no_regression(start):
    cheap, costly = {"service": "team"}, {"service": "team", "agent": "researcher", "tokens": 20_000}
    mixed = runs(20, "1.0", 2, service="priced")
    for story in mixed:
        story.spans[0].attributes["gen_ai.request.model"] = "our-own-model"
    server = start().send(*runs(40, "1.0", **cheap), *runs(20, "1.0", **costly), *mixed, *runs(20, "1.0")).wait(60)
    server.send(*runs(20, "1.1", **costly), *runs(20, "1.1", 2, service="priced"))
    server.send(*runs(20, "1.1", tokens=20_000, deployment_environment="staging"))
    assert server.wait(11).alerts == []


def test_one_runaway_in_the_version_before_neither_hides_nor_blurs_a_rise(start):
    server = start(rules={"cost_per_trace": False})
    server.send(*runs(20, "1.0", model="gpt-5"), *runs(1, "1.0", model="gpt-5", tokens=300_000, cache="missed")).wait(
        60
    )
    [alert] = server.send(*runs(20, "1.1", model="gpt-5", cache="missed")).wait(11).alerts
    assert "Cache hits fell from 96% to 0%" in alert["summary"]


@pytest.mark.slow
def test_a_new_mix_of_models_a_renamed_agent_and_a_rise_with_no_deploy_are_found_and_one_long_chat_is_not(start):
    def mixed(version, cheap_calls):
        stories = runs(20, version, 4, service="mix", model="o1")
        for span in (span for story in stories for span in story.spans[: 2 * cheap_calls : 2]):
            span.attributes["gen_ai.request.model"] = "gpt-4o-mini"
        return stories

    server = start(rules={"cost_per_trace": False})
    server.send(*runs(20, "0.9", service="two"), *runs(20, "1", service="quiet")).wait(HOUR)
    server.send(*runs(40, "1.0", service="two"), *runs(20, "1", service="renamed"), *mixed("1.0", 3))
    server.send(*runs(20, "1.0", service="chat")).wait(26 * HOUR)
    chat = PricedStory("chat", conversation="c", service_version="1.1", tokens=9000)
    for number in range(25):
        chat.finish().new_trace(5).user(f"And order {number}?")
    server.send(chat, *mixed("1.1", 0), *runs(20, "2", service="renamed", agent="helper-2", model="o1"))
    server.send(*runs(20, "1.0", service="two", model="o1"))
    for _ in range(4):
        server.send(*runs(5, "1", service="quiet", model="o1")).wait(0.9 * HOUR)
    assert {alert["service"]: re.sub(r" \(.*\)", "", alert["summary"]) for alert in server.alerts} == {
        "mix": "v1.1 costs 3.5 times as much a run as v1.0. "
        "It runs on o1 in 100% of its calls, against the usual 25%, and less on gpt-4o-mini.",
        "renamed": "v2 costs 6 times as much a run as v1. It runs on o1, where gpt-4o was usual.",
        "two": "In the last hour, a run costs 6 times as much as before. It runs on o1, where gpt-4o was usual.",
        "quiet": "In the last 20 runs, a run costs 6 times as much as before. It runs on o1, where gpt-4o was usual.",
    }
    server.send(*runs(20, "3", service="renamed", agent="helper-2", model="o1")).wait(11)
    assert [alert["state"] for alert in server.alerts if alert["service"] == "renamed"] == ["open"]
