"""The calls and traces behind an alert."""

from typing import NamedTuple

from msgspec.structs import asdict

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import agent_loop
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.summary import TraceTotals, trace_totals
from loopwatch_dashboards.queries.rules import mark_of
from loopwatch_dashboards.queries.trace.calls import ToolDetails, tool_details
from loopwatch_dashboards.queries.trace.circles import CircleEvidence, circle_of
from loopwatch_dashboards.queries.trace.marks import call_spans, named_by
from loopwatch_dashboards.site import Site

AT_EACH_END = 4
MAX_TRACES = 10
SHORT = 1500  # characters; the span's own panel has more


class EvidenceCall(ToolDetails, frozen=True):
    number: int


class EvidenceTrace(TraceTotals, frozen=True):
    name: str
    tool_calls: int


class ShownEvidence(NamedTuple):
    calls: list[EvidenceCall]
    circle: CircleEvidence | None
    traces: list[EvidenceTrace]


def evidence_of(site: Site, alert: Alert, contents: dict[Run, RunContent]) -> ShownEvidence:
    runs = list(contents)
    involved = set(alert.trace_ids)
    traces = [trace for run in runs for trace in run.traces if trace.trace_id in involved][:MAX_TRACES]
    shown = list(map(_trace, traces))
    if alert.rule == agent_loop.RULE.name:
        return ShownEvidence([], circle_of(site, alert, runs), shown)
    return ShownEvidence(_calls(site, alert, contents) if mark_of(alert.rule) else [], None, shown)


def _calls(site: Site, alert: Alert, contents: dict[Run, RunContent]) -> list[EvidenceCall]:
    calls = list(named_by(alert, call_spans(list(contents))).values())
    total = max(len(calls), alert.count or 0)
    numbered = list(enumerate(calls, 1))
    if len(calls) > 2 * AT_EACH_END:
        numbered = [*numbered[:AT_EACH_END], *enumerate(calls[-AT_EACH_END:], total - AT_EACH_END + 1)]
    for run, content in contents.items():
        content.fetch_calls(each.call for _, each in numbered if each.run is run)
    return [
        EvidenceCall(**asdict(tool_details(site, run, call, execution, contents[run], SHORT)), number=number)
        for number, (run, call, execution) in numbered
    ]


def _trace(trace: Trace) -> EvidenceTrace:
    return EvidenceTrace(**asdict(trace_totals(trace)), name=trace.name, tool_calls=len(trace.tool_runs))
