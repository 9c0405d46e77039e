"""Tells channels of a blind spot once, and again if it comes back after it had gone."""

from collections.abc import Mapping
from typing import NamedTuple

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.lifecycle.recording import WAIT_FOR_LATE_SPANS
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_collector.runs.blind_spots import LACK_OF_EVIDENCE
from loopwatch_collector.store.coverage import CoverageStore
from loopwatch_collector.store.upkeep import DAY

Key = tuple[str, str, str]  # the service, the kind, and the model that has no price
MIN_ABSENCE = 1  # seconds; a steady stream of records is not worth a query
LOOK_BACK = 7 * DAY  # for the last spot before a fix
NEVER = float("-inf")


class _Suspicion(NamedTuple):
    since: float  # in steady time
    judged_before: float  # spans received before this time had not shown it yet


class BlindSpotNotices:
    def __init__(self, store: CoverageStore, outbox: Outbox, runs: RunEngine, policy: Policy, now: float) -> None:
        self._store, self._outbox, self._runs, self.policy = store, outbox, runs, policy
        self._told: set[Key] = set()
        self._last_seen: dict[Key, float] = {}
        self._told_again: dict[Key, float] = {}  # one that comes and goes is told again at most once a day
        self._suspected: dict[Key, _Suspicion] = {}
        self._judged_before = now

    def tick(self, now: float, steady: float) -> None:
        """Late spans can make a service look blind for a moment, so only traces that have settled count."""
        judged_before, self._judged_before = self._judged_before, self._runs.judged_until
        for spot, at in self._runs.totals.take_blind_spots().items():
            if self._may_be_news(key := _key(*spot), at):
                self._suspected.setdefault(key, _Suspicion(at, judged_before))
            self._last_seen[key] = at
        settled = {key: each for key, each in self._suspected.items() if steady - each.since > 2 * WAIT_FOR_LATE_SPANS}
        if settled:
            self._tell(settled, now, steady)
            self._suspected = {key: each for key, each in self._suspected.items() if key not in settled}

    def _may_be_news(self, key: Key, at: float) -> bool:
        service, kind, _ = key
        if kind in LACK_OF_EVIDENCE or self.policy.tuning(service).ignore:
            return False
        was_absent = at - self._last_seen.get(key, NEVER) > MIN_ABSENCE
        return key not in self._told or (was_absent and at - self._told_again.get(key, NEVER) > DAY)

    def _tell(self, settled: Mapping[Key, _Suspicion], now: float, steady: float) -> None:
        first = min(settled.values())
        found = self._store.between(now - (steady - first.since) - 3600, now, now - WAIT_FOR_LATE_SPANS).blind_spots
        spots = [s for s in found if s.kind not in LACK_OF_EVIDENCE and not self.policy.tuning(s.service).ignore]
        present = {(spot.service, spot.kind, model) for spot in spots for model in spot.models or ("",)}
        had_gone = self._store.gone(now - LOOK_BACK, first.judged_before - 0.001) if present & settled.keys() else {}
        back = {_key(service, kind, detail): at for (service, (kind, _, detail)), at in had_gone.items()}
        back = {key: back[key] for key in back.keys() & present & settled.keys()}
        self._outbox.notify_blind_spots(spots, back, now)
        self._told |= present
        self._told_again |= dict.fromkeys(back, steady)


def _key(service: str, kind: str, detail: str) -> Key:
    return service, kind, detail if kind == "no_price" else ""
