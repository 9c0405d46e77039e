"""Reads all that a problem's message shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachetools import TTLCache, cached

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.model.problems import ProblemSize, ProblemStatus
from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.store.problems import ANY_TIME
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.obedience import calls_after_pause, guarded_services
from loopwatch_collector.store.upkeep import DAY

MAX_RUNNING, MAX_STOPPED = 50, 3
# Seconds for which an answer is reused, since these queries read all recent runs.
GUARDS_TTL, SPENDING_TTL = 60, 15


@dataclass(frozen=True)
class Pause:
    by: str
    since: float
    is_ignored: bool  # the service has made model calls since


@dataclass(frozen=True)
class Situation:
    """A problem as it is now."""

    alert: Alert  # the costliest whose run can be stopped, or else the latest
    can_stop: bool
    status: ProblemStatus
    size: ProblemSize
    running: int
    users: int
    versions: list[str]  # newest first
    stops: list[tuple[Alert, StoredOrder]]  # the latest few
    silence: Silence | None
    pause: Pause | None
    can_pause: bool


class SituationReader:
    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._stores, self._clock = stores, clock
        self._silences_version: object = None
        self._silences: list[Silence] = []

        def remembered(seconds: float) -> Callable[..., Callable[..., dict[str, object]]]:
            return cached(TTLCache(1000, seconds, clock.steady))

        self._guarded = remembered(GUARDS_TTL)(lambda: guarded_services(stores.database, clock.now() - DAY))
        self._calls_after = remembered(SPENDING_TTL)(lambda *pause: calls_after_pause(stores.database, *pause))

    def read(self, latest: Alert) -> Situation:
        stores, problem_id = self._stores, latest.problem_id
        chosen = stores.threads.alerts_of(problem_id, MAX_RUNNING, MAX_STOPPED)
        alerts = stores.alerts.by_id([*chosen.running, *chosen.stopped])
        stoppable = next((alerts[key] for key in chosen.running if key in alerts and alerts[key].is_stoppable), None)
        stops = stores.orders.stops_of(alerts[key] for key in chosen.stopped if key in alerts)
        versions = stores.problem_summaries.versions([problem_id], ANY_TIME)[problem_id]
        return Situation(
            alert=stoppable or latest,
            can_stop=stoppable is not None,
            status=stores.problems.statuses([problem_id])[problem_id],
            size=stores.problems.sizes([problem_id])[problem_id],
            running=chosen.running_count,
            users=stores.problem_summaries.affected([problem_id], ANY_TIME)[problem_id].users,
            versions=[row["version"] for row in versions],
            stops=[(alerts[key], stops[key]) for key in chosen.stopped if key in stops],
            silence=silence_of(latest, self.silences(), self._clock.now()),
            pause=self.pauses().get(latest.service),
            can_pause=bool(latest.trace_id and (stoppable or self._guarded().get(latest.service))),
        )

    def silences(self) -> list[Silence]:
        """Those in force."""
        if (version := self._stores.silences.version()) != self._silences_version:
            self._silences, self._silences_version = list(self._stores.silences.all().values()), version
        return [silence for silence in self._silences if silence.is_in_force(self._clock.now())]

    def pauses(self) -> dict[str, Pause]:
        """By service."""
        return {
            order.service: Pause(
                order.by, order.created, bool(self._calls_after(order.service, order.created)["calls"])
            )
            for order in self._stores.orders.in_force(self._clock.now(), "pause")
        }


def silence_of(alert: Alert, silences: Sequence[Silence], now: float) -> Silence | None:
    """The last to end of those that cover the alert."""
    covering = (silence for silence in silences if silence.covers(alert, now))
    return max(covering, key=lambda silence: silence.expires, default=None)
