"""Judges long runs whole. It has a thread of its own, and takes the engine's lock only to store."""

import threading
from collections.abc import Callable

from loopwatch_alerts.engine.evaluation.long_runs import LongRun, LongRuns, Meanwhile
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.evaluation.verdict import Judge
from loopwatch_alerts.engine.evaluation.window import cut_windows
from loopwatch_alerts.engine.lifecycle.recording import Recorder
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.runs import Loaded

MAX_FAILURES = 3  # some errors pass, such as a lack of memory


class Reviews:
    def __init__(
        self,
        stores: Stores,
        judge: Judge,
        recorder: Recorder,
        long_runs: LongRuns,
        lock: threading.Lock,
        judge_again: Callable[[str, float, float], None],
        clock: Clock,
    ) -> None:
        """`judge_again` takes a trace, the time received from which to read it, and when to do so."""
        self._stores, self.judge, self._recorder, self._long = stores, judge, recorder, long_runs
        self._lock, self._judge_again, self._clock = lock, judge_again, clock
        self._erased = stores.erasures.follow()

    def run_next(self) -> bool:
        """Returns whether one was due."""
        with self._lock:
            if not (long_run := self._long.next_due(self._clock.steady())):
                return False
            self._long.meanwhile = meanwhile = Meanwhile()
            trace_ids, judge = long_run.trace_ids | long_run.late_trace_ids, self.judge
        try:
            self._review(long_run, self._stores.runs.load(trace_ids, judge.prices), meanwhile, judge)
        except StoreError:
            raise
        except Exception:
            report_internal_error("judge a long run")
            with self._lock:
                long_run.failures += 1
                if long_run.failures >= MAX_FAILURES:
                    self._long.drop(long_run)
        finally:
            self._long.meanwhile = None
        return True

    def _review(self, long_run: LongRun, loaded: Loaded, meanwhile: Meanwhile, judge: Judge) -> None:
        related = RelatedRuns(self._stores, judge.policy, judge.prices)
        related.add_to(loaded)
        verdict = judge.verdict(loaded.runs, related.is_compared)
        with self._lock:
            if self._is_outdated(long_run, loaded, judge):
                return
            recorded = self._recorder.record_alerts([verdict], newer=meanwhile.alerts)
        rows, windows = cut_windows(verdict, recorded.alerted[0], judge, long_run.next_reach)
        keys = [*loaded.unstored_keys(), *related.unstored_keys()]
        with self._lock:
            if self._is_outdated(long_run, loaded, judge):
                return
            now, steady = self._clock.now(), self._clock.steady()
            replaced = {long_run, *self._long.among(verdict.tasks)}
            since = min(each.unjudged_since for each in replaced)
            self._stores.runs.remember_keys(keys)
            self._recorder.write_totals(rows, dict.fromkeys(verdict.tasks, since))
            for trace_id in self._long.replace(replaced, windows, loaded.keys, steady) - verdict.tasks.keys():
                self._judge_again(trace_id, min(since, now), steady)
            for trace_id, (owner, received) in meanwhile.traces.items():
                if owner in replaced:
                    self._judge_again(trace_id, received, steady)
            # A tick knew more of these than this review, or had not yet got this review's writes to compare with.
            new_keys = {each.key for each in related.new}
            uncompared = {each.trace_id for each in meanwhile.sighted if each.key in new_keys}
            for trace_id in uncompared | (meanwhile.judged_whole & verdict.tasks.keys()):
                self._judge_again(trace_id, now, steady)
            for trace_id, due in recorded.judge_again.items():
                self._judge_again(trace_id, now, due)

    def _is_outdated(self, long_run: LongRun, loaded: Loaded, judge: Judge) -> bool:
        """A tick has judged it whole since, the rules have changed, or it was erased. The last two bring another."""
        self._erased.refresh()
        traces = (trace for run in loaded.runs for trace in run.traces) if self._erased else ()
        if any(self._erased.took(trace.trace_id, trace.service, trace.first_received) for trace in traces):
            self._long.drop(long_run)
        return long_run not in self._long.all or judge is not self.judge
