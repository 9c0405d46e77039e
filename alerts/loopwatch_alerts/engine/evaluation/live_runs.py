"""All the runs in memory: which run each span belongs to, and which runs wait for a review."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter

from loopwatch_alerts.engine.evaluation.live_run import LiveRun, LiveTrace
from loopwatch_alerts.engine.lifecycle.totals import StoredTrace
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.runs.assembly import gather
from loopwatch_collector.runs.joining import CONVERSATION, RUN_IDLE_TIMEOUT
from loopwatch_collector.store.runs import KnownKeys

MAX_SPANS = 350_000  # in all runs together; a model or tool span takes about 2.5 KB, and another 0.8 KB
TRIMMED_SPAN = 1 / 8  # what the hashes of a trimmed span take, as a share of that
IDLE_TIMEOUT = 180  # seconds; a run that goes on after that is read again


class LiveRuns:
    """Used only under the engine's lock, except that a review reads the traces that it has reserved."""

    def __init__(self, steady: Callable[[], float]) -> None:
        self._steady = steady
        self.traces: dict[str, LiveTrace] = {}
        self.unreviewed: dict[LiveRun, None] = {}
        self.reserved: set[str] = set()  # the traces that a review on another thread is reading
        self._deferred: list[SpanFacts] = []  # their new spans
        self._deferred_requests: list[partial[None]] = []
        self._runs: set[LiveRun] = set()
        self._by_key: dict[str, LiveRun] = {}

    @property
    def unreviewed_since(self) -> float:
        """A new engine must read again what was received from then on."""
        times = [run.unreviewed_since for run in self.unreviewed] + [span.received for span in self._deferred]
        return min(times, default=math.inf)

    def add(self, spans: Iterable[SpanFacts]) -> list[str]:
        """Returns the ids of the traces that were not in memory. A span that is known already is left out."""
        unknown, steady = [], self._steady()
        for span in spans:
            if span.trace_id in self.reserved:
                self._deferred.append(span)
                continue
            if (trace := self.traces.get(span.trace_id)) is None:
                trace = self._add_trace(span.trace_id, self._new_run())
                unknown.append(span.trace_id)
            if trace.spans.setdefault(span.span_id, span) is span:
                run = trace.run
                run.new.append(span)
                run.size, run.touched_at, run.has_grown = run.size + 1, steady, True
                if span.received < run.unreviewed_since:
                    run.unreviewed_since, self.unreviewed[run] = span.received, None
        return unknown

    def compare_with_store(self, stored_spans: Mapping[str, int]) -> list[str]:
        """Returns the traces of which memory holds as many spans as the store. Those need not be read."""
        for trace_id, count in stored_spans.items():
            trace = self.traces[trace_id]
            trace.is_loaded, trace.run.review_size = count == len(trace.spans), count
        return [trace_id for trace_id in stored_spans if self.traces[trace_id].is_loaded]

    def runs_of(self, trace_ids: Iterable[str]) -> list[LiveRun]:
        return list({trace.run: None for trace_id in trace_ids if (trace := self.traces.get(trace_id))})

    def join_short_runs(self) -> None:
        """Gives a chat's new trace to the chat's run, which spares a review. The next review checks each such join."""
        if not self._by_key:
            return
        short = [run for run in self.unreviewed if run.new and run.is_short and not self.is_reserved(run)]
        loaded = [trace for run in short if len(run.traces) == 1 for trace in run.traces.values() if trace.is_loaded]
        owners = ChainMap({}, self._by_key)  # a trace may join through an earlier one of these
        for trace in sorted(gather([span for each in loaded for span in each.spans.values()]), key=attrgetter("start")):
            if owner := next((run for key in trace.keys if (run := owners.get(key)) and _joins(trace, key, run)), None):
                owners.update(dict.fromkeys(trace.own_keys, owner))
                if self.is_reserved(owner):
                    self.reserved.add(trace.trace_id)
                else:
                    self._move(trace.trace_id, self.traces[trace.trace_id], owner)

    def merge(self, trace_ids: Iterable[str]) -> None:
        """Their runs share ids, and will be reviewed as one."""
        if len(runs := self.runs_of(trace_ids)) > 1:
            merged = self._new_run()
            for run in runs:
                traces = run.traces
                self.drop(run)
                for trace_id, trace in traces.items():
                    self._add_trace(trace_id, merged, trace)
                merged.size, merged.has_grown = merged.size + run.size, True
                self._owe_review(merged, run.unreviewed_since, run.review_at)

    def set_keys(self, run: LiveRun, keys: KnownKeys) -> None:
        """Its earlier keys leave the index."""
        for key, _ in run.keys.ends:
            if self._by_key.get(key) is run:
                del self._by_key[key]
        run.keys = keys

    def index(self, run: LiveRun, keys: Iterable[str]) -> None:
        self._by_key.update(dict.fromkeys(keys, run))

    def unindexed(self, run: LiveRun, traces: Iterable[Trace]) -> set[str]:
        return {key for trace in traces for key in trace.own_keys if self._by_key.get(key) is not run}

    def request_review(self, trace_id: str, since: float, at: float, size: int = 0) -> None:
        """`since` is when one of its run's spans was received, and `at` is in steady time."""
        if trace_id in self.reserved:
            self._deferred_requests.append(partial(self.request_review, trace_id, since, at, size))
            return
        run = (self.traces.get(trace_id) or self._add_trace(trace_id, self._new_run())).run
        run.review_size = max(run.review_size, size)
        self._owe_review(run, since, at)

    def is_reserved(self, run: LiveRun) -> bool:
        return bool(self.reserved) and not self.reserved.isdisjoint(run.traces)

    def release(self) -> None:
        deferred, self._deferred, self.reserved = self._deferred, [], set()
        self.add(deferred)
        while self._deferred_requests:
            self._deferred_requests.pop()()

    def adopt(self, run: Run, stored: Mapping[str, StoredTrace]) -> LiveRun:
        """The LiveRun of a run that was just reviewed. It is a new one if the review found other spans."""
        known = [self.traces.get(trace.trace_id) for trace in run.traces]
        live, size = known[0].run if known[0] else None, sum([len(trace.records) for trace in run.traces])
        if live is None or not _holds_the_same(live, known, size):
            live = self._new_run()
            for trace, held in zip(run.traces, known, strict=True):
                if held:
                    self._take_out(trace.trace_id, held)
                adopted = self._add_trace(trace.trace_id, live, held)
                adopted.stored = stored[trace.trace_id]
                adopted.spans, adopted.is_loaded = {span.span_id: span for span in trace.records}, True
        live.size = size
        live.unreviewed_since = live.review_at = math.inf
        live.review_size = live.failures = 0
        live.has_grown, live.reviewed_at = False, self._steady()
        self.unreviewed.pop(live, None)
        return live

    def drop(self, run: LiveRun) -> None:
        self._runs.discard(run)
        self.unreviewed.pop(run, None)
        for trace_id in run.traces:
            del self.traces[trace_id]
        run.traces, run.run_id = {}, ""
        self.set_keys(run, KnownKeys())

    def forget_trace(self, trace_id: str) -> None:
        if trace := self.traces.pop(trace_id, None):
            self._take_out(trace_id, trace)

    def unload(self, run: LiveRun) -> None:
        """Frees its memory. If it is owed a review, an empty run takes its place."""
        trace_ids, is_owed = list(run.traces), run in self.unreviewed
        self.drop(run)
        if is_owed:
            empty = self._new_run()
            for trace_id in trace_ids:
                self._add_trace(trace_id, empty)
            empty.review_size, empty.has_grown = run.weight, run.has_grown
            self._owe_review(empty, run.unreviewed_since, self._steady() if run.new else run.review_at)

    def reload(self, trace_ids: Sequence[str], since: float) -> None:
        """Their runs are read from the store and reviewed at once."""
        for run in self.runs_of(trace_ids):
            self._owe_review(run, since, self._steady())
            run.has_grown = False
            self.unload(run)

    def unload_where(self, is_erased: Callable[[Sequence[SpanFacts]], bool]) -> None:
        for run in list(self._runs):
            if run.trimmed or any(is_erased(list(trace.spans.values())) for trace in run.traces.values()):
                self.unload(run)

    def evict(self) -> None:
        """Unloads the runs that have gone idle, and the longest idle where memory is short."""
        steady, held = self._steady(), 0.0
        for run in sorted(self._runs, key=attrgetter("touched_at"), reverse=True):
            held += run.size - (1 - TRIMMED_SPAN) * run.trimmed
            is_idle = steady - run.touched_at > IDLE_TIMEOUT
            if (held > MAX_SPANS or is_idle) and (run.size or run not in self.unreviewed) and not self.is_reserved(run):
                self.unload(run)

    def _owe_review(self, run: LiveRun, since: float, at: float) -> None:
        run.unreviewed_since, run.review_at = min(run.unreviewed_since, since), min(run.review_at, at)
        self.unreviewed[run] = None

    def _new_run(self) -> LiveRun:
        self._runs.add(run := LiveRun(self._steady()))
        return run

    def _add_trace(self, trace_id: str, run: LiveRun, trace: LiveTrace | None = None) -> LiveTrace:
        self.traces[trace_id] = run.traces[trace_id] = trace = trace or LiveTrace(run)
        trace.run = run
        return trace

    def _take_out(self, trace_id: str, trace: LiveTrace) -> None:
        """What is left of its run no longer adds up, so it gets a review."""
        run = trace.run
        del run.traces[trace_id]
        run.run_id = ""
        if run.traces:
            self._owe_review(run, _last_received(trace), self._steady())
        else:
            self.drop(run)

    def _move(self, trace_id: str, trace: LiveTrace, owner: LiveRun) -> None:
        short, spans = trace.run, list(trace.spans.values())
        self.drop(short)
        self._add_trace(trace_id, owner, trace)
        trace.spans, trace.task, trace.counts = {}, None, trace.stored.counts
        self.add(spans)
        self._owe_review(owner, short.unreviewed_since, short.review_at)


def _holds_the_same(run: LiveRun, reviewed: Sequence[LiveTrace | None], size: int) -> bool:
    """A review that reads the store may find spans there that no tick has taken yet."""
    has_the_traces = all(
        trace and trace.run is run and (trace.is_loaded or (run.trimmed and run.run_id)) for trace in reviewed
    )
    return has_the_traces and (len(run.traces), run.size) == (len(reviewed), size)


def _joins(trace: Trace, key: str, run: LiveRun) -> bool:
    if not run.run_id or run.is_short or abs(trace.start - run.end) > RUN_IDLE_TIMEOUT:
        return False
    if trace.caller and run.callers - {trace.caller}:
        return False
    return key[0] != CONVERSATION or not trace.user or run.users == {trace.user}


def _last_received(trace: LiveTrace) -> float:
    return max((span.received for span in trace.spans.values()), default=math.inf)
