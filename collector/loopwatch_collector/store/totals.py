"""One row for each trace, with every call counted once. Pages, windows and users' SQL read these."""

from collections.abc import Mapping, Sequence

from loopwatch_collector.model.totals import TotalsRow
from loopwatch_collector.store.database import Database, Row, ms

# The newest version of each row. Versions share a partition, so partitions need no merging with each other.
LATEST = "SETTINGS do_not_merge_across_partitions_select_final = 1, max_threads = 4"
BUCKET = 60  # seconds


class TotalsStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, rows: Sequence[TotalsRow]) -> None:
        self._database.insert("trace_totals", rows)

    def trace_ids(self, since: float) -> list[str]:
        sql = f"""SELECT trace_id FROM trace_totals FINAL WHERE received_ms >= {{since:UInt64}}
            AND llm_calls + tool_calls + errors > 0 ORDER BY run_id {LATEST}"""
        return [row["trace_id"] for row in self._database.rows(sql, since=ms(since))]

    def run_tallies(self, since: float, until: float, trouble: Sequence[str]) -> list[Row]:
        """Runs, and troubled runs, by the minute in which they ended."""
        sql = f"""SELECT service, environment, version, at, count() AS runs, countIf(bad) AS troubled FROM (
                SELECT service, environment, any(version) AS version,
                    max(hasAny(rules, {{trouble:Array(String)}})) AS bad,
                    intDiv(max(least(intDiv(end_ns, 1000000), received_ms)), {BUCKET * 1000}) * {BUCKET} AS at
                FROM trace_totals FINAL
                WHERE received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}} AND llm_calls + tool_calls > 0
                GROUP BY service, environment, cityHash64(run_id)
            ) GROUP BY service, environment, version, at {LATEST}"""
        return self._database.rows(sql, since=ms(since), until=ms(until), trouble=list(trouble))

    def spend(self, by: str, since: float, until: float, at_least: float, scope: Mapping[str, str]) -> list[Row]:
        """Dollars by the minute, for each value of `by` that reaches `at_least` in all. `scope` holds patterns."""
        column = {"service": "service", "model": "called", "user": "user", "conversation": "conversation"}[by]
        sql = f"""SELECT subject, topKWeighted(1)(service, toUInt64(usd * 1e9) + 1)[1] AS top_service,
                if(uniqExact(environment) = 1, any(environment), '') AS only_environment,
                sumMap([intDiv(at_ms, {BUCKET * 1000}) * {BUCKET}], [usd]) AS by_minute
            FROM (
                SELECT {column} AS subject, service, environment, at_ms, usd FROM trace_totals FINAL
                ARRAY JOIN models.model AS called, models.received_ms AS at_ms, models.cost_usd AS usd
                WHERE received_ms >= {{since:UInt64}} AND at_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
                    AND match(service, {{service:String}}) AND match(environment, {{environment:String}})
            ) WHERE subject != '' GROUP BY subject HAVING sum(usd) > {{at_least:Float64}}
            ORDER BY sum(usd) DESC LIMIT 1000 {LATEST}"""
        return self._database.rows(sql, since=ms(since), until=ms(until), at_least=at_least, **scope)
