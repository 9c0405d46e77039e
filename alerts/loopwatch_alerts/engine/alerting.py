"""The engine, the outbox and the couriers, put together and put on a schedule."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from loopwatch_alerts.channels.channel import Channel
from loopwatch_alerts.channels.settings import ChannelSettings, Route
from loopwatch_alerts.delivery.courier import Courier
from loopwatch_alerts.delivery.excerpts import excerpt_of
from loopwatch_alerts.delivery.outbox import Outbox
from loopwatch_alerts.engine.run_engine import RunEngine
from loopwatch_alerts.engine.watches import Watches
from loopwatch_alerts.judging_settings import JudgingSettings
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.stores import Erasable, Stores
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
TICK = 0.5  # seconds
LONGEST_DRAIN = 10
WORRYING_LAG = 120

# It warns each time that a job is still running when it is next due, which under load is the plan.
logging.getLogger("apscheduler").setLevel(logging.ERROR)


class Alerting:
    def __init__(
        self,
        stores: Stores,
        settings: JudgingSettings,
        channels: Mapping[str, tuple[ChannelSettings, Channel]],
        routes: Sequence[Route],
        base_url: str,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.stores, self.settings, self.routes, self.base_url, self.clock = stores, settings, routes, base_url, clock
        self.policy, self.prices, self.metrics = settings.policy(), settings.price_list(), Metrics()
        self.custom_rules = [rule.as_rule() for rule in settings.custom_rules]
        self.rules = RULES | {rule.name: rule for rule in self.custom_rules}
        self.outbox = Outbox(stores, list(channels), routes)
        self.outbox.on_news = self.wake
        excerpts = partial(excerpt_of, stores, self.prices)
        self.couriers = {
            name: Courier(name, channel, given, stores, self.metrics, base_url, excerpts, clock)
            for name, (given, channel) in channels.items()
        }
        self.runs = RunEngine(stores, self.outbox, self.policy, self.custom_rules, self.prices, self.metrics, clock)
        self.watches = Watches(stores, self.outbox, self.runs, self.policy, settings.custom_rules, self.metrics, clock)
        self.judges = False  # whether this process is the engine
        self._stopping = False
        self._failing: dict[str, str] = {}
        self._pool = ThreadPoolExecutor(len(channels) + 5)
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            executors={"default": self._pool},
            job_defaults={"coalesce": True, "misfire_grace_time": None},
        )

    def schedule(self, name: str, every: float, job: Callable[[], object]) -> None:
        run = partial(self._attempt, name, job)
        self._scheduler.add_job(run, "interval", seconds=every, id=name, name=name, next_run_time=datetime.now(UTC))

    def start(self, judges: bool) -> None:
        self.judges = judges
        if judges:
            self.schedule("judge runs", TICK, self._catch_up)
            self.schedule("run the watches", 1, self.watches.tick)
            self.schedule("end idle alerts", 30, self.runs.end_idle_alerts)
            for name, courier in self.couriers.items():
                self.schedule(f"deliver to {name}", 0.35, courier.run)
        self._scheduler.start()

    def stop(self) -> None:
        """Judges what has been stored, and gives each channel one more chance."""
        self._stopping, deadline = True, time.monotonic() + LONGEST_DRAIN
        if self._scheduler.running:
            self._scheduler.shutdown(wait=False)  # waiting would hold the lock that a running job needs to wake another
            self._pool.shutdown()
        if self.judges:
            while self._attempt("judge runs", self.runs.tick) and time.monotonic() < deadline:
                pass
            for name, courier in self.couriers.items():
                if time.monotonic() < deadline:
                    self._attempt(f"deliver to {name}", courier.run)

    def wake(self, channel: str | None = None) -> None:
        for name in self.couriers.keys() & {channel} if channel else self.couriers:
            self.couriers[name].wake()
            if self.judges and not self._stopping:
                self._scheduler.modify_job(f"deliver to {name}", next_run_time=datetime.now(UTC))

    def lag(self) -> float:
        if self.judges:
            return self.runs.lag
        unjudged = self.stores.spans.arrivals_after(ms(self.stores.engine.get("cursor") or 0), 1)
        return max(0.0, self.clock() - unjudged[0][0] / 1000) if unjudged else 0.0

    def problems(self) -> list[str]:
        """Anyone may read these."""
        found = self.stores.upkeep.problems()
        return [*found, "the engine is behind"] if self.judges and self.runs.lag > WORRYING_LAG else found

    def erase(self, kind: Erasable, name: str) -> dict[str, int]:
        with self.runs.lock:
            erased = self.stores.erase(kind, name)
            self.runs.forget()
            self.watches.forget()
        return erased

    def _catch_up(self) -> None:
        while self.runs.tick() and not self._stopping:
            pass

    def _attempt(self, name: str, job: Callable[[], object]) -> object:
        """An outage is logged when it begins and ends, not on every try."""
        try:
            result = job()
        except StoreError as problem:
            if name not in self._failing:
                logger.error("Can't %s, and will keep trying: %s", name, problem)
            self._failing[name] = str(problem)
            return None
        if self._failing.pop(name, None):
            logger.warning("Able to %s again", name)
        return result
