"""The `History` that periodic rules read in a check, built from the recorded spans."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.history import RunCounts, Spend, SpendQuery
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.run import Run


class RecordedHistory:
    """Ignores the requested time range, so that recordings from different days can be checked together."""

    def __init__(self, runs: Sequence[Run], findings: Iterable[Finding]) -> None:
        trouble = {name for name, rule in RULES.items() if rule.is_trouble}
        troubled = {span.trace_id for finding in findings if finding.rule in trouble for span in finding.evidence}
        total: Counter[tuple[str, str, int, str]] = Counter()
        troubled_runs: Counter[tuple[str, str, int, str]] = Counter()
        self._last_heard: dict[str, float] = {}
        for run in runs:
            service, first = run.service, run.traces[0].first_call
            end = max(trace.end for trace in run.traces)
            self._last_heard[service] = max(self._last_heard.get(service, 0), end / 1e9)
            if run.turns or run.calls:
                key = service, first.version, end // (60 * 10**9) * 60, first.environment
                total[key] += 1
                troubled_runs[key] += any(trace.trace_id in troubled for trace in run.traces)
        self._tallies = [RunCounts(*key[:3], count, troubled_runs[key], key[3]) for key, count in total.items()]
        self.end = max(self._last_heard.values(), default=0.0)

    def tallies(self, seconds: float) -> Sequence[RunCounts]:
        return self._tallies

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        return self._last_heard

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        """Always empty: budgets use the time at which a server received a call, and recordings have none."""
        return ()

    def cost_stages(self) -> Sequence[CostProfile]:
        """Always empty: a recording is no sample of a service's traffic."""
        return ()

    def select(self, sql: str) -> Sequence[Mapping[str, Any]]:
        """Always empty: there is no database to run SQL on."""
        return ()
