"""A review judges whole runs, as `loopwatch check` does. Every alert on a run comes from one."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.isolation import totals_apart
from loopwatch_alerts.engine.evaluation.live_run import MAX_SPANS_IN_TICK, LiveRun
from loopwatch_alerts.engine.evaluation.live_runs import LiveRuns
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.evaluation.verdict import Judge, Verdict
from loopwatch_alerts.engine.lifecycle.recording import Recorder
from loopwatch_alerts.engine.lifecycle.totals import StoredTrace, TotalsBatch, TotalsWriter
from loopwatch_alerts.engine.normals.due import DueServices
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.model.totals import CallRow, TotalsRow
from loopwatch_collector.runs.assembly import gather
from loopwatch_collector.store.runs import Loaded, RunStore

# Routine reviews take the runs that have waited longest, at a rate that gets through all of them in REVIEW_PERIOD.
REVIEW_PERIOD = 120  # seconds
MIN_SPANS_A_SECOND = 500  # at this rate, a quiet server reviews each run as soon as it grows
MAX_SPANS_A_SECOND = 2500  # about a seventh of a core; with more to review, the period gets longer
MAX_SAVED_SPANS = 4000
MIN_SPARE_TIME = 0.1  # the rate holds only between ticks, but for at least this share of the time
MAX_LOOK_BACK = 2 * REVIEW_PERIOD  # seconds of spans that a new engine reads again for a review that was owed


class RoutineReviews:
    """Spreads out the reviews that nothing has asked for. They update counts, and find what excerpts can't."""

    def __init__(self, steady: float) -> None:
        self._credit, self._credited_at = float(MAX_SAVED_SPANS), steady

    def schedule(self, unreviewed: Iterable[LiveRun], steady: float, last_tick_ended: float) -> None:
        waiting = [run for run in unreviewed if run.has_grown and run.review_at > steady]
        rate = min(max(sum(run.weight for run in waiting) / REVIEW_PERIOD, MIN_SPANS_A_SECOND), MAX_SPANS_A_SECOND)
        spare_time = max(
            steady - max(last_tick_ended, self._credited_at), MIN_SPARE_TIME * (steady - self._credited_at)
        )
        self._credit = min(self._credit + rate * spare_time, MAX_SAVED_SPANS)
        self._credited_at = steady
        # Someone may be watching a loop's count and waste grow, so such a run goes ahead.
        for run in sorted(waiting, key=lambda run: run.unreviewed_since - run.is_wasting * REVIEW_PERIOD):
            if self._credit < min(run.weight, MAX_SAVED_SPANS):
                return
            self._credit -= run.weight
            run.review_at = steady


class _MemoryFirst(RunStore):
    """Reads from the store only the traces that are not in memory."""

    def __init__(self, stores: Stores, live: LiveRuns, lock: "threading.Lock | None" = None) -> None:
        """Given the engine's lock, it reserves each trace that it reads. Without, it leaves reserved traces out."""
        super().__init__(stores.database, stores.spans)
        self._live, self._lock = live, lock

    def traces(self, trace_ids: Iterable[str], max_spans: int) -> tuple[list[Trace], set[str]]:
        wanted, left_out = set(trace_ids), set()
        if self._lock:
            with self._lock:
                self._live.reserved |= wanted
        else:
            left_out = wanted & self._live.reserved
        held = {each: trace.spans for each in wanted if (trace := self._live.traces.get(each)) and trace.is_loaded}
        left_out |= {trace_id for trace_id, spans in held.items() if len(spans) > max_spans}
        traces, cut_off = super().traces(wanted - held.keys() - left_out, max_spans)
        traces += gather([span for trace_id in held.keys() - left_out for span in held[trace_id].values()])
        return traces, cut_off | left_out


@dataclass
class Review:
    """What was found in some whole runs, before any of it is stored."""

    trace_ids: Collection[str]  # those that it was asked for
    loaded: Loaded
    related: RelatedRuns
    verdict: Verdict
    totals: dict[Run, list[tuple[TotalsRow, list[CallRow]]]]
    stored: dict[str, StoredTrace]
    judge: Judge


