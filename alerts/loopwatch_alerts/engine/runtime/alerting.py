"""The engine, the outbox and the senders, put together. They run while this server holds the lease."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from prometheus_client import Gauge

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.periodic.periodic_rules import PeriodicRules
from loopwatch_alerts.engine.periodic.spending import Spendings
from loopwatch_alerts.engine.runtime import lease
from loopwatch_alerts.engine.runtime.error_log import ErrorLog
from loopwatch_alerts.engine.runtime.retention import EXPIRE_EVERY, KeptDays, Retention
from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from loopwatch_alerts.engine.runtime.setup import Channels, Setup
from loopwatch_alerts.engine.runtime.term import Term
from loopwatch_alerts.engine.stops.order_board import READ_EVERY, OrderBoard
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.excerpts import excerpt_of
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.notify.routes import Route
from loopwatch_alerts.notify.sender import ChannelSender
from loopwatch_alerts.rules.rule import Rule
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.stores import Erasable, Stores
from loopwatch_collector.runs.prices import PriceList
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
        channels: Channels,
        routes: Sequence[Route],
        base_url: str,
        now: Callable[[], float],
        steady: Callable[[], float] | None = None,
        kept: KeptDays | None = None,
    ) -> None:
        """`steady` may be left out where `now` never steps. Without `kept`, nothing expires."""
        self.stores, self.base_url, self.clock = stores, base_url, now
        self._clock, self.metrics = Clock(now, steady or now), Metrics()
        self.setup = Setup(settings, channels, routes, kept)
        self._changing_setup = threading.Lock()  # never held while waiting for a job, as `_changing_term` is
        self.errors = ErrorLog(stores.database, self.metrics, self._clock)
        self.metrics.before_exposition = self.errors.collect
        self.spending = Spendings(stores)
        self.outbox = Outbox(stores, list(channels), routes, self._require_lease)
        self.outbox.on_news, self.outbox.on_retry = self.wake, self._probe
        self.outbox.on_resolved = lambda latest, resolution: self.wake()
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
    def settings(self) -> JudgingSettings:
        return self.setup.settings

    @property
    def policy(self) -> Policy:
        return self.setup.policy

    @property
    def prices(self) -> PriceList:
        return self.setup.prices

    @property
    def rules(self) -> Mapping[str, Rule]:
        return self.setup.rules

    @property
    def routes(self) -> Sequence[Route]:
        return self.setup.routes

    @property
    def runs(self) -> RunEngine:
        return self.term.runs

    @property
    def watches(self) -> PeriodicRules:
        return self.term.watches

    @property
    def senders(self) -> Mapping[str, ChannelSender]:
        return self.term.senders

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
            self.scheduler.add("make room", EXPIRE_EVERY, partial(self._expire_unattended, shared))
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

    def apply(self, setup: Setup) -> None:
        """The term goes on, with all that it remembers. On a StoreError nothing has changed."""
        with self._changing_setup:
            self.term.follow(setup)
            self.outbox.reroute(list(setup.channels), setup.routes)
            self.metrics.add_channels(setup.channels)
            self.setup = setup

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
        stores, setup, clock = self.stores, self.setup, self._clock
        advance_past_tables(stores.database, "alert_records", "deliveries", "trace_totals", "wasted_calls")
        runs = RunEngine(stores, self.outbox, setup, self.metrics, clock)
        watches = PeriodicRules(stores, self.outbox, runs, setup, self.metrics, clock, self.spending)
        retention = Retention(stores, clock, lambda: runs.judged_until, setup.kept) if setup.kept else None
        term = Term(stores, clock, runs, watches, self._new_sender, retention)
        term.follow(setup)
        return term

    def _new_sender(self, name: str, channel: Channel, given: ChannelSettings) -> ChannelSender:
        return ChannelSender(
            name,
            channel,
            given,
            self.stores,
            self.metrics,
            self.base_url,
            lambda alert: excerpt_of(self.stores, self.prices, alert),
            self._clock,
            self._require_lease,
        )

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
                    with self._changing_setup:
                        self.term = self._new_term()
                    self._begin_term()
                    logger.info("This server has the lease, and judges")

    def _expire_unattended(self, shared: lease.Lease) -> None:
        """On a full disk no server can write a claim, so none would drop what has expired. Dropping needs no lease."""
        if not self._is_in_term and (retention := self.term.retention) and shared.is_abandoned():
            retention.run()

    def _renew(self, shared: lease.Lease) -> None:
        shared.renew(self.runs.lag if self._is_in_term else 0.0)

    def _begin_term(self) -> None:
        self._is_in_term = True
        with self._changing_setup:
            self.term.start()

    def _end_term(self) -> None:
        self.term.scheduler.stop()
        self._is_in_term = False
        self._unrecorded += [each for sender in self.term.every_sender.values() for each in sender.unrecorded]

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
        self.term.every_sender[channel].probe_now()
        self.wake(channel)
