"""Each tool's figures, and its calls."""

from typing import Literal

from loopwatch_collector.store.browsing import TraceFilter, calls_within
from loopwatch_collector.store.database import Database, Row
from loopwatch_collector.store.totals import CALLS, LATEST

ToolOrder = Literal[
    "tool", "service", "calls", "errors", "error_rate", "prevented", "repeats", "repeat_rate", "p50_ms", "p95_ms"
]
Only = Literal["", "failures", "repeats"]
BY_NAME = "tool", "service"  # these sort from A, and figures from the highest
MAX_TOOLS = 500
_ONLY: dict[Only, str] = {"": "true", "failures": "failed AND NOT c.prevented", "repeats": "repeated"}


def tool_figures(database: Database, scope: TraceFilter, order: ToolOrder) -> list[Row]:
    """Calls with unknown arguments may hide repeats, so finding none among them gives no rate."""
    sql = f"""WITH quantilesTDigestIf(0.5, 0.95)(
            assumeNotNull(duration_ms), NOT c.prevented AND duration_ms IS NOT NULL
        ) AS latency
        SELECT service, name AS tool, countIf(NOT c.prevented) AS calls, countIf({_ONLY["failures"]}) AS failures,
            countIf(repeated) AS repeats, countIf(c.prevented) AS prevented,
            countIf(NOT c.prevented AND empty(args_hash)) AS unknown_arguments,
            failures / nullIf(calls, 0) AS error_rate,
            if(repeats = 0 AND unknown_arguments > 0, NULL, repeats / nullIf(calls, 0)) AS repeat_rate,
            if(isNaN(latency[1]), NULL, latency[1]) AS p50_ms, if(isNaN(latency[2]), NULL, latency[2]) AS p95_ms
        FROM {CALLS} AND is_tool AND {calls_within(scope)} GROUP BY service, tool
        ORDER BY {"failures" if order == "errors" else order} {"ASC" if order in BY_NAME else "DESC NULLS LAST"},
            calls DESC, service, tool
        LIMIT {MAX_TOOLS} {LATEST}"""
    return database.rows(sql, **scope.parameters)


def calls_of_tool(database: Database, scope: TraceFilter, name: str, only: Only, limit: int, offset: int) -> list[Row]:
    """Newest first."""
    sql = f"""SELECT trace_id, service, span_id, call_id, args_hash, start_ns AS started_ns, failed, repeated,
            prevented, duration_ms
        FROM {CALLS} AND is_tool AND {calls_within(scope)} AND name = {{name:String}} AND {_ONLY[only]}
        ORDER BY received_ms DESC, start_ns DESC, trace_id, span_id LIMIT {limit:d} OFFSET {offset:d} {LATEST}"""
    return database.rows(sql, name=name, **scope.parameters)
