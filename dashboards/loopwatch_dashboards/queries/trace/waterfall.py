"""The trace page's data: the totals, alerts and rows of a run and of the runs that share its alerts."""

from collections.abc import Mapping

from msgspec import Struct

from loopwatch_collector.model.run import Run, total_cost
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows
from loopwatch_dashboards.queries.trace.alerted_runs import AlertedRuns, alerted_runs
from loopwatch_dashboards.queries.trace.calls import TurnRef
from loopwatch_dashboards.queries.trace.details import SpanDetails, span_among
from loopwatch_dashboards.queries.trace.marks import evidence_rows, marks_of
from loopwatch_dashboards.queries.trace.rows import KeyedRow, Row, folded, rows_of
from loopwatch_dashboards.queries.trace.tokens import cache_hit_rate
from loopwatch_dashboards.site import Site

MAX_ROWS = 20_000
MAX_BARS = 150


class ContextSize(TurnRef, frozen=True):
    """The input tokens of one model call, as a bar in the growth chart."""

    input_tokens: int
    marked: bool


class ShownRun(Struct, frozen=True):
    """One run's section of the waterfall."""

    trace_id: str
    started_at: str
    first_row: int  # its place in the waterfall's `rows`
    row_count: int


class Waterfall(Struct, frozen=True):
    """Everything that the trace page shows, except the side panel."""

    service: str
    name: str
    version: str
    environment: str
    conversation: str
    user: str
    trace_ids: list[str]
    runs: list[ShownRun]
    started_at: str
    duration_ms: float
    is_running: bool
    llm_calls: int
    tool_calls: int
    prevented_calls: int
    input_tokens: int
    output_tokens: int
    cache_hit_rate: float | None
    unpriced_calls: int
    cost_usd: float | None
    context: list[ContextSize]
    rows: list[Row]
    hidden_spans: int
    suggested_span: str
    is_stuck: bool  # the suggested span is where the run went wrong, and not just its first call
    chosen_alert: str | None
    alerts: list[AlertRow]


def waterfall_of(site: Site, trace_id: str, all_spans: bool, alert_id: str = "") -> Waterfall:
    return _waterfall(site, alerted_runs(site, trace_id, alert_id), trace_id.lower(), all_spans)


def waterfall_at_span(
    site: Site, trace_id: str, span_id: str, all_spans: bool, alert_id: str = ""
) -> tuple[Waterfall, SpanDetails | None]:
    """The waterfall and one span's details, from a single load. Without `span_id`, the suggested span is used."""
    shown = alerted_runs(site, trace_id, alert_id)
    linked = span_among(site, shown.runs, trace_id, span_id) if span_id else None
    waterfall = _waterfall(site, shown, trace_id.lower(), all_spans, linked.span_id if linked else "")
    return waterfall, linked if span_id else span_among(site, shown.runs, trace_id, waterfall.suggested_span)


