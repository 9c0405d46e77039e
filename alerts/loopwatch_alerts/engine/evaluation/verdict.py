"""What the rules find in some runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.isolation import find_reusing_ids, judge_apart, totals_apart
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules.duplicate_write import REDELIVERED
from loopwatch_alerts.rules.rule import Context, Finding, IsCompared, Rule
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.model.run import Run, Task, tasks_by_trace
from loopwatch_collector.model.totals import TotalsRow
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.upkeep import DAY


@dataclass(frozen=True)
class Verdict:
    runs: Sequence[Run]
    tasks: dict[str, Task]  # by trace id
    findings: list[Finding]
    has_run_rule_of: Callable[[Alert], bool]
    covers: Callable[[str, str], bool] = lambda trace_id, span_id: True  # a window is sure only of its recent spans

    def can_disprove(self, alert: Alert) -> bool:
        """Whether it means anything that the alert was not found again."""
        return self.has_run_rule_of(alert) and all(
            self.covers(ref.trace_id, ref.span_id) for ref in alert.evidence.spans
        )


class Judge:
    """The rules in force."""

    def __init__(
        self, policy: Policy, custom: Sequence[Rule], prices: PriceList, reusing: Notes[float], now: Callable[[], float]
    ) -> None:
        self.policy, self.prices, self._custom, self._notes, self._now = policy, prices, custom, reusing, now
        self._reusing_ids = reusing.all(now() - DAY)

    def verdict(self, runs: Sequence[Run], is_compared: IsCompared) -> Verdict:
        judged = judge_apart(runs, Context(self.policy, self._services_reusing_ids(runs), is_compared), self._custom)
        return Verdict(runs, tasks_by_trace(runs), judged.findings, judged.has_verdict_on)

    def verdict_on_part(self, run: Run) -> Verdict:
        """The end of a run doesn't show the input of its jobs, so a redelivery is left to its reviews."""
        judged = self.verdict([run], lambda sighting: False)
        return replace(
            judged, has_run_rule_of=lambda alert: alert.cause != REDELIVERED and judged.has_run_rule_of(alert)
        )

    def _services_reusing_ids(self, runs: Sequence[Run]) -> set[str]:
        now = self._now()
        for service in find_reusing_ids(runs):
            if abs(now - self._reusing_ids.get(service, 0)) > 3600:
                self._notes.put(service, now, now)
                self._reusing_ids = self._reusing_ids | {service: now}  # a new dict, as another thread reads it
        return {service for service, seen in self._reusing_ids.items() if abs(now - seen) < DAY}


def totals_with(runs: Sequence[Run], alerted: Iterable[Finding]) -> list[TotalsRow]:
    rules_by_trace: dict[str, set[str]] = defaultdict(set)
    for finding in alerted:
        for span in finding.evidence:
            rules_by_trace[span.trace_id].add(finding.rule)
    return list(totals_apart(runs, rules_by_trace))
