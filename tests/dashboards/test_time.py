"""Fixed ranges, and deploys."""

import re

import pytest

from loopwatch_collector.runs.summary import timestamp
from tests.support.story import loop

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
