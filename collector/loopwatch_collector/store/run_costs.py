"""What runs cost by version, and what they could have saved. A run here is one task."""

from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

EXAMPLES = 3
# Only a run that lies wholly in the range has all its dollars in the range's spend.
_RUNS = """task.calls > 0 AND first_received_ms BETWEEN {since:UInt64} AND {until:UInt64}
    AND task.began_ms >= {since:UInt64} AND received_ms <= {until:UInt64}"""
# The same holds for a filter: another service's model calls are in that service's spend.
_IS_ALONE = """NOT arrayExists(
    (caller, is_tool) -> NOT is_tool AND has(guests.service, caller), callees.service, callees.is_tool)"""
_IS_OVER = "(task.is_finished OR received_ms < {idle:UInt64})"
_FIGURES = f"""countIf({_IS_OVER}) AS runs, countIf({_IS_OVER} AND task.usd > 0) AS priced_runs,
    countIf(NOT task.is_priced) AS unpriced_runs, sum(task.usd) AS usd,
    quantilesExactIf(0.5, 0.95)(task.usd, {_IS_OVER} AND task.usd > 0) AS spread,
    sum(task.input_tokens) AS tokens_in, sum(task.reported_tokens) AS reported, sum(task.cached_tokens) AS cached,
    min(task.began_ms) / 1000 AS first, max(task.began_ms) / 1000 AS last"""
_AMOUNTS = {
    "cache_miss": "task.changes_at AS what, task.missed_usd AS amount FROM trace_totals FINAL",
    "large_result": """what, amount FROM trace_totals FINAL
        ARRAY JOIN task.large_results.tool AS what, task.large_results.resent_usd AS amount""",
}
# The examples are the run that would save most and the latest. Sorting for more takes five times as long.
SAVING = """sum(amount) AS usd, count() AS runs,
    [(argMax(trace_id, amount), max(amount)), (argMax(trace_id, at), argMax(amount, at))] AS examples"""


def by_version(database: Database, wanted: TraceFilter, now: float, each: int, limit: int) -> list[Row]:
    """The latest `each` versions of the costliest services. Every row also has sums over all of them."""
    sql = f"""SELECT *, count() OVER () AS all_versions, sum(began) OVER () AS all_runs,
            sum(unpriced_runs) OVER () AS all_unpriced, sum(unreported) OVER () AS all_unreported,
            sum(examined_usd) OVER () AS all_examined_usd, sum(first_miss_usd) OVER () AS all_first_miss_usd,
            sum(usd) OVER (PARTITION BY service, environment) AS service_usd
        FROM (
            SELECT service, environment, version, {_FIGURES}, count() AS began,
                countIf(task.reported_tokens = 0) AS unreported,
                sumIf(task.usd, {_is_examined(wanted)}) AS examined_usd,
                sumIf(task.first_miss_usd, {_is_examined(wanted)}) AS first_miss_usd
            FROM trace_totals FINAL WHERE {_runs_in(wanted)} GROUP BY service, environment, version
        ) ORDER BY service_usd DESC, service, environment, first DESC, version
        LIMIT {each:d} BY service, environment LIMIT {limit:d} {LATEST}"""
    return database.rows(sql, **wanted.parameters, idle=ms(now - IDLE))


def savings(database: Database, wanted: TraceFilter, kind: str, limit: int) -> list[Row]:
    """The largest of one kind, by service and by where the prompt changes or by tool. Every row has the sum of all."""
    sql = f"""SELECT *, sum(usd) OVER () AS all_usd FROM (
            SELECT service, what, {SAVING} FROM (
                SELECT service, trace_id, received_ms AS at, {_AMOUNTS[kind]}
                WHERE {_runs_in(wanted)} AND {_is_examined(wanted)} AND amount > 0
            ) GROUP BY service, what
        ) ORDER BY usd DESC, service, what LIMIT {limit:d} {LATEST}"""
    return database.rows(sql, **wanted.parameters)


def typical_runs(database: Database, stage: CostProfile) -> list[Row]:
    """Those of a stage that are nearest to its median."""
    sql = f"""SELECT trace_id, task.usd AS usd FROM trace_totals FINAL
        WHERE task.calls > 0 AND NOT task.has_loop AND task.began_ms BETWEEN {{first:UInt64}} AND {{last:UInt64}}
            AND service = {{service:String}} AND environment = {{environment:String}} AND version = {{version:String}}
            AND ({{agent:String}} = '' OR task.agent = {{agent:String}})
        ORDER BY abs(usd - {{median:Float64}}), received_ms DESC, trace_id LIMIT {EXAMPLES} {LATEST}"""
    names = {name: getattr(stage, name) for name in ("service", "environment", "version", "agent")}
    return database.rows(sql, **names, first=ms(stage.first), last=ms(stage.last), median=stage.usd.median)


def _runs_in(wanted: TraceFilter) -> str:
    labels = [f"{name} = {{{name}:String}}" for name in ("service", "environment") if getattr(wanted, name)]
    return " AND ".join([_RUNS, *labels])


def _is_examined(wanted: TraceFilter) -> str:
    return _IS_ALONE if wanted.service or wanted.environment else "true"
