"""What other settings would have fired on stored data. Nothing is stored or sent."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.engine.lifecycle.incidents import match
from loopwatch_alerts.engine.periodic.history import ReplayedHistory
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.patterns.redeliveries import Sighting
from loopwatch_alerts.rules import findings_at, judge, periodic_rules_of
from loopwatch_alerts.rules.budget import NEAR_LIMIT
from loopwatch_alerts.rules.custom import CustomRule
from loopwatch_alerts.rules.rule import Finding, Moment, PeriodicRule
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.run import tasks_by_trace
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError

MAX_STEPS = 2000
MAX_ALERTS = 100_000


@dataclass
class Backtest:
    traces: int
    added: list[Alert]
    removed: list[Alert]
    unchanged: Counter[str]  # by rule
    notes: list[str]
    stopped: list[Alert] = field(default_factory=list)  # one for each run or budget that a rule would stop


def backtest(
    stores: Stores, policy: Policy, custom: Sequence[CustomRule], prices: PriceList, since: float, now: float
) -> Backtest:
    trace_ids = stores.totals.trace_ids(since)
    result = Backtest(len(trace_ids), [], [], Counter(), [])
    rules, known_to_reuse = [rule.as_rule() for rule in custom], set(stores.reusing_ids.all(since))
    sighted: dict[str, set[Sighting]] = defaultdict(set)  # other settings see other writes than the store holds
    by_trace: dict[str, Backtest] = {}  # a run that comes again, beside a later one, replaces what was found of it
    for some in chunks(trace_ids, 500):
        loaded = stores.runs.load([trace_id for trace_id in some if trace_id not in by_trace], prices)
        related = RelatedRuns(stores, policy, prices, sighted)
        related.add_to(loaded)
        for each in related.new:
            sighted[each.key].add(each)
        tasks = tasks_by_trace(loaded.runs)
        stored = [a for a in stores.alerts.of_traces(tasks) if a.state != "retracted"]
        matched = match(judge(loaded.runs, policy, rules, known_to_reuse, related.is_compared), stored)
        by_trace |= {trace_id: Backtest(1, [], [], Counter(), []) for trace_id in tasks}
        for finding, known in matched:
            part = by_trace[finding.evidence[0].trace_id]
            if known:
                part.unchanged[finding.rule] += 1
            else:
                part.added.append(alert_of(finding, policy, tasks))
        stopping = (finding for finding, _ in matched if policy.stops(finding.rule, finding.service, finding.tool))
        for task, finding in {tasks[max(f.evidence, key=lambda s: s.start).trace_id]: f for f in stopping}.items():
            by_trace[task.traces[0].trace_id].stopped.append(alert_of(finding, policy, tasks))
        kept = {known.id for _, known in matched if known}
        for alert in (alert for alert in stored if alert.id not in kept):
            by_trace[next(each for each in alert.trace_ids if each in tasks)].removed.append(alert)
    result.added += [alert for part in by_trace.values() for alert in part.added]
    result.removed += {alert.id: alert for part in by_trace.values() for alert in part.removed}.values()
    result.stopped += [alert for part in by_trace.values() for alert in part.stopped]
    result.unchanged.update(rule for part in by_trace.values() for rule in part.unchanged.elements())
    history = ReplayedHistory(stores, since, now, prices)
    _over_time(stores, policy, periodic_rules_of(rules), history, since, now, result)
    for budget in filter(None, (rule.budget for rule in custom)):
        if calls := history.replayed_spend(budget.query).calls_with_no_subject:
            result.notes.append(f"{budget.name}: no {budget.by} is known for {plural(calls, 'model call')}.")
    result.notes += [_tried_once(stores, rule.name, rule.sql) for rule in custom if rule.sql]
    return result


def _tried_once(stores: Stores, name: str, sql: str) -> str:
    try:
        return f"{name}: SQL can't be replayed; run now, it returns {plural(len(stores.user_sql.rows(sql)), 'row')}."
    except StoreError as problem:
        return f"{name} is broken: {problem}"


def _over_time(
    stores: Stores,
    policy: Policy,
    watches: Mapping[str, PeriodicRule],
    history: ReplayedHistory,
    since: float,
    now: float,
    result: Backtest,
) -> None:
    live_only = {name for name, watch in watches.items() if watch.live_only}
    replayed = [watch for name, watch in watches.items() if not (watch.live_only or policy.is_off_everywhere(name))]
    stored = stores.alerts.newest(AlertFilter(since=since, without_spans=True), MAX_ALERTS)
    stored = [alert for alert in stored if alert.rule not in live_only]
    for finding in (finding for watch in replayed for finding in _onsets(watch, history, policy, since, now)):
        if policy.stops(finding.rule, finding.service, finding.tool) and finding.cause != NEAR_LIMIT:
            result.stopped.append(alert_of(finding, policy, {}))
        same = (alert for alert in stored if (alert.rule, alert.subject) == (finding.rule, finding.subject))
        known = next((alert for alert in same if (alert.cause == NEAR_LIMIT) == (finding.cause == NEAR_LIMIT)), None)
        if known:
            stored.remove(known)
            result.unchanged[finding.rule] += 1
        else:
            result.added.append(alert_of(finding, policy, {}))
    result.removed += stored


def _onsets(
    watch: PeriodicRule, history: ReplayedHistory, policy: Policy, since: float, now: float
) -> Iterator[Finding]:
    """The findings with which an alert would have opened."""
    steps = max(1, min(MAX_STEPS, int((now - since) / 60)))
    open_since: dict[str, float] = {}
    causes: dict[str, str | None] = {}
    for step in range(1, steps + 1):
        history.now = at = since + (now - since) * step / steps
        # At the first step, the trouble may lie before the time that is replayed.
        after_trouble = step == 1 or any(tally.troubled for tally in history.tallies((now - since) / steps))
        findings = list(findings_at(watch, Moment(at, history, policy, open_since, after_trouble, open_causes=causes)))
        causes = {finding.subject: finding.cause for finding in findings}
        for finding in (finding for finding in findings if finding.replaces_open):
            del open_since[finding.subject]
        yield from (finding for finding in findings if finding.subject not in open_since)
        open_since = {finding.subject: open_since.get(finding.subject, at) for finding in findings}
