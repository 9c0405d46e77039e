"""Judging a turn by an excerpt of its run raises each alert as soon as judging the whole run would."""

import math
from collections import Counter

import pytest

from loopwatch_alerts.engine.evaluation import live_run, reviews
from tests.alerts.test_live_runs import QUIET
from tests.support.recordings import DATA, EXPECTED, load, name_of
from tests.support.timeline import empty

SPEND = "SELECT service, trace_id, llm_calls, round(cost_usd, 8) AS usd FROM traces WHERE llm_calls > 0"
ALERTS = "SELECT service, rule FROM alerts WHERE state != 'retracted'"


def history(server, runs):
    """The alerts and the spend after each round, in which every run sends its next span."""
    seen = Counter()
    for at in range(max(map(len, runs))):
        server.post([run[at] for run in runs if at < len(run)])
        server.judge(0.1)
        seen.update((at, str(row)) for sql in (ALERTS, SPEND) for row in server.stores.database.rows(sql))
    return seen


@pytest.mark.slow
def test_on_every_recording_and_case_the_alerts_and_the_spend_are_the_same_after_each_span(start, monkeypatch):
    in_the_field = {f"field/{path.name.partition('.')[0]}" for path in DATA.glob("field/*.json")} - {"field/expected"}
    runs = [sorted(load(name), key=lambda span: span.end)[:90] for name in [*map(name_of, EXPECTED), *in_the_field]]
    with monkeypatch.context() as always_whole:
        always_whole.setattr(live_run, "SHORT_RUN", math.inf)
        always_whole.setattr(live_run.LiveRun, "can_be_excerpted", False)
        whole = history(server := start(**QUIET), runs)
    empty(server.stores)
    monkeypatch.setattr(live_run, "SHORT_RUN", 2)
    monkeypatch.setattr(reviews.RoutineReviews, "schedule", lambda *given: None)
    by_excerpts = history(start(**QUIET), runs)
    assert by_excerpts == whole, f"{sorted(by_excerpts - whole)} in place of {sorted(whole - by_excerpts)}"
    assert sum("rule" in row for _, row in whole) > 1000
