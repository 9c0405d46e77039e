"""Tells the engine which traces have new spans, and where to resume after a restart."""

from dataclasses import dataclass

from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.database import ms

# Rows are stamped before they commit, so a slow insert, or a receiver with a slow clock, lands behind newer ones.
OVERLAP = 30
SPANS_AT_ONCE = 20_000
INSERTS_AT_ONCE = 20_000
SAVE_EVERY = 5


@dataclass(frozen=True)
class Arrived:
    traces: dict[str, float]  # when the first new span of each was received
    inserts: dict[int, int]
    through: float  # nothing older is left
    more: bool
    changes: int | None


class Arrivals:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self.cursor = stores.engine.get("cursor") or 0.0
        self._seen: dict[int, int] = {}  # time received -> rows
        self._read_through: int | None = None
        self._saved_at = 0.0
        self._unsaved_until = 0.0

    def next(self, now: float) -> Arrived:
        changes = self._stores.spans.changes
        if changes is not None and changes == self._read_through:
            return Arrived({}, {}, now, False, changes)  # an idle server asks its store nothing
        listed = self._stores.spans.arrivals_after(ms(min(self.cursor, now) - OVERLAP), INSERTS_AT_ONCE)
        fresh = [(at, rows) for at, rows in listed if self._seen.get(at) != rows]
        taken: dict[int, int] = {}
        spans = 0
        for at, rows in fresh[:1000]:
            if spans >= SPANS_AT_ONCE:
                break
            taken[at], spans = rows, spans + rows
        more = len(taken) < len(fresh) or (bool(taken) and len(listed) == INSERTS_AT_ONCE)
        traces = self._stores.spans.traces_received_at(list(taken)) if taken else {}
        return Arrived(
            {trace: at / 1000 for trace, at in traces.items()}, taken, max(taken) / 1000 if more else now, more, changes
        )

    def done(self, arrived: Arrived, oldest_unfinished: float | None, now: float) -> None:
        self.cursor = max(arrived.through, min(self.cursor, now))
        self._read_through = None if arrived.more else arrived.changes
        floor = ms(self.cursor - OVERLAP)
        self._seen = {at: rows for at, rows in (self._seen | arrived.inserts).items() if at >= floor}
        if arrived.inserts or oldest_unfinished:
            self._unsaved_until = now + OVERLAP + 2 * SAVE_EVERY
        if now < self._unsaved_until and abs(now - self._saved_at) >= SAVE_EVERY:
            self._stores.engine.put("cursor", min(self.cursor, oldest_unfinished or self.cursor), now)
            self._saved_at = now
