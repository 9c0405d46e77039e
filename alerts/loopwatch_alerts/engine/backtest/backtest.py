"""What other settings would have fired on stored data. Nothing is stored or sent."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.backtest.replays import RunReplay
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.engine.lifecycle.incidents import match
from loopwatch_alerts.engine.periodic.history import ReplayedHistory
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.patterns.redeliveries import WriteRecord
from loopwatch_alerts.rules import findings_at, periodic_rules_of
from loopwatch_alerts.rules.budget import NEAR_LIMIT
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError

MAX_STEPS = 2000
MAX_ALERTS = 100_000
Effect = tuple[Literal["added", "removed", "unchanged", "stopped"], Alert]


@dataclass(frozen=True)
class Backtest:
    """How the alerts under the new settings differ from the stored ones."""

    traces: int
    added: list[Alert]
    removed: list[Alert]
    stopped: list[Alert]  # one for each run or budget that a rule would stop
    unchanged: Counter[str]  # by rule
    notes: list[str]


def backtest(stores: Stores, settings: JudgingSettings, since: float, now: float) -> Backtest:
    trace_ids, history = stores.totals.trace_ids(since), ReplayedHistory(stores, since, now, settings.price_list())
    alerts: dict[str, list[Alert]] = defaultdict(list)
    for effect, alert in (*_on_runs(stores, settings, trace_ids, since), *_over_time(stores, settings, history)):
        alerts[effect].append(alert)
    notes = [
        f"{budget.name}: no {budget.by} is known for {plural(calls, 'model call')}."
        for rule in settings.custom_rules
        if (budget := rule.budget) and (calls := history.replayed_spend(budget.query).calls_with_no_subject)
    ]
    notes += [_try_sql(stores, rule.name, rule.sql) for rule in settings.custom_rules if rule.sql]
    if any(alert.limit is not None for alert in (*alerts["added"], *alerts["removed"])):
        notes.append("A limit that is `auto` is replayed as it is learned now, and not as it was at the time.")
    removed = list({alert.id: alert for alert in alerts["removed"]}.values())
    unchanged = Counter(alert.rule for alert in alerts["unchanged"])
    return Backtest(len(trace_ids), alerts["added"], removed, alerts["stopped"], unchanged, notes)


def _on_runs(stores: Stores, settings: JudgingSettings, trace_ids: list[str], since: float) -> Iterator[Effect]:
    policy = settings.policy()
    writes: dict[str, set[WriteRecord]] = defaultdict(set)  # other settings can count other tools as writes
    by_trace: dict[str, list[Effect]] = {}  # a run that is loaded again, beside a later one, replaces its results
    for some in chunks(trace_ids, 500):
        replay = RunReplay(stores, settings, set(some) - by_trace.keys(), since, unstored_writes=writes)
        for write in replay.related.new:
            writes[write.key].add(write)
        tasks = replay.tasks
        stored = [alert for alert in stores.alerts.of_traces(tasks) if alert.state != "retracted"]
        paired = match(replay.findings(settings), stored)
        matched = [(finding, known if known and known.rule == finding.rule else None) for finding, known in paired]
        by_trace |= {trace_id: [] for trace_id in tasks}
        for finding, known in matched:
            effect: Effect = ("unchanged", known) if known else ("added", alert_of(finding, policy, tasks))
            by_trace[finding.evidence[0].trace_id].append(effect)
        unspared = (finding for finding, _ in matched if not finding.spares_run)
        stopping = (f for f in unspared if any(policy.stops(part.rule, f.service, part.tool) for part in f.parts))
        for task, finding in {tasks[max(f.evidence, key=lambda s: s.start).trace_id]: f for f in stopping}.items():
            by_trace[task.traces[0].trace_id].append(("stopped", alert_of(finding, policy, tasks)))
        kept = {known.id for _, known in matched if known}
        for alert in (alert for alert in stored if alert.id not in kept):
            by_trace[next(filter(tasks.__contains__, alert.trace_ids))].append(("removed", alert))
    return (effect for effects in by_trace.values() for effect in effects)


def _over_time(stores: Stores, settings: JudgingSettings, history: ReplayedHistory) -> Iterator[Effect]:
    policy, rules = settings.policy(), periodic_rules_of(rule.as_rule() for rule in settings.custom_rules)
    live_only = {name for name, rule in rules.items() if rule.live_only}
    replayed = [rule for name, rule in rules.items() if not (rule.live_only or policy.is_off_everywhere(name))]
    stored = stores.alerts.newest(AlertFilter(since=history.first, without_spans=True), MAX_ALERTS)
    unmatched: dict[tuple[str, str, bool], list[Alert]] = defaultdict(list)
    for alert in (alert for alert in stored if alert.rule not in live_only):
        unmatched[alert.rule, alert.subject, alert.cause == NEAR_LIMIT].append(alert)
    for finding in (finding for rule in replayed for finding in _onsets(rule, history, policy)):
        alert, is_warning = alert_of(finding, policy, {}), finding.cause == NEAR_LIMIT
        if policy.stops(finding.rule, finding.service, finding.tool) and not is_warning:
            yield "stopped", alert
        same = unmatched[finding.rule, finding.subject, is_warning]
        yield ("unchanged", same.pop(0)) if same else ("added", alert)
    yield from (("removed", alert) for alerts in unmatched.values() for alert in alerts)


def _onsets(rule: PeriodicRule, history: ReplayedHistory, policy: Policy) -> Iterator[Finding]:
    """The findings with which an alert would have opened."""
    length = history.last - history.first
    steps = max(1, min(MAX_STEPS, int(length / 60)))
    open_since: dict[str, float] = {}
    causes: dict[str, str | None] = {}
    for step in range(1, steps + 1):
        history.now = at = history.first + length * step / steps
        # At the first step, the trouble may lie before the time that is replayed.
        after_trouble = step == 1 or any(tally.troubled for tally in history.tallies(length / steps))
        findings = list(
            findings_at(rule, PeriodicContext(at, history, policy, open_since, after_trouble, open_causes=causes))
        )
        causes = {finding.subject: finding.cause for finding in findings}
        for finding in (finding for finding in findings if finding.replaces_open):
            del open_since[finding.subject]
        yield from (finding for finding in findings if finding.subject not in open_since)
        open_since = {finding.subject: open_since.get(finding.subject, at) for finding in findings}


def _try_sql(stores: Stores, name: str, sql: str) -> str:
    try:
        return f"{name}: SQL can't be replayed; run now, it returns {plural(len(stores.user_sql.rows(sql)), 'row')}."
    except StoreError as problem:
        return f"{name} is broken: {problem}"
