"""What the dashboards ask of the totals."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from loopwatch_collector.model.totals import UNKNOWN_DURATION
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

Order = Literal["newest", "cost", "calls", "duration"]
Dimension = Literal["service", "model", "user", "conversation"]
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
    "service": "service = {service:String}",
    "environment": "environment = {environment:String}",
    "tool": _on_any_page("has(tools.name, {tool:String})"),
    "model": _on_any_page("has(models.model, {model:String})"),
    "conversation": "conversation = {conversation:String}",
    "user": "user = {user:String}",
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

    def over_time(self, wanted: TraceFilter, step: int) -> list[Row]:
        sql = f"""SELECT intDiv(received_ms, {step * 1000:d}) * {step:d} AS at, countIf(trace_id = run_id) AS runs,
                sum(cost_usd) AS spend_usd, sum(unpriced_calls) AS unpriced, sum(prevented_calls) AS prevented
            FROM {{rows}} GROUP BY at"""
        return self._rows(sql, wanted)

    def deploys(self, wanted: TraceFilter) -> list[Row]:
        """When each version that followed another was first heard from."""
        sql = """SELECT service, version, min(first_received_ms) / 1000 AS at FROM trace_totals
            WHERE version != '' AND {service:String} IN ('', service) AND {environment:String} IN ('', environment)
            GROUP BY service, version ORDER BY at"""
        first: dict[str, str] = {}
        rows = self._database.rows(sql, service=wanted.service, environment=wanted.environment)
        later = [row for row in rows if first.setdefault(row["service"], row["version"]) != row["version"]]
        return [row for row in later if row["at"] >= wanted.since][-50:]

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

    def cost_by(self, dimension: Dimension, wanted: TraceFilter, limit: int) -> list[Row]:
        if dimension == "model":
            sql = """SELECT called AS key, count() AS calls, countIf(no_price) AS unpriced, sum(read) AS tokens_in,
                    sum(written) AS tokens_out, if(countIf(priced) > 0, sum(usd), NULL) AS usd_total
                FROM trace_totals FINAL ARRAY JOIN models.model AS called, models.input_tokens AS read,
                    models.output_tokens AS written, models.cost_usd AS usd, models.priced AS priced,
                    models.unpriced AS no_price
                WHERE {where}"""
        else:
            sql = f"""SELECT {dimension} AS key, sum(llm_calls) AS calls, sum(unpriced_calls) AS unpriced,
                    sum(input_tokens) AS tokens_in, sum(output_tokens) AS tokens_out, sum(cost_usd) AS usd_total
                FROM {{rows}} AND llm_calls > 0"""
        rows = self._rows(f"{sql} GROUP BY key ORDER BY usd_total DESC NULLS LAST, calls DESC LIMIT {limit:d}", wanted)
        names = {"tokens_in": "input_tokens", "tokens_out": "output_tokens", "usd_total": "cost_usd"}
        names |= {"key": "name", "calls": "llm_calls", "unpriced": "unpriced_calls"}
        return [{names[column]: value for column, value in row.items()} for row in rows]

    def services(self) -> list[Row]:
        return self._database.rows(
            "SELECT service, environment FROM trace_totals GROUP BY service, environment ORDER BY service LIMIT 1000"
        )

    def has_service(self, name: str) -> bool:
        return bool(self._database.value("SELECT 1 FROM trace_totals WHERE service = {name:String} LIMIT 1", name=name))

    def _rows(self, sql: str, wanted: TraceFilter) -> list[Row]:
        given: dict[str, Any] = {name: value for name, value in asdict(wanted).items() if value and name in CONDITIONS}
        where = ["received_ms BETWEEN {since:UInt64} AND {until:UInt64}", *(CONDITIONS[name] for name in given)]
        where += [] if wanted.without_calls or wanted.call_id else [HAS_CALLS]
        sql = sql.replace("{rows}", "trace_totals FINAL WHERE page = 0 AND {where}").replace(
            "{where}", " AND ".join(where)
        )
        return self._database.rows(f"{sql} {LATEST}", since=ms(wanted.since), until=ms(wanted.until), **given)
