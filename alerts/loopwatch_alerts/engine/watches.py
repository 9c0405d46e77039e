"""Rules that read totals over time and not one run: rate spikes, quiet services, spend windows and SQL."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.alerts import alert_of
from loopwatch_alerts.engine.incidents import updated
from loopwatch_alerts.engine.isolation import rule_task
from loopwatch_alerts.engine.runs import WAIT_FOR_LATE_SPANS, RunEngine
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock, Steps
from loopwatch_alerts.model.matchers import as_regex
from loopwatch_alerts.notify.outbox import Change, Outbox
from loopwatch_alerts.rules import rate_spike, service_quiet, wanted
from loopwatch_alerts.rules.custom import CustomRule
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.received import ReceivedStore

logger = logging.getLogger("loopwatch")
EVERY = 5  # seconds
SPIKE_EVERY = 15
SPIKE_HISTORY = rate_spike.WINDOW + rate_spike.BASELINE


def tallies_between(stores: Stores, since: float, until: float) -> list[rate_spike.Tally]:
    return [rate_spike.Tally(**row) for row in stores.totals.run_tallies(since, until, rate_spike.TROUBLE)]


def spend_between(stores: Stores, rule: CustomRule, since: float, until: float) -> list[Row]:
    assert rule.spend_by
    scope = {"service": as_regex(rule.service), "environment": as_regex(rule.environment)}
    return stores.totals.spend(rule.spend_by, since, until, rule.above or 0, scope)


class Watches:
    def __init__(
        self,
        stores: Stores,
        outbox: Outbox,
        runs: RunEngine,
        policy: Policy,
        custom: Sequence[CustomRule],
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._stores, self._outbox, self._runs, self._policy = stores, outbox, runs, policy
        self._metrics, self._clock = metrics, clock
        self._received, self._steps = ReceivedStore(stores.database), Steps(clock)
        self._listening_since = clock.now()
        self._errors = stores.rule_errors.all()
        self._open = self._stored_open()
        self._last_run: dict[str, float] = {}
        self._told: set[tuple[str, str, str]] = set()
        self._suspected: dict[tuple[str, str, str], float] = {}
        self._watches: dict[str, tuple[float, Callable[[float], Iterable[Finding]]]] = {
            "rate_spike": (SPIKE_EVERY, self._rate_spikes),
            "service_quiet": (EVERY, self._quiet_services),
        }
        for rule in custom:
            if not rule.trace:
                every = rule.every if rule.sql or "every" in rule.model_fields_set else EVERY
                self._watches[rule.name] = every, partial(self._custom, rule)

    def tick(self) -> None:
        now, steady = self._clock.now(), self._clock.steady()
        if self._steps.since_last_asked(now):  # time that the clock skipped says nothing about a service
            self._listening_since = now
        for name in {rule for rule, _ in self._open} - self._watches.keys():  # taken out of the settings
            self._settle(name, [], now)
        for name, (every, watch) in self._watches.items():
            if steady - self._last_run.get(name, float("-inf")) >= every:
                self._run(name, watch, now)
                self._last_run[name] = steady
        self._tell_blind_spots(now, steady)

    def forget(self) -> None:
        """After an erasure."""
        self._open = self._stored_open()

    def _stored_open(self) -> dict[tuple[str, str], Alert]:
        return {(alert.rule, alert.subject): alert for alert in self._stores.alerts.open_without_spans()}

    def _run(self, name: str, watch: Callable[[float], Iterable[Finding]], now: float) -> None:
        error = ""
        try:
            alerts = [alert_of(finding, self._policy, {}, now) for finding in wanted(watch(now), self._policy)]
        except StoreError as problem:
            error = str(problem)
        except Exception as problem:
            report_internal_error(rule_task(name))
            error = type(problem).__name__
        else:
            self._settle(name, alerts, now)
        if error != self._errors.get(name, ""):
            if error:
                logger.error("The rule %s is broken: %s", name, error)
            self._stores.rule_errors.put(name, error, now)
            self._errors[name] = error

    def _settle(self, name: str, alerts: list[Alert], now: float) -> None:
        """Such an alert is open for as long as its rule keeps finding it."""
        found = {(name, alert.subject): alert for alert in alerts}
        changes: list[Change] = [
            change for key, alert in found.items() if (change := updated(self._open.get(key), alert, now))
        ]
        gone = [alert for key, alert in self._open.items() if key[0] == name and key not in found]
        changes += [(alert, replace(alert, state="ended", updated=now)) for alert in gone]
        for (before, _), alert in zip(changes, self._outbox.record(changes, now), strict=True):
            self._open.pop((name, alert.subject), None)
            if alert.state == "open":
                self._open[name, alert.subject] = alert
            if before is None:
                self._metrics.alerted(alert)

    def _is_open(self, name: str) -> bool:
        return any(rule == name for rule, _ in self._open)

    def _rate_spikes(self, now: float) -> Iterator[Finding]:
        # A spike can only begin with a new alert, and the query reads a day of totals.
        if self._is_open("rate_spike") or self._clock.steady() - self._runs.last_trouble < 3 * SPIKE_EVERY:
            tallies = tallies_between(self._stores, now - SPIKE_HISTORY, now)
            lately = self._received.last_heard(now - rate_spike.WINDOW, now)
            yield from rate_spike.judge_tallies([tally for tally in tallies if tally.service in lately], self._policy)

    def _quiet_services(self, now: float) -> Iterator[Finding]:
        settings = self._policy.settings
        if any(
            rules.service_quiet.enabled for rules in (settings.rules, *(s.rules for s in settings.services.values()))
        ):
            heard = self._received.last_heard(now - service_quiet.MEMORY, self._clock.now())
            quiet = {alert.subject: alert.created for (rule, _), alert in self._open.items() if rule == "service_quiet"}
            for service, at in heard.items():
                listening_since = 0 if at < quiet.get(service, 0) else self._listening_since
                yield from service_quiet.judge_silence(service, at, listening_since, now, self._policy)

    def _custom(self, rule: CustomRule, now: float) -> Iterable[Finding]:
        if rule.sql:
            return rule.judge_rows(self._stores.user_sql.rows(rule.sql))
        return rule.judge_spend(spend_between(self._stores, rule, now - rule.window, now), now)

    def _tell_blind_spots(self, now: float, steady: float) -> None:
        """Late spans can make a service look blind for a moment, so only traces that have settled count."""
        seen, self._runs.sightings = self._runs.sightings, {}
        for key, at in seen.items():
            if key not in self._told and not self._policy.tuning(key[0]).ignore:
                self._suspected.setdefault(key, at)
        settled = {key: at for key, at in self._suspected.items() if steady - at > 2 * WAIT_FOR_LATE_SPANS}
        if settled:
            first_seen = now - (steady - min(settled.values()))
            spots = self._stores.totals.blind_spots(first_seen - 3600, now, now - WAIT_FOR_LATE_SPANS)
            spots = [spot for spot in spots if not self._policy.tuning(spot.service).ignore]
            self._outbox.tell_once(spots, now)
            self._told |= {(spot.service, spot.kind, model) for spot in spots for model in spot.models or ("",)}
            self._suspected = {key: at for key, at in self._suspected.items() if key not in settled}
