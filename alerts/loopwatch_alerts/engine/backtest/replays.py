"""Judges what lay behind some alerts again, under any settings. The store is read once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.lifecycle.alerts import alert_of, kind_of
from loopwatch_alerts.engine.periodic.history import ReplayedHistory
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import findings_at, judge, periodic_rules_of
from loopwatch_alerts.rules.history import Spend, SpendQuery
from loopwatch_alerts.rules.rule import Finding, Moment
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.run import tasks_by_trace
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.totals import BUCKET

MAX_MOMENTS = 120


class Replay(Protocol):
    def alerts(self, settings: JudgingSettings, /) -> list[Alert]: ...
    def covers(self, alert: Alert, /) -> bool:
        """False where what it rests on has expired, is too large, or was never stored."""


def is_same(one: Alert, other: Alert) -> bool:
    if kind_of(one.rule, one.cause) != kind_of(other.rule, other.cause):
        return False
    if one.evidence.spans:
        return not set(one.evidence.spans).isdisjoint(other.evidence.spans)
    return one.subject == other.subject


class RunReplay:
    def __init__(self, stores: Stores, settings: JudgingSettings, alerts: Sequence[Alert], most_spans: int) -> None:
        prices = settings.price_list()
        traces, cut_off = stores.runs.traces({each for alert in alerts for each in alert.trace_ids}, most_spans)
        loaded = stores.runs.complete(traces, prices, most_spans, cut_off)
        self._related = RelatedRuns(stores, settings.policy(), prices)
        self._related.add_to(loaded, most_spans)
        self._runs, self._tasks = loaded.runs, tasks_by_trace(loaded.runs)
        self._reusing_ids = set(stores.reusing_ids.all(min(alert.created for alert in alerts)))

    def covers(self, alert: Alert) -> bool:
        return all(trace_id in self._tasks for trace_id in alert.trace_ids)

    def alerts(self, settings: JudgingSettings) -> list[Alert]:
        policy, custom = settings.policy(), [rule.as_rule() for rule in settings.custom_rules]
        findings = judge(self._runs, policy, custom, self._reusing_ids, self._related.is_compared)
        return [alert_of(finding, policy, self._tasks) for finding in findings]


class PeriodicReplay:
    """One rule over time, for as long as one of its alerts was open."""

    def __init__(self, stores: Stores, settings: JudgingSettings, alert: Alert, now: float) -> None:
        self._rule, first, last = alert.rule, alert.created, now if alert.state == "open" else alert.updated
        watch = periodic_rules_of(rule.as_rule() for rule in settings.custom_rules)[alert.rule]
        steps = 1 if watch.live_only else max(1, min(MAX_MOMENTS, int((last - first) / BUCKET)))
        spread = (first + (last - first) * step / steps for step in range(steps + 1))
        near_the_end = (max(first, last - checks * watch.every) for checks in (1, 2, 4))  # often its worst
        self._moments = sorted({*spread, *near_the_end})
        self._history = _History(stores, settings, first, last)
        self._is_query = any(rule.sql and rule.name == alert.rule for rule in settings.custom_rules)
        self._settings = settings

    def covers(self, alert: Alert) -> bool:
        """A query sees only the present."""
        return not self._is_query or any(is_same(alert, each) for each in self.alerts(self._settings))

    def alerts(self, settings: JudgingSettings) -> list[Alert]:
        policy, watch = (
            settings.policy(),
            periodic_rules_of(rule.as_rule() for rule in settings.custom_rules)[self._rule],
        )
        found: dict[str, Finding] = {}
        for at in self._moments[-1:] if self._is_query else self._moments:
            self._history.now = at
            found |= {each.subject: each for each in findings_at(watch, Moment(at, self._history, policy))}
        return [alert_of(finding, policy, {}) for finding in found.values()]


class _History(ReplayedHistory):
    """For settings that differ only in higher limits."""

    def __init__(self, stores: Stores, settings: JudgingSettings, first: float, last: float) -> None:
        super().__init__(stores, first, last, settings.price_list())
        self._first_asked: dict[SpendQuery, SpendQuery] = {}
        self._heard: dict[tuple[float, float], Mapping[str, float]] = {}

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        return super().spend(self._first_asked.setdefault(replace(query, at_least=0, known_names=()), query))

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        """From the spans themselves, as the engine has it."""
        stretch = self.now - seconds, self.now
        if stretch not in self._heard:
            self._heard[stretch] = ReceivedStore(self._stores.database).last_heard(*stretch)
        return self._heard[stretch]
