"""Keeps the stored rows of traces and calls in step with the runs. Only rows that have changed are written."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

from msgspec.structs import replace

from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.run import NOTHING
from loopwatch_collector.model.totals import CallRow, Counts, TotalsRow
from loopwatch_collector.store.revisions import next_revision
from loopwatch_collector.store.runs import KeyRow


@dataclass(slots=True)
class StoredTrace:
    """What the store is known to hold of one trace."""

    row: TotalsRow | None = None
    calls: dict[str, CallRow] = field(default_factory=dict)  # by span id
    has_all_calls: bool = False

    @property
    def counts(self) -> Counts:
        return sum((call.counts for call in self.calls.values()), NOTHING)

    def keep_calls_of(self, span_ids: Iterable[str]) -> None:
        self.calls = {row_id: self.calls[row_id] for each in span_ids for row_id in _row_ids(self.calls, each)}
        self.has_all_calls = False


class TotalsBatch:
    """Changes that wait to be written. Each StoredTrace shows them at once, so discard it if the write fails."""

    def __init__(self) -> None:
        self.rows: dict[str, TotalsRow] = {}
        self.calls: dict[tuple[int, str, str], CallRow] = {}  # by the table's key
        self.keys: list[KeyRow] = []
        self.usd: dict[str, float] = defaultdict(float)  # the change for each service
        self.prevented: Counter[str] = Counter()
        self.cached: Counter[str] = Counter()  # tokens
        self.reported: Counter[str] = Counter()  # the input of the calls that have a cache figure

    def replace_row(self, stored: StoredTrace, row: TotalsRow) -> None:
        if row != stored.row:
            stored.row = self.rows[row.trace_id] = row

    def replace_calls(self, stored: StoredTrace, calls: Sequence[CallRow]) -> None:
        """All of the trace's."""
        before, stored.calls = stored.calls, {call.span_id: call for call in calls}
        self._note_changes(stored, before, stored.calls)

    def replace_calls_of(self, stored: StoredTrace, span_ids: Iterable[str], calls: Sequence[CallRow]) -> Counts:
        """Those of some spans. Returns what that adds to the trace's counts."""
        before = {row_id: stored.calls.pop(row_id) for each in span_ids for row_id in _row_ids(stored.calls, each)}
        after = {call.span_id: _with_history(call, before.get(call.span_id)) for call in calls}
        stored.calls |= after
        removed, added = self._note_changes(stored, before, after)
        return sum([call.counts for call in added], NOTHING) - sum([call.counts for call in removed], NOTHING)

    def _note_changes(
        self, stored: StoredTrace, before: Mapping[str, CallRow], after: Mapping[str, CallRow]
    ) -> tuple[list[CallRow], list[CallRow]]:
        removed = [call for span_id, call in before.items() if after.get(span_id) != call]
        added = [call for span_id, call in after.items() if before.get(span_id) != call]
        for sign, calls in ((-1, removed), (1, added)):
            for call in calls:
                self.calls[call.received_ms, call.trace_id, call.span_id] = (
                    call if sign > 0 else replace(call, is_deleted=True)
                )
                self.usd[call.service] += sign * (call.cost_usd or 0)
                if call.cached_tokens is not None:
                    self.cached[call.service] += sign * call.cached_tokens
                    self.reported[call.service] += sign * call.input_tokens
                if call.prevented:
                    self.prevented[call.service] += sign
        if (removed or added) and stored.row:
            self.rows[stored.row.trace_id] = stored.row  # its new revision tells budgets to read the calls
        return removed, added


class TotalsWriter:
    def __init__(self, stores: Stores, metrics: Metrics, clock: Clock) -> None:
        self._stores, self._metrics, self._clock = stores, metrics, clock
        self._overcounted: dict[tuple[str, str], float] = {}  # by service and counter
        self._blind_spots: dict[tuple[str, str, str], float] = {}

    def read_calls(self, traces: Mapping[str, StoredTrace]) -> None:
        unread = {trace_id: stored for trace_id, stored in traces.items() if not stored.has_all_calls}
        for call in self._stores.totals.calls_of(unread):
            unread[call.trace_id].calls[call.span_id] = call
        for stored in unread.values():
            stored.has_all_calls = True

    def write(self, batch: TotalsBatch) -> None:
        revision, steady = next_revision(), self._clock.steady()
        self._stores.runs.remember_keys(batch.keys)
        self._stores.totals.write(
            [replace(row, revision=revision) for row in batch.rows.values()],
            [replace(call, revision=revision) for call in batch.calls.values()],
        )
        for service in batch.usd.keys() | {row.service for row in batch.rows.values()}:
            self._metrics.grew(service, self._growth(service, "usd", batch.usd[service]), batch.prevented[service])
        for service, tokens in batch.reported.items():
            cached = self._growth(service, "cached", batch.cached[service])
            self._metrics.cache_reported(service, self._growth(service, "reported", tokens), cached)
        for row in batch.rows.values():
            for spot in row.blind_spots:
                self._blind_spots[spot.service, spot.kind, spot.detail] = steady

    def take_blind_spots(self) -> dict[tuple[str, str, str], float]:
        """Each service, kind and detail that was written since the last call, with when it last was."""
        seen, self._blind_spots = self._blind_spots, {}
        return seen

    def _growth(self, service: str, counter: str, change: float) -> float:
        """A counter can't go down, so a fall is taken off its later rises."""
        growth = round(change - self._overcounted.pop((service, counter), 0), 12)
        if growth < 0:
            self._overcounted[service, counter] = -growth
        return max(growth, 0)


def _with_history(call: CallRow, known: CallRow | None) -> CallRow:
    """Only more of its run shows that a call repeats an earlier one, or that its answer came from a cache."""
    if known and known.repeated:
        return replace(call, repeated=True)
    if known and known.cost_usd == 0:
        call = replace(call, cached_tokens=known.cached_tokens)
        return replace(call, cost_usd=0.0, input_tokens=known.input_tokens, output_tokens=known.output_tokens)
    return call


def _row_ids(calls: Mapping[str, CallRow], span_id: str) -> list[str]:
    """A span's own row, and those of the untraced calls that it asked for."""
    untraced = (f"{span_id}.{number}" for number in count(1))
    return [span_id, *takewhile(calls.__contains__, untraced)] if span_id in calls else []
