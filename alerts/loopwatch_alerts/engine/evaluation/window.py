"""The latest part of a long run, which stands in for the whole.

    spans:  ········ │ context │ recent ▶
                               edge

The rules are shown the context and the recent spans. What lies before is kept as offsets: for each count and
finding, its value in the whole run less its value in the window. A loop of 500 calls of which the window holds 60
has the offset 440, so when the rule finds 61, the alert says 501.

What a window can't be sure of, it sets `doubted` for, and the run is then judged whole again.
"""

from collections.abc import Iterable, Sequence

from loopwatch_alerts.engine.evaluation.earlier_findings import EarlierFindings
from loopwatch_alerts.engine.evaluation.earlier_totals import EarlierTotals
from loopwatch_alerts.engine.evaluation.verdict import Judge, Verdict, totals_with
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace, tasks_by_trace
from loopwatch_collector.model.totals import Counts, TotalsRow
from loopwatch_collector.runs.assembly import assemble, gather

# In model and tool spans, for the context and for the recent part each. Together they hold 20 polls with a sleep
# between, which is the longest that a rule looks back by default.
REACH = 64
LONG_RUN = 300  # spans; a longer run gets a window
OTHER_SPAN = 1 / 8  # as a share of one; LangGraph traces several for each call
MAX_AGENTS = 32
Place = tuple[str, str]  # trace id, span id


class Window:
    run: Run  # as it was last assembled

    def __init__(self, judge: Judge, reach: int) -> None:
        self._judge, self.reach, self.size = judge, reach, 0
        self.records: dict[Place, SpanFacts] = {}
        self.edge = 0
        self.doubted = self.was_too_short = False
        self.totals = EarlierTotals()
        self._findings = EarlierFindings()
        self._trace_offsets: dict[str, Counts] = {}
        self._task_offsets: dict[str, Counts] = {}  # each under one trace of its task
        self._task_aliases: dict[str, str] = {}  # a trace before the window -> one of the same task in it
        self._earlier_calls: set[int] = set()  # hashes of ids and writes that must not run again
        self._received_before = 0.0  # when the last span that was cut off had arrived
        self._added: set[Place] = set()
        self._untraced: dict[Place, int] = {}  # when each call with no span started, as last assembled

    @property
    def live_traces(self) -> list[Trace]:
        return [trace for trace in self.run.traces if trace.end >= self.edge]

    def cut(self, run: Run, whole: Verdict, rows: Sequence[TotalsRow]) -> list[TotalsRow]:
        """Keeps the end of `run`, of which `whole` and `rows` are true. Returns the totals to store."""
        records = [record for trace in run.traces for record in trace.records]
        self.edge, context = (_start_of_last(records, weight) for weight in (self.reach, 2 * self.reach))
        self.records = {(each.trace_id, each.span_id): each for each in _kept(records, context)}
        gone = [each.received for each in records if (each.trace_id, each.span_id) not in self.records]
        self._received_before = max([self._received_before, *gone])
        self._remember_calls(run, whole)
        to_store = self.totals.cut(run, rows, self.edge)

        self._trace_offsets, self._task_offsets, self._task_aliases = {}, {}, {}
        counts = {trace.trace_id: trace.counts for trace in run.traces}
        shown = self._assemble()
        for task in shown.tasks:
            offsets = {trace.trace_id: counts[trace.trace_id] - trace.counts for trace in task.traces}
            self._trace_offsets |= {trace_id: offset for trace_id, offset in offsets.items() if offset.spans}
            last = task.traces[-1].trace_id
            if (offset := whole.tasks[last].counts - sum(offsets.values(), task.counts)).spans:
                self._task_offsets[last] = offset
        self._add_offsets(shown)

        live = {whole.tasks[trace.trace_id]: trace.trace_id for trace in self.live_traces}
        own = {trace_id for trace_id, task in whole.tasks.items() if task in live or trace_id in counts}
        findings = [finding for finding in whole.findings if any(span.trace_id in own for span in finding.evidence)]
        named = {span.trace_id for finding in findings for span in finding.evidence}
        tasks = tasks_by_trace([shown])
        earlier = {trace_id: whole.tasks[trace_id] for trace_id in (named & whole.tasks.keys()) - tasks.keys()}
        self._task_aliases = {trace_id: live[task] for trace_id, task in earlier.items() if task in live}
        tasks |= {alias: tasks[trace_id] for alias, trace_id in self._task_aliases.items()}
        self._findings.cut(
            findings, whole.tasks, live, self._judge.verdict_on_part(shown).findings, tasks, self._is_recent
        )
        return to_store

    def add(self, facts: Iterable[SpanFacts]) -> tuple[list[SpanFacts], list[SpanFacts]]:
        """Returns those that were not in the window, and those of them that lie before its edge and stay out."""
        new = [each for each in facts if (each.trace_id, each.span_id) not in self.records]
        for span in new:
            if span.start >= self.edge or span.is_log:
                self.records.setdefault((span.trace_id, span.span_id), span)
                self._added.add((span.trace_id, span.span_id))
            elif span.received > self._received_before:  # or else it is most likely counted already
                self.doubted = True
                self.was_too_short |= bool(span.model or span.tool)
        return new, [span for span in new if span.start < self.edge and not span.is_log]

    def verdict(self) -> Verdict:
        before = self._untraced
        run = self._assemble()
        self._added |= self._untraced.keys() - before.keys()
        # A prompt can show that an old request ran, and a late tool span can take such a call's place.
        self.doubted |= any(start < self.edge for _, start in before.items() ^ self._untraced.items())
        self._add_offsets(run)
        judged = self._judge.verdict_on_part(run)
        tasks = judged.tasks | {alias: judged.tasks[trace_id] for alias, trace_id in self._task_aliases.items()}
        findings, is_sure = self._findings.joined_with(judged.findings)
        self.doubted |= not is_sure or self._repeats_earlier_call(run) or self.totals.has_news_for_all(run, self.edge)
        self._added.clear()
        return Verdict([run], tasks, findings, judged.has_run_rule_of, self._is_recent)

    def totals_after(self, verdict: Verdict, alerted: Sequence[Finding]) -> list[TotalsRow]:
        """The rows to store. Once the recent part has doubled, the window moves on."""
        [run] = verdict.runs
        rows = self.totals.joined_with(run, totals_with([run], alerted), self.edge)
        if sum(_weight(each) for each in self.records.values() if each.start >= self.edge) > 2 * self.reach:
            return self.cut(run, verdict, rows)
        return rows

    def _assemble(self) -> Run:
        traces = gather(self.records.values())
        self.run = assemble(sorted(traces, key=lambda trace: (trace.start, trace.trace_id)), self._judge.prices)
        spans = (call.untraced.span for call in self.run.calls if call.untraced)
        self._untraced = {(span.trace_id, span.span_id): span.start for span in spans}
        return self.run

    def _add_offsets(self, run: Run) -> None:
        for task in run.tasks:
            for trace in task.traces:
                if offset := self._trace_offsets.get(trace.trace_id):
                    trace.counts, task.counts = trace.counts + offset, task.counts + offset
                    trace.start = self.totals.start_of(trace)
                if offset := self._task_offsets.get(trace.trace_id):
                    task.counts += offset

    def _is_recent(self, trace_id: str, span_id: str) -> bool:
        return (span := self.records.get((trace_id, span_id))) is not None and span.start >= self.edge

    def _remember_calls(self, run: Run, whole: Verdict) -> None:
        """A duplicate can come any time later, and can't wait for the next review."""
        earlier: set[int] = set()
        shown: set[int] = set()
        ran = ((call, each) for other in whole.runs for call in other.calls for each in (*call.runs, *call.blocked))
        for call, each in ran:
            span = each.span if each.is_traced else call.span
            is_shown = (span.trace_id, span.span_id) in self.records
            (shown if is_shown else earlier).add(hash(each.tool.call_id))
            if (
                whole.tasks[each.span.trace_id] is run.tasks[-1]
                and self._judge.policy.tuning(run.service, each.tool.name).writes
            ):
                (shown if is_shown else earlier).add(hash((each.tool.name, each.args_hash)))
        self._earlier_calls = (self._earlier_calls | earlier) - shown

    def _repeats_earlier_call(self, run: Run) -> bool:
        return any(
            not self._earlier_calls.isdisjoint((hash(each.tool.call_id), hash((each.tool.name, each.args_hash))))
            for trace in run.traces
            for each in trace.executions
            if (trace.trace_id, each.span.span_id) in self._added
        )


