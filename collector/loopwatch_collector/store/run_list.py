"""The list of runs: one row for each, however many traces a framework split it into."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from loopwatch_collector.store.browsing import CONDITIONS as OF_SCOPE
from loopwatch_collector.store.browsing import HAS_CALLS, TraceFilter
from loopwatch_collector.store.database import Database, Row, chunks, ms
from loopwatch_collector.store.span_tables import OF_TRACES
from loopwatch_collector.store.totals import CALLS, LATEST

Order = Literal["newest", "cost", "calls", "duration"]
ORDERS: dict[Order, str] = {
    "newest": "max(received_ms) DESC, min(start_ns) DESC",
    "cost": "sum(cost_usd) DESC NULLS LAST",
    "calls": "sum(llm_calls + tool_calls) DESC",
    "duration": "max(end_ns) - min(start_ns) DESC",
}
SUMS = ("llm_calls", "tool_calls", "prevented_calls", "unpriced_calls", "errors", "input_tokens", "output_tokens")
_CALLS_ONE_OF = "arrayExists((is_tool, named) -> {kind} AND named IN {names}, callees.is_tool, callees.name)"
CONDITIONS = OF_SCOPE | {
    "tools": _CALLS_ONE_OF.format(kind="is_tool", names="{tools:Array(String)}"),
    "models": _CALLS_ONE_OF.format(kind="NOT is_tool", names="{models:Array(String)}"),
    "conversations": "hasAny(arrayPushFront(other_conversations, conversation), {conversations:Array(String)})",
    "users": "hasAny(arrayPushFront(other_users, user), {users:Array(String)})",
    "trace_ids": "trace_id IN {trace_ids:Array(String)}",
    "alert": "if({alert:String} = 'any', notEmpty(rules), has(rules, {alert:String}))",
    "error": "errors > 0",
    "prevented": "prevented_calls > 0",
    "with_calls": HAS_CALLS,
}


@dataclass(frozen=True)
class RunFilter:
    """Values as they are stored, of which a run needs one. Each condition may be met by another of its traces."""

    tools: Sequence[str] = ()
    models: Sequence[str] = ()
    conversations: Sequence[str] = ()
    users: Sequence[str] = ()
    trace_ids: Sequence[str] = ()
    alert: str = ""  # a rule, or "any"
    error: bool = False
    prevented: bool = False
    with_calls: bool = True


class Subquery(NamedTuple):
    """A SELECT of trace ids."""

    sql: str
    parameters: Mapping[str, object]


def list_runs(
    database: Database,
    scope: TraceFilter,
    wanted: RunFilter,
    order: Order,
    limit: int,
    offset: int,
    among: Subquery | None = None,
) -> list[Row]:
    """The runs that were going on in the range, each with the sums of all its traces."""
    asked = asdict(wanted) | {"service": scope.service, "environment": scope.environment}
    given = {name: value for name, value in asked.items() if value}
    in_range = "max(received_ms) >= {since:UInt64} AND min(first_received_ms) <= {until:UInt64}"
    having = " AND ".join([in_range, *(f"max({CONDITIONS[name]})" for name in given)])
    if among:
        having, given = f"{having} AND max(trace_id IN ({among.sql}))", {**given, **among.parameters}
    # Sorting narrow rows and then fetching a page of wide ones reads a fraction of the bytes.
    sql = f"""SELECT cityHash64(run_id) AS run FROM trace_totals FINAL GROUP BY run HAVING {having}
        ORDER BY {ORDERS[order]}, run LIMIT {limit:d} OFFSET {offset:d} {LATEST}"""
    runs = [row["run"] for row in database.rows(sql, since=ms(scope.since), until=ms(scope.until), **given)]
    found = _sums(database, runs) if runs else {}
    return [found[run] for run in runs if run in found]


def _sums(database: Database, runs: list[int]) -> dict[int, Row]:
    columns = {name: f"sum({name})" for name in SUMS} | {
        "cost_usd": "round(sum(cost_usd), 10)",
        "trace_ids": "arrayMap(each -> each.2, arraySort(groupArray((start_ns, trace_id))))",
        "service": "argMin(service, (start_ns, trace_id))",
        "name": "argMin(name, (llm_calls = 0, start_ns, trace_id))",
        "conversation": "argMin(conversation, (conversation = '', start_ns))",
        "user": "argMin(user, (user = '', start_ns))",
        "received_ms": "max(received_ms)",
        "start_ns": "min(start_ns)",
        "duration_ms": "(max(end_ns) - min(start_ns)) / 1e6",
        "rules": "arraySort(groupUniqArrayArray(rules))",
    }
    chosen = "cityHash64(run_id) IN {runs:Array(UInt64)}"
    sql = f"""SELECT cityHash64(run_id) AS run, {", ".join(f"{value} AS run_{name}" for name, value in columns.items())}
        FROM trace_totals FINAL
        WHERE trace_id IN (SELECT trace_id FROM trace_totals WHERE {chosen}) AND {chosen}
        GROUP BY run {LATEST}"""
    return {row["run"]: {name: row[f"run_{name}"] for name in columns} for row in database.rows(sql, runs=runs)}


def first_model_calls(database: Database, trace_ids: Sequence[str]) -> dict[str, str]:
    """The span of each trace's first model call that is not an embedding."""
    sql = f"""SELECT trace_id, argMin(span_id, start_ns) AS first FROM {CALLS} AND {OF_TRACES}
        AND NOT is_tool AND NOT embeds GROUP BY trace_id {LATEST}"""
    return {row["trace_id"]: row["first"] for ids in chunks(trace_ids) for row in database.rows(sql, ids=ids)}
