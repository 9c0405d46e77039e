"""Judges the runs that new spans belong to.

A short run is loaded and judged whole. A long one is judged by its window, so one more turn costs the same at any
length. Now and then a review judges it whole too, on another thread, where it holds up no other run.
"""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.long_runs import LongRun, LongRuns, own_keys
from loopwatch_alerts.engine.evaluation.related_runs import RelatedRuns
from loopwatch_alerts.engine.evaluation.reviews import Reviews
from loopwatch_alerts.engine.evaluation.verdict import Judge
from loopwatch_alerts.engine.evaluation.window import REACH, Window, cut_windows
from loopwatch_alerts.engine.intake.arrivals import Arrivals
from loopwatch_alerts.engine.lifecycle import incidents
from loopwatch_alerts.engine.lifecycle.recording import Recorder
from loopwatch_alerts.engine.runtime.setup import Setup
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Trace
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.runs import KeyRow

MAX_IN_A_TICK = 600  # spans of one run; more are left to a review
MAX_REVIEWING = 5  # seconds, so that a shutdown need not wait for them all
RETRIES_AFTER_BUG = 1, 10  # seconds; some errors pass, such as a lack of memory


@dataclass(frozen=True)
class Waiting:
    since: float  # when its first new span was received
    due: float  # in steady time, as are all the engine's waits
    failures: int = 0


@dataclass(frozen=True)
class _Grown:
    long_run: LongRun
    window: Window
    newcomers: set[str]  # traces that were read whole


