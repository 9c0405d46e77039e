"""The past as the spans in hand show it, for rules over time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.history import Spend, SpendQuery, Tally
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.run import Run


class RecordedHistory:
    """Recordings of different days can be checked together, so every length of time covers all of them."""

    def __init__(self, runs: Sequence[Run], findings: Iterable[Finding]) -> None:
        trouble = {name for name, rule in RULES.items() if rule.is_trouble}
        troubled = {span.trace_id for each in findings if each.rule in trouble for span in each.evidence}
        total: Counter[tuple[str, str, int, str]] = Counter()
        bad: Counter[tuple[str, str, int, str]] = Counter()
        self._last_heard: dict[str, float] = {}
        for run in runs:
            service, first = run.service, run.traces[0].first_call
            end = max(trace.end for trace in run.traces)
            self._last_heard[service] = max(self._last_heard.get(service, 0), end / 1e9)
            if run.turns or run.calls:
                key = service, first.version, end // (60 * 10**9) * 60, first.environment
                total[key] += 1
                bad[key] += any(trace.trace_id in troubled for trace in run.traces)
        self._tallies = [Tally(*key[:3], count, bad[key], key[3]) for key, count in total.items()]
        self.end = max(self._last_heard.values(), default=0.0)

    def tallies(self, seconds: float) -> Sequence[Tally]:
        return self._tallies

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        return self._last_heard

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        """A window goes by the time at which a server received each call, and no server has received these."""
        return ()

    def select(self, sql: str) -> Sequence[Mapping[str, Any]]:
        """There is no database."""
        return ()
