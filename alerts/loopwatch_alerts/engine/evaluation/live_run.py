"""A run that the engine holds in memory, at any length.

Its new spans are judged with an excerpt of the run, which updates the rows of its latest calls. No alert is made from
an excerpt. When the rules find something else there than they did before, the whole run is reviewed at once.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.recent_spans import KEPT_SPANS, Excerpt, RecentSpans
from loopwatch_alerts.engine.lifecycle.totals import StoredTrace, TotalsBatch
from loopwatch_alerts.patterns.novelty import IsWrite
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import NOTHING, Run, Task, Trace
from loopwatch_collector.model.totals import BlindSpotRecord, Counts
from loopwatch_collector.runs.assembly import assemble, gather
from loopwatch_collector.runs.blind_spot_records import blind_spots_in
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.runs.totals import CallRows, trace_row, with_calls
from loopwatch_collector.store.runs import KnownKeys

SHORT_RUN = 16  # spans; an excerpt would cost as much as a review
MAX_SPANS_IN_TICK = 600  # of one run; a longer one is reviewed on another thread, from the store
LONG_RUN_SPANS_A_SECOND = 10_000  # a long run rests between two reviews, for its size at this rate


class Outline(NamedTuple):
    """Findings, without the counts that grow with each turn."""

    kinds: Counter[tuple[object, ...]]  # of those that reach into the latest turns
    evidence: set[tuple[str, str]]  # each rule with the ids of its spans

    @classmethod
    def of(cls, findings: Sequence[Finding], since: int) -> "Outline":
        latest = (found for found in findings if any(span.end >= since for span in reversed(found.evidence)))
        kinds = Counter[tuple[object, ...]]((f.rule, f.tool, f.cause, f.tentative, f.is_over) for f in latest)
        return cls(kinds, {(found.rule, span.span_id) for found in findings for span in found.evidence[-KEPT_SPANS:]})


@dataclass(slots=True, eq=False)
class TaskCounts:
    """Shared by the traces of one task."""

    counts: Counts = NOTHING


@dataclass(slots=True, eq=False)
class LiveTrace:
    """One trace of a live run, with its counts and the rows that are stored of it."""

    run: "LiveRun"
    spans: dict[str, SpanFacts] = field(default_factory=dict)
    is_loaded: bool = False  # memory holds every span that the store does
    stored: StoredTrace = field(default_factory=StoredTrace)
    counts: Counts = NOTHING
    task: TaskCounts | None = None


class LiveRun:
    """A run's spans, what its last review found, and when the next is due."""

    def __init__(self, steady: float) -> None:
        self.traces: dict[str, LiveTrace] = {}
        self.new: list[SpanFacts] = []  # not judged yet
        self.size = 0  # spans
        self.trimmed = 0  # how many of them are no longer in memory
        self.review_size = 0  # the spans that a review would load, where that is known to be more
        self.keys = KnownKeys()
        self.run_id = self.conversation = ""  # from its last review
        self.users: set[str] = set()
        self.callers: set[str] = set()
        self.end = 0  # nanoseconds
        self.unreviewed_since = math.inf  # when the first span that no review has seen was received
        self.has_grown = False  # since its last review
        self.is_wasting = False  # its last review found a loop or a duplicate
        self.failures = 0
        # These are in steady time.
        self.touched_at = steady
        self.review_at = math.inf
        self.reviewed_at = -math.inf

        self._recent = RecentSpans()
        self._blind_spots: set[BlindSpotRecord] = set()
        self._has_alerts = False
        self._guarded_runs: set[str] = set()
        self._at_review = self._in_excerpt = Outline.of((), 0)

    @property
    def weight(self) -> int:
        """What a review costs, in spans."""
        return max(self.size, self.review_size)

    @property
    def is_short(self) -> bool:
        return self.weight <= SHORT_RUN

    @property
    def is_long(self) -> bool:
        return self.weight > MAX_SPANS_IN_TICK

    @property
    def can_be_excerpted(self) -> bool:
        """Whether it has had a review and has a few new spans. The root of a lone trace calls for a review instead."""
        has_ended = len(self.traces) == 1 and any(not (span.parent_id or span.open_call) for span in self.new)
        return bool(self.run_id) and 0 < len(self.new) <= MAX_SPANS_IN_TICK and not (self.is_short or has_ended)

    def is_due(self, steady: float) -> bool:
        """For a review."""
        has_rested = not self.is_long or steady - self.reviewed_at >= self.weight / LONG_RUN_SPANS_A_SECOND
        return self.review_at <= steady and has_rested

    def reviewed(self, run: Run, findings: Sequence[Finding], is_write: IsWrite) -> None:
        """Takes in what a review has found. Its traces' rows must be up to date."""
        if not self.run_id:  # its first review, or its traces have changed
            self._recent, self.new = RecentSpans(), [span for trace in run.traces for span in trace.records]
        self._at_review = Outline.of(findings, run.turns[-2:][0].span.start if run.turns else 0)
        if self.new:
            self._recent.add(self.new, is_write)
            self._guarded_runs.update([span.guarded_run for span in self.new])
            self.new, self._in_excerpt = [], self._at_review
        for task in run.tasks:
            shared = TaskCounts(task.counts)
            for trace in task.traces:
                live = self.traces[trace.trace_id]
                live.counts, live.task = trace.counts, shared
        rows = [row for trace in self.traces.values() if (row := trace.stored.row)]
        self.run_id, self.conversation = run.traces[0].trace_id, run.conversation
        self.users = {span.user for trace in run.traces for span in trace.records} - {""}
        self.callers = {trace.caller for trace in run.traces} - {""}
        self.end = max(trace.end for trace in run.traces)
        self._blind_spots = {spot for row in rows for spot in row.blind_spots}
        self._has_alerts, self.is_wasting = bool(findings), any(found.wasted for found in findings)

    def trim(self) -> list[Trace]:
        """Frees the memory of all but its latest spans. Returns the traces of those."""
        kept = self._recent.trim(self._parent_of)
        for trace in self.traces.values():
            trace.spans, trace.is_loaded = {}, False
        for span in kept:
            self.traces[span.trace_id].spans[span.span_id] = span
        for trace in self.traces.values():
            trace.stored.keep_calls_of(trace.spans)
        self.trimmed = self.size - len(kept)
        return gather(kept)

    def excerpt(self, prices: PriceList, is_write: IsWrite, totals: TotalsBatch) -> tuple[Run, Excerpt] | None:
        """Counts the new spans. The excerpt's traces and tasks have the counts of the whole, for the rules' limits."""
        new, self.new = self.new, []
        excerpt = self._recent.excerpt_for(new, is_write, self._parent_of)
        if not (traces := sorted(gather(excerpt.spans), key=lambda trace: (trace.start, trace.trace_id))):
            return None
        run = assemble(traces, prices)
        for span in new:
            if not (span.is_log or span.open_call):
                self._add_counts(self.traces[span.trace_id], _ONE_SPAN)
        calls = CallRows(run)
        for task in run.tasks:
            shared = self._counts_of(task)
            for trace in task.traces:
                if trace.end >= excerpt.edge:
                    self._update_rows(run, trace, calls, excerpt.edge, totals)
            task.counts = shared.counts
        self.end = max(self.end, *(trace.end for trace in traces))
        excerpt.is_enough &= not self._has_news_for_stops(new, excerpt) and not self._names_another(run)
        return run, excerpt

    def has_changed(self, findings: Sequence[Finding], excerpt: Excerpt) -> bool:
        """Whether an excerpt has a new finding, or its findings differ from the last excerpt's and review's."""
        known = self._in_excerpt, self._at_review
        self._in_excerpt = Outline.of(findings, excerpt.edge)
        return all(self._in_excerpt.kinds != outline.kinds for outline in known) or not all(
            any((found.rule, span.span_id) in outline.evidence for span in found.evidence for outline in known)
            for found in findings
        )

    def _parent_of(self, span: SpanFacts) -> SpanFacts | None:
        return self.traces[span.trace_id].spans.get(span.parent_id)

    def _counts_of(self, task: Task) -> TaskCounts:
        """A new trace joins the task of the one before it."""
        traces = [self.traces[trace.trace_id] for trace in task.traces]
        shared = next((trace.task for trace in reversed(traces) if trace.task), None) or TaskCounts()
        for trace in traces:
            if not trace.task:
                trace.task, shared.counts = shared, shared.counts + trace.counts
        return shared

    def _add_counts(self, trace: LiveTrace, more: Counts) -> None:
        trace.counts += more
        if trace.task:
            trace.task.counts += more

    def _update_rows(self, run: Run, trace: Trace, calls: CallRows, edge: int, totals: TotalsBatch) -> None:
        live = self.traces[trace.trace_id]
        row = live.stored.row
        if row is None or min(row.start_ns, trace.start) >= edge:
            # An excerpt lacks the rest of its run, so it can look blind where the run is not.
            spots = self._blind_spots and self._blind_spots & blind_spots_in(run).get(trace.trace_id, set())
            user = next(iter(self.users)) if len(self.users) == 1 else ""
            row = replace(trace_row(trace, self.run_id, self.conversation, user, spots), rules=row.rules if row else ())
        span_ids = {span.span_id for span in trace.records if span.start >= edge}
        latest = [call for call in calls.of(trace, row) if call.span_id.partition(".")[0] in span_ids]
        self._add_counts(live, totals.replace_calls_of(live.stored, span_ids, latest))
        trace.counts, trace.start = live.counts, row.start_ns
        totals.replace_row(live.stored, with_calls(row, trace, latest))

    def _has_news_for_stops(self, new: Sequence[SpanFacts], excerpt: Excerpt) -> bool:
        """A stop follows its run to each new guard, and notes what the run does after a guard has ended it."""
        guarded_runs = {span.guarded_run for span in new} - self._guarded_runs
        self._guarded_runs |= guarded_runs
        return self._has_alerts and (any(guarded_runs) or any(span.guard == "stopped" for span in excerpt.spans))

    def _names_another(self, run: Run) -> bool:
        """A new user or conversation changes the rows of earlier calls, and may part the run."""
        has_new_user = any(trace.user and trace.user not in self.users for trace in run.traces)
        return has_new_user or bool(run.conversation and not self.conversation)


_ONE_SPAN = Counts(spans=1)
