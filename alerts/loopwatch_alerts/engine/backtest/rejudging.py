"""Whether the settings in force would have kept stored alerts quiet. In any doubt, the answer is no."""

from collections.abc import Sequence

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest.quieting import MAX_SPANS
from loopwatch_alerts.engine.backtest.replays import PeriodicReplay, RunReplay
from loopwatch_alerts.engine.lifecycle import incidents
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES, periodic_rules_of
from loopwatch_alerts.store.stores import Stores


class Rejudging:
    """`earlier` are the settings that this server had before, the latest first."""

    def __init__(self, stores: Stores, settings: JudgingSettings, earlier: Sequence[JudgingSettings]) -> None:
        self._stores, self._settings, self._policy = stores, settings, settings.policy()
        self._earlier = [(each, each.policy()) for each in earlier]
        self._rule_names = {*RULES, *(rule.name for rule in settings.custom_rules)}

    def are_quiet(self, alerts: Sequence[Alert], now: float) -> bool:
        """The alerts are of one problem."""
        if any(alert.trace_id and self._policy.judges_as(alert.policy) for alert in alerts):
            return False
        doubtful = [alert for alert in alerts if not self._is_turned_off(alert)]
        of_runs = [alert for alert in doubtful if alert.trace_id]
        if of_runs and not self._are_quiet_in_runs(of_runs):
            return False
        return all(self._is_quiet_over_time(alert, now) for alert in doubtful if not alert.trace_id)

    def changed_for(self, alert: Alert) -> list[JudgingSettings]:
        """The earlier settings that differ from today's in the alert's rule, service, tool or prices."""
        now = self._policy.tuning(alert.service, alert.tool), _rest(self._settings, alert)
        return [
            each
            for each, policy in self._earlier
            if (policy.tuning(alert.service, alert.tool), _rest(each, alert)) != now
        ]

    def _is_turned_off(self, alert: Alert) -> bool:
        findings = [(alert.rule, alert.tool), *((part.rule, part.tool) for part in alert.joined)]
        return not any(
            rule in self._rule_names and self._policy.tuning(alert.service, tool).is_on(rule) for rule, tool in findings
        )

    def _are_quiet_in_runs(self, alerts: Sequence[Alert]) -> bool:
        trace_ids = {trace_id for alert in alerts for trace_id in alert.trace_ids}
        replay = RunReplay(self._stores, self._settings, trace_ids, min(alert.created for alert in alerts), MAX_SPANS)
        for alert in alerts:
            if not incidents.is_wholly_seen(alert, replay.tasks):
                return False
            is_learned = "auto" in dict(self._policy.tuning(alert.service).of(alert.rule)).values()
            if is_learned and incidents.has_passed_its_limit(alert, replay.tasks):  # a limit that rose is no setting
                return False
        findings = list(replay.findings(self._settings))
        if any(alert_of(each, self._policy, replay.tasks).problem_id == alerts[0].problem_id for each in findings):
            return False
        # The same incident may still be raised, under another rule or cause.
        matched = incidents.match(findings, self._stores.alerts.of_traces(replay.tasks)) if findings else []
        return {alert.id for alert in alerts}.isdisjoint(known.id for _, known in matched if known)

    def _is_quiet_over_time(self, alert: Alert, now: float) -> bool:
        """A replay only samples the past, so its silence counts only if it finds the alert under earlier settings."""

        def is_found(settings: JudgingSettings) -> bool:
            if alert.rule not in periodic_rules_of(rule.as_rule() for rule in settings.custom_rules):
                return False
            replayed = PeriodicReplay(self._stores, settings, alert, now).alerts(settings)
            return any(found.subject == alert.subject for found in replayed)

        return any(map(is_found, self.changed_for(alert))) and not is_found(self._settings)


def _rest(settings: JudgingSettings, alert: Alert) -> object:
    return settings.prices, [rule for rule in settings.custom_rules if rule.name == alert.rule]
