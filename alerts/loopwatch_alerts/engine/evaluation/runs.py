"""The engine: it gives new spans to their runs in memory, and decides how much of each run to judge.

A turn costs the same at any length, since it is judged with an excerpt of its run. A run is reviewed whole when it is
short, when its excerpt shows a change, and routinely. A long run is reviewed on another thread, where it holds up no
other.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, count
from operator import attrgetter

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.live_run import LiveRun
from loopwatch_alerts.engine.evaluation.live_runs import LiveRuns
from loopwatch_alerts.engine.evaluation.reviews import REVIEW_PERIOD, Reviewer, RoutineReviews
from loopwatch_alerts.engine.evaluation.verdict import Judge
from loopwatch_alerts.engine.intake.arrivals import Arrivals, Arrived
from loopwatch_alerts.engine.lifecycle.recording import Recorder
from loopwatch_alerts.engine.lifecycle.totals import TotalsBatch, TotalsWriter
from loopwatch_alerts.engine.normals.learner import NormalLearner
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import IDLE, Run
from loopwatch_collector.store.database import chunks, halves
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.received import ReceivedStore

MAX_BACKLOG_IN_TICK = 5000  # spans to review besides the new ones, so that a restart holds up no alert for long
# So ticks stay short when the server is behind. A run that waits brings several turns to one excerpt, which is cheaper.
MAX_EXCERPTS_IN_TICK = 120
REVIEW_TIMEOUT = 5  # seconds, so that a shutdown need not wait for all reviews
RETRIES_AFTER_BUG = 1, 10  # seconds; some errors pass, such as a lack of memory
EVICT_EVERY = 2  # seconds


class _Attempt:
    """What some runs were before they were judged, for starting over."""

    def __init__(self, runs: Sequence[LiveRun]) -> None:
        self.runs, self.batch = runs, TotalsBatch()
        self.trace_ids = [list(run.traces) for run in runs]
        self.since = min((run.unreviewed_since for run in runs), default=math.inf)
        self.grown = [own for own, run in zip(self.trace_ids, runs, strict=True) if run.has_grown]
        self.failures = max((run.failures for run in runs), default=0)


class RunEngine:
    """Applies the rules over runs. The leader calls `tick` and `review`, each on a thread of its own."""

    def __init__(self, stores: Stores, outbox: Outbox, setup: ActiveSettings, metrics: Metrics, clock: Clock) -> None:
        self.setup = setup  # another thread may replace it, and the next tick follows
        self.on_spans: Callable[[], None] = lambda: None  # called when this process has stored some
        self.lock = threading.Lock()  # held while storing, so that an erasure isn't written back
        self.recorder = Recorder(stores, outbox, setup.policy, metrics, clock)
        self.totals = TotalsWriter(stores, metrics, clock)
        self.learner = NormalLearner(stores, clock)
        self.spans_in_last_tick = 0
        self._stores, self._metrics, self._clock = stores, metrics, clock
        self._arrivals, self._erased = Arrivals(stores, clock, lambda: self.on_spans()), stores.erasures.follow()
        self._judge = self._judge_of(setup)
        self._live, self._routine = LiveRuns(clock.steady), RoutineReviews(clock.steady())
        self._reviewer = Reviewer(
            stores, self._live, self.recorder, self.totals, self.learner.due, self._is_erased, clock
        )
        self._evicted_at, self._review_lag, self.excerpt_lag = clock.steady(), 0.0, 0.0
        self._tick_ended = clock.steady()
        self._erasures = 0  # how often it has had to forget

    @property
    def lag(self) -> float:
        """In seconds: how long the oldest span, or the oldest review that is due, has waited."""
        return max(self._arrivals.lag, self._review_lag, self.excerpt_lag)

    @property
    def judged_until(self) -> float:
        return self._arrivals.cursor

    def tick(self) -> bool:
        """Returns whether more is already waiting. It is safe to repeat after a failure at any point."""
        with self.lock:
            now, steady, began = self._clock.now(), self._clock.steady(), time.perf_counter()
            if self._erased.refresh():
                self.forget()
            if self.setup.policy.version != self._judge.policy.version:
                self._judge = self._judge_of(self.setup)
                self.recorder.follow(self.setup.policy)
            arrived = self._arrivals.next(now)
            self.spans_in_last_tick = len(arrived.spans)
            self._take_in(arrived)
            due, is_more_due = self._due(steady)
            for runs in chunks(due):
                self._judge_safely(runs)
            if steady - self._evicted_at >= EVICT_EVERY:
                self._live.evict()
                self._evicted_at = steady
            self._review_lag = steady - min([steady, *(run.review_at for run in self._live.unreviewed)])
            self._arrivals.done(arrived, self._live.unreviewed_since, now)
            if due:
                self._metrics.ticks.observe(time.perf_counter() - began)
            self._tick_ended = self._clock.steady()
            return arrived.more or is_more_due

    def review(self) -> None:
        """Reviews the long runs that are due for it, shortest first."""
        began = time.monotonic()
        while time.monotonic() - began < REVIEW_TIMEOUT:
            with self.lock:
                steady, judge = self._clock.steady(), self._judge
                due = [run for run in self._live.unreviewed if run.is_long and run.is_due(steady)]
                if not (runs := _lightest(due, MAX_BACKLOG_IN_TICK)):
                    return
                attempt = _Attempt([run for run in runs if not run.failures] or runs[:1])
                self._live.reserved.update(*attempt.trace_ids)
            try:
                self._review_long_runs(attempt, judge)
            finally:
                with self.lock:
                    self._live.release()

    def forget(self) -> None:
        """After an erasure."""
        self._erased.refresh()
        self._erasures += 1
        self._live.unload_where(self._is_erased)

    def end_idle_alerts(self) -> None:
        with self.lock:
            now = self._clock.now()
            since, until = min(now, self.judged_until) - IDLE, now + IDLE
            idle = self._stores.alerts.open_and_not_updated(since, until)
            idle = [alert for alert in idle if not any(run.has_grown for run in self._live.runs_of(alert.trace_ids))]
            self._stores.alerts.write([replace(alert, state="ended", updated=now) for alert in idle])

    def _judge_of(self, setup: ActiveSettings) -> Judge:
        reusing, now = self._stores.reusing_ids, self._clock.now
        return Judge(setup.policy, setup.custom_rules, setup.prices, reusing, lambda: self.learner.normals, now)

    def _is_erased(self, spans: Sequence[SpanFacts]) -> bool:
        shares = {(span.trace_id, span.service, span.received) for span in spans} if self._erased else ()
        return any(self._erased.took(*share) for share in shares)

    def _take_in(self, arrived: Arrived) -> None:
        if unknown := self._live.add(arrived.spans):
            counts = ReceivedStore(self._stores.database).span_counts(unknown)
            loaded = {each: self._live.traces[each].stored for each in self._live.compare_with_store(counts)}
            # No engine has seen a trace that this process has only just stored, so it has no rows to read.
            for trace_id in loaded.keys() - arrived.swept_traces:
                loaded[trace_id].has_all_calls = True
            self.totals.read_calls(loaded)
        if self._is_erased(arrived.spans):  # while they waited for this tick
            self._live.unload_where(self._is_erased)
        self._live.join_short_runs()

    def _due(self, steady: float) -> tuple[list[LiveRun], bool]:
        """The runs for this tick, and whether any are left for the next."""
        runs = [run for run in self._live.unreviewed if not self._live.is_reserved(run)]
        for run in runs:
            if run.new and not run.can_be_excerpted:
                run.review_at = min(run.review_at, steady)
        self._routine.schedule(runs, steady, self._tick_ended)
        to_review = [run for run in runs if not run.is_long and run.is_due(steady)]
        due = _lightest(to_review, MAX_BACKLOG_IN_TICK + self.spans_in_last_tick)
        to_excerpt = _in_turns([run for run in runs if run.can_be_excerpted])
        now, later = to_excerpt[:MAX_EXCERPTS_IN_TICK], to_excerpt[MAX_EXCERPTS_IN_TICK:]
        self.excerpt_lag = max((self._clock.now() - run.new[0].received for run in later), default=0.0)
        return list(dict.fromkeys([*due, *now])), len(due) < len(to_review) or bool(later)

    def _judge_safely(self, runs: Sequence[LiveRun]) -> None:
        """A run that trips a bug of ours holds up no other."""
        attempt = _Attempt([run for run in runs if run.traces])
        try:
            self._judge_together(attempt.runs, attempt.batch)
        except Exception as error:
            self._recover(attempt, error, "judge a trace")
            for half in halves(attempt.trace_ids) if len(attempt.runs) > 1 else ():
                self._judge_safely(self._live.runs_of(trace_id for own in half for trace_id in own))

    def _recover(self, attempt: _Attempt, error: Exception, task: str) -> None:
        """Memory may be ahead of the store, so the runs are read again. After a bug, a run gets two more tries."""
        trace_ids = [trace_id for own in attempt.trace_ids for trace_id in own]
        self._live.reload([*trace_ids, *attempt.batch.rows], attempt.since)
        if isinstance(error, StoreError):
            raise error
        report_internal_error(task)
        for run in self._live.runs_of(trace_ids):
            if len(attempt.runs) > 1:
                run.failures = max(run.failures, run.is_long)  # so that a long run is next reviewed alone
            elif attempt.failures < len(RETRIES_AFTER_BUG):
                run.review_at = self._clock.steady() + RETRIES_AFTER_BUG[attempt.failures]
                run.failures = attempt.failures + 1
            else:
                self._live.drop(run)

    def _judge_together(self, runs: Sequence[LiveRun], batch: TotalsBatch) -> None:
        steady = self._clock.steady()

        def is_reviewed_now(run: LiveRun) -> bool:
            return not run.is_long and run.is_due(steady)

        self._judge_excerpts([run for run in runs if run.can_be_excerpted and not is_reviewed_now(run)], batch, steady)
        if trace_ids := [trace_id for run in filter(is_reviewed_now, runs) for trace_id in run.traces]:
            self._reviewer.record(self._reviewer.judge(trace_ids, self._judge), batch)
        else:
            self.totals.write(batch)

    def _judge_excerpts(self, runs: Sequence[LiveRun], batch: TotalsBatch, steady: float) -> None:
        """Makes a review due for each run that needs one."""
        judge = self._judge
        excerpts = {run: made for run in runs if (made := run.excerpt(judge.prices, judge.is_write, batch))}
        findings: dict[LiveRun, list[Finding]] = defaultdict(list)
        for finding in judge.findings_in_excerpts([assembled for assembled, _ in excerpts.values()]):
            for run in self._live.runs_of({span.trace_id for span in finding.evidence}):
                findings[run].append(finding)
        linked = self._linked_to_others({run: assembled for run, (assembled, _) in excerpts.items()})
        for run, (assembled, excerpt) in excerpts.items():
            if run.has_changed(findings[run], excerpt) or not excerpt.is_enough or run in linked:
                run.review_at = min(run.review_at, steady)
            batch.keys += run.keys.add(assembled.traces, run.run_id if len(run.traces) > 1 else "")

    def _linked_to_others(self, excerpts: dict[LiveRun, Run]) -> set[LiveRun]:
        """The runs with a new id that another trace has too, as when a call is replayed."""
        new = {run: self._live.unindexed(run, assembled.traces) for run, assembled in excerpts.items()}
        holders = self._stores.runs.holders(set().union(*new.values()), self._clock.now())
        for run, keys in new.items():
            self._live.index(run, keys)
        return {
            run for run, keys in new.items() if any(holders[key] - run.traces.keys() for key in keys & holders.keys())
        }

    def _review_long_runs(self, attempt: _Attempt, judge: Judge) -> None:
        erasures, trace_ids = self._erasures, [trace_id for own in attempt.trace_ids for trace_id in own]
        try:
            review = self._reviewer.judge(trace_ids, judge, self.lock)
            with self.lock:
                if self._erased.refresh():
                    self.forget()
                traces = (trace for each in review.loaded.runs for trace in each.traces)
                was_erased = self._erasures != erasures and any(self._is_erased(trace.records) for trace in traces)
                if was_erased or judge is not self._judge:
                    return  # it is still due
                self._reviewer.record(review, attempt.batch)
                # A tick may have looked for the new keys before they were stored.
                keyed = {key.trace_id for key in attempt.batch.keys}
                for latest in (own[-1] for own in attempt.grown if not keyed.isdisjoint(own)):
                    if latest in review.verdict.tasks:
                        self._reviewer.review_again(review, latest, self._clock.steady() + REVIEW_PERIOD)
        except Exception as error:
            with self.lock:
                self._recover(attempt, error, "judge a long run")


def _in_turns(runs: Sequence[LiveRun]) -> list[LiveRun]:
    """Services take turns, so that a busy one holds up no other. Within each, the longest waiting is first."""
    places: dict[str, count[int]] = defaultdict(count)
    oldest_first = sorted(runs, key=lambda run: run.new[0].received)
    return sorted(oldest_first, key=lambda run: next(places[run.new[0].service]))


def _lightest(runs: Sequence[LiveRun], max_spans: int) -> list[LiveRun]:
    """As many as fit, and at least one."""
    in_order = sorted(runs, key=attrgetter("weight"))
    return in_order[: sum(total <= max_spans for total in accumulate(run.weight for run in in_order)) or 1]
