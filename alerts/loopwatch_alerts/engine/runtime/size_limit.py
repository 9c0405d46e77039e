"""Keeps the store within `retention.max_gb`: the oldest content goes first, and with none left the oldest facts.

Every server does this, since each must keep up with what it stores. Deleting twice does no harm.
"""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from typing import Literal

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loopwatch_alerts.engine.intake.arrivals import OVERLAP
from loopwatch_alerts.engine.runtime.retention import HOUR, KeptDays
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.stores import SCHEMAS, Stores
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.migrations import tables_of
from loopwatch_collector.store.sizes import CONTENT_TIER, FACTS_TIER, Tier, bytes_on_disk, next_cutoff
from loopwatch_collector.store.upkeep import DAY

logger = logging.getLogger("loopwatch")
DataKind = Literal["content", "facts"]
TIERS: dict[DataKind, Tier] = {"content": CONTENT_TIER, "facts": FACTS_TIER}
TABLES = tables_of(SCHEMAS)
CHECK_EVERY = 2  # seconds
MAX_WRITER_WAIT = 3  # seconds; well within an exporter's timeout
# Shares of the limit. A store that is over it is cut to between the two, which usually avoids rewriting a part.
HIGH_TARGET, LOW_TARGET = 0.9, 0.75


class SizeLimit(Collector):
    """Enforces the limit, and reports on it to Prometheus."""

    def __init__(self, stores: Stores, clock: Clock, kept: Callable[[], KeptDays], max_gb: float | None) -> None:
        self._stores, self._clock, self._kept = stores, clock, kept
        self.max_gb = max_gb
        self.is_exceeded = False  # with nothing left that may be deleted
        self._notes = Notes(stores.database, "size_limit", float)
        self._cutoffs = self._notes.all()  # by kind: what was received before this time has been deleted
        self._estimate = math.inf  # the size when last measured, and all that was stored since, uncompressed
        self._logged_at = dict.fromkeys(TIERS, -math.inf)
        self._lock, self._is_closed = threading.Lock(), False
        self._worker = ThreadPoolExecutor(1, "loopwatch-size-limit")
        self._enforcing: Future[None] | None = None

    @property
    def max_bytes(self) -> float:
        return self.max_gb * 10**9 if self.max_gb else math.inf

    def cut_at(self, kind: DataKind) -> float:
        """The time before which all of that kind was deleted. It is 0 once retention would have deleted that too."""
        cutoff = self._cutoffs.get(kind, 0.0)
        return cutoff if cutoff > self._clock.now() - getattr(self._kept(), kind) * DAY else 0.0

    def after_insert(self, size: int) -> None:
        """Holds the writer back while room is made, so that no inflow outruns the deleting."""
        self._estimate += size
        if self._estimate > self.max_bytes:
            if not self._enforcing or self._enforcing.done():
                self._enforcing = self._worker.submit(self.enforce)
            wait([self._enforcing], MAX_WRITER_WAIT)  # the scheduled check meets and reports the same failures

    def enforce(self) -> None:
        with self._lock:
            limit = self.max_bytes
            if limit == math.inf:
                self.is_exceeded = False
                return
            if self._measure() > limit:
                # The engine reads no content. It looks again at the facts just behind its cursor.
                judged_until = min(self._stores.engine.get("cursor") or 0.0, self._clock.now()) - OVERLAP
                fits = self._cut("content", limit, math.inf) or self._cut("facts", limit, ms(judged_until))
                if not fits and not self.is_exceeded:
                    logger.error("The store is over retention.max_gb with only alerts and spans that wait to be judged")
                self.is_exceeded = not fits
            else:
                self.is_exceeded = False
            self._share_cutoffs()

    def collect(self) -> Iterator[Metric]:
        text = "1 while retention.max_gb keeps less than retention's days would."
        cut_short = GaugeMetricFamily("loopwatch_retention_cut_short", text, labels=["kind"])
        for kind in TIERS:
            cut_short.add_metric([kind], self.cut_at(kind) > 0)
        yield cut_short
        text = "1 while the store is over retention.max_gb, and nothing more may be deleted."
        yield GaugeMetricFamily("loopwatch_store_over_limit", text, self.is_exceeded)

    def close(self) -> None:
        self._is_closed = True
        self._worker.shutdown()

    def _measure(self) -> int:
        self._estimate = size = bytes_on_disk(self._stores.database, TABLES)
        return size

    def _cut(self, kind: DataKind, limit: float, until_ms: float) -> bool:
        """Returns False if the store is still over the limit when no more of this kind can go."""
        tier, previous = TIERS[kind], None
        while (size := self._measure()) > HIGH_TARGET * limit and not self._is_closed:
            cutoff = next_cutoff(self._stores.database, tier, size - LOW_TARGET * limit, until_ms)
            if cutoff is None or cutoff == previous:
                return self._measure() <= limit
            self._note_cutoff(kind, cutoff / 1000)
            self._stores.upkeep.delete_before(dict.fromkeys(tier.tables, cutoff))
            previous = cutoff
        return True

    def _note_cutoff(self, kind: DataKind, cutoff: float) -> None:
        cutoff = min(cutoff, self._clock.now() + 1)  # a clock that was ahead leaves rows in the future
        self._cutoffs = self._cutoffs | {kind: max(cutoff, self._cutoffs.get(kind, 0.0))}
        if self._clock.steady() - self._logged_at[kind] >= HOUR:
            self._logged_at[kind] = self._clock.steady()
            when = f"{datetime.fromtimestamp(cutoff, UTC):%Y-%m-%d %H:%M:%S} UTC"
            logger.warning("The store has reached retention.max_gb; deleting its oldest %s, from before %s", kind, when)

    def _share_cutoffs(self) -> None:
        stored = self._notes.all()
        newer = {kind: cutoff for kind, cutoff in self._cutoffs.items() if cutoff > stored.get(kind, 0.0)}
        self._cutoffs = stored | newer
        for kind, cutoff in newer.items():
            self._notes.put(kind, cutoff, cutoff)
