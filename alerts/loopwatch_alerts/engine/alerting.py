"""The engine, the outbox and the couriers, put together and put on a schedule."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.error_log import ErrorLog
from loopwatch_alerts.engine.runs import RunEngine
from loopwatch_alerts.engine.scheduler import Scheduler
from loopwatch_alerts.engine.watches import Watches
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings, Route
from loopwatch_alerts.notify.courier import Courier
from loopwatch_alerts.notify.excerpts import excerpt_of
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.stores import Erasable, Stores
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.revisions import advance_past_tables

TICK = 0.5  # seconds
LONGEST_DRAIN = 10
WORRYING_LAG = 120


class Alerting:
    def __init__(
        self,
        stores: Stores,
        settings: JudgingSettings,
        channels: Mapping[str, tuple[ChannelSettings, Channel]],
        routes: Sequence[Route],
        base_url: str,
        now: Callable[[], float],
        steady: Callable[[], float] | None = None,
    ) -> None:
        """`steady` may be left out where `now` never steps."""
        self.stores, self.settings, self.routes, self.base_url, self.clock = stores, settings, routes, base_url, now
        clock = Clock(now, steady or now)
        advance_past_tables(stores.database, "alert_records", "deliveries", "trace_totals")
        self.policy, self.prices, self.metrics = settings.policy(), settings.price_list(), Metrics()
        self.errors = ErrorLog(stores.database, self.metrics, clock)
        self.metrics.before_exposition = self.errors.collect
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
        self.scheduler = Scheduler()

    def start(self, judges: bool) -> None:
        self.judges = judges
        self.scheduler.add("store internal errors", 2, self.errors.save)
        if judges:
            self.scheduler.add("judge runs", TICK, self._catch_up)
            self.scheduler.add("review long runs", TICK, self.runs.review)
            self.scheduler.add("run the watches", 1, self.watches.tick)
            self.scheduler.add("end idle alerts", 30, self.runs.end_idle_alerts)
            for name, courier in self.couriers.items():
                self.scheduler.add(f"deliver to {name}", 0.35, courier.run)
        self.scheduler.start()

    def stop(self) -> None:
        """Judges what has been stored, and gives each channel one more chance."""
        deadline = time.monotonic() + LONGEST_DRAIN
        self.scheduler.stop()
        if self.judges:
            while self.scheduler.attempt("judge runs", self.runs.tick) and time.monotonic() < deadline:
                pass
            for name, courier in self.couriers.items():
                if time.monotonic() < deadline:
                    self.scheduler.attempt(f"deliver to {name}", courier.run)

    def wake(self, channel: str | None = None) -> None:
        for name in self.couriers.keys() & {channel} if channel else self.couriers:
            self.couriers[name].wake()
            self.scheduler.wake(f"deliver to {name}")

    def lag(self) -> float:
        if self.judges:
            return self.runs.lag
        now = self.clock()
        unjudged = ReceivedStore(self.stores.database).inserts(self.stores.engine.get("cursor") or 0, now, 1)
        return max(0.0, now - unjudged[0][0] / 1000) if unjudged else 0.0

    def problems(self) -> list[str]:
        """Anyone may read these."""
        found = self.stores.upkeep.problems()
        if self.judges and self.runs.lag > WORRYING_LAG:
            found.append("the engine is behind")
        if self.scheduler.broken:
            found.append("an internal error stops part of the server's work")
        return found

    def erase(self, kind: Erasable, name: str) -> dict[str, int]:
        self.stores.eraser.begin(kind, name, self.clock())  # before waiting for the engine to pause
        with self.runs.lock:
            erased = self.stores.eraser.carry_out(kind, name)
            self.runs.forget()
            self.watches.forget()
        return erased

    def _catch_up(self) -> None:
        while self.runs.tick() and not self.scheduler.stopping:
            pass
