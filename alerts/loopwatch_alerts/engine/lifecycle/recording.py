"""Stores what follows from a verdict: alerts, their calls, stops and deliveries."""

from dataclasses import dataclass

from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.verdict import Verdict
from loopwatch_alerts.engine.lifecycle import incidents
from loopwatch_alerts.engine.lifecycle.comebacks import with_comebacks
from loopwatch_alerts.engine.lifecycle.routine import with_routine_quiet
from loopwatch_alerts.engine.lifecycle.waste import record_waste
from loopwatch_alerts.engine.stops.stopping import StopTracker, is_stoppable
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Change, Outbox
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.stores import Stores

WAIT_FOR_LATE_SPANS = 10
Held = dict[tuple[str, str, str], float]  # since when each tentative finding waits, by its rule and first span
Matched = list[tuple[Finding, Alert | None]]


@dataclass(frozen=True)
class Recorded:
    alerted: list[Finding]
    judge_again: dict[str, float]  # traces with a finding that is held back, and until when


class Recorder:
    """Turns a verdict into new, changed and retracted alerts. A tentative finding first waits for late spans."""

    def __init__(self, stores: Stores, outbox: Outbox, policy: Policy, metrics: Metrics, clock: Clock) -> None:
        self._stores, self._outbox, self._policy, self._metrics, self._clock = stores, outbox, policy, metrics, clock
        self._stopper = StopTracker(stores.orders, policy, metrics)
        self._held_since: Held = {}
        self.last_trouble = float("-inf")

    def follow(self, policy: Policy) -> None:
        self._policy, self._stopper = policy, StopTracker(self._stores.orders, policy, self._metrics)

    def record_alerts(self, verdict: Verdict) -> Recorded:
        now, steady = self._clock.now(), self._clock.steady()
        stored = [alert for alert in self._stores.alerts.of_traces(verdict.tasks) if verdict.speaks_of(alert)]
        held: Held = {}
        matched = self._without_held(incidents.match(verdict.findings, stored), held, steady)
        found = list(
            with_routine_quiet(incidents.alerts_of(matched, stored, verdict, self._policy, now), self._stores, now)
        )
        gone = list(incidents.not_found_again(matched, stored, verdict, self._policy, now))
        updated = filter(None, (incidents.updated(known, alert, now) for _, known, alert in found))
        changes: list[Change] = [
            (before, replace(alert, is_stoppable=is_stoppable(alert, verdict, now)))
            for before, alert in (*updated, *gone)
        ]
        changes = with_comebacks(changes, self._stores.problems, now)
        # Calls and stops go first, so that the alert's message can tell of them.
        named = [(alert, finding) for finding, _, alert in found]
        retracted = [alert for _, alert in gone if alert.state == "retracted"]
        record_waste(self._stores.waste, named, retracted, verdict.tasks.keys(), self._metrics)
        changed = {alert.id for _, alert in changes}
        self._stores.alerts.write_all_spans(
            {
                alert.id: [(span.trace_id, span.span_id) for span in finding.evidence]
                for alert, finding in named
                if alert.id in changed and alert.evidence.may_be_cut and _is_about_calls(alert)
            }
        )
        if not verdict.is_of_import:
            self._stopper.record(verdict, [alert for _, alert in changes if not alert.imported], now)
        self._outbox.record(changes, now)
        for before, alert in changes:
            if before is None and not alert.imported:
                self._metrics.alerted(alert)
                self.last_trouble = steady
        self._held_since = {key: since for key, since in self._held_since.items() if key[1] not in verdict.tasks} | held
        latest_first = sorted(held.items(), key=lambda each: each[1], reverse=True)
        again = {trace_id: since + WAIT_FOR_LATE_SPANS for (_, trace_id, _), since in latest_first}
        return Recorded([finding for finding, _ in matched], again)

    def _without_held(self, matched: Matched, held: Held, steady: float) -> Matched:
        ready = []
        for finding, known in matched:
            if finding.tentative and not finding.is_imported and (known is None or known.state == "retracted"):
                first = finding.evidence[0]
                since = self._held_since.get(key := (finding.rule, first.trace_id, first.span_id), steady)
                if steady - since < WAIT_FOR_LATE_SPANS:
                    held[key] = since
                    continue
            ready.append((finding, known))
        return ready


def _is_about_calls(alert: Alert) -> bool:
    """Pages mark each of its calls. An alert on a limit is about its run, and marks none."""
    return alert.rule in RULES and bool(RULES[alert.rule].mark)
