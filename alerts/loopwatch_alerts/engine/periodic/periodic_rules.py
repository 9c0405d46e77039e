"""Runs the rules over time, each at its own interval, and reports blind spots."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.isolation import rule_task
from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.engine.lifecycle.incidents import REFRESH, updated
from loopwatch_alerts.engine.periodic.blind_spot_notices import BlindSpotNotices
from loopwatch_alerts.engine.periodic.history import LiveHistory
from loopwatch_alerts.engine.periodic.spending import Spendings
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.engine.stops.budget_orders import Refusals, update_budget_orders
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock, ClockStepDetector
from loopwatch_alerts.notify.outbox import Change, Outbox
from loopwatch_alerts.rules import findings_at, periodic_rules_of
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.coverage import CoverageStore
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")


@dataclass
class _RuleState:
    """What is stored for one rule, so that its next run need only write the difference."""

    open_alerts: dict[str, Alert] = field(default_factory=dict)  # by subject, as are the findings behind them
    findings: dict[str, Finding] = field(default_factory=dict)
    refusals: Refusals | None = None  # None until they have been compared with the stored orders


class PeriodicRules:
    """Keeps an alert open for each subject that a rule over time keeps finding."""

    def __init__(
        self,
        stores: Stores,
        outbox: Outbox,
        runs: RunEngine,
        setup: ActiveSettings,
        metrics: Metrics,
        clock: Clock,
        spending: Spendings,
    ) -> None:
        self.setup = self._applied = setup  # another thread may replace `setup`, and the next tick applies it
        self._stores, self._outbox, self._runs = stores, outbox, runs
        self._metrics, self._clock, self._spending = metrics, clock, spending
        self._steps, self._listening_since = ClockStepDetector(clock), clock.now()
        self._errors = stores.rule_errors.all()
        self._last_run: dict[str, float] = {}
        coverage = CoverageStore(stores.database, lambda model: self.setup.prices.is_overridden(model), only_live=True)
        self._blind_spots = BlindSpotNotices(coverage, outbox, runs, setup.policy, clock.now())
        self._rules = periodic_rules_of(rule.as_rule() for rule in setup.settings.custom_rules)
        self.forget()

    def tick(self) -> None:
        if self.setup is not self._applied:
            self._apply(self.setup)
        now, steady, states = self._clock.now(), self._clock.steady(), self._states
        if self._steps.since_last_asked(now):  # time that the clock skipped says nothing about a service
            self._listening_since = now
        for name in states.keys() - self._rules.keys():  # taken out of the settings
            self._record(name, states[name], {}, {}, now)
            del states[name]
        for name, rule in self._rules.items():
            if steady - self._last_run.get(name, -math.inf) >= rule.every:
                self._run(name, rule, states[name], now)
                self._last_run[name] = steady
        self._outbox.hand_over(now)
        self._blind_spots.tick(now, steady)

    def forget(self) -> None:
        """Reads the open alerts and the orders again, as is needed after an erasure."""
        budget_orders = self._stores.orders.in_force(self._clock.now(), "budget")
        states = defaultdict(_RuleState, {rule: _RuleState() for rule in {order.by for order in budget_orders}})
        for alert in self._stores.alerts.open_without_spans():
            states[alert.rule].open_alerts[alert.subject] = alert
        self._states = states

    def _apply(self, setup: ActiveSettings) -> None:
        """A rule that is unchanged keeps its timing, its sums and its memory of what it has reported."""
        changed = [rule for rule in setup.settings.custom_rules if rule not in self._applied.settings.custom_rules]
        stale = {rule.name for rule in changed}
        kept = {name: rule for name, rule in self._rules.items() if name in setup.rules and name not in stale}
        self._rules = kept | periodic_rules_of(rule.as_rule() for rule in changed)
        self._last_run = {name: at for name, at in self._last_run.items() if name in kept}
        self._applied, self._blind_spots.policy = setup, setup.policy
        for state in self._states.values():
            state.findings = {}  # the same finding may now make another alert

    def _run(self, name: str, rule: PeriodicRule, state: _RuleState, now: float) -> None:
        error = ""
        try:
            findings = self._findings(name, rule, state, now)
            news = (finding for finding in findings.values() if _is_news(finding, state, now))
            alerts = {finding.subject: alert_of(finding, self._applied.policy, {}, now) for finding in news}
        except StoreError as problem:
            error = str(problem)
        except Exception as problem:
            report_internal_error(rule_task(name))
            error = type(problem).__name__
        else:
            self._record(name, state, findings, alerts, now)
        if error != self._errors.get(name, ""):
            if error:
                logger.error("The rule %s is broken: %s", name, error)
            self._stores.rule_errors.put(name, error, now)
            self._errors[name] = error

    def _findings(self, name: str, rule: PeriodicRule, state: _RuleState, now: float) -> dict[str, Finding]:
        if self._applied.policy.is_off_everywhere(name):
            return {}
        moment = PeriodicContext(
            now,
            LiveHistory(self._stores, now, self._clock.now, self._spending, self._runs.learner),
            self._applied.policy,
            open_since={subject: alert.created for subject, alert in state.open_alerts.items()},
            # Three intervals and not one, since a run's totals are stored after its alert.
            after_trouble=self._clock.steady() - self._runs.recorder.last_trouble < 3 * rule.every,
            listening_since=self._listening_since,
            open_causes={subject: alert.cause for subject, alert in state.open_alerts.items()},
        )
        return {finding.subject: finding for finding in findings_at(rule, moment)}

    def _record(
        self, name: str, state: _RuleState, findings: dict[str, Finding], alerts: dict[str, Alert], now: float
    ) -> None:
        """Stores `alerts`, ends the open alerts that have no finding, and updates the rule's orders."""
        open_alerts = state.open_alerts
        replaced = {subject for subject in alerts if findings[subject].replaces_open}
        ended = (alert for subject, alert in open_alerts.items() if subject not in findings or subject in replaced)
        changes: list[Change] = [(alert, replace(alert, state="ended", updated=now)) for alert in ended]
        for subject, alert in alerts.items():
            if change := updated(None if subject in replaced else open_alerts.get(subject), alert, now):
                changes.append(change)
        for (before, _), alert in zip(changes, self._outbox.record(changes, now), strict=True):
            open_alerts.pop(alert.subject, None)
            if alert.state == "open":
                open_alerts[alert.subject] = alert
            if before is None:
                self._metrics.alerted(alert)
        state.findings = findings
        refusals = {open_alerts[subject].id: found.refusal for subject, found in findings.items() if found.refusal}
        if refusals != state.refusals:
            stored, state.refusals = state.refusals or {}, None  # unknown, should the write fail
            update_budget_orders(self._stores.orders, name, stored, refusals, now)
            state.refusals = refusals


def _is_news(finding: Finding, state: _RuleState, now: float) -> bool:
    """A budget can have thousands of open alerts, of which few change from one run of the rule to the next."""
    alert = state.open_alerts.get(finding.subject)
    is_fresh = alert is not None and abs(now - alert.updated) < REFRESH
    return finding.replaces_open or not is_fresh or finding != state.findings.get(finding.subject)
