"""A whole run: its totals, its alerts and its rows."""

from collections.abc import Mapping

from msgspec import Struct

from loopwatch_collector.model.run import Run, total_cost
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows
from loopwatch_dashboards.queries.trace.calls import TurnRef
from loopwatch_dashboards.queries.trace.details import SpanDetails, span_details
from loopwatch_dashboards.queries.trace.marks import marks_of
from loopwatch_dashboards.queries.trace.rows import Row, folded, rows_of
from loopwatch_dashboards.queries.traces import find_run
from loopwatch_dashboards.site import Site

MOST_ROWS = 20_000
MOST_BARS = 150


class ContextSize(TurnRef, frozen=True):
    input_tokens: int
    marked: bool


class Waterfall(Struct, frozen=True):
    service: str
    name: str
    version: str
    environment: str
    conversation: str
    user: str
    trace_ids: list[str]
    started_at: str
    duration_ms: float
    is_running: bool
    llm_calls: int
    tool_calls: int
    prevented_calls: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    cost_usd: float | None
    context: list[ContextSize]
    rows: list[Row]
    hidden_spans: int
    suggested_span: str
    alerts: list[AlertRow]


def waterfall_of(site: Site, trace_id: str, all_spans: bool) -> Waterfall:
    return _waterfall(site, find_run(site, trace_id), all_spans)


def waterfall_at_span(site: Site, trace_id: str, span_id: str, all_spans: bool) -> tuple[Waterfall, SpanDetails | None]:
    """Loads the run once for both. With no `span_id`, the span is the suggested one."""
    run = find_run(site, trace_id)
    waterfall = _waterfall(site, run, all_spans)
    return waterfall, span_details(site, run, span_id or waterfall.suggested_span)


def _waterfall(site: Site, run: Run, all_spans: bool) -> Waterfall:
    trace_ids = [trace.trace_id for trace in run.traces]
    alerts = [alert for alert in site.stores.alerts.of_traces(trace_ids) if alert.state != "retracted"]
    marks = marks_of(run, alerts)
    rows = list(rows_of(run, marks, all_spans or not (run.turns or run.calls)))
    usages = [turn.model.usage for turn in run.turns if turn.model.usage]
    sent_and_shown = sum(each.row.duration_ms is not None for each in rows[:MOST_ROWS])
    first = run.traces[0]
    innermost_open = [each.row for each in rows if each.row.open_state][-1:]
    suggested = min(
        innermost_open or [each.row for each in rows],
        key=lambda row: (not row.mark, not row.prevented, row.kind not in ("model", "tool")),
    )
    return Waterfall(
        service=run.service,
        name=next((trace.name for trace in run.traces if trace.turns), first.name),
        version=first.first_call.version,
        environment=first.first_call.environment,
        conversation=run.conversation,
        user=run.user,
        trace_ids=trace_ids,
        started_at=rfc3339(first.start),
        duration_ms=(max(trace.end for trace in run.traces) - first.start) / 1e6,
        is_running=run.traces[-1].root is None,
        llm_calls=len(run.turns),
        tool_calls=sum(len(trace.tool_runs) for trace in run.traces),
        prevented_calls=sum(len(call.blocked) for call in run.calls),
        input_tokens=sum(usage.input for usage in usages),
        output_tokens=sum(usage.output for usage in usages),
        unpriced_calls=sum(turn.unpriced for turn in run.turns),
        cost_usd=total_cost(run.turns),
        context=_context_growth(run, marks),
        rows=folded(rows[:MOST_ROWS]),
        hidden_spans=sum(len(trace.spans) for trace in run.traces) - sent_and_shown,
        suggested_span=suggested.span_id,
        alerts=alert_rows(site, alerts),
    )


def _context_growth(run: Run, marks: Mapping[str, str]) -> list[ContextSize]:
    """Input tokens of each model call. In a very long run, of the largest among each few."""
    wasteful = {call.turn for call in run.calls if (call.untraced or call).span.span_id in marks}
    points = [
        ContextSize(
            trace_id=turn.span.trace_id,
            span_id=turn.span.span_id,
            number=number,
            input_tokens=turn.model.usage.input if turn.model.usage else 0,
            marked=turn in wasteful or turn.span.span_id in marks,
        )
        for number, turn in enumerate(run.turns, 1)
    ]
    size = len(points) // MOST_BARS + 1
    return [max(points[at : at + size], key=lambda p: p.input_tokens) for at in range(0, len(points), size)]