class RunEngine:
    def __init__(self, stores: Stores, outbox: Outbox, setup: Setup, metrics: Metrics, clock: Clock) -> None:
        self.setup = setup  # another thread may replace it, and the next tick follows
        self._stores, self._metrics, self._clock = stores, metrics, clock
        self._arrivals, self._erased = Arrivals(stores, clock), stores.erasures.follow()
        self._judge = self._judge_of(setup)
        self.recorder = Recorder(stores, outbox, setup.policy, metrics, clock)
        self.lock = threading.Lock()  # held while storing, so that an erasure isn't written back
        self._long = LongRuns(stores.database, clock.steady())
        self._reviews = Reviews(stores, self._judge, self.recorder, self._long, self.lock, self._wait, clock)
        self._waiting: dict[str, Waiting] = {}  # traces to judge, now or later
        self.spans_in_last_tick = 0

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
            if self._erased.refresh():
                self.forget()
            self._follow(self.setup)
            arrived = self._arrivals.next(now)
            self.spans_in_last_tick = sum(arrived.inserts.values())
            for trace_id, received in arrived.traces.items():
                self._wait(trace_id, received, steady)
            due = [trace_id for trace_id, each in self._waiting.items() if each.due <= steady]
            for trace_ids in chunks(due):
                self._judge_safely(trace_ids)
            self._long.tidy(steady, now)
            unfinished = [each.since for each in self._waiting.values()]
            unfinished += [each.unjudged_since for each in self._long.all if math.isfinite(each.unjudged_since)]
            self._arrivals.done(arrived, min(unfinished, default=None), now)
            if due:
                self._metrics.ticks.observe(time.perf_counter() - began)
            return arrived.more

    def review(self) -> None:
        """Judges whole the long runs that are due for it."""
        began = time.monotonic()
        while self._reviews.run_next() and time.monotonic() - began < MAX_REVIEWING:
            pass

    def forget(self) -> None:
        """After an erasure."""
        self._erased.refresh()
        self.recorder.forget()
        for long_run in list(self._long.all):
            spans = long_run.window.records.values() if long_run.window else ()
            if any(self._erased.took(*each) for each in {(s.trace_id, s.service, s.received) for s in spans}):
                long_run.lose_window()

    def end_idle_alerts(self) -> None:
        with self.lock:
            now = self._clock.now()
            since, until = min(now, self.judged_until) - incidents.IDLE, now + incidents.IDLE
            idle = self._stores.alerts.open_and_not_updated(since, until)
            self._stores.alerts.write([replace(alert, state="ended", updated=now) for alert in idle])

    def _judge_of(self, setup: Setup) -> Judge:
        return Judge(setup.policy, setup.custom_rules, setup.prices, self._stores.reusing_ids, self._clock.now)

    def _follow(self, setup: Setup) -> None:
        """A window holds what the old rules found. Its run is reviewed once when it next grows, and not before."""
        if setup.policy.version != self._judge.policy.version:
            self._judge = self._reviews.judge = self._judge_of(setup)
            self.recorder.follow(setup.policy)
            for long_run in self._long.all:
                long_run.window = None

    def _wait(self, trace_id: str, since: float, due: float) -> None:
        if earlier := self._waiting.get(trace_id):
            since, due = min(earlier.since, since), min(earlier.due, due)
        self._waiting[trace_id] = Waiting(since, due)

    def _judge_safely(self, trace_ids: list[str]) -> None:
        """A trace that trips a bug of ours is tried again and then left out, and holds up no other."""
        try:
            self._judge_together(trace_ids)
        except Exception as error:
            for long_run in self._long.among(trace_ids):  # its window may be ahead of the store
                long_run.lose_window()
            if isinstance(error, StoreError):
                raise
            if len(trace_ids) == 1:
                report_internal_error("judge a trace")
                waited = self._waiting.pop(trace_ids[0], None)
                if waited and waited.failures < len(RETRIES_AFTER_BUG):
                    due = self._clock.steady() + RETRIES_AFTER_BUG[waited.failures]
                    self._waiting[trace_ids[0]] = Waiting(waited.since, due, waited.failures + 1)
                return
            for half in chunks(trace_ids, (len(trace_ids) + 1) // 2):
                self._judge_safely(half)

    def _judge_together(self, trace_ids: list[str]) -> None:
        since, steady = {trace_id: self._waiting[trace_id].since for trace_id in trace_ids}, self._clock.steady()
        short, cut_off, grown = self._read(since, steady)
        loaded = self._stores.runs.complete(short, self._judge.prices, MAX_IN_A_TICK, cut_off)
        for traces in filter(None, loaded.left_out):
            self._long.leave_to_review([trace for trace in traces if trace.trace_id in since], since, steady)
        related = RelatedRuns(self._stores, self._judge.policy, self._judge.prices)
        related.add_to(loaded, MAX_IN_A_TICK)
        for traces in related.too_long:
            self._long.doubt(traces, self._clock.now(), steady)
        whole = self._judge.verdict(loaded.runs, related.is_compared)
        replaced = self._long.among(whole.tasks)
        grown = [each for each in grown if each.long_run not in replaced]
        verdicts = [each.window.verdict() for each in grown]

        recorded = self.recorder.record_alerts([whole, *verdicts])
        rows, windows = cut_windows(whole, recorded.alerted[0], self._judge, REACH)
        keys = [*loaded.unstored_keys(), *related.unstored_keys(), *self._new_keys(grown)]
        for each, verdict, alerted in zip(grown, verdicts, recorded.alerted[1:], strict=True):
            rows += each.window.totals_after(verdict, alerted)
            each.long_run.is_doubted |= each.window.doubted
            self._long.follow(each.long_run, each.window)
        self._stores.runs.remember_keys(keys)
        self.recorder.write_totals(rows, since)

        left_over = self._long.replace(replaced, windows, loaded.keys, steady) - whole.tasks.keys()
        if self._long.meanwhile:
            self._long.meanwhile.alerts |= recorded.changed
            self._long.meanwhile.judged_whole.update(whole.tasks)
            self._long.meanwhile.sighted |= related.new
        for trace_id in trace_ids:
            del self._waiting[trace_id]
        for trace_id in left_over:
            self._wait(trace_id, min(self._clock.now(), *(each.unjudged_since for each in replaced)), steady)
        for trace_id, due in recorded.judge_again.items():
            self._wait(trace_id, since.get(trace_id, self._clock.now()), due)

    def _read(self, since: dict[str, float], steady: float) -> tuple[list[Trace], set[str], list[_Grown]]:
        """Gives long runs their new spans. Returns the other traces, and which of those were too long to read."""
        owners = {trace_id: owner for trace_id in since if (owner := self._long.of_trace(trace_id))}
        news: dict[LongRun, list[SpanFacts]] = {owner: [] for owner in owners.values()}
        followed = {trace_id: since[trace_id] for trace_id, owner in owners.items() if owner.window}
        for span in self._stores.spans.facts_since(followed, MAX_IN_A_TICK + 1):
            news[owners[span.trace_id]].append(span)
        traces, cut_off = self._stores.runs.traces(since.keys() - owners.keys(), MAX_IN_A_TICK)
        newcomers = self._long.joined_by(trace for trace in traces if trace.trace_id not in cut_off)
        owners |= newcomers
        short = []
        for trace in traces:
            if owner := newcomers.get(trace.trace_id):
                news.setdefault(owner, []).extend(trace.records)
            else:
                short.append(trace)
        for owner, new in news.items():
            if len(new) > MAX_IN_A_TICK:
                owner.lose_window()
            owner.add(new)
        for trace_id, owner in owners.items():
            self._long.touch(owner, trace_id, since[trace_id], steady)
        return short, cut_off, [_Grown(owner, owner.window, set(newcomers)) for owner in news if owner.window]

    def _new_keys(self, grown: Sequence[_Grown]) -> list[KeyRow]:
        new = [own_keys(each.window.live_traces) - each.long_run.keys for each in grown]
        holders, rows = self._stores.runs.holders(set().union(*new), self._clock.now()), []
        for each, keys in zip(grown, new, strict=True):
            # An id that is new to the window and known to the store ties the run to something out of sight.
            each.long_run.is_doubted |= any(holders[key] - each.newcomers for key in keys & holders.keys())
            is_split = each.window.live_traces[-1].trace_id != each.window.totals.run_id
            rows += each.long_run.stored_keys.add(
                each.window.live_traces, each.window.totals.run_id if is_split else ""
            )
        return rows
