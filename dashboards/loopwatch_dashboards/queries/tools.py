"""Statistics of each tool, and its calls across runs."""

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.tool_usage import Only, ToolOrder, calls_of_tool, tool_figures
from loopwatch_dashboards.queries.previews import call_previews
from loopwatch_dashboards.queries.scope import PAGE_SIZE, QueryScope
from loopwatch_dashboards.site import Site


class ToolRow(Struct, frozen=True):
    """The statistics of one tool in one service."""

    service: str
    tool: str
    calls: int
    errors: int
    repeats: int
    prevented: int
    unknown_arguments: int  # calls
    error_rate: float | None  # None when every call was prevented
    repeat_rate: float | None  # a lower bound if some arguments are unknown, and then None in place of 0
    p50_ms: float | None  # None when no call has a duration
    p95_ms: float | None


class ToolCallRow(Struct, frozen=True):
    """One call in the list of a tool's calls."""

    trace_id: str
    service: str
    span_id: str
    call_id: str
    args_hash: str | None
    arguments: str | None  # the start of each; None where no content is stored
    error: str | None
    started_at: str
    duration_ms: float | None  # None for a call with no span
    failed: bool
    repeated: bool
    prevented: bool


class ToolCallPage(Struct, frozen=True):
    tool: str
    calls: list[ToolCallRow]
    page: int
    more: bool


def tool_rows(site: Site, scope: QueryScope, order: ToolOrder = "repeats") -> list[ToolRow]:
    rows = tool_figures(site.stores.database, scope.traces, order)
    return convert([row | {"errors": row["failures"]} for row in rows], list[ToolRow])


def page_of_calls(site: Site, scope: QueryScope, tool: str, page: int, only: Only = "") -> ToolCallPage:
    rows = calls_of_tool(site.stores.database, scope.traces, tool, only, PAGE_SIZE + 1, (page - 1) * PAGE_SIZE)
    previews = call_previews(site, {(row["trace_id"], row["span_id"]): row["failed"] for row in rows})
    for row in rows:
        row |= previews[row["trace_id"], row["span_id"]]._asdict()
        row["started_at"], row["args_hash"] = rfc3339(row["started_ns"]), row["args_hash"] or None
    return ToolCallPage(tool, convert(rows[:PAGE_SIZE], list[ToolCallRow]), page, len(rows) > PAGE_SIZE)
