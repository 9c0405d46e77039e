"""Tools across runs."""

from dataclasses import replace

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.scope import PAGE, Scope
from loopwatch_dashboards.site import Site


class ToolRow(Struct, frozen=True):
    service: str
    tool: str
    calls: int
    errors: int
    repeats: int
    prevented: int
    repeat_rate: float
    p50_ms: float | None  # None when no call has a duration
    p95_ms: float | None


class CallRow(Struct, frozen=True):
    trace_id: str
    service: str
    span_id: str
    call_id: str
    args_hash: str | None
    started_at: str
    duration_ms: float | None  # None for a call with no span
    failed: bool
    repeated: bool
    prevented: bool


class CallPage(Struct, frozen=True):
    tool: str
    calls: list[CallRow]
    page: int
    more: bool


def tool_rows(site: Site, scope: Scope) -> list[ToolRow]:
    rows = site.stores.browse.tools(scope.traces)
    for row in rows:
        row["p50_ms"], row["p95_ms"] = row["latency_ms"]
        row["errors"], row["repeat_rate"] = row["failures"], row["repeats"] / max(row["calls"], 1)
    return convert(rows, list[ToolRow])


def page_of_calls(site: Site, scope: Scope, tool: str, page: int) -> CallPage:
    rows = site.stores.browse.calls_of_tool(replace(scope.traces, tool=tool), PAGE + 1, (page - 1) * PAGE)
    for row in rows:
        row["started_at"], row["args_hash"] = rfc3339(row["started_ns"]), row["args_hash"] or None
    return CallPage(tool, convert(rows[:PAGE], list[CallRow]), page, len(rows) > PAGE)
