"""Judges stored runs, or a stretch of the past, again under other settings. Backtests and quieting both use it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.engine.periodic.history import ReplayedHistory
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.patterns.redeliveries import WriteRecord
from loopwatch_alerts.rules import findings_at, judge, periodic_rules_of
from loopwatch_alerts.rules.history import Spend, SpendQuery
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.run import tasks_by_trace
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.totals import BUCKET

MAX_MOMENTS = 120


class RunReplay:
    """Runs that are loaded once, and can then be judged under any settings."""

    def __init__(
        self,
        stores: Stores,
        settings: JudgingSettings,
        trace_ids: Iterable[str],
        since: float,
        max_spans: int | None = None,
        unstored_writes: Mapping[str, set[WriteRecord]] | None = None,
    ) -> None:
        loaded = stores.runs.load(trace_ids, prices := settings.price_list(), max_spans)
        self.related = RelatedRuns(stores, settings.policy(), prices, unstored_writes)
        self.related.add_to(loaded, max_spans)
        self._runs, self.tasks = loaded.runs, tasks_by_trace(loaded.runs)
        self._reusing_ids = set(stores.reusing_ids.all(since))
        self._normals = stores.normals.some(
            {(trace.service, trace.first_call.environment) for run in self._runs for trace in run.traces}
        )

    def covers(self, alert: Alert) -> bool:
        """False where the alert's run has expired or is too large."""
        return all(trace_id in self.tasks for trace_id in alert.trace_ids)

    def findings(self, settings: JudgingSettings) -> Iterator[Finding]:
        custom = [rule.as_rule() for rule in settings.custom_rules]
        return judge(self._runs, settings.policy(), custom, self._reusing_ids, self.related.is_compared, self._normals)

    def alerts(self, settings: JudgingSettings) -> list[Alert]:
        policy = settings.policy()
        return [alert_of(finding, policy, self.tasks) for finding in self.findings(settings)]


class PeriodicReplay(ReplayedHistory):
    """The time for which one alert of a rule over time was open, to be judged under settings with higher limits."""

    def __init__(self, stores: Stores, settings: JudgingSettings, alert: Alert, now: float) -> None:
        first, last = alert.created, now if alert.state == "open" else alert.updated
        super().__init__(stores, first, last, settings.price_list())
        self._name, self._settings = alert.rule, settings
        self._is_sql = any(rule.sql and rule.name == alert.rule for rule in settings.custom_rules)
        rule = self._rule_in(settings)
        steps = 1 if rule.live_only else max(1, min(MAX_MOMENTS, int((last - first) / BUCKET)))
        spread = (first + (last - first) * step / steps for step in range(steps + 1))
        near_the_end = (max(first, last - checks * rule.every) for checks in (1, 2, 4))  # where it is often worst
        self._moments = [last] if self._is_sql else sorted({*spread, *near_the_end})
        self._first_queries: dict[SpendQuery, SpendQuery] = {}
        self._last_heard: dict[tuple[float, float], Mapping[str, float]] = {}

    def covers(self, alert: Alert) -> bool:
        """False where a SQL rule, which sees only the present, no longer returns the alert's row."""
        return not self._is_sql or any(alert.subject == found.subject for found in self.alerts(self._settings))

    def alerts(self, settings: JudgingSettings) -> list[Alert]:
        policy, rule = settings.policy(), self._rule_in(settings)
        found: dict[str, Finding] = {}
        for moment in self._moments:
            self.now = moment
            found |= {finding.subject: finding for finding in findings_at(rule, PeriodicContext(moment, self, policy))}
        return [alert_of(finding, policy, {}) for finding in found.values()]

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        """The first query has the lowest limits, so its answer serves for all the others."""
        return super().spend(self._first_queries.setdefault(replace(query, at_least=0, known_names=()), query))

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        """From the spans themselves, as in the engine."""
        between = self.now - seconds, self.now
        if between not in self._last_heard:
            self._last_heard[between] = ReceivedStore(self._stores.database).last_heard(*between)
        return self._last_heard[between]

    def _rule_in(self, settings: JudgingSettings) -> PeriodicRule:
        return periodic_rules_of(rule.as_rule() for rule in settings.custom_rules)[self._name]
