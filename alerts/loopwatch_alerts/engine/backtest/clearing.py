"""Resolves the problems whose alerts the settings in force would no longer raise."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest.rejudging import Rejudging
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.problems import HistoryEvent, ProblemStatus
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.errors import StoreError

TICK_BUDGET = 0.2  # seconds, which leaves most of the core to live runs
ALERTS_AT_ONCE = 10
EARLIER_SETTINGS = 5
RETRY_AFTER, MAX_TRIES = 15, 40  # seconds; long enough in all for a rule over time to end its alert


@dataclass
class _Candidate:
    latest: Alert
    due: float = 0.0  # by the steady clock
    tries: int = 0
    steps: Iterator[None] | None = None  # while it is being judged


class Clearing:
    """Goes through the unresolved problems once for each change of settings, a little at each tick.

    Most problems cost one replay or none, since one alert that still stands is enough to keep them.
    """

    def __init__(self, stores: Stores, clock: Clock, pause_rules: Callable[[], AbstractContextManager[object]]) -> None:
        self._stores, self._clock, self._pause_rules = stores, clock, pause_rules
        self._settings: JudgingSettings | None = None
        self._earlier: list[JudgingSettings] = []
        self._queue: deque[_Candidate] = deque()

    def tick(self, settings: JudgingSettings) -> bool:
        """Returns whether more is due."""
        if (judging := settings.judging_only()) != self._settings:
            self._begin(judging)
        deadline = time.monotonic() + TICK_BUDGET
        while self._queue and self._queue[0].due <= self._clock.steady():
            if time.monotonic() > deadline:
                return True
            self._step(self._queue[0])
        return False

    def _begin(self, settings: JudgingSettings) -> None:
        earlier = [self._settings, *self._earlier][:EARLIER_SETTINGS] if self._settings else []
        rejudging = Rejudging(self._stores, settings, earlier)
        ids = self._stores.problem_summaries.latest_alert_ids()
        open_ids = (ids[key] for key, status in self._stores.problems.statuses(ids).items() if _may_clear(status))
        latest = self._stores.alerts.by_id(open_ids).values()
        likeliest_first = sorted(latest, key=lambda alert: (not rejudging.changed_for(alert), -alert.created))
        self._queue = deque(map(_Candidate, likeliest_first))
        self._settings, self._earlier, self._rejudging = settings, earlier, rejudging

    def _step(self, candidate: _Candidate) -> None:
        candidate.steps = candidate.steps or self._judge(candidate)
        try:
            next(candidate.steps)
        except StopIteration:  # also after a bug, which so costs only that problem
            self._queue.popleft()
        except StoreError:
            self._retry(self._queue.popleft())
            raise

    def _judge(self, candidate: _Candidate) -> Iterator[None]:
        """Yields after each replay, so that a large problem can take many ticks."""
        stores, problem_id = self._stores, candidate.latest.problem_id
        if not self._rejudging.are_quiet([candidate.latest], self._clock.now()):
            return
        judged = stores.problem_summaries.policies(problem_id)
        ids, is_ongoing = list(judged), False
        for at in range(0, len(ids), ALERTS_AT_ONCE):
            yield
            alerts = list(stores.alerts.by_id(ids[at : at + ALERTS_AT_ONCE]).values())
            if not self._rejudging.are_quiet(alerts, self._clock.now()):
                return
            is_ongoing |= any(alert.state == "open" and not alert.trace_id for alert in alerts)
        with self._pause_rules(), stores.problems.lock:  # or a true alert could join just before it is resolved
            if is_ongoing or stores.problem_summaries.policies(problem_id) != judged:
                self._retry(candidate)
            elif judged and _may_clear(stores.problems.statuses([problem_id])[problem_id]):
                event = HistoryEvent(self._clock.now(), "cleared")
                stores.problems.history.add([(problem_id, candidate.latest.service, event)])

    def _retry(self, candidate: _Candidate) -> None:
        if candidate.tries < MAX_TRIES:
            self._queue.append(_Candidate(candidate.latest, self._clock.steady() + RETRY_AFTER, candidate.tries + 1))


def _may_clear(status: ProblemStatus) -> bool:
    """Not if a person has reopened it since it was cleared."""
    return status.state != "resolved" and (status.clearing is None or status.regression is not None)
