"""A run is costly for its own service."""

import pytest

from tests.support.priced_runs import PricedStory, priced_runs
from tests.support.story import Story, fired, loop

COSTLY = {"tokens": 500_000}  # $2 in three calls


def learned(start, *stories, **settings):
    return start(**settings).send(*stories).wait(11)


def runaway(**options):
    """$0.52, of which the usual run of `priced_runs` is a fortieth."""
    return PricedStory(**options).work(1, "export", 100_000).work(2).finish()


def told(server):
    return [alert["service"] for alert in server.wait(120, every=60).hook.alerts]


def test_a_run_is_judged_by_its_own_service_and_environment(start):
    elsewhere = {"deployment_environment": "staging"}
    server = learned(
        start, *priced_runs(20), *priced_runs(20, service="coder", **COSTLY), *priced_runs(19, **elsewhere)
    )
    known = {alert["id"] for alert in server.alerts}
    server.send(runaway(), runaway(**elsewhere), *priced_runs(3, service="coder", **COSTLY))
    [alert] = [alert for alert in server.alerts if alert["id"] not in known]
    assert (alert["service"], alert["environment"], alert["severity"], alert["limit"]) == ("shop", "", "critical", 0.25)
    assert alert["summary"] == (
        "One run has cost $0.52 in 4 model calls, 40 times the usual $0.0129 and past the learned limit of $0.25. "
        "The tool export returned about 100,000 tokens. Its results have cost $0.50, "
        "of which $0.25 is for sending them again."
    )
    server.restart()
    assert [alert["limit"] for alert in server.send(runaway()).alerts if alert["service"] == "shop"] == [0.25, 0.25]


def test_a_service_that_keeps_passing_the_default_is_told_of_once_and_nothing_is_retracted_later(start):
    server, going_on = start(), PricedStory("coder", **COSTLY).work(3)
    server.send(going_on)
    for _ in range(2):
        server.send(*priced_runs(10, service="coder", **COSTLY))
    server.wait(400).send(going_on.finish())
    assert told(server) == ["coder"]
    assert "from 20 runs" in server.hook.alerts[0]["advice"]
    assert [(a["severity"], a["state"]) for a in server.alerts].count(("info", "ended")) == 20 == len(server.alerts) - 1
    assert {alert["state"] for alert in server.alerts} == {"ended"}


def test_a_new_service_hears_of_each_runaway_if_its_other_runs_are_cheap_or_the_runaway_is_huge(start):
    server = learned(start, *priced_runs(5), *priced_runs(1, service="coder", **COSTLY))
    server.send(*priced_runs(2, **COSTLY), *priced_runs(1, service="coder", model="o1", tokens=1_500_000))
    assert [alert["severity"] for alert in server.alerts] == ["critical"] * 4


def test_each_root_agent_has_its_own_normal(start):
    server = learned(start, *priced_runs(20), *priced_runs(20, agent="researcher", tokens=100_000))
    unfinished = PricedStory().work(1, "export", 100_000).work(3)
    server.send(unfinished, runaway(agent="researcher"), runaway(agent="newcomer"))
    assert server.alerts == []  # until its root comes, a run might be the researcher's
    assert [alert["trace_id"] for alert in server.send(unfinished.finish()).alerts] == [unfinished.trace_id]


def test_agents_with_a_new_name_in_each_run_share_one_normal(start):
    server = learned(start, *(priced_runs(1, agent=f"worker-{number}")[0] for number in range(20)))
    assert [alert["limit"] for alert in server.send(runaway(agent="worker-x")).alerts] == [0.25]


def test_loops_and_runaways_teach_nothing(start):
    server = learned(start, *priced_runs(20), *(loop(4, model="gpt-4o", tokens=60_000) for _ in range(5)))
    for _ in range(2):
        server.send(*(runaway() for _ in range(4))).wait(11)
    assert [alert["limit"] for alert in server.alerts if alert["limit"]] == [0.25] * 8


def test_nothing_is_learned_from_the_short_runs_while_the_long_ones_are_still_going(start):
    long_runs = [PricedStory().work(2) for _ in range(5)]
    server = learned(start, *long_runs, *priced_runs(20))
    server.send(*(story.work(35).finish() for story in long_runs)).wait(11)
    assert server.send(*priced_runs(1, calls=40)).alerts == []