def _waterfall(site: Site, shown: AlertedRuns, trace_id: str, all_spans: bool, linked: str = "") -> Waterfall:
    own, runs, traces = shown.own, shown.runs, shown.traces
    turns = [turn for run in runs for turn in run.turns]
    marks = marks_of(runs, shown.alerts, shown.spans)
    evidence = evidence_rows(runs, shown.chosen) if shown.chosen else set()
    by_run = [list(rows_of(run, marks, all_spans or not (run.turns or run.calls), evidence | {linked})) for run in runs]
    every_row = [keyed.row for rows in by_run for keyed in rows]
    suggested = _suggested(every_row, evidence, trace_id)
    kept = _rows_near(by_run, [row.span_id for row in every_row], linked or suggested)
    folded_rows: list[Row] = []
    shown_runs = []
    for run, of_run in zip(runs, (folded(rows, linked or suggested) for rows in kept), strict=True):
        shown_runs.append(ShownRun(run.traces[0].trace_id, rfc3339(run.traces[0].start), len(folded_rows), len(of_run)))
        folded_rows += of_run
    usages = [turn.model.usage for turn in turns if turn.model.usage]
    sent_and_shown = sum(keyed.row.duration_ms is not None for rows in kept for keyed in rows)
    first = own.traces[0]
    return Waterfall(
        service=own.service,
        name=next((trace.name for trace in own.traces if trace.turns), first.name),
        version=first.first_call.version,
        environment=first.first_call.environment,
        conversation=own.conversation,
        user=own.user,
        trace_ids=[trace.trace_id for trace in traces],
        runs=shown_runs,
        started_at=rfc3339(traces[0].start),
        duration_ms=sum(max(trace.end for trace in run.traces) - run.traces[0].start for run in runs) / 1e6,
        is_running=own.traces[-1].root is None,
        llm_calls=len(turns),
        tool_calls=sum(len(trace.tool_runs) for trace in traces),
        prevented_calls=sum(len(call.blocked) for run in runs for call in run.calls),
        input_tokens=sum(usage.input for usage in usages),
        output_tokens=sum(usage.output for usage in usages),
        cache_hit_rate=cache_hit_rate(turns),
        unpriced_calls=sum(turn.unpriced for turn in turns),
        cost_usd=total_cost(turns),
        context=_context_growth(runs, marks),
        rows=folded_rows,
        hidden_spans=sum(len(trace.spans) for trace in traces) - sent_and_shown,
        suggested_span=suggested,
        is_stuck=any(row.mark or row.prevented or row.open_state for row in every_row),
        chosen_alert=shown.chosen.id if shown.chosen else None,
        alerts=alert_rows(site, shown.alerts),
    )


def _suggested(rows: list[Row], evidence: set[str], trace_id: str) -> str:
    """The span to select first.

    In order of preference: an open call, the start of the chosen alert's evidence, a marked or prevented call, and any
    call.
    """
    named = [row for row in rows if row.span_id in evidence]
    if innermost_open := [row for row in named or rows if row.open_state][-1:]:
        return innermost_open[0].span_id
    if named:
        return min(named, key=lambda row: row.trace_id != trace_id).span_id
    return min(
        rows,
        key=lambda row: (not row.mark, not row.prevented, row.kind not in ("model", "tool"), row.trace_id != trace_id),
    ).span_id


def _rows_near(by_run: list[list[KeyedRow]], span_ids: list[str], span_id: str) -> list[list[KeyedRow]]:
    """Keeps the first `MAX_ROWS` rows, or that many around the span if it comes later."""
    position = span_ids.index(span_id) if span_id in span_ids else 0
    start = 0 if position < MAX_ROWS else position - MAX_ROWS // 2
    kept = []
    for rows in by_run:
        kept.append(rows[max(start, 0) : max(start + MAX_ROWS, 0)])
        start -= len(rows)
    return kept


def _context_growth(runs: list[Run], marks: Mapping[str, str]) -> list[ContextSize]:
    """The input tokens of each model call.

    A very long run is split into groups, each represented by its largest call and its first marked one.
    """
    calls = (call for run in runs for call in run.calls)
    wasteful = {
        call.turn for call in calls if call.span.span_id in marks or any(ran.span.span_id in marks for ran in call.runs)
    }
    points = [
        ContextSize(
            trace_id=turn.span.trace_id,
            span_id=turn.span.span_id,
            number=number,
            input_tokens=turn.model.usage.input if turn.model.usage else 0,
            marked=turn in wasteful or turn.span.span_id in marks,
        )
        for run in runs
        for number, turn in enumerate(run.turns, 1)
    ]
    size = len(points) // MAX_BARS + 1
    bars = []
    for group in (points[at : at + size] for at in range(0, len(points), size)):
        largest = max(group, key=lambda point: (point.input_tokens, point.marked))
        marked = largest if largest.marked else next((point for point in group if point.marked), None)
        bars += [point for point in group if point is largest or point is marked]
    return bars
