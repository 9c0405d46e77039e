"""A call that kept its run waiting, whether or not its span has ended."""

from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_alerts.rules import stalled_call
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.open_calls import request_of
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.trace.texts import cut
from loopwatch_dashboards.site import Site

MAX_SLOW_CALLS = 4
PREVIEW_LENGTH = 1500  # characters


class SlowCall(SpanRef, frozen=True):
    """A stalled tool or model call, and its last known state."""

    kind: str  # "tool" or "model"
    name: str
    state: str  # "running" or "abandoned" as its agent last reported, or else "failed" or "ended"
    started_at: str
    seen_until: str
    duration_ms: float
    process: str
    arguments: str | None


def slow_calls_of(site: Site, alert: Alert) -> list[SlowCall]:
    run = site.stores.runs.run_of(alert.trace_id or "", site.alerting.setup.prices) if _is_stall(alert) else None
    if not run:
        return []
    named = {ref.span_id for ref in alert.evidence.spans}
    spans = [span for trace in run.traces for span in trace.spans.values() if span.span_id in named]
    content = RunContent(run, site.stores.spans.content_of)
    return [slow_call(run, span, content) for span in spans[:MAX_SLOW_CALLS]]


def slow_call(run: Run, span: SpanFacts, content: RunContent) -> SlowCall:
    if report := span.open_call:
        kind, name, state, call = report.kind, report.name, report.state, request_of(run, span)
    else:
        kind, name = ("model", span.model.model) if span.model else ("tool", span.tool.name if span.tool else span.name)
        state = "failed" if span.failed else "ended"
        call = next((call for call in run.calls for execution in call.executions if execution.span is span), None)
    return SlowCall(
        trace_id=span.trace_id,
        span_id=span.span_id,
        kind=kind,
        name=name,
        state=state,
        started_at=rfc3339(span.start),
        seen_until=rfc3339(span.end),
        duration_ms=(span.end - span.start) / 1e6,
        process=span.process,
        arguments=cut(content.arguments(call), PREVIEW_LENGTH) if call else None,
    )


def _is_stall(alert: Alert) -> bool:
    return alert.rule == stalled_call.RULE.name
