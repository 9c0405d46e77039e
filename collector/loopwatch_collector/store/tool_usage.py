"""Each tool's figures, and its calls."""

from typing import Literal

from loopwatch_collector.model.totals import UNKNOWN_DURATION
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

ToolOrder = Literal[
    "tool", "service", "calls", "errors", "error_rate", "prevented", "repeats", "repeat_rate", "p50_ms", "p95_ms"
]
Only = Literal["", "failures", "repeats"]
BY_NAME = "tool", "service"  # these sort from A, and figures from the highest
MAX_TOOLS = 500
_IN_SCOPE = """received_ms BETWEEN {since:UInt64} AND {until:UInt64}
    AND ({service:String} = '' OR service = {service:String})
    AND ({environment:String} = '' OR environment = {environment:String})"""
_ONLY: dict[Only, str] = {"": "true", "failures": "failed AND NOT stopped", "repeats": "repeated"}
# A call's own service and time, or its trace's where it was stored with none. Columns that go unused are not read.
_CALLS = """(SELECT trace_id, if(own_service = '', totals.service, own_service) AS service,
        if(own_service = '', totals.environment, own_environment) AS environment,
        if(own_ms = 0, totals.received_ms, own_ms) AS received_ms,
        tool, span_id, call_id, args_hash, started_ns, took, failed, repeated, stopped
    FROM trace_totals AS totals FINAL ARRAY JOIN tools.service AS own_service, tools.environment AS own_environment,
        tools.received_ms AS own_ms, tools.name AS tool, tools.span_id AS span_id, tools.call_id AS call_id,
        tools.args_hash AS args_hash, tools.start_ns AS started_ns, tools.duration_ms AS took, tools.failed AS failed,
        tools.repeated AS repeated, tools.prevented AS stopped)"""


def tool_figures(database: Database, scope: TraceFilter, order: ToolOrder) -> list[Row]:
    """Calls with unknown arguments may hide repeats, so finding none among them gives no rate."""
    sql = f"""WITH quantilesTDigestIf(0.5, 0.95)(took, NOT stopped AND took >= 0) AS latency
        SELECT service, tool, countIf(NOT stopped) AS calls, countIf({_ONLY["failures"]}) AS failures,
            countIf(repeated) AS repeats, countIf(stopped) AS prevented,
            countIf(NOT stopped AND empty(args_hash)) AS unknown_arguments, failures / nullIf(calls, 0) AS error_rate,
            if(repeats = 0 AND unknown_arguments > 0, NULL, repeats / nullIf(calls, 0)) AS repeat_rate,
            if(isNaN(latency[1]), NULL, latency[1]) AS p50_ms, if(isNaN(latency[2]), NULL, latency[2]) AS p95_ms
        FROM {_CALLS} WHERE {_IN_SCOPE} GROUP BY service, tool
        ORDER BY {"failures" if order == "errors" else order} {"ASC" if order in BY_NAME else "DESC NULLS LAST"},
            calls DESC, service, tool
        LIMIT {MAX_TOOLS} {LATEST}"""
    return database.rows(sql, **_parameters(scope))


def calls_of_tool(database: Database, scope: TraceFilter, name: str, only: Only, limit: int, offset: int) -> list[Row]:
    """Newest first. The page lies within as many traces as it has calls, so only those are read in full."""
    calls = f"{_CALLS} WHERE {_IN_SCOPE} AND tool = {{name:String}} AND {_ONLY[only]}"
    newest, parameters = "ORDER BY received_ms DESC, started_ns DESC, trace_id", _parameters(scope) | {"name": name}
    sql = f"SELECT trace_id FROM {calls} {newest} LIMIT {limit + offset:d} {LATEST}"
    ids = list({row["trace_id"] for row in database.rows(sql, **parameters)})
    sql = f"""SELECT trace_id, service, span_id, call_id, args_hash, started_ns, failed, repeated, stopped AS prevented,
            nullIf(took, {UNKNOWN_DURATION}) AS duration_ms
        FROM {calls} AND trace_id IN {{ids:Array(String)}}
        {newest}, span_id LIMIT {limit:d} OFFSET {offset:d} {LATEST}"""
    return database.rows(sql, ids=ids, **parameters) if ids else []


def _parameters(scope: TraceFilter) -> dict[str, object]:
    times = {"since": ms(scope.since), "until": ms(scope.until)}
    return {"service": scope.service, "environment": scope.environment, **times}
