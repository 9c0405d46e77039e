"""Judges the runs that new spans belong to."""

import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine import incidents
from loopwatch_alerts.engine.arrivals import Arrivals
from loopwatch_alerts.engine.isolation import find_reusing_ids, judge_apart, totals_apart
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.rules.rule import Finding, Rule
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.run import Run, tasks_by_trace
from loopwatch_collector.model.totals import TotalsRow
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.revisions import next_revision
from loopwatch_collector.store.upkeep import DAY

logger = logging.getLogger("loopwatch")
WAIT_FOR_LATE_SPANS = 10
LONG_RUN = 2000  # spans
REST_PER_SPAN = 0.0002  # a long run is judged whole, so it rests some ten times as long as that takes
REMEMBERED_TRACES = 50_000
RETRIES_AFTER_BUG = 1, 10  # seconds; some errors pass, such as a lack of memory


@dataclass(frozen=True)
class Waiting:
    since: float
    due: float  # in steady time, as are all the engine's waits
    failures: int = 0


class RunEngine:
    def __init__(
        self,
        stores: Stores,
        outbox: Outbox,
        policy: Policy,
        custom: Sequence[Rule],
        prices: PriceList,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._stores, self._outbox, self._policy, self._custom = stores, outbox, policy, custom
        self._prices, self._metrics, self._clock = prices, metrics, clock
        self._arrivals = Arrivals(stores, clock)
        self._started = clock.now()
        self._waiting: dict[str, Waiting] = {}  # traces to judge, now or later
        self._resting: dict[str, float] = {}
        self._held_since: dict[str, dict[tuple[str, str], float]] = {}  # tentative findings, by trace
        self._written: OrderedDict[str, tuple[int, float, int]] = OrderedDict()  # digest, cost, prevented calls
        self._reusing_ids = stores.reusing_ids.all(self._started - DAY)
        self.lock = threading.Lock()  # held while judging, so that an erasure isn't written back
        self.sightings: dict[tuple[str, str, str], float] = {}  # blind spots, and when each was last seen
        self.last_trouble = float("-inf")

    @property
    def lag(self) -> float:
        return self._arrivals.lag

    @property
    def judged_until(self) -> float:
        return self._arrivals.cursor

    def tick(self) -> bool:
        """Returns whether more is already waiting. It is safe to repeat after a failure at any point."""
        with self.lock:
            now, steady, began = self._clock.now(), self._clock.steady(), time.perf_counter()
            self._started = min(self._started, now)
            arrived = self._arrivals.next(now)
            self._resting = {trace_id: until for trace_id, until in self._resting.items() if until > steady}
            for trace_id, received in arrived.traces.items():
                earlier = self._waiting.get(trace_id)
                self._waiting[trace_id] = Waiting(earlier.since if earlier else received, steady)
            due = [trace for trace, each in self._waiting.items() if each.due <= steady and trace not in self._resting]
            for trace_ids in chunks(due):
                self._judge_safely(trace_ids, now)
            self._arrivals.done(arrived, min((each.since for each in self._waiting.values()), default=None), now)
            if due:
                self._metrics.ticks.observe(time.perf_counter() - began)
            return arrived.more

    def review(self) -> None:
        """Judges whole the long runs that are due for it."""

    def forget(self) -> None:
        """After an erasure, a trace that is sent again is new."""
        self._written.clear()

    def end_idle_alerts(self) -> None:
        with self.lock:
            now = self._clock.now()
            since, until = min(now, self.judged_until) - incidents.IDLE, now + incidents.IDLE
            idle = self._stores.alerts.open_and_not_updated(since, until)
            self._stores.alerts.write([replace(alert, state="ended", updated=now) for alert in idle])

    def _judge_safely(self, trace_ids: list[str], now: float) -> None:
        """A trace that trips a bug of ours is tried again and then left out, and holds up no other."""
        try:
            self._judge(trace_ids, now)
        except StoreError:
            raise
        except Exception:
            if len(trace_ids) == 1:
                report_internal_error("judge a trace")
                waited = self._waiting.pop(trace_ids[0], None)
                if waited and waited.failures < len(RETRIES_AFTER_BUG):
                    due = self._clock.steady() + RETRIES_AFTER_BUG[waited.failures]
                    self._waiting[trace_ids[0]] = Waiting(waited.since, due, waited.failures + 1)
                return
            for half in chunks(trace_ids, (len(trace_ids) + 1) // 2):
                self._judge_safely(half, now)

    def _judge(self, trace_ids: list[str], now: float) -> None:
        loaded = self._stores.runs.load(trace_ids, self._prices, self._resting)
        runs, tasks = loaded.runs, tasks_by_trace(loaded.runs)
        judged = judge_apart(runs, self._policy, self._custom, self._services_reusing_ids(runs, now))
        stored, steady = self._stores.alerts.of_traces(tasks), self._clock.steady()
        matched, held = self._hold_tentative(incidents.match(judged.findings, stored), steady)
        stored = [alert for alert in stored if judged.has_verdict_on(alert)]
        changes = list(incidents.changes(matched, stored, tasks, self._policy, now))
        self._outbox.record(changes, now)
        for before, alert in changes:
            if before is None:
                self._metrics.alerted(alert)
                self.last_trouble = steady
        self._stores.runs.remember_keys(loaded)
        self._write_totals(runs, [finding for finding, _ in matched], now)
        for trace_id in {*trace_ids, *tasks} - loaded.put_off:
            waited = self._waiting.pop(trace_id, None)
            self._held_since.pop(trace_id, None)
            if since := held.get(trace_id):
                self._held_since[trace_id] = since
                first = min(since.values())
                self._waiting[trace_id] = Waiting(waited.since if waited else now, first + WAIT_FOR_LATE_SPANS)
        for run in runs:
            if (size := sum(len(trace.spans) for trace in run.traces)) > LONG_RUN:
                self._resting.update((trace.trace_id, steady + size * REST_PER_SPAN) for trace in run.traces)

    def _hold_tentative(
        self, matched: list[tuple[Finding, Alert | None]], steady: float
    ) -> tuple[list[tuple[Finding, Alert | None]], dict[str, dict[tuple[str, str], float]]]:
        ready = []
        held: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
        for finding, known in matched:
            if finding.tentative and (known is None or known.state == "retracted"):
                first = finding.evidence[0]
                since = self._held_since.get(first.trace_id, {}).get((finding.rule, first.span_id), steady)
                if steady - since < WAIT_FOR_LATE_SPANS:
                    held[first.trace_id][finding.rule, first.span_id] = since
                    continue
            ready.append((finding, known))
        return ready, held

    def _services_reusing_ids(self, runs: Sequence[Run], now: float) -> set[str]:
        for service in find_reusing_ids(runs):
            if abs(now - self._reusing_ids.get(service, 0)) > 3600:
                self._stores.reusing_ids.put(service, now, now)
                self._reusing_ids[service] = now
        return {service for service, seen in self._reusing_ids.items() if abs(now - seen) < DAY}

    def _write_totals(self, runs: Sequence[Run], findings: Sequence[Finding], now: float) -> None:
        rules_by_trace: dict[str, set[str]] = defaultdict(set)
        for finding in findings:
            for span in finding.evidence:
                rules_by_trace[span.trace_id].add(finding.rule)
        rows = [(row, hash(row)) for row in totals_apart(runs, rules_by_trace)]
        rows = [(row, digest) for row, digest in rows if self._written.get(row.trace_id, (None,))[0] != digest]
        revision = next_revision()
        self._stores.totals.write([replace(row, revision=revision) for row, _ in rows])
        for row, digest in rows:
            _, cost, prevented = self._written.get(row.trace_id) or (0, self._counted_before(row), 0)
            self._metrics.grew(row.service, (row.cost_usd or 0) - cost, row.prevented_calls - prevented)
            self._written[row.trace_id] = digest, max(cost, row.cost_usd or 0), row.prevented_calls
            self._written.move_to_end(row.trace_id)
            for kind, _, model in row.blind_spots:
                self.sightings[row.service, kind, model] = self._clock.steady()
        while len(self._written) > REMEMBERED_TRACES:
            self._written.popitem(last=False)

    def _counted_before(self, row: TotalsRow) -> float:
        """The cost of a trace that is no longer remembered, up to its new spans."""
        waiting = self._waiting.get(row.trace_id)
        since = max(waiting.since if waiting else float("inf"), self._started)
        return sum(call.cost_usd for call in row.models if call.received_ms / 1000 < since - 0.001)
