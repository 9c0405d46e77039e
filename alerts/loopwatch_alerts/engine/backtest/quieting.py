"""The smallest change of settings that would have kept an alert quiet, and what else it would have changed."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.config.amendments import Amendment, Option, amended, merged, options_for
from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest.replays import PeriodicReplay, Replay, RunReplay, is_same
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.stores import Stores

WEEK = 7 * 86_400
MAX_SPANS, MAX_SPANS_OF_OTHERS = 20_000, 2000  # of a run
MAX_OTHERS, OTHERS_AT_ONCE = 1000, 25
SEARCH_SECONDS, OTHERS_SECONDS = 20, 5
MAX_SUCCESSORS = 5
STEPS = [4**power for power in range(16)]


class NoSetting(Exception):
    """The message says why."""


@dataclass
class Effects:
    """On the other alerts of the last week."""

    candidates: int = 0  # those that the change could touch
    judged: int = 0
    quieted: list[Alert] = field(default_factory=list)
    added: list[Alert] = field(default_factory=list)


class Quieting:
    def __init__(self, stores: Stores, settings: JudgingSettings, alert: Alert, now: float) -> None:
        self._stores, self._settings, self._alert, self._now = stores, settings, alert, now
        self._deadline = time.monotonic() + SEARCH_SECONDS
        self._rules = {alert.rule}

    def amendment(self) -> Amendment:
        """Where another alert would take the place of this one, it quiets that too."""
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
        unrelated = [each for each in before if not is_same(alert, each)]
        amendment: Amendment = {}
        for _ in range(MAX_SUCCESSORS):
            amendment = merged(amendment, self._least(replay, amended(settings, amendment), alert))
            left = [each for each in replay.alerts(amended(settings, amendment)) if not _among(each, unrelated)]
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
            others += [each for each in newest if each.id != self._alert.id and each.state != "retracted"]
            older = self._stores.alerts.count(wanted) - len(newest)
            is_among_them = rule == self._alert.rule and self._alert.id not in {each.id for each in newest}
            effects.candidates += max(0, older - is_among_them)
        effects.candidates += len(others)
        deadline = time.monotonic() + OTHERS_SECONDS
        for some in _batches(others):
            if time.monotonic() > deadline:
                break
            replay = self._replay(some, MAX_SPANS_OF_OTHERS)
            was, would_be = replay.alerts(self._settings), replay.alerts(after)
            judged = [each for each in some if replay.covers(each)]
            effects.judged += len(judged)
            effects.quieted += [each for each in judged if _among(each, was) and not _among(each, would_be)]
            effects.added += [each for each in would_be if not _among(each, [*was, *effects.added])]
        return effects

    def _replay(self, alerts: Sequence[Alert], most_spans: int) -> Replay:
        if alerts[0].trace_id:
            return RunReplay(self._stores, self._settings, alerts, most_spans)
        return PeriodicReplay(self._stores, self._settings, alerts[0], self._now)

    def _least(self, replay: Replay, settings: JudgingSettings, alert: Alert) -> Amendment:
        def is_quiet(amendment: Amendment) -> bool:
            if time.monotonic() > self._deadline:
                raise NoSetting(f"No setting was found in {SEARCH_SECONDS} seconds, as there is too much to judge.")
            return not _among(alert, replay.alerts(amended(settings, amendment)))

        for option in options_for(alert, settings, self._stores.user_sql.rows):
            if amendment := _lowest(option, is_quiet):
                return amendment
        raise NoSetting("No setting of its rule keeps it quiet.")


def _lowest(option: Option, is_quiet: Callable[[Amendment], bool]) -> Amendment | None:
    """Raises all the thresholds until it is quiet, and then lowers each as far as it stays so."""

    def written(steps: dict[str, int]) -> Amendment:
        return option.write({each.key: each.raised(steps[each.key]) for each in option.thresholds if steps[each.key]})

    def fewest(steps: dict[str, int], key: str) -> int:
        return bisect_left(range(steps[key]), True, lo=1, key=lambda count: is_quiet(written(steps | {key: count})))

    keys = [each.key for each in option.thresholds]
    rising = (dict.fromkeys(keys, count) for count in (STEPS if keys else STEPS[:1]))
    steps = next((each for each in rising if is_quiet(written(each))), None)
    if steps is None:
        return None
    for key in reversed(keys):  # where either of two would do, the one that the rule lists first stays
        if is_quiet(written(steps | {key: 0})):
            steps[key] = 0
    for key in (key for key in keys if steps[key]):
        steps[key] = fewest(steps, key)
    return written(steps)


def _among(alert: Alert, others: Sequence[Alert]) -> bool:
    return any(is_same(alert, each) for each in others)


def _batches(alerts: Sequence[Alert]) -> Iterator[Sequence[Alert]]:
    of_runs = [each for each in alerts if each.trace_id]
    yield from (of_runs[at : at + OTHERS_AT_ONCE] for at in range(0, len(of_runs), OTHERS_AT_ONCE))
    yield from ([each] for each in alerts if not each.trace_id)
