"""Stores a row for each trace and for each call. Pages, periodic rules and users' SQL read these."""

from collections.abc import Iterable, Sequence

import msgspec

from loopwatch_collector.model.totals import CallRow, TotalsRow
from loopwatch_collector.store.database import Database, Row, chunks, ms
from loopwatch_collector.store.span_tables import OF_TRACES

# The newest version of each row. Versions share a partition, so partitions need no merging with each other.
LATEST = "SETTINGS do_not_merge_across_partitions_select_final = 1, max_threads = 4"
CALLS = "calls AS c FINAL WHERE NOT is_deleted"
BUCKET = 60  # seconds
SLICE_MS = 3_600_000  # a slice holds the traces that were first received in one hour

_decode_calls = msgspec.json.Decoder(CallRow).decode_lines


class TotalsStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, traces: Sequence[TotalsRow], calls: Sequence[CallRow]) -> None:
        """Calls go first, since a trace's new row tells budgets to read them."""
        self._database.insert("calls", calls)
        self._database.insert("trace_totals", traces)

    def calls_of(self, trace_ids: Iterable[str]) -> list[CallRow]:
        sql = f"""SELECT * EXCEPT revision FROM {CALLS} AND {OF_TRACES}
            SETTINGS output_format_json_named_tuples_as_objects = 0"""
        answers = (self._database.raw(sql, "JSONEachRow", ids=some) for some in chunks(trace_ids))
        return [call for answer in answers for call in _decode_calls(answer)]

    def slice_versions(self) -> dict[int, int]:
        """For each slice, a number that changes when any server writes to it or erases from it."""
        sql = f"""SELECT intDiv(first_received_ms, {SLICE_MS}) AS slice, sum(intHash64(revision)) AS version
            FROM trace_totals GROUP BY slice"""
        return {row["slice"]: row["version"] for row in self._database.rows(sql)}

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
                    AND NOT imported
                GROUP BY service, environment, cityHash64(run_id)
            ) GROUP BY service, environment, version, at {LATEST}"""
        return self._database.rows(sql, since=ms(since), until=ms(until), trouble=list(trouble))