class Reviewer:
    """Reviews in two steps, since a long run is judged without the engine's lock and recorded with it."""

    def __init__(
        self,
        stores: Stores,
        live: LiveRuns,
        recorder: Recorder,
        totals: TotalsWriter,
        due: DueServices,
        is_erased: Callable[[Sequence[SpanFacts]], bool],
        clock: Clock,
    ) -> None:
        self._stores, self._live, self._recorder, self._totals = stores, live, recorder, totals
        self._due, self._is_erased, self._clock = due, is_erased, clock

    def judge(self, trace_ids: Collection[str], judge: Judge, lock: "threading.Lock | None" = None) -> Review:
        """A tick holds the engine's lock, and leaves long runs out. Another thread passes that lock."""
        runs, max_spans = _MemoryFirst(self._stores, self._live, lock), None if lock else MAX_SPANS_IN_TICK
        loaded = runs.load(trace_ids, judge.prices, max_spans)
        related = RelatedRuns(self._stores, judge.policy, judge.prices, runs=runs)
        related.add_to(loaded, max_spans)
        verdict = judge.verdict(loaded.runs, related.is_compared)
        held = self._live.traces
        stored = {each: trace.stored if (trace := held.get(each)) else StoredTrace() for each in verdict.tasks}
        self._totals.read_calls(stored)
        findings = _by_trace(verdict.findings)
        totals = {run: totals_apart(run, _on_run(run, findings)) for run in loaded.runs}
        return Review(trace_ids, loaded, related, verdict, totals, stored, judge)

    def record(self, review: Review, batch: TotalsBatch) -> None:
        """Stores the alerts and the totals, with what the batch holds already, and updates the runs in memory."""
        recorded = self._recorder.record_alerts(review.verdict)
        findings = _by_trace(recorded.alerted)
        batch.keys += [*review.loaded.unstored_keys(), *review.related.unstored_keys()]
        adopted = [(run, self._live.adopt(run, review.stored)) for run in review.loaded.runs]
        for totals in review.totals.values():
            for row, calls in totals:
                stored, own = review.stored[row.trace_id], findings.get(row.trace_id)
                batch.replace_calls(stored, calls)
                batch.replace_row(stored, replace(row, rules=_rules_of(own.values())) if own else row)
        self._totals.write(batch)
        self._due.note(batch.rows.values(), self._clock.steady())
        for run, live in adopted:
            if _is_over(run, live) or any(self._is_erased(trace.records) for trace in run.traces):
                self._live.drop(live)
                continue
            live.reviewed(run, [part for each in _on_run(run, findings) for part in each.parts], review.judge.is_write)
            held = live.trim() if live.is_long else run.traces
            self._live.set_keys(live, review.loaded.keys.only_of(held, live.run_id))
            if not live.is_short:
                self._live.index(live, [key for trace in held for key in trace.own_keys])
        self._queue_follow_ups(review, recorded.judge_again)

    def review_again(self, review: Review, trace_id: str, at: float) -> None:
        """`at` is in steady time. Until then, the cursor stays where a new engine would find the run."""
        received = max(trace.last_received for trace in review.verdict.tasks[trace_id].traces)
        self._live.request_review(trace_id, max(received, self._clock.now() - MAX_LOOK_BACK), at)

    def _queue_follow_ups(self, review: Review, judge_again: dict[str, float]) -> None:
        live, now, steady = self._live, self._clock.now(), self._clock.steady()
        asked, too_long = set(review.trace_ids), {each for group in review.loaded.left_out for each in group}
        for group in review.loaded.left_out:
            live.merge(asked.intersection(group))
        for trace_id in asked - review.verdict.tasks.keys() - too_long:
            live.forget_trace(trace_id)  # it has only log records so far, or its spans are gone
        for trace_id in (too_long & asked) | {min(group) for group in review.related.left_out}:
            live.request_review(trace_id, now, steady, MAX_SPANS_IN_TICK + 1)
        for trace_id, due in judge_again.items():
            self.review_again(review, trace_id, due)


def _is_over(run: Run, live: LiveRun) -> bool:
    """A chat may go on, and is worth keeping unless it is short. A root that only starts a job ends before it."""
    last = run.traces[-1]
    has_ended = last.root is not None and last.root.end >= last.end
    return has_ended and (live.is_short or (len(run.traces) == 1 and not run.conversation))


def _by_trace(findings: Iterable[Finding]) -> dict[str, dict[int, Finding]]:
    by_trace: dict[str, dict[int, Finding]] = defaultdict(dict)
    for finding in findings:
        for span in finding.evidence:
            by_trace[span.trace_id][id(finding)] = finding
    return by_trace


def _on_run(run: Run, by_trace: dict[str, dict[int, Finding]]) -> list[Finding]:
    return list({key: each for trace in run.traces for key, each in by_trace.get(trace.trace_id, {}).items()}.values())


def _rules_of(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(sorted({finding.rule for finding in findings}))
