"""The calls behind an alert."""

from typing import Any

from loopwatch_alerts.model.alert import Alert
from loopwatch_collector.model.run import Call, Execution, Run
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.summary import summarise
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.trace.details import tool_details
from loopwatch_dashboards.trace.texts import cut

AT_EACH_END = 4
SHORT = 1500  # characters; the span's own panel has more
ABOUT_CALLS = ("tool_loop", "duplicate_id", "duplicate_write")


def evidence_of(site: Site, alert: Alert) -> dict[str, Any]:
    runs = site.stores.runs.load(alert.trace_ids, site.alerting.prices).runs
    order = {(ref.trace_id, ref.span_id): index for index, ref in enumerate(alert.evidence.spans)}
    found: dict[int, tuple[Run, Call, Execution | None]] = {}
    for run in runs if alert.rule in ABOUT_CALLS else ():
        for call in run.calls:
            executions: list[Execution | None] = [*call.executions] or [None]
            for execution in executions:
                span = execution.span if execution else call.span
                index = order.get((span.trace_id, span.span_id))
                if index is not None and (index not in found or call.name == alert.tool):
                    found[index] = run, call, execution
    calls = [found[index] for index in sorted(found)]
    total = max(len(calls), alert.count or 0)
    numbered = list(enumerate(calls, 1))
    if len(calls) > 2 * AT_EACH_END:
        numbered = [*numbered[:AT_EACH_END], *enumerate(calls[-AT_EACH_END:], total - AT_EACH_END + 1)]
    contents = {run: RunContent(run, site.stores.spans.content_of) for run in runs}
    for run, content in contents.items():
        content.fetch_calls(call for _, (its_run, call, _) in numbered if its_run is run)
    rows: list[dict[str, Any]] = [
        tool_details(site, *each, contents[each[0]]) | {"number": number} for number, each in numbered
    ]
    for row in rows:
        row.update({name: cut(row[name], SHORT) for name in ("arguments", "result", "told")})
    involved = set(alert.trace_ids)
    traces = [trace for run in runs for trace in run.traces if trace.trace_id in involved][:10]
    return {
        "calls": rows,
        "traces": [summarise(trace) | {"name": trace.name, "tool_calls": len(trace.tool_runs)} for trace in traces],
    }
