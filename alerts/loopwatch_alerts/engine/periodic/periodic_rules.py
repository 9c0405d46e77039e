"""Runs the rules over time, each at its own pace, and tells of blind spots."""

import logging
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.isolation import rule_task
from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.engine.lifecycle.incidents import updated
from loopwatch_alerts.engine.periodic.blind_spot_notices import BlindSpotNotices
from loopwatch_alerts.engine.periodic.history import LiveHistory
from loopwatch_alerts.engine.periodic.spending import Spendings
from loopwatch_alerts.engine.runtime.setup import Setup
from loopwatch_alerts.engine.stops.budget_orders import BudgetOrders
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock, Steps
from loopwatch_alerts.notify.outbox import Change, Outbox
from loopwatch_alerts.rules import findings_at, periodic_rules_of
from loopwatch_alerts.rules.rule import Finding, Moment, PeriodicRule
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.coverage import CoverageStore
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")


class PeriodicRules:
    def __init__(
        self,
        stores: Stores,
        outbox: Outbox,
        runs: RunEngine,
        setup: Setup,
        metrics: Metrics,
        clock: Clock,
        spending: Spendings,
    ) -> None:
        self.setup = self._followed = setup  # another thread may replace the first, and the next tick follows
        self._stores, self._outbox, self._runs, self._policy = stores, outbox, runs, setup.policy
        self._metrics, self._clock = metrics, clock
        self._steps = Steps(clock)
        self._listening_since = clock.now()
        self._errors = stores.rule_errors.all()
        self._open = self._stored_open()
        self._spending = spending
        self._budget_orders = BudgetOrders(stores.orders, clock.now())
        self._last_run: dict[str, float] = {}
        coverage = CoverageStore(stores.database, lambda model: self.setup.prices.is_overridden(model))
        self._blind_spots = BlindSpotNotices(coverage, outbox, runs, setup.policy, clock.now())
        self._watches = periodic_rules_of(rule.as_rule() for rule in setup.settings.custom_rules)

    def tick(self) -> None:
        if self.setup is not self._followed:
            self._follow(self.setup)
        now, steady = self._clock.now(), self._clock.steady()
        if self._steps.since_last_asked(now):  # time that the clock skipped says nothing about a service
            self._listening_since = now
        for name in {rule for rule, _ in self._open} - self._watches.keys():  # taken out of the settings
            self._settle(name, [], now)
        self._budget_orders.withdraw_all_but(self._watches, now)
        for name, watch in self._watches.items():
            if steady - self._last_run.get(name, float("-inf")) >= watch.every:
                self._run(name, watch, now)
                self._last_run[name] = steady
        self._outbox.hand_over(now)
        self._blind_spots.tick(now, steady)

    def forget(self) -> None:
        """After an erasure."""
        self._open = self._stored_open()
        self._budget_orders = BudgetOrders(self._stores.orders, self._clock.now())

    def _follow(self, setup: Setup) -> None:
        """A rule that is unchanged keeps its pace, its sums and its memory of what it has told."""
        custom = setup.settings.custom_rules
        changed = [rule for rule in custom if rule not in self._followed.settings.custom_rules]
        stale = {rule.name for rule in changed}
        kept = {name: watch for name, watch in self._watches.items() if name in setup.rules and name not in stale}
        self._watches = kept | periodic_rules_of(rule.as_rule() for rule in changed)
        self._last_run = {name: at for name, at in self._last_run.items() if name in kept}
        self._policy = self._blind_spots.policy = setup.policy
        self._followed = setup

    def _stored_open(self) -> dict[tuple[str, str], Alert]:
        return {(alert.rule, alert.subject): alert for alert in self._stores.alerts.open_without_spans()}

    def _run(self, name: str, watch: PeriodicRule, now: float) -> None:
        error = ""
        try:
            findings = list(self._findings(name, watch, now))
            alerts = [alert_of(finding, self._policy, {}, now) for finding in findings]
        except StoreError as problem:
            error = str(problem)
        except Exception as problem:
            report_internal_error(rule_task(name))
            error = type(problem).__name__
        else:
            self._settle(name, alerts, now, {each.subject for each in findings if each.replaces_open})
            refused = ((self._open.get((name, each.subject)), each.refusal) for each in findings)
            self._budget_orders.keep(name, [(alert, refusal) for alert, refusal in refused if alert and refusal], now)
        if error != self._errors.get(name, ""):
            if error:
                logger.error("The rule %s is broken: %s", name, error)
            self._stores.rule_errors.put(name, error, now)
            self._errors[name] = error

    def _settle(self, name: str, alerts: list[Alert], now: float, replaced: Collection[str] = ()) -> None:
        """Such an alert is open for as long as its rule keeps finding it."""
        found = {(name, alert.subject): alert for alert in alerts}
        kept = {key: self._open.get(key) for key in found if key[1] not in replaced}
        gone = [alert for key, alert in self._open.items() if key[0] == name and key not in kept]
        changes: list[Change] = [(alert, replace(alert, state="ended", updated=now)) for alert in gone]
        changes += [change for key, alert in found.items() if (change := updated(kept.get(key), alert, now))]
        for (before, _), alert in zip(changes, self._outbox.record(changes, now), strict=True):
            self._open.pop((name, alert.subject), None)
            if alert.state == "open":
                self._open[name, alert.subject] = alert
            if before is None:
                self._metrics.alerted(alert)

    def _findings(self, name: str, watch: PeriodicRule, now: float) -> Iterable[Finding]:
        if self._policy.is_off_everywhere(name):
            return ()
        moment = Moment(
            now,
            LiveHistory(self._stores, now, self._clock.now, self._spending),
            self._policy,
            open_since={subject: alert.created for (rule, subject), alert in self._open.items() if rule == name},
            # Three turns and not one, since a run's totals are stored after its alert.
            after_trouble=self._clock.steady() - self._runs.recorder.last_trouble < 3 * watch.every,
            listening_since=self._listening_since,
            open_causes={subject: alert.cause for (rule, subject), alert in self._open.items() if rule == name},
        )
        return findings_at(watch, moment)
