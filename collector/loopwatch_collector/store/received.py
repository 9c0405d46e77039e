"""What was received when, without what was imported.

Each query has an upper bound, since a clock that stepped back leaves rows in the future.
"""

from collections.abc import Sequence

from loopwatch_collector.store.database import Database, chunks, ms


class ReceivedStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def inserts(self, after: float, until: float, limit: int) -> list[tuple[int, int]]:
        """(time received in ms, rows) of each insert, oldest first."""
        sql = """SELECT received_ms, count() AS n FROM span_facts
            WHERE received_ms > {after:UInt64} AND received_ms <= {until:UInt64} AND NOT imported
            GROUP BY received_ms ORDER BY received_ms LIMIT {limit:UInt32}"""
        rows = self._database.rows(sql, after=ms(after), until=ms(until), limit=limit)
        return [(row["received_ms"], row["n"]) for row in rows]

    def span_counts(self, trace_ids: Sequence[str]) -> dict[str, int]:
        """A span that was sent twice counts twice."""
        sql = "SELECT trace_id, count() AS n FROM span_facts WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id"
        rows = (row for some in chunks(trace_ids) for row in self._database.rows(sql, ids=some))
        return dict.fromkeys(trace_ids, 0) | {row["trace_id"]: row["n"] for row in rows}

    def last_heard(self, since: float, now: float) -> dict[str, float]:
        """By service. It is 0 for one whose spans all lie in the future."""
        sql = """SELECT service, maxIf(received_ms, received_ms <= {now:UInt64}) AS at FROM span_facts
            WHERE received_ms > {since:UInt64} AND NOT imported GROUP BY service"""
        return {row["service"]: row["at"] / 1000 for row in self._database.rows(sql, since=ms(since), now=ms(now))}
