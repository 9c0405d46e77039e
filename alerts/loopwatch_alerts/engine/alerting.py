"""The engine, the outbox and the couriers, put together. They run while this server holds the lease."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from prometheus_client import Gauge

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine import lease
from loopwatch_alerts.engine.error_log import ErrorLog
from loopwatch_alerts.engine.order_board import READ_EVERY, OrderBoard
from loopwatch_alerts.engine.retention import KeptDays, Retention
from loopwatch_alerts.engine.runs import RunEngine
from loopwatch_alerts.engine.scheduler import Scheduler
from loopwatch_alerts.engine.term import Term
from loopwatch_alerts.engine.watches import Watches
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.courier import Courier
from loopwatch_alerts.notify.excerpts import excerpt_of
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.notify.routes import Route
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.stores import Erasable, Stores
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.revisions import advance_past_tables

logger = logging.getLogger("loopwatch")
WORRYING_LAG = 120  # seconds
FOLLOW_LEASE, READ_ORDERS = "follow the lease", "read the orders"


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
        kept: KeptDays | None = None,
    ) -> None:
        """`steady` may be left out where `now` never steps. Without `kept`, nothing expires."""
        self.stores, self.settings, self.routes, self.base_url, self.clock = stores, settings, routes, base_url, now
        self._clock, self._channels, self._kept = Clock(now, steady or now), channels, kept
        self.policy, self.prices, self.metrics = settings.policy(), settings.price_list(), Metrics()
        self.errors = ErrorLog(stores.database, self.metrics, self._clock)
        self.metrics.before_exposition = self.errors.collect
        self.custom_rules = [rule.as_rule() for rule in settings.custom_rules]
        self.rules = RULES | {rule.name: rule for rule in self.custom_rules}
        self.outbox = Outbox(stores, list(channels), routes, self._require_lease)
        self.outbox.on_news, self.outbox.on_retry = self.wake, self._probe
        self.scheduler = Scheduler()  # for the jobs of every server
        self.board = OrderBoard(stores.orders, now)
        stores.orders.on_change = partial(self.scheduler.wake, READ_ORDERS)
        self.term = self._new_term()
        self._lease: lease.Lease | None = None  # only a store that others can open needs one
        self._is_in_term = self._is_stopping = False
        self._changing_term = threading.Lock()
        self._unrecorded: list[Delivery] = []  # sent in a term that has ended
        active = Gauge("loopwatch_engine_active", "1 on the server that judges and sends.", registry=None)
        active.set_function(lambda: self.judges)
        self.metrics.register(active)

    @property
    def runs(self) -> RunEngine:
        return self.term.runs

    @property
    def watches(self) -> Watches:
        return self.term.watches

    @property
    def couriers(self) -> Mapping[str, Courier]:
        return self.term.couriers

    @property
    def judges(self) -> bool:
        """Whether this process is the engine now."""
        return self._is_in_term and (self._lease is None or self._lease.is_held)

    def start(self, judges: bool) -> None:
        """With `judges`, this server becomes the engine whenever no other is."""
        self.scheduler.add("store internal errors", 2, self.errors.save)
        self.scheduler.add(READ_ORDERS, READ_EVERY, self.board.refresh)
        if not self.stores.database.folder:
            self._lease = lease.Lease(self.stores.claims, self._clock)
        if judges and (shared := self._lease):
            follow = partial(self._follow, shared)
            self.scheduler.add("renew the lease", lease.RENEW_EVERY, partial(self._renew, shared))
            self.scheduler.add(FOLLOW_LEASE, lease.LOOK_EVERY, follow)
            self.scheduler.start()
            self.scheduler.attempt(FOLLOW_LEASE, follow)  # a lone server judges by the time that it listens
            if not self.judges:
                logger.info("The lease is taken; this server stands by")
            return
        if judges:
            self._begin_term()
        self.scheduler.start()

    def stop(self) -> None:
        """Judges what has been stored, gives each channel one more chance, and hands over."""
        with self._changing_term:
            self._is_stopping = True
        if self.judges:
            self.term.drain()
        if self._is_in_term:
            self._end_term()
        self.scheduler.stop()
        with suppress(StoreError):  # the lease then runs out by itself
            self._record_sent()
            if self._lease:
                self._lease.release()

    def wake(self, channel: str | None = None) -> None:
        self.term.wake(channel)

    def lag(self) -> float:
        """Of the engine, wherever it runs. With none, it is the age of the oldest span that waits."""
        if self.judges:
            return self.runs.lag
        if self._lease and (reported := self._lease.holders_lag()) is not None:
            return reported
        now = self.clock()
        unjudged = ReceivedStore(self.stores.database).inserts(self.stores.engine.get("cursor") or 0, now, 1)
        return max(0.0, now - unjudged[0][0] / 1000) if unjudged else 0.0

    def problems(self) -> list[str]:
        """Anyone may read these."""
        found = self.stores.upkeep.problems()
        lag = self.runs.lag if self.judges else None
        if lag is None and self._lease and not found:
            try:
                lag = self._lease.holders_lag()
                if lag is None and self._lease.is_abandoned():
                    found.append("no server is judging")
            except StoreError:
                found.append("the lease can't be read")
        if lag and lag > WORRYING_LAG:
            found.append("the engine is behind")
        if self.scheduler.broken or (self._is_in_term and self.term.scheduler.broken):
            found.append("an internal error stops part of the server's work")
        return found

    def erase(self, kind: Erasable, name: str) -> dict[str, int]:
        self.stores.eraser.begin(kind, name, self.clock())  # before waiting for the engine to pause
        term = self.term
        with term.runs.lock:
            erased = self.stores.eraser.carry_out(kind, name)
            term.runs.forget()
            term.watches.forget()
        return erased

    def _new_term(self) -> Term:
        stores, settings, clock = self.stores, self.settings, self._clock
        advance_past_tables(stores.database, "alert_records", "deliveries", "trace_totals")
        excerpts = partial(excerpt_of, stores, self.prices)
        couriers = {
            name: Courier(
                name, channel, given, stores, self.metrics, self.base_url, excerpts, clock, self._require_lease
            )
            for name, (given, channel) in self._channels.items()
        }
        runs = RunEngine(stores, self.outbox, self.policy, self.custom_rules, self.prices, self.metrics, clock)
        watches = Watches(stores, self.outbox, runs, self.policy, settings.custom_rules, self.metrics, clock)
        retention = Retention(stores, clock, lambda: runs.judged_until, self._kept) if self._kept else None
        return Term(stores, clock, runs, watches, couriers, retention)

    def _follow(self, shared: lease.Lease) -> None:
        with self._changing_term:
            if self._is_stopping:
                return
            if self._is_in_term and not shared.is_held:
                logger.warning("The lease could not be renewed; this server stands by")
                self._end_term()
            if not self._is_in_term:
                self._record_sent()
                if shared.take():
                    self.term = self._new_term()
                    self._begin_term()
                    logger.info("This server has the lease, and judges")

    def _renew(self, shared: lease.Lease) -> None:
        shared.renew(self.runs.lag if self._is_in_term else 0.0)

    def _begin_term(self) -> None:
        self._is_in_term = True
        self.term.start()

    def _end_term(self) -> None:
        self.term.scheduler.stop()
        self._is_in_term = False
        self._unrecorded += [each for courier in self.couriers.values() for each in courier.unrecorded]

    def _record_sent(self) -> None:
        """This needs no lease: it is true whoever holds it, and keeps them from sending the same again."""
        if self._unrecorded:
            advance_past_tables(self.stores.database, "deliveries")
            self.stores.deliveries.write(self._unrecorded)
            self._unrecorded = []

    def _require_lease(self) -> None:
        if self._lease and not self._lease.is_held:
            raise StoreError("this server's lease has run out")

    def _probe(self, channel: str) -> None:
        self.couriers[channel].probe_now()
        self.wake(channel)
