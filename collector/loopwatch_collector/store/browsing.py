"""What the dashboards ask of the totals."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from loopwatch_collector.model.totals import UNKNOWN_DURATION
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

Order = Literal["newest", "cost", "calls", "duration"]
ORDERS: dict[Order, str] = {
    "newest": "received_ms DESC, start_ns DESC",
    "cost": "cost_usd DESC NULLS LAST",
    "calls": "llm_calls + tool_calls DESC",
    "duration": "end_ns - start_ns DESC",
}
HAS_CALLS = "(llm_calls + tool_calls + prevented_calls > 0 OR page > 0)"


def _on_any_page(condition: str) -> str:
    return f"({condition} OR trace_id IN (SELECT trace_id FROM trace_totals WHERE page > 0 AND ({condition})))"


CONDITIONS = {
    "service": "(service = {service:String} OR has(guests.service, {service:String}))",
    "environment": "(environment = {environment:String} OR has(guests.environment, {environment:String}))",
    "tool": _on_any_page("has(tools.name, {tool:String})"),
    "model": _on_any_page("has(models.model, {model:String})"),
    "conversation": _on_any_page(
        "conversation = {conversation:String} OR has(models.conversation, {conversation:String})"
    ),
    "user": _on_any_page("user = {user:String} OR has(models.user, {user:String})"),
    "call_id": _on_any_page("has(tools.call_id, {call_id:String}) OR trace_id = {call_id:String}"),
    "alert": "if({alert:String} = 'any', notEmpty(rules), has(rules, {alert:String}))",
    "error": "errors > 0",
    "prevented": "prevented_calls > 0",
}


@dataclass(frozen=True)
class TraceFilter:
    since: float  # by the time received
    service: str = ""
    environment: str = ""
    tool: str = ""
    model: str = ""
    conversation: str = ""
    user: str = ""
    call_id: str = ""
    alert: str = ""  # a rule, or "any"
    error: bool = False
    prevented: bool = False
    without_calls: bool = False  # also traces with no model or tool call
    until: float = 2**40


class Browser:
    def __init__(self, database: Database) -> None:
        self._database = database

    def traces(self, wanted: TraceFilter, order: Order, limit: int, offset: int = 0) -> list[Row]:
        # Sorting narrow rows and then fetching a page of wide ones reads a fraction of the bytes.
        page = f"SELECT trace_id FROM {{rows}} ORDER BY {ORDERS[order]}, trace_id LIMIT {limit:d} OFFSET {offset:d}"
        return self._traces([row["trace_id"] for row in self._rows(page, wanted)])

    def costliest_runs(self, wanted: TraceFilter, limit: int) -> list[Row]:
        """Each as its first trace, with the calls, tokens and cost of all its traces."""
        sums = ("llm_calls", "tool_calls", "unpriced_calls", "input_tokens", "output_tokens", "cost_usd")
        sql = f"""SELECT argMin(trace_id, start_ns) AS first, {", ".join(f"sum({each}) AS all_{each}" for each in sums)}
            FROM {{rows}} GROUP BY cityHash64(run_id) HAVING all_cost_usd > 0
            ORDER BY all_cost_usd DESC, first LIMIT {limit:d}"""
        runs = {row["first"]: {each: row[f"all_{each}"] for each in sums} for row in self._rows(sql, wanted)}
        return [row | runs[row["trace_id"]] for row in self._traces(list(runs))]

    def _traces(self, ids: list[str]) -> list[Row]:
        sql = """SELECT trace_id, service, name, conversation, user, received_ms, start_ns,
                (end_ns - start_ns) / 1e6 AS duration_ms, llm_calls, tool_calls, prevented_calls, unpriced_calls,
                errors, input_tokens, output_tokens, cost_usd, rules
            FROM trace_totals WHERE trace_id IN {ids:Array(String)} AND page = 0
            ORDER BY revision DESC LIMIT 1 BY trace_id"""
        found = {row["trace_id"]: row for row in self._database.rows(sql, ids=ids)} if ids else {}
        return [found[trace_id] for trace_id in ids if trace_id in found]

    def tools(self, wanted: TraceFilter) -> list[Row]:
        sql = """SELECT service, tool, countIf(NOT stopped) AS calls, countIf(failed) AS failures,
                countIf(repeated) AS repeats, countIf(stopped) AS prevented,
                quantilesTDigestIf(0.5, 0.95)(took, NOT stopped AND took >= 0) AS latency_ms
            FROM trace_totals FINAL ARRAY JOIN tools.name AS tool, tools.failed AS failed, tools.repeated AS repeated,
                tools.prevented AS stopped, tools.duration_ms AS took
            WHERE {where} GROUP BY service, tool ORDER BY repeats DESC, calls DESC, service, tool LIMIT 500"""
        return self._rows(sql, wanted)

    def calls_of_tool(self, wanted: TraceFilter, limit: int, offset: int) -> list[Row]:
        """Newest first. Each trace has at least one, so the page lies within as many traces as it has calls."""
        newest = f"SELECT trace_id FROM {{rows}} ORDER BY {ORDERS['newest']}, trace_id LIMIT {limit + offset:d}"
        ids = [row["trace_id"] for row in self._rows(newest, wanted)]
        sql = f"""SELECT trace_id, service, t.span_id AS span_id, t.call_id AS call_id, t.args_hash AS args_hash,
                t.start_ns AS started_ns, nullIf(t.duration_ms, {UNKNOWN_DURATION}) AS duration_ms, t.failed AS failed,
                t.repeated AS repeated, t.prevented AS prevented
            FROM (
                SELECT trace_id, service, received_ms, start_ns, tools FROM trace_totals
                WHERE trace_id IN {{ids:Array(String)}} ORDER BY revision DESC LIMIT 1 BY trace_id, page
            ) ARRAY JOIN tools AS t WHERE t.name = {{tool:String}}
            ORDER BY {ORDERS["newest"]}, trace_id, started_ns DESC LIMIT {limit:d} OFFSET {offset:d}"""
        return self._database.rows(sql, ids=ids, tool=wanted.tool) if ids else []

    def services(self) -> list[Row]:
        """With those that only make calls within the traces of others."""
        sql = """SELECT service, environment FROM (
                SELECT DISTINCT service, environment FROM trace_totals UNION DISTINCT
                SELECT DISTINCT guest.service, guest.environment FROM trace_totals ARRAY JOIN guests AS guest
            ) ORDER BY service LIMIT 1000"""
        return self._database.rows(sql)

    def has_service(self, name: str) -> bool:
        sql = "SELECT 1 FROM trace_totals WHERE service = {name:String} OR has(guests.service, {name:String}) LIMIT 1"
        return bool(self._database.value(sql, name=name))

    def _rows(self, sql: str, wanted: TraceFilter) -> list[Row]:
        given: dict[str, Any] = {name: value for name, value in asdict(wanted).items() if value and name in CONDITIONS}
        where = ["received_ms BETWEEN {since:UInt64} AND {until:UInt64}", *(CONDITIONS[name] for name in given)]
        where += [] if wanted.without_calls or wanted.call_id else [HAS_CALLS]
        sql = sql.replace("{rows}", "trace_totals FINAL WHERE page = 0 AND {where}").replace(
            "{where}", " AND ".join(where)
        )
        return self._database.rows(f"{sql} {LATEST}", since=ms(wanted.since), until=ms(wanted.until), **given)
