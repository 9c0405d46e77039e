"""Puts the engine, the outbox and the senders together, and runs their jobs while this server is the leader."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from prometheus_client import Gauge

from loopwatch_alerts.engine.backtest.clearing import Clearing
from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.periodic.periodic_rules import PeriodicRules
from loopwatch_alerts.engine.periodic.spending import Spendings
from loopwatch_alerts.engine.runtime import lease
from loopwatch_alerts.engine.runtime.error_log import ErrorLog
from loopwatch_alerts.engine.runtime.retention import EXPIRE_EVERY, Retention
from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.engine.stops.order_board import READ_EVERY, OrderBoard
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.normals import Normals
from loopwatch_alerts.notify.excerpts import excerpt_of
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.notify.sender import POLL_INTERVAL, ChannelSender
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.erasing import HEAD_START
from loopwatch_alerts.store.stores import Erasable, Stores
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.revisions import advance_past_tables

logger = logging.getLogger("loopwatch")
JUDGE, REVIEW, PERIODIC_RULES = "judge runs", "review long runs", "run the periodic rules"
FOLLOW_LEASE, READ_ORDERS = "follow the lease", "read the orders"
COMPLETE_PROBLEMS = "acknowledge problems whose alerts all are"
# A tick has a fixed cost however few spans it takes, so under load fewer and larger ticks are cheaper.
BUSY_SPANS, FLOOD_SPANS = 10, 3000  # in one tick
FLOOD_PAUSE = 0.7  # seconds, as are the rest
TICK_INTERVAL = 0.5
RECEIVER_TURN = 0.12  # an engine that never rests holds the GIL, and agents would wait for their answers
QUIET_TICK_GAP, BUSY_TICK_GAP = 0.15, 0.5
DRAIN_TIMEOUT = 10
MAX_HEALTHY_LAG = 120


class Alerting:
    """The alerting side of a server. Of the servers on one database, only the leader judges runs and sends alerts."""

    def __init__(self, stores: Stores, setup: ActiveSettings, base_url: str, clock: Clock) -> None:
        self.stores, self.setup, self.base_url, self.clock = stores, setup, base_url, clock
        self.metrics, self.spending = Metrics(), Spendings(stores)
        self.errors = ErrorLog(stores.database, self.metrics, clock)
        self.metrics.before_exposition = self.errors.collect
        self.outbox = Outbox(stores, list(setup.channels), setup.routes, self._require_lease)
        self.outbox.on_news, self.outbox.on_retry = self.wake, self._probe
        self.outbox.on_resolved = lambda latest, resolution: self.wake()
        self.scheduler = Scheduler()  # for the jobs that every server runs
        self.board = OrderBoard(stores.orders, clock.now)
        stores.orders.on_write = partial(self.scheduler.wake, READ_ORDERS)
        self._lease: lease.Lease | None = None  # only a store that other servers can open needs one
        self._is_leader = self._is_stopping = False
        self._leadership_lock = threading.Lock()
        self._setup_lock = threading.Lock()  # unlike the other, never held while waiting for a job
        self._periodic_lock = threading.Lock()
        self._unrecorded: list[Delivery] = []  # sent just before the lease was lost
        self._load_leader_state()
        active = Gauge("loopwatch_engine_active", "1 on the server that judges and sends.", registry=None)
        active.set_function(lambda: self.judges)
        self.metrics.register(active)
        self.metrics.watch_normals(lambda: self.runs.learner.normals if self.judges or not self._lease else Normals())

    @property
    def judges(self) -> bool:
        """Whether this server is the leader at this moment."""
        return self._is_leader and (self._lease is None or self._lease.is_held)

    def start(self, judges: bool) -> None:
        """With `judges`, this server becomes the leader whenever no other is."""
        self.scheduler.add("store internal errors", 2, self.errors.save)
        is_shared = not self.stores.database.folder
        self.scheduler.add(READ_ORDERS, READ_EVERY if is_shared else 5, self.board.refresh)  # our own changes wake it
        self.scheduler.attempt(COMPLETE_PROBLEMS, self.stores.acknowledgements.complete_problems)  # before new alerts
        if is_shared:
            self._lease = lease.Lease(self.stores.claims, self.clock)
        if judges and (shared := self._lease):
            follow = partial(self._follow_lease, shared)
            self.scheduler.add("renew the lease", lease.RENEW_EVERY, partial(self._renew_lease, shared))
            self.scheduler.add(FOLLOW_LEASE, lease.LOOK_EVERY, follow)
            self.scheduler.add("make room", EXPIRE_EVERY, partial(self._expire_without_leader, shared))
            self.scheduler.start()
            self.scheduler.attempt(FOLLOW_LEASE, follow)  # so that a lone server judges by the time that it listens
            if not self.judges:
                logger.info("The lease is taken; this server stands by")
            return
        if judges:
            self._start_leading()
        self.scheduler.start()

    def stop(self) -> None:
        """Judges what has been stored, tries each channel once more, and gives up the lease."""
        with self._leadership_lock:
            self._is_stopping = True
        if self.judges:
            self._drain()
        if self._is_leader:
            self._stop_leading()
        self.scheduler.stop()
        with suppress(StoreError):  # the lease then runs out by itself
            self._record_sent()
            if self._lease:
                self._lease.release()

    def apply(self, setup: ActiveSettings) -> None:
        """Switches to new settings without waiting for any job. On a StoreError nothing has changed."""
        with self._setup_lock:
            self._update_senders(setup)
            self.setup = self.runs.setup = self.periodic_rules.setup = setup
            self.outbox.reroute(list(setup.channels), setup.routes)
            self.metrics.add_channels(setup.channels)
            self._leader_jobs.wake(PERIODIC_RULES)

    def wake(self, channel: str | None = None) -> None:
        """Has a channel's sender, or every sender, look for new deliveries."""
        for name, sender in self.senders.items():
            if channel in (name, None):
                sender.wake()
                self._leader_jobs.wake(f"deliver to {name}")

    def run_periodic_rules(self) -> None:
        # An erasure is recorded before its alerts are deleted, so the open alerts are reread for a while after it.
        if self._erasures.refresh():
            self._erasing_until = self.clock.steady() + 2 * HEAD_START
        if self.clock.steady() < self._erasing_until:
            self.runs.learner.forget()
            self.periodic_rules.forget()
            self.wake()
        with self._periodic_lock:
            self.periodic_rules.tick()

    def clear_quieted(self) -> bool:
        """Returns whether more is due."""
        return self._clearing.tick(self.setup.settings)

    @contextmanager
    def _rules_paused(self) -> Iterator[None]:
        with self._periodic_lock, self.runs.lock:
            self._require_lease()
            yield

    def expire(self) -> None:
        if kept := self.setup.kept:
            self._retention.run(kept, self.runs.judged_until)

    def lag(self) -> float:
        """How far behind the leader is, in seconds. With no leader, the age of the oldest span that waits."""
        if self.judges:
            return self.runs.lag
        if self._lease and (reported := self._lease.leader_lag()) is not None:
            return reported
        now = self.clock.now()
        unjudged = ReceivedStore(self.stores.database).inserts(self.stores.engine.get("cursor") or 0, now, 1)
        return max(0.0, now - unjudged[0][0] / 1000) if unjudged else 0.0

    def problems(self) -> list[str]:
        """Why the server is unhealthy. These are shown without a sign-in, so they give no detail."""
        found = self.stores.upkeep.problems()
        lag = self.runs.lag if self.judges else None
        if lag is None and self._lease and not found:
            try:
                lag = self._lease.leader_lag()
                if lag is None and self._lease.is_abandoned():
                    found.append("no server is judging")
            except StoreError:
                found.append("the lease can't be read")
        if lag and lag > MAX_HEALTHY_LAG:
            found.append("the engine is behind")
        if self.scheduler.broken or (self._is_leader and self._leader_jobs.broken):
            found.append("an internal error stops part of the server's work")
        return found

    def erase(self, kind: Erasable, name: str) -> dict[str, int]:
        self.stores.eraser.begin(kind, name, self.clock.now())  # before waiting for the engine to pause
        runs, periodic_rules = self.runs, self.periodic_rules
        with runs.lock:
            erased = self.stores.eraser.carry_out(kind, name)
            runs.forget()
            runs.learner.forget()
            periodic_rules.forget()
        return erased

    def _load_leader_state(self) -> None:
        """These parts read their state from the store when they are made, so a takeover makes new ones."""
        stores, setup, clock = self.stores, self.setup, self.clock
        advance_past_tables(stores.database, "alert_records", "deliveries", "calls", "trace_totals", "wasted_calls")
        self._leader_jobs = Scheduler()
        self.runs = RunEngine(stores, self.outbox, setup, self.metrics, clock)
        self.runs.on_spans = partial(self._leader_jobs.wake, JUDGE)
        self.periodic_rules = PeriodicRules(stores, self.outbox, self.runs, setup, self.metrics, clock, self.spending)
        self._clearing = Clearing(stores, clock, self._rules_paused)
        self._retention = Retention(stores, clock)
        self._erasures, self._erasing_until = stores.erasures.follow(), -math.inf
        # A channel that is removed and put back keeps its sender, so that two never send to it at once.
        self._all_senders: dict[str, ChannelSender] = {}
        self._update_senders(setup)

    def _update_senders(self, setup: ActiveSettings) -> None:
        stores = self.stores
        added = {
            name: ChannelSender(
                name,
                channel,
                settings,
                stores,
                self.metrics,
                self.base_url,
                lambda alert: excerpt_of(stores, self.setup.prices, alert),
                self.clock,
                self._require_lease,
                lambda: self.senders,
            )
            for name, (settings, channel) in setup.channels.items()
            if name not in self._all_senders
        }
        for name, sender in self._all_senders.items():
            sender.configure(setup.channels.get(name))
        self._all_senders = self._all_senders | added
        self.senders: Mapping[str, ChannelSender] = {name: self._all_senders[name] for name in setup.channels}
        for name, sender in added.items():
            self._leader_jobs.add(f"deliver to {name}", POLL_INTERVAL, partial(self._deliver, sender))

    def _start_leading(self) -> None:
        self._is_leader, jobs = True, self._leader_jobs
        jobs.add(JUDGE, TICK_INTERVAL, self._judge, min_wake_gap=QUIET_TICK_GAP)
        jobs.add(REVIEW, TICK_INTERVAL, self.runs.review)
        jobs.add(PERIODIC_RULES, 1, self.run_periodic_rules)
        jobs.add("learn what is normal", 1, self.runs.learner.tick)
        jobs.add("end idle alerts", 30, self.runs.end_idle_alerts)
        jobs.add(COMPLETE_PROBLEMS, 30, self.stores.acknowledgements.complete_problems)
        jobs.add("clear quieted problems", 1, self.clear_quieted)
        jobs.add("finish erasures", 1, lambda: self.stores.eraser.finish(self.clock.now()))
        jobs.add("delete what has expired", EXPIRE_EVERY, self.expire)
        jobs.start()

    def _stop_leading(self) -> None:
        self._leader_jobs.stop()
        self._is_leader = False
        self._unrecorded += [delivery for sender in self._all_senders.values() for delivery in sender.unrecorded]

    def _drain(self) -> None:
        deadline, jobs = time.monotonic() + DRAIN_TIMEOUT, self._leader_jobs
        jobs.stop()
        while jobs.attempt(JUDGE, self.runs.tick) and time.monotonic() < deadline:
            pass
        jobs.attempt(REVIEW, self.runs.review)
        for name, sender in self.senders.items():
            if time.monotonic() < deadline:
                sender.probe_now()
                jobs.attempt(f"deliver to {name}", sender.run)

    def _judge(self) -> None:
        next_due = time.monotonic() + BUSY_TICK_GAP
        while self.runs.tick() and not self._leader_jobs.is_stopping:
            if self.runs.excerpt_lag:
                time.sleep(RECEIVER_TURN)
        if self.runs.spans_in_last_tick > FLOOD_SPANS:
            time.sleep(FLOOD_PAUSE)
        elif self.runs.spans_in_last_tick >= BUSY_SPANS:
            time.sleep(max(next_due - time.monotonic(), 0))

    def _deliver(self, sender: ChannelSender) -> None:
        delay = 1.0  # after a failure of the store
        try:
            delay = sender.run()
        finally:
            self._leader_jobs.wake(f"deliver to {sender.name}", delay)

    def _probe(self, channel: str) -> None:
        self._all_senders[channel].probe_now()
        self.wake(channel)

    def _follow_lease(self, shared: lease.Lease) -> None:
        with self._leadership_lock:
            if self._is_stopping:
                return
            if self._is_leader and not shared.is_held:
                logger.warning("The lease could not be renewed; this server stands by")
                self._stop_leading()
            if not self._is_leader:
                self._record_sent()
                if shared.take():
                    with self._setup_lock:
                        self._load_leader_state()
                        self._start_leading()
                    logger.info("This server has the lease, and judges")

    def _renew_lease(self, shared: lease.Lease) -> None:
        shared.renew(self.runs.lag if self._is_leader else 0.0)

    def _require_lease(self) -> None:
        if self._lease and not self._lease.is_held:
            raise StoreError("this server's lease has run out")

    def _expire_without_leader(self, shared: lease.Lease) -> None:
        """On a full disk no server can write a claim to the lease, so without this none would ever free space."""
        if not self._is_leader and shared.is_abandoned():
            self.expire()

    def _record_sent(self) -> None:
        """Needs no lease: the messages were sent, and the next leader must not send them again."""
        if self._unrecorded:
            advance_past_tables(self.stores.database, "deliveries")
            self.stores.deliveries.write(self._unrecorded)
            self._unrecorded = []
