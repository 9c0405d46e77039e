"""Fixed ranges, and deploys."""

import re
from html import unescape

import pytest

from loopwatch_collector.runs.summary import timestamp
from tests.support.story import Story, loop

HOUR = 3600


def test_from_and_to_hold_on_every_route_that_takes_a_range(start):
    server = start()
    began = server.now
    for service in "before", "during", "later":
        server.send(loop(service=service, at=server.now))
        server.wait(2 * HOUR)
    fixed = {"from": timestamp(began + HOUR), "to": timestamp(began + 3 * HOUR)}
    for listing in "traces", "alerts", "problems", "tools":
        assert [row["service"] for row in server.get(f"/api/{listing}", **fixed)[listing]] == ["during"], listing
    assert [row["name"] for row in server.get("/api/cost", **fixed)["rows"]] == ["during"]
    totals = server.get("/api/overview", **fixed)["totals"]
    assert (totals["runs"], totals["loops"]) == (1, 1)

    def services(**query):
        return [row["service"] for row in server.get("/api/traces", **query)["traces"]]

    assert services(**{"from": fixed["from"]}) == ["later", "during"]
    assert services(to=fixed["to"]) == ["during", "before"]
    assert services(to=fixed["to"], range="2h") == ["during"]
    server.wait(48 * HOUR)
    assert services(**fixed) == ["during"]


@pytest.mark.parametrize(
    ("query", "refusal"),
    [
        ("from=yesterday", "from: give an RFC 3339 time"),
        ("to=2026-12-01T12:00:00", "to: give an RFC 3339 time with its zone"),
        ("to=2026-13-01T12:00:00Z", "to: give"),
        ("to=9999-12-31T23:59:59-23:00", "up to 2200"),
        ("from=2026-12-01T12:00:00Z&to=2026-12-01T13:00:00+02:00", "from must be before to"),
        ("from=2199-01-01T00:00:00Z", "from must be in the past"),
    ],
)
def test_a_bad_time_is_refused(start, query, refusal):
    server = start()
    for path in "/", "/api/traces":
        answer = server.http.get(f"{path}?{query}")
        assert answer.status_code == 400 and refusal in answer.text


def ran(server, versions, every, environment="prod"):
    """One trace for each character, which is its version. Returns when each was received."""
    times = []
    for version in versions:
        times.append(server.now)
        server.send(Story(at=server.now, service_version=version, deployment_environment=environment).finish())
        server.now += every - 1
    return times


@pytest.mark.parametrize(
    ("versions", "every", "expected"),
    [
        ("1122", 60, [(2, False)]),
        ("121", HOUR, [(1, False), (2, True)]),
        ("11221122", 600, [(2, False), (4, True), (6, False)]),
        ("1121212122", 20, [(2, False)]),
        ("1121121121121", HOUR, [(2, False)]),
        ("12121" + "2" * 21 + "12121", 15, [(1, False), (26, True)]),
        ("12" + "2" * 4 + "12", 60, [(1, False)]),
    ],
    ids=["plain", "rollback", "again", "rolling", "canary", "rolling back", "straggler"],
)
def test_a_deploy_is_a_new_version_or_one_that_takes_over_again(start, versions, every, expected):
    server = start()
    times = ran(server, versions, every)
    found = [(each["version"], each["at"], each["rollback"]) for each in server.get("/api/overview")["deploys"]]
    assert found == [(versions[index], timestamp(times[index]), is_rollback) for index, is_rollback in expected]


@pytest.mark.slow
def test_each_environment_has_its_own_deploy(start):
    server = start()
    staging, prod = ran(server, "12", HOUR, "staging"), ran(server, "12", HOUR)

    def marks(**query):
        return [(each["environment"], each["at"]) for each in server.get("/api/overview", **query)["deploys"]]

    assert marks() == [("staging", timestamp(staging[1])), ("prod", timestamp(prod[1]))]
    assert marks(to=timestamp(prod[1])) == marks(environment="staging") == marks()[:1]


@pytest.mark.slow
def test_the_bars_lead_to_each_run_once_and_the_figures_to_what_they_count(start):
    server = start()
    ran(server, "111", 1800)
    page = server.send(loop(at=server.now)).page("/")
    bars = re.findall(r'class="column" href="(/traces[^"]*)', page)
    assert [len(server.get("/api" + unescape(bar))["traces"]) for bar in bars] == [1, 1, 1, 1]
    for figure, count in ("Loops", 1), ("Duplicates", 0):
        [address] = re.findall(rf'href="([^"]*)" aria-label="{figure}: {count}"', page)
        assert len(server.get("/api" + unescape(address))["alerts"]) == count
