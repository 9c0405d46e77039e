"""Compares what a server made of some spans with what `loopwatch check` makes of them."""

import pytest

from loopwatch_collector.store.browsing import TraceFilter
from tests.support.story import report

ALERT_FIELDS = "service", "rule", "trace_id", "tool", "cause", "count", "summary", "cost_usd", "wasted_usd"


def assert_agrees_with_check(server, spans):
    """On alerts, blind spots, spend and the number of model calls. Returns the check's report as JSON."""
    expected = report(spans).as_json()
    assert _comparable(server.alerts) == _comparable(expected["alerts"])
    assert sorted(map(str, server.get("/api/blind-spots")["blind_spots"])) == sorted(
        str(spot | {"models": list(spot["models"])}) for spot in expected["blind_spots"]
    )
    spend = sum(trace["cost_usd"] or 0 for trace in expected["traces"])
    assert server.get("/api/overview")["totals"]["spend_usd"] == pytest.approx(spend)
    for by in ("service", "model", "user"):
        rows = server.stores.figures.cost_by(by, TraceFilter(0), 1000)[1:]
        assert sum(row["calls"] for row in rows) == sum(trace["llm_calls"] for trace in expected["traces"])
    return expected


def _comparable(alerts):
    return sorted(str([alert[name] for name in ALERT_FIELDS]) for alert in alerts if alert["state"] != "retracted")
