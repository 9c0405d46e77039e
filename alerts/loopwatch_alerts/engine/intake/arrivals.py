"""Gives the engine new spans, and keeps where to resume after a restart.

The writer hands over what this process stores. A sweep of the store finds the rest: what other servers received, what
came before a restart, and what the writer could not hand over.

The sweep's cursor follows the present. When the clock steps, the cursor steps with it, and the range of time that it
leaves is read to its end as well. If 12:00 becomes 11:00, new spans are found at 11:00 and those in flight at 12:00.
"""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import force_setattr

from loopwatch_alerts.engine.intake.stamps import StampBreaks
from loopwatch_alerts.model.clock import MIN_CLOCK_STEP, Clock, ClockStepDetector
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.rows import EncodedSpans

logger = logging.getLogger("loopwatch")
OVERLAP = 30  # seconds; rows are stamped before they commit, so a slow insert lands behind newer ones
SPANS_AT_ONCE = 30_000
INSERTS_AT_ONCE = 20_000
SAVE_EVERY = 5
SWEEP_EVERY = 2  # seconds, while the writer accounts for every insert
END_OF_TIME = 2.0**40


@dataclass(eq=False)
class SweepRange:
    """A range of times received that is to be swept: from OVERLAP before the cursor, up to `until`."""

    cursor: float
    until: float
    open_until: float = float("-inf")  # in steady time; before that, more rows may commit


@dataclass
class Arrived:
    """The new spans for one tick, and what `done` needs to move on past them."""

    asked_at: float  # in steady time
    changes: int | None  # the store's count of inserts, where it has one
    handed_over: int  # how many inserts of the writer's queue it holds
    was_swept: bool = False
    spans: list[SpanFacts] = field(default_factory=list)
    swept_traces: set[str] = field(default_factory=set)  # an engine may have seen these spans before
    inserts: dict[int, int] = field(default_factory=dict)  # the rows that the sweep found under each time received
    reached: dict[SweepRange, float] = field(default_factory=dict)  # the latest time read in each range
    unfinished: set[SweepRange] = field(default_factory=set)

    @property
    def more(self) -> bool:
        return bool(self.unfinished)


