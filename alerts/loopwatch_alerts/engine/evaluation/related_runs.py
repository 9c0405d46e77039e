"""Finds the other runs that made the same write on the same input, so that `duplicate_write` can compare them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.isolation import rule_task
from loopwatch_alerts.patterns.redeliveries import MAX_COMPARED_WRITES, WriteRecord, series_of
from loopwatch_alerts.rules import duplicate_write
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.runs import KeyRow, Loaded, RunStore
from loopwatch_collector.store.write_records import write_record_row, write_records_around

MAX_ROUNDS = 10  # a related run has other writes, with related runs of their own


class RelatedRuns:
    """Serves one review. A backtest stores nothing, so it passes the writes that it has seen as `unstored`."""

    def __init__(
        self,
        stores: Stores,
        policy: Policy,
        prices: PriceList,
        unstored: Mapping[str, set[WriteRecord]] | None = None,
        runs: RunStore | None = None,
    ) -> None:
        self._runs = runs or stores.runs
        self._stores, self._policy, self._prices, self._unstored = stores, policy, prices, unstored or {}
        self._in_review: dict[str, set[WriteRecord]] = defaultdict(set)
        self._traces: dict[str, Trace] = {}
        self._uncompared: set[WriteRecord] = set()
        self.new: set[WriteRecord] = set()
        self.left_out: list[list[str]] = []  # the trace ids of each related run that is too long

    def add_to(self, loaded: Loaded, max_spans: int | None = None) -> None:
        newest = list(loaded.runs)
        asked = {trace_id for group in loaded.left_out for trace_id in group}
        for _ in range(MAX_ROUNDS):
            wanted = {each.trace_id for each in self._related_to(newest)} - self._traces.keys() - asked
            if not wanted:
                return
            asked |= wanted
            more = self._runs.load(wanted, self._prices, max_spans)
            newest = [run for run in more.runs if self._traces.keys().isdisjoint(each.trace_id for each in run.traces)]
            loaded.runs += newest
            loaded.keys.ends |= more.keys.ends
            self.left_out += more.left_out
        self._related_to(newest)

    def is_compared(self, record: WriteRecord) -> bool:
        return record not in self._uncompared

    def unstored_keys(self) -> list[KeyRow]:
        traces = self._traces
        return [
            write_record_row(*each, traces[each.trace_id].service, traces[each.trace_id].last_received)
            for each in self.new
        ]

    def _related_to(self, runs: Sequence[Run]) -> list[WriteRecord]:
        self._traces |= {trace.trace_id: trace for run in runs for trace in run.traces}
        recorded = set(self._records(runs))
        if not recorded:
            return []
        for each in recorded:
            self._in_review[each.key].add(each)
        keys = {each.key for each in recorded}
        in_review = {each for key in keys for each in self._in_review[key]}
        known = self._known(keys)
        self.new |= recorded - known
        first_until_now = {each for series in series_of(known) for each in series[:MAX_COMPARED_WRITES]}
        related = []
        for series in series_of(in_review | {each for each in known if each.trace_id not in self._traces}):
            self._uncompared.update(series[MAX_COMPARED_WRITES:])
            if not recorded.isdisjoint(series[:MAX_COMPARED_WRITES]):
                related += series[:MAX_COMPARED_WRITES]
            # A late write can join two series. The second one's alert must then merge into the first's.
            if late := next((each for each in series if each in recorded and each not in known), None):
                related += [each for each in series if each > late and each in first_until_now]
        return related

    def _records(self, runs: Sequence[Run]) -> Iterator[WriteRecord]:
        for run in runs:
            try:
                yield from duplicate_write.write_records_in(run, self._policy)
            except Exception:
                report_internal_error(rule_task(duplicate_write.RULE.name))

    def _known(self, keys: set[str]) -> set[WriteRecord]:
        """The stored writes near those under review: enough to tell which come first in their series."""
        stretches = {key: (min(self._in_review[key]).second, max(self._in_review[key]).second) for key in keys}
        times = [trace.last_received for trace in self._traces.values()]
        stored = write_records_around(
            self._stores.database, stretches, MAX_COMPARED_WRITES + 1, (min(times), max(times))
        )
        return {*map(WriteRecord._make, stored), *(each for key in keys for each in self._unstored.get(key, ()))}