def test_many_calls_are_many_for_their_service(start):
    server = learned(start, *priced_runs(20, model="gpt-4o-mini"))
    [alert] = server.send(
        *priced_runs(1, calls=29, model="gpt-4o-mini"), *priced_runs(1, calls=30, model="gpt-4o-mini")
    ).alerts
    assert alert["summary"] == "One run has made 30 model calls, against the usual 3; the learned limit is 30."


def test_a_number_in_the_settings_stays_fixed_and_the_alert_still_compares(start):
    server = learned(start, *priced_runs(20), rules={"cost_per_trace": {"usd": 1}})
    [alert] = server.send(runaway(), *priced_runs(1, **COSTLY)).alerts
    assert "times the usual $0.0129 and past the limit of $1.00." in alert["summary"]


def test_a_check_learns_nothing():
    assert fired(*priced_runs(25), runaway()) == []
    assert len(fired(*priced_runs(25, **COSTLY))) == 25


@pytest.mark.parametrize(
    ("given", "stopped"), [({"stop": True}, [False, True]), ({"stop": True, "usd": "auto"}, [True, True])]
)
def test_stop_acts_on_a_learned_limit_only_where_auto_is_written(start, given, stopped):
    server = learned(start, *priced_runs(20), rules={"cost_per_trace": given})
    stories = PricedStory().work(1, "export", 100_000).work(2), PricedStory(**COSTLY).work(3)
    for story in stories:
        for span in story.spans:
            span.attributes["loopwatch.guard.run"] = story.trace_id
    alerts = {alert["trace_id"]: alert["id"] for alert in server.send(*stories).alerts}
    with_a_stop = {order.alert_id for order in server.stores.orders.all()}
    assert [alerts[story.trace_id] in with_a_stop for story in stories] == stopped


def test_a_new_normal_is_told_of_once_and_can_be_learned_anew(start):
    server = learned(start, *priced_runs(20, service_version="1.0"))
    costlier = {"service_version": "1.1", "tokens": 100_000}
    server.send(*priced_runs(10, **costlier)).wait(11).send(*priced_runs(10, **costlier))
    assert sorted((alert["severity"] for alert in server.alerts), reverse=True) == ["info"] * 17 + ["critical"] * 3
    assert "Learn anew" in server.alerts[0]["advice"]
    assert server.send(*priced_runs(1, **costlier | COSTLY)).alerts[0]["severity"] == "critical"
    server.wait(11).stores.normals.restart("shop", "", server.now)
    count = len(server.wait(11).send(*priced_runs(20, **costlier)).wait(11).send(*priced_runs(1, **costlier)).alerts)
    assert count == 22  # with the regression
    assert server.stores.normals.all().by_place["shop", ""].by_agent[""].limits["usd"].value == 1.1


def test_a_problem_is_told_of_three_times_a_week_unless_a_run_stands_out_or_it_was_resolved(start):
    server = learned(start, *priced_runs(20, 1))
    for _ in range(4):
        server.send(runaway()).wait(3600)
    server.send(PricedStory().work(1, "export", 400_000).work(2).finish()).wait(3600)
    server.http.post(f"/api/problems/{server.alerts[0]['problem_id']}/resolve", json={}).raise_for_status()
    severities = [alert["severity"] for alert in reversed(server.wait(60).send(runaway()).alerts)]
    assert severities == ["critical"] * 3 + ["info", "critical", "critical"]
    assert ["Learn anew" in alert["advice"] for alert in server.hook.alerts[:3]] == [False, False, True]


def test_erasing_a_service_erases_its_normal(start):
    server = learned(start, *priced_runs(1), *priced_runs(1, service="other"))
    server.alerting.erase("service", "shop")
    assert list(server.wait(11).stores.normals.all().by_place) == [("other", "")]


def test_not_a_problem_and_backtests_go_by_the_learned_limit(start):
    server = learned(start, *priced_runs(20)).send(runaway())
    [alert] = server.alerts
    setting = server.get(f"/api/alerts/{alert['id']}/quiet")["setting"]
    assert setting == {"services": {"shop": {"rules": {"cost_per_trace": {"usd": 0.52}}}}}
    for settings, removed in (({}, 0), (setting, 1)):
        answer = server.http.post("/api/backtest", json={"settings": settings, "since": "1d"}).json()
        assert (len(answer["added"]), len(answer["removed"])) == (0, removed)


@pytest.mark.parametrize("given", [0, "Auto", "$5"])
def test_a_wrong_limit_is_named_plainly(given):
    with pytest.raises(ValueError, match=r"(?s)^1 validation error.*give dollars above 0, or auto"):
        fired(Story().finish(), rules={"cost_per_trace": {"usd": given}})