class Arrivals:
    def __init__(self, stores: Stores, clock: Clock, on_spans: Callable[[], None]) -> None:
        self._stores, self._steady, self._steps = stores, clock.steady, ClockStepDetector(clock)
        self._received, self._breaks = ReceivedStore(stores.database), StampBreaks(stores.database)
        now, saved = clock.now(), stores.engine.get("cursor") or 0.0
        self._present = SweepRange(min(saved, now), now)
        # The clock may have been ahead before this start.
        self._others = [SweepRange(max(saved, now + 2 * OVERLAP), END_OF_TIME)]
        self._known_breaks: set[str] = set()
        self._swept: dict[int, int] = {}  # the rows under each time received
        self._taken: Counter[int] = Counter()  # the same for what the writer handed over
        self._queue: list[tuple[int, list[SpanFacts]]] = []
        self._queue_lock, self._on_spans = threading.Lock(), on_spans
        self._swept_at, self._taken_since_sweep = -math.inf, 0
        self._read_through: int | None = None
        self._saved_at = self._unsaved_until = float("-inf")
        self._has_jumped = False  # since the last save; with no new spans, one more save is enough
        self._current_at = self._steady() - (now - self._present.cursor if saved else 0)

    @property
    def cursor(self) -> float:
        """Every span that was received before this has been counted."""
        return min(swept.cursor for swept in (self._present, *self._others))

    @property
    def lag(self) -> float:
        return max(0.0, self._steady() - self._current_at)

    def next(self, now: float) -> Arrived:
        self._stores.spans.on_insert = self._hand_over  # not before, since a server that stands by never asks
        self._follow_clock(now)
        arrived = Arrived(self._steady(), self._stores.spans.changes, len(self._queue))
        if self._needs_sweep(arrived):
            self._follow_breaks()
            for swept in (self._present, *self._others):
                self._sweep(swept, arrived)
            arrived.spans = self._stores.spans.facts_received_at(list(arrived.inserts)) if arrived.inserts else []
            arrived.was_swept, arrived.swept_traces = True, {span.trace_id for span in arrived.spans}
        for at, spans in self._queue[: arrived.handed_over]:
            arrived.spans += spans
            if at in self._swept:
                arrived.swept_traces.update(span.trace_id for span in spans)
        return arrived

    def done(self, arrived: Arrived, unreviewed_since: float, now: float) -> None:
        """The saved cursor never passes `unreviewed_since`, so a new engine makes the reviews that were owed."""
        steady, present = self._steady(), self._present
        for swept, reached in arrived.reached.items():
            swept.cursor, swept.open_until = max(swept.cursor, reached), steady + OVERLAP
        present.cursor = min(present.cursor, now) if present in arrived.unfinished else now
        self._current_at = arrived.asked_at - (now - present.cursor)
        if arrived.spans or math.isfinite(unreviewed_since):
            self._unsaved_until = steady + OVERLAP + 2 * SAVE_EVERY
        self._has_jumped |= bool(self._others)
        self._others = [each for each in self._others if each.open_until > arrived.asked_at]
        with self._queue_lock:
            taken, self._queue = self._queue[: arrived.handed_over], self._queue[arrived.handed_over :]
        self._taken_since_sweep += len(taken)
        for at, spans in taken:
            self._taken[at] += len(spans)
        if arrived.was_swept:
            self._read_through = None if arrived.more else arrived.changes
            self._swept_at, self._taken_since_sweep = steady, 0
        windows = [(ms(each.cursor - OVERLAP), ms(each.until)) for each in (present, *self._others)]
        self._swept |= arrived.inserts
        for rows_by_time in (self._swept, self._taken):
            for at in [at for at in rows_by_time if not any(low <= at <= high for low, high in windows)]:
                del rows_by_time[at]
        # While other ranges are open, the cursor that was saved before and the breaks say where to resume.
        is_unsaved = self._has_jumped or steady < self._unsaved_until
        if not self._others and is_unsaved and steady - self._saved_at >= SAVE_EVERY:
            self._save(min(present.cursor, unreviewed_since), now)

    def _hand_over(self, received_ms: int, requests: Sequence[EncodedSpans]) -> None:
        """On the writer's thread. An engine that is far behind leaves the spans to a later sweep."""
        if sum(len(spans) for _, spans in self._queue) < SPANS_AT_ONCE:
            spans, received = [span for request in requests for span in request.read_facts()], received_ms / 1000
            for span in spans:
                force_setattr(span, "received", received)
            with self._queue_lock:
                self._queue.append((received_ms, spans))
        self._on_spans()

    def _needs_sweep(self, arrived: Arrived) -> bool:
        if arrived.changes is None or self._read_through is None:
            return True
        inserts = arrived.changes - self._read_through
        is_accounted_for = inserts <= self._taken_since_sweep + arrived.handed_over and not self._others
        # An idle server asks its store nothing.
        return inserts > 0 and (not is_accounted_for or arrived.asked_at - self._swept_at >= SWEEP_EVERY)

    def _follow_clock(self, now: float) -> None:
        if step := self._steps.since_last_asked(now):
            logger.warning("The clock stepped %s by %.0f s", "forward" if step > 0 else "back", abs(step))
            self._open(self._present.cursor, now - step + OVERLAP)
            self._present.cursor += step
        self._present.until = now + OVERLAP

    def _follow_breaks(self) -> None:
        """A writer may have met a step that the engine did not see, because it was busy or down."""
        for key, stamp in self._breaks.unread().items():
            if key not in self._known_breaks:
                self._known_breaks.add(key)
                if stamp < self._present.cursor - MIN_CLOCK_STEP:
                    self._open(stamp, self._present.cursor)
                elif stamp > self._present.until:
                    self._open(stamp, END_OF_TIME)

    def _open(self, cursor: float, until: float) -> None:
        self._others.append(SweepRange(cursor, until, self._steady() + OVERLAP))

    def _sweep(self, swept: SweepRange, arrived: Arrived) -> None:
        listed = self._received.inserts(swept.cursor - OVERLAP, swept.until, INSERTS_AT_ONCE)
        handed_over = self._taken.copy()
        for at, queued in list(self._queue):
            handed_over[at] += len(queued)
        fresh = [(at, rows) for at, rows in listed if rows not in (self._swept.get(at), handed_over[at])]
        spans = taken = 0
        for at, rows in fresh[:1000]:
            if spans >= SPANS_AT_ONCE:
                break
            arrived.inserts[at], arrived.reached[swept] = rows, at / 1000
            spans, taken = spans + rows, taken + 1
        if taken < len(fresh) or (taken and len(listed) == INSERTS_AT_ONCE):
            arrived.unfinished.add(swept)

    def _save(self, cursor: float, now: float) -> None:
        self._stores.engine.put("cursor", cursor, now)
        self._saved_at, self._has_jumped = self._steady(), False
        for key in list(self._known_breaks):
            self._breaks.mark_read(key)
            self._known_breaks.remove(key)
