"""Runs, spend and tokens for the overview and the cost page."""

from typing import Literal

from loopwatch_collector.store.browsing import CONDITIONS, HAS_CALLS, TraceFilter, calls_within
from loopwatch_collector.store.database import Database, Row
from loopwatch_collector.store.totals import CALLS, LATEST

Dimension = Literal["service", "model", "user", "conversation"]


class Figures:
    def __init__(self, database: Database) -> None:
        self._database = database

    def over_time(self, wanted: TraceFilter, step: int) -> list[Row]:
        """Runs, spend and prevented calls in each step of so many seconds. A step can have a row of each."""
        labels = [CONDITIONS[name] for name in ("service", "environment") if getattr(wanted, name)]
        began = ["first_received_ms BETWEEN {since:UInt64} AND {until:UInt64}", "trace_id = run_id", HAS_CALLS, *labels]
        runs = f"""SELECT intDiv(first_received_ms, {step * 1000:d}) * {step:d} AS at, count() AS runs
            FROM trace_totals FINAL WHERE {" AND ".join(began)} GROUP BY at"""
        calls = f"""SELECT intDiv(received_ms, {step * 1000:d}) * {step:d} AS at, sum(cost_usd) AS spend_usd,
                countIf(c.unpriced) AS unpriced, countIf(c.prevented) AS prevented
            FROM {CALLS} AND {calls_within(wanted)} GROUP BY at"""
        return [row for sql in (runs, calls) for row in self._rows(sql, wanted)]

    def cost_by(self, dimension: Dimension, wanted: TraceFilter, limit: int) -> list[Row]:
        """First the sums of all calls, with a `key` of None, and then the costliest."""
        key = "name" if dimension == "model" else dimension
        sql = f"""SELECT if(grouping(digest) = 1, NULL, any({key})) AS key, count() AS calls,
                countIf(c.unpriced) AS unpriced, sum(input_tokens) AS tokens_in, sum(output_tokens) AS tokens_out,
                sum(cost_usd) AS spend, sumIf(input_tokens, embeds) AS embedded,
                sumIf(input_tokens, cached_tokens IS NOT NULL) AS reported, sum(ifNull(cached_tokens, 0)) AS cached
            FROM {CALLS} AND NOT is_tool AND {calls_within(wanted)}
            GROUP BY GROUPING SETS ((cityHash64({key}) AS digest), ())
            ORDER BY key IS NOT NULL, spend DESC NULLS LAST, calls DESC, key LIMIT {limit + 1:d}"""
        return self._rows(sql, wanted)

    def _rows(self, sql: str, wanted: TraceFilter) -> list[Row]:
        return self._database.rows(f"{sql} {LATEST}", **wanted.parameters)
