"""The smallest change of settings that would have kept an alert quiet, and what else it would have changed."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.config.amendments import Amendment, Option, amended, merged, options_for
from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest.replays import PeriodicReplay, RunReplay
from loopwatch_alerts.engine.lifecycle.alerts import kind_of
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.stores import Stores

WEEK = 7 * 86_400
MAX_SPANS, MAX_SPANS_OF_OTHERS = 20_000, 2000  # of a run
MAX_OTHERS, OTHERS_AT_ONCE = 1000, 25
SEARCH_TIMEOUT, OTHERS_TIMEOUT = 20, 5  # seconds
MAX_SUCCESSORS = 5
STEPS = [4**power for power in range(16)]  # by which a threshold is raised, in search of one that is high enough
Replay = RunReplay | PeriodicReplay


class NoSetting(Exception):
    """No setting can quiet the alert. The message says why."""


@dataclass
class Effects:
    """What a change of settings would do to the other alerts of the last week."""

    candidates: int = 0  # those that the change could touch
    judged: int = 0
    quieted: list[Alert] = field(default_factory=list)
    added: list[Alert] = field(default_factory=list)


class Quieting:
    """Searches for the change of settings that quiets one alert."""

    def __init__(self, stores: Stores, settings: JudgingSettings, alert: Alert, now: float) -> None:
        self._stores, self._settings, self._alert, self._now = stores, settings, alert, now
        self._deadline = time.monotonic() + SEARCH_TIMEOUT
        self._rules = {alert.rule}

    def amendment(self) -> Amendment:
        """The smallest change. Where another alert would take this one's place, it quiets that too."""
        alert, settings = self._alert, self._settings
        if alert.rule not in (*RULES, *(rule.name for rule in settings.custom_rules)):
            raise NoSetting("Its rule is no longer in the settings.")
        replay = self._replay([alert], MAX_SPANS)
        if not replay.covers(alert):
            raise NoSetting(
                f"Its run can't be judged again: it has expired, or has over {MAX_SPANS:,} spans."
                if alert.trace_id
                else "Its query sees only the present, and no longer returns this row."
            )
        before = replay.alerts(settings)
        if not _among(alert, before):
            raise NoSetting("Judged again with the settings in force, it is already quiet.")
        unrelated = [other for other in before if not _among(alert, [other])]
        amendment: Amendment = {}
        for _ in range(MAX_SUCCESSORS):
            amendment = merged(amendment, self._smallest_change(replay, amended(settings, amendment), alert))
            left = [other for other in replay.alerts(amended(settings, amendment)) if not _among(other, unrelated)]
            if not left:
                return amendment
            alert = left[0]
            self._rules.add(alert.rule)
        raise NoSetting("Each setting that quiets it raises another alert on the same run.")

    def effects(self, amendment: Amendment) -> Effects:
        """An amendment only makes its rules fire less, so only where they fired is judged again, newest first."""
        services = list(amendment.get("services", ()))
        service = services[0] if len(services) == 1 and len(amendment) == 1 else ""
        after, effects = amended(self._settings, amendment), Effects()
        others: list[Alert] = []
        for rule in sorted(self._rules):
            wanted = AlertFilter(service=service, rule=rule, since=self._now - WEEK)
            newest = self._stores.alerts.newest(wanted, MAX_OTHERS)
            others += [other for other in newest if other.id != self._alert.id and other.state != "retracted"]
            older = self._stores.alerts.count(wanted) - len(newest)
            is_among_them = rule == self._alert.rule and self._alert.id not in {other.id for other in newest}
            effects.candidates += max(0, older - is_among_them)
        effects.candidates += len(others)
        deadline = time.monotonic() + OTHERS_TIMEOUT
        for some in _batches(others):
            if time.monotonic() > deadline:
                break
            replay = self._replay(some, MAX_SPANS_OF_OTHERS)
            was, would_be = replay.alerts(self._settings), replay.alerts(after)
            judged = [other for other in some if replay.covers(other)]
            effects.judged += len(judged)
            effects.quieted += [other for other in judged if _among(other, was) and not _among(other, would_be)]
            effects.added += [other for other in would_be if not _among(other, [*was, *effects.added])]
        return effects

    def _replay(self, alerts: Sequence[Alert], max_spans: int) -> Replay:
        if alerts[0].trace_id:
            trace_ids = {trace_id for alert in alerts for trace_id in alert.trace_ids}
            return RunReplay(self._stores, self._settings, trace_ids, min(alert.created for alert in alerts), max_spans)
        return PeriodicReplay(self._stores, self._settings, alerts[0], self._now)

    def _smallest_change(self, replay: Replay, settings: JudgingSettings, alert: Alert) -> Amendment:
        def is_quiet(amendment: Amendment) -> bool:
            if time.monotonic() > self._deadline:
                raise NoSetting(f"No setting was found in {SEARCH_TIMEOUT} seconds, as there is too much to judge.")
            return not _among(alert, replay.alerts(amended(settings, amendment)))

        for option in options_for(alert, settings, self._stores.user_sql.rows):
            if amendment := _lowest(option, is_quiet):
                return amendment
        raise NoSetting("No setting of its rule keeps it quiet.")


def _lowest(option: Option, is_quiet: Callable[[Amendment], bool]) -> Amendment | None:
    """Raises all the thresholds until it is quiet, and then lowers each as far as it stays so."""

    def written(steps: dict[str, int]) -> Amendment:
        return option.write({t.key: t.raised(steps[t.key]) for t in option.thresholds if steps[t.key]})

    def fewest(steps: dict[str, int], key: str) -> int:
        return bisect_left(range(steps[key]), True, lo=1, key=lambda count: is_quiet(written(steps | {key: count})))

    keys = [threshold.key for threshold in option.thresholds]
    rising = (dict.fromkeys(keys, count) for count in (STEPS if keys else STEPS[:1]))
    steps = next((raised for raised in rising if is_quiet(written(raised))), None)
    if steps is None:
        return None
    for key in reversed(keys):  # where either of two would do, the one that the rule lists first stays
        if is_quiet(written(steps | {key: 0})):
            steps[key] = 0
    for key in (key for key in keys if steps[key]):
        steps[key] = fewest(steps, key)
    return written(steps)


def _among(alert: Alert, others: Sequence[Alert]) -> bool:
    """Whether one of them is the same incident: of the same kind, and with a span or else the subject in common."""
    kind, spans = kind_of(alert.rule, alert.cause), set(alert.evidence.spans)
    alike = (other for other in others if kind_of(other.rule, other.cause) == kind)
    return any(spans.intersection(other.evidence.spans) if spans else alert.subject == other.subject for other in alike)


def _batches(alerts: Sequence[Alert]) -> Iterator[Sequence[Alert]]:
    of_runs = [other for other in alerts if other.trace_id]
    yield from (of_runs[at : at + OTHERS_AT_ONCE] for at in range(0, len(of_runs), OTHERS_AT_ONCE))
    yield from ([other] for other in alerts if not other.trace_id)
