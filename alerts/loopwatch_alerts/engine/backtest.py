"""What other settings would have fired on stored data. Nothing is stored or sent."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.alerts import alert_of
from loopwatch_alerts.engine.incidents import match
from loopwatch_alerts.engine.watches import SPIKE_HISTORY, spend_between, tallies_between
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import judge, rate_spike, wanted
from loopwatch_alerts.rules.custom import CustomRule
from loopwatch_alerts.rules.duplicate_id import reusing_ids
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.run import tasks_by_trace
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError

MOST_STEPS = 2000
MOST_ALERTS = 100_000


@dataclass
class Backtest:
    traces: int
    added: list[Alert]
    removed: list[Alert]
    unchanged: Counter[str]  # by rule
    notes: list[str]


def backtest(
    stores: Stores, policy: Policy, custom: Sequence[CustomRule], prices: PriceList, since: float, now: float
) -> Backtest:
    trace_ids = stores.totals.trace_ids(since)
    result = Backtest(len(trace_ids), [], [], Counter(), [])
    judged: set[str] = set()
    rules, known_to_reuse = [rule.as_rule() for rule in custom], set(stores.reusing_ids.all(since))
    for some in chunks(trace_ids, 500):
        runs = stores.runs.load([trace_id for trace_id in some if trace_id not in judged], prices).runs
        tasks = tasks_by_trace(runs)
        findings = judge(runs, policy, rules, known_to_reuse | reusing_ids(runs))
        stored = [a for a in stores.alerts.of_traces(tasks) if a.state != "retracted" and a.trace_id not in judged]
        matched = match((finding for finding in findings if finding.evidence[0].trace_id not in judged), stored)
        kept = {known.id for _, known in matched if known}
        result.added += [alert_of(finding, policy, tasks) for finding, known in matched if not known]
        result.removed += [alert for alert in stored if alert.id not in kept]
        result.unchanged.update(finding.rule for finding, known in matched if known)
        judged.update(tasks)
    _over_time(stores, policy, custom, since, now, result)
    return result


def _over_time(
    stores: Stores, policy: Policy, custom: Sequence[CustomRule], since: float, now: float, result: Backtest
) -> None:
    watches: list[Callable[[float], Iterable[Finding]]] = []
    not_replayed = {"service_quiet"}
    tallies = tallies_between(stores, since - SPIKE_HISTORY, now)
    watches.append(partial(_spikes_at, tallies, policy))
    for rule in custom:
        if rule.spend_by:
            watches.append(partial(rule.judge_spend, spend_between(stores, rule, since - rule.window, now)))
        elif rule.sql:
            not_replayed.add(rule.name)
            try:
                rows = len(stores.user_sql.rows(rule.sql))
                result.notes.append(
                    f"{rule.name}: SQL can't be replayed; run now, it returns {rows} row{'s' * (rows != 1)}."
                )
            except StoreError as problem:
                result.notes.append(f"{rule.name} is broken: {problem}")
    stored = [
        alert
        for alert in stores.alerts.newest(AlertFilter(since=since, without_spans=True), MOST_ALERTS)
        if alert.rule not in not_replayed
    ]
    for finding in (finding for watch in watches for finding in _onsets(watch, policy, since, now)):
        known = next((a for a in stored if (a.rule, a.subject) == (finding.rule, finding.subject)), None)
        if known:
            stored.remove(known)
            result.unchanged[finding.rule] += 1
        else:
            result.added.append(alert_of(finding, policy, {}))
    result.removed += stored


def _spikes_at(tallies: list[rate_spike.Tally], policy: Policy, at: float) -> Iterable[Finding]:
    lately = {tally.service for tally in tallies if tally.troubled and at - rate_spike.WINDOW < tally.at <= at}
    return (
        rate_spike.judge_tallies((t for t in tallies if t.service in lately and t.at <= at), policy) if lately else ()
    )


def _onsets(watch: Callable[[float], Iterable[Finding]], policy: Policy, since: float, now: float) -> Iterator[Finding]:
    steps = max(1, min(MOST_STEPS, int((now - since) / 60)))
    firing: set[str] = set()
    for step in range(1, steps + 1):
        findings = list(wanted(watch(since + (now - since) * step / steps), policy))
        yield from (finding for finding in findings if finding.subject not in firing)
        firing = {finding.subject for finding in findings}
