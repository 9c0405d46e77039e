"""The details of one span, for the trace page's side panel."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from msgspec import Struct

from loopwatch_alerts.model.alert import SpanRef
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Execution, Run, Turn
from loopwatch_collector.runs.content import RunContent, as_text
from loopwatch_collector.runs.open_calls import reports_by_call
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.scope import range_back_to
from loopwatch_dashboards.queries.trace.alerted_runs import alerted_runs
from loopwatch_dashboards.queries.trace.calls import (
    ModelDetails,
    ToolDetails,
    compared_with,
    model_details,
    tool_details,
)
from loopwatch_dashboards.queries.trace.slow_calls import SlowCall, slow_call
from loopwatch_dashboards.queries.trace.texts import cut, why_absent
from loopwatch_dashboards.queries.traces import find_run
from loopwatch_dashboards.site import Site

MAX_ATTRIBUTES = 1000
MAX_EVENTS = 200
Attributes = dict[str, str | None]


class ShownEvent(Struct, frozen=True):
    name: str
    attributes: Attributes


class SpanDetails(SpanRef, frozen=True):
    """A span's attributes and events, with the model or tool call that it traces."""

    name: str
    started_at: str
    range: str  # for a link to a list, one that reaches back to this span
    duration_ms: float | None  # None for a tool call with no span
    process: str
    scope: str
    failed: bool
    error: str | None
    absent: str  # why a text is None
    dropped_attributes: int
    attributes: Attributes | None
    resource: Attributes | None
    events: list[ShownEvent]
    model: ModelDetails | None
    tool: ToolDetails | None
    open_call: SlowCall | None


def find_span(site: Site, trace_id: str, span_id: str, alert_id: str = "") -> SpanDetails:
    """Looks in every run that the page of `trace_id` shows."""
    details = span_among(site, [find_run(site, trace_id)], trace_id, span_id)
    details = details or span_among(site, alerted_runs(site, trace_id, alert_id).runs, trace_id, span_id)
    if not details:
        raise NotFound("There is no such span in this run.")
    return details


def span_among(site: Site, runs: Sequence[Run], trace_id: str, span_id: str) -> SpanDetails | None:
    """Span ids are unique only within a trace, so a match in `trace_id` is preferred."""
    found = [(run, facts) for run in runs for facts in _spans_named(run, span_id.lower())]
    found.sort(key=lambda match: match[1].trace_id != trace_id.lower())
    return _details(site, *found[0]) if found else None


def _spans_named(run: Run, span_id: str) -> Iterator[SpanFacts]:
    """The id of an open call's report resolves to the span that now represents that call."""
    yield from (call.untraced.span for call in run.calls if call.untraced and call.untraced.span.span_id == span_id)
    for trace in run.traces:
        if span_id in trace.spans:
            yield trace.spans[span_id]
            continue
        reports = reports_by_call(trace.records)
        for call_span, call_reports in reports.items():
            if span_id == call_span or any(report.span_id == span_id for report in call_reports):
                yield from filter(None, map(trace.spans.get, (call_span, *(report.span_id for report in call_reports))))


def _details(site: Site, run: Run, facts: SpanFacts) -> SpanDetails:
    untraced = next((call for call in run.calls if call.untraced and call.untraced.span is facts), None)
    turn = next((turn for turn in run.turns if _is_traced_by(turn, facts)), None)
    executions = ((call, execution) for call in run.calls for execution in (*call.runs, *call.blocked))
    ran = (
        None
        if turn
        else next(((call, execution) for call, execution in executions if _is_traced_by(execution, facts)), None)
    )
    content = RunContent(run, site.stores.spans.content_of)
    if turn:
        content.fetch_turns([turn, compared_with(turn)])
    elif ran:
        content.fetch_calls([ran[0]])
    span = None if untraced else content.span(facts)
    return SpanDetails(
        trace_id=facts.trace_id,
        span_id=facts.span_id,
        name=facts.name,
        started_at=rfc3339(facts.start),
        range=range_back_to(site, run.traces[0].first_received),
        duration_ms=None if untraced else (facts.end - facts.start) / 1e6,
        process=facts.process,
        scope=facts.scope,
        failed=facts.failed,
        error=cut(": ".join(filter(None, common.error_of(span)))) if span and facts.failed else None,
        absent=why_absent(site, content, untraced.span if untraced else facts),
        dropped_attributes=facts.dropped_attributes,
        attributes=_shown(span.attributes) if span else None,
        resource=_shown(span.resource) if span else None,
        events=[ShownEvent(e.name, _shown(e.attributes)) for e in span.events[-MAX_EVENTS:]] if span else [],
        model=model_details(run, turn, content) if turn else None,
        tool=tool_details(site, run, *ran, content) if ran else None,
        open_call=slow_call(run, facts, content) if facts.open_call else None,
    )


def _is_traced_by(traced: Turn | Execution, facts: SpanFacts) -> bool:
    return facts is traced.span or facts in traced.duplicate_spans


def _shown(attributes: Mapping[str, object]) -> Attributes:
    return {key: cut(as_text(value)) for key, value in islice(attributes.items(), MAX_ATTRIBUTES)}
