"""Tells the engine which traces have new spans, and where to resume after a restart.

A cursor follows the present. When the clock steps, the cursor steps with it, and the stretch of time that it leaves is
read to its end beside the present. If 12:00 becomes 11:00, new spans are found at 11:00 and those in flight at 12:00.
"""

import logging
from dataclasses import dataclass, field

from loopwatch_alerts.engine.intake.stamps import StampBreaks
from loopwatch_alerts.model.clock import MIN_CLOCK_STEP, Clock, Steps
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.database import ms
from loopwatch_collector.store.received import ReceivedStore

logger = logging.getLogger("loopwatch")
OVERLAP = 30  # seconds; rows are stamped before they commit, so a slow insert lands behind newer ones
SPANS_AT_ONCE = 20_000
INSERTS_AT_ONCE = 20_000
SAVE_EVERY = 5
END_OF_TIME = 2.0**40


@dataclass(eq=False)
class Stretch:
    """Times of arrival to read: from a little before the cursor, and up to `until`."""

    cursor: float
    until: float
    open_until: float = float("-inf")  # in steady time; before that, more rows may commit


@dataclass(frozen=True)
class Arrived:
    asked_at: float  # in steady time
    changes: int | None
    traces: dict[str, float] = field(default_factory=dict)  # when the first new span of each was received
    inserts: dict[int, int] = field(default_factory=dict)
    reached: dict[Stretch, float] = field(default_factory=dict)  # the last time taken from each that had news
    unfinished: set[Stretch] = field(default_factory=set)

    @property
    def more(self) -> bool:
        return bool(self.unfinished)


class Arrivals:
    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._stores, self._steady, self._steps = stores, clock.steady, Steps(clock)
        self._received, self._breaks = ReceivedStore(stores.database), StampBreaks(stores.database)
        now, saved = clock.now(), stores.engine.get("cursor") or 0.0
        self._present = Stretch(min(saved, now), now)
        # The clock may have been ahead before this start.
        self._others = [Stretch(max(saved, now + 2 * OVERLAP), END_OF_TIME)]
        self._known_breaks: set[str] = set()
        self._seen: dict[int, int] = {}  # time received -> rows
        self._read_through: int | None = None
        self._saved_at = self._unsaved_until = float("-inf")
        self._has_jumped = False  # since the last save; with no new spans, one more save is enough
        self._current_at = self._steady() - (now - self._present.cursor if saved else 0)

    @property
    def cursor(self) -> float:
        """Every span that was received before this has been judged."""
        return min(stretch.cursor for stretch in (self._present, *self._others))

    @property
    def lag(self) -> float:
        return max(0.0, self._steady() - self._current_at)

    def next(self, now: float) -> Arrived:
        self._follow_clock(now)
        arrived = Arrived(self._steady(), self._stores.spans.changes)
        if arrived.changes is not None and arrived.changes == self._read_through:
            return arrived  # an idle server asks its store nothing
        self._follow_breaks()
        for stretch in (self._present, *self._others):
            self._take(stretch, arrived)
        if arrived.inserts:
            traces = self._stores.spans.traces_received_at(list(arrived.inserts))
            arrived.traces.update((trace, at / 1000) for trace, at in traces.items())
        return arrived

    def done(self, arrived: Arrived, oldest_unfinished: float | None, now: float) -> None:
        steady, present = self._steady(), self._present
        for stretch, reached in arrived.reached.items():
            stretch.cursor, stretch.open_until = max(stretch.cursor, reached), steady + OVERLAP
        present.cursor = min(present.cursor, now) if present in arrived.unfinished else now
        self._current_at = arrived.asked_at - (now - present.cursor)
        if arrived.inserts or oldest_unfinished:
            self._unsaved_until = steady + OVERLAP + 2 * SAVE_EVERY
        self._has_jumped |= bool(self._others)
        self._others = [each for each in self._others if each.open_until > arrived.asked_at]
        self._read_through = None if arrived.more else arrived.changes
        windows = [(ms(each.cursor - OVERLAP), ms(each.until)) for each in (present, *self._others)]
        seen = self._seen | arrived.inserts
        self._seen = {at: rows for at, rows in seen.items() if any(low <= at <= high for low, high in windows)}
        # While other stretches are open, the cursor that was saved before and the breaks say where to resume.
        is_unsaved = self._has_jumped or steady < self._unsaved_until
        if not self._others and is_unsaved and steady - self._saved_at >= SAVE_EVERY:
            self._save(min(present.cursor, oldest_unfinished or present.cursor), now)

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
        self._others.append(Stretch(cursor, until, self._steady() + OVERLAP))

    def _take(self, stretch: Stretch, arrived: Arrived) -> None:
        listed = self._received.inserts(stretch.cursor - OVERLAP, stretch.until, INSERTS_AT_ONCE)
        fresh = [(at, rows) for at, rows in listed if self._seen.get(at) != rows]
        spans = taken = 0
        for at, rows in fresh[:1000]:
            if spans >= SPANS_AT_ONCE:
                break
            arrived.inserts[at], arrived.reached[stretch] = rows, at / 1000
            spans, taken = spans + rows, taken + 1
        if taken < len(fresh) or (taken and len(listed) == INSERTS_AT_ONCE):
            arrived.unfinished.add(stretch)

    def _save(self, cursor: float, now: float) -> None:
        self._stores.engine.put("cursor", cursor, now)
        self._saved_at, self._has_jumped = self._steady(), False
        for key in list(self._known_breaks):
            self._breaks.mark_read(key)
            self._known_breaks.remove(key)
