"""Sums over calls. Each counts for its own service, user and time, which need not be those of its trace."""

from typing import Literal

from loopwatch_collector.store.browsing import CONDITIONS, HAS_CALLS, TraceFilter
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

Dimension = Literal["service", "model", "user", "conversation"]
# Calls that were stored with none of their own have their trace's.
SERVICE = "if(own_service = '', service, own_service)"
ENVIRONMENT = "if(own_service = '', environment, own_environment)"
_KEYS: dict[Dimension, str] = {
    "service": SERVICE,
    "model": "called",
    "user": "ifNull(own_user, user)",
    "conversation": "ifNull(own_conversation, conversation)",
}
_MODEL_CALLS = """trace_totals FINAL ARRAY JOIN models.service AS own_service, models.environment AS own_environment,
    models.user AS own_user, models.conversation AS own_conversation, models.received_ms AS at_ms,
    models.model AS called, models.input_tokens AS read, models.output_tokens AS written, models.cost_usd AS usd,
    models.priced AS priced, models.unpriced AS no_price"""
_TOOL_CALLS = """trace_totals FINAL ARRAY JOIN tools.service AS own_service, tools.environment AS own_environment,
    tools.received_ms AS own_ms, tools.prevented AS stopped"""
_SPEND = "if(countIf(priced) > 0, sum(usd), NULL)"
_IN_RANGE = "at_ms BETWEEN {since:UInt64} AND {until:UInt64}"


class Figures:
    def __init__(self, database: Database) -> None:
        self._database = database

    def over_time(self, wanted: TraceFilter, step: int) -> list[Row]:
        """Runs, spend and prevented calls in each step of so many seconds. A step can have a row of each."""
        at = f"intDiv(at_ms, {step * 1000:d}) * {step:d} AS at"
        labels = [CONDITIONS[name] for name in ("service", "environment") if getattr(wanted, name)]
        runs = f"""WITH first_received_ms AS at_ms SELECT {at}, count() AS runs FROM trace_totals FINAL
            WHERE {" AND ".join([_IN_RANGE, HAS_CALLS, "page = 0 AND trace_id = run_id", *labels])} GROUP BY at"""
        spend = f"""SELECT {at}, {_SPEND} AS spend_usd, countIf(no_price) AS unpriced
            FROM {_MODEL_CALLS} WHERE {_of_calls(wanted)} GROUP BY at"""
        prevented = f"""WITH if(own_ms = 0, received_ms, own_ms) AS at_ms SELECT {at}, count() AS prevented
            FROM {_TOOL_CALLS} WHERE stopped AND {_of_calls(wanted)}
            AND trace_id IN (SELECT trace_id FROM trace_totals WHERE prevented_calls > 0) GROUP BY at"""
        return [row for sql in (runs, spend, prevented) for row in self._rows(sql, wanted)]

    def cost_by(self, dimension: Dimension, wanted: TraceFilter, limit: int) -> list[Row]:
        """First the sums of all calls, with a `key` of None, and then the costliest."""
        key = _KEYS[dimension]
        sql = f"""SELECT if(grouping(digest) = 1, NULL, any({key})) AS key, count() AS calls,
                countIf(no_price) AS unpriced, sum(read) AS tokens_in, sum(written) AS tokens_out, {_SPEND} AS spend
            FROM {_MODEL_CALLS} WHERE {_of_calls(wanted)} GROUP BY GROUPING SETS ((cityHash64({key}) AS digest), ())
            ORDER BY key IS NOT NULL, spend DESC NULLS LAST, calls DESC, key LIMIT {limit + 1:d}"""
        return self._rows(sql, wanted)

    def _rows(self, sql: str, wanted: TraceFilter) -> list[Row]:
        labels = {"service": wanted.service, "environment": wanted.environment}
        return self._database.rows(f"{sql} {LATEST}", since=ms(wanted.since), until=ms(wanted.until), **labels)


def _of_calls(wanted: TraceFilter) -> str:
    where = ["received_ms >= {since:UInt64}", _IN_RANGE]
    where += [f"{SERVICE} = {{service:String}}"] if wanted.service else []
    where += [f"{ENVIRONMENT} = {{environment:String}}"] if wanted.environment else []
    return " AND ".join(where)