def cut_windows(
    whole: Verdict, alerted: Sequence[Finding], judge: Judge, reach: int
) -> tuple[list[TotalsRow], list[Window]]:
    """The totals of runs that were judged whole, and a window for each that is long."""
    sizes = {run: size for run in whole.runs if (size := sum([each.counts.spans for each in run.traces])) > LONG_RUN}
    rows, windows = totals_with([run for run in whole.runs if run not in sizes], alerted), []
    for run, size in sizes.items():
        windows.append(window := Window(judge, reach))
        window.size = size
        rows += window.cut(run, whole, totals_with([run], alerted))
        # A finding that waits for late spans must be looked at again, and the window may not hold it.
        own, raised = {trace.trace_id for trace in run.traces}, set(map(id, alerted))
        held = (finding.evidence[0] for finding in whole.findings if id(finding) not in raised)
        window.doubted = any(span.trace_id in own and span.start < window.edge for span in held)
    return rows, windows


def _weight(span: SpanFacts) -> float:
    return 1 if (span.model or span.tool) and not span.is_log else OTHER_SPAN


def _start_of_last(records: Sequence[SpanFacts], weight: float) -> int:
    for span in sorted(records, key=lambda span: span.start, reverse=True):
        if (weight := weight - _weight(span)) <= 0:
            return span.start
    return min(span.start for span in records)  # an earlier span may be of the conversation's previous run


def _ended_ancestors(kept: Sequence[SpanFacts], before: Sequence[SpanFacts]) -> list[SpanFacts]:
    """A request that only starts a job ends early, and still says whose budget the job spends."""
    ended, found = {(span.trace_id, span.span_id): span for span in before}, []
    for span in kept:
        while parent := ended.pop((span.trace_id, span.parent_id), None):
            found.append(span := parent)
    return found


def _kept(records: Sequence[SpanFacts], since: int) -> list[SpanFacts]:
    """With the model call that asked for the first tools, and a span of each agent, to tell teammates from users."""
    spans = sorted((each for each in records if not each.is_log), key=lambda span: span.start)
    before = [span for span in spans if span.end < since]
    agents = {span.agent: span for span in before if span.agent}
    kept = [*list(agents.values())[-MAX_AGENTS:], *[span for span in before if span.model][-1:]]
    kept += [span for span in spans if span.end >= since]
    kept += _ended_ancestors(kept, before) if any(span.subjects for span in before) else []
    places = {(span.trace_id, span.span_id) for span in kept}
    return kept + [r for r in records if r.is_log and (r.start >= since or (r.trace_id, r.parent_id) in places)]
