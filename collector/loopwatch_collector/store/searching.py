"""Finds ids and tools' names among all that is kept. Each row has its `id` as stored, and how well it `fit`."""

import re
from collections.abc import Iterable
from typing import Literal

from loopwatch_collector.runs.joining import CALL
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Database, Row, number_array
from loopwatch_collector.store.erasures import key_digest
from loopwatch_collector.store.span_tables import OF_TRACES
from loopwatch_collector.store.totals import CALLS, LATEST
from loopwatch_collector.store.typed_ids import TypedId, best_fitting

Label = Literal["conversation", "user"]
_SPAN_ID = re.compile("[0-9a-f]{16}")
ALL_KEPT = TraceFilter(since=0)


def _labels_of_trace(label: Label) -> str:
    """Its own, and any other that one of its model calls has."""
    return f"arrayPushFront(other_{label}s, {label})"


class Searcher:
    def __init__(self, database: Database) -> None:
        self._database = database

    def traces(self, typed: TypedId, limit: int) -> list[Row]:
        sql = f"""SELECT trace_id, {typed.fit("trace_id")} AS fit, service, name, received_ms FROM trace_totals
            WHERE {typed.matches_id("trace_id")} ORDER BY fit, revision DESC LIMIT 1 BY trace_id"""
        return self._best(sql, typed, limit)

    def spans(self, typed: TypedId, limit: int) -> list[Row]:
        """Only by a whole id, since every span's is read."""
        span_id = typed.spellings[-1].lower()
        sql = f"""SELECT trace_id, span_id, service, received_ms, JSONExtractString(facts, 'name') AS name
            FROM span_facts PREWHERE span_id = {{span_id:String}} WHERE NOT is_log
            ORDER BY received_ms DESC LIMIT 1 BY trace_id LIMIT {limit:d}"""
        return self._database.rows(sql, span_id=span_id) if _SPAN_ID.fullmatch(span_id) else []

    def call_holders(self, typed: TypedId, limit: int, scope: TraceFilter = ALL_KEPT) -> list[Row]:
        """The newest traces with such a call. Only the call ids are read, since every trace's are."""
        sql = f"""SELECT trace_id, {typed.fit("call_id")} AS fit FROM calls
            WHERE received_ms >= {{since:UInt64}} AND first_received_ms <= {{until:UInt64}}
                AND ({{service:String}} = '' OR service = {{service:String}}) AND {typed.matches_id("call_id")}
            ORDER BY fit, received_ms DESC"""
        return self._best(sql, typed, limit, **scope.parameters)

    def calls(self, typed: TypedId, limit: int) -> list[Row]:
        # A call is there once for each of its revisions that has not been merged away.
        return self.calls_in(list({row["trace_id"] for row in self.call_holders(typed, 4 * limit)}), typed, limit)

    def calls_in(self, ids: list[str], typed: TypedId, limit: int) -> list[Row]:
        sql = f"""SELECT call_id AS id, {typed.fit("id")} AS fit, trace_id, span_id, service, name AS tool, received_ms
            FROM {CALLS} AND {OF_TRACES} AND {typed.matches_id("id")}
            ORDER BY fit, received_ms DESC, start_ns DESC"""
        return self._best(sql, typed, limit, ids=ids) if ids else []

    def traces_joined_by(self, call_ids: Iterable[str], limit: int) -> list[str]:
        """Those that hold a whole, random call id anywhere, even where no row of a tool call has it."""
        services = [
            row["service"] for row in self._database.rows("SELECT DISTINCT service FROM trace_totals LIMIT 1000")
        ]
        keys = {key_digest(f"{CALL}{service} {call_id}") for call_id in call_ids for service in services}
        sql = f"""SELECT trace_id FROM trace_keys WHERE key IN {{keys:Array(UInt64)}}
            GROUP BY trace_id ORDER BY min(start_s), trace_id LIMIT {limit:d}"""
        return [row["trace_id"] for row in self._database.rows(sql, keys=number_array(keys))] if keys else []

    def labels(self, label: Label, typed: TypedId, limit: int) -> list[Row]:
        sql = f"""SELECT id, {typed.fit("id")} AS fit, max(received_ms) AS last_ms
            FROM trace_totals ARRAY JOIN {_labels_of_trace(label)} AS id
            WHERE {typed.matches_id("id")} GROUP BY id ORDER BY fit, last_ms DESC, id"""
        return self._best(sql, typed, limit)

    def labelled(self, label: Label, typed: TypedId, limit: int) -> list[Row]:
        """Conversations or users, each with its number of runs and its latest trace."""
        found = {row["id"]: row for row in self.labels(label, typed, limit)}
        sql = f"""SELECT id, uniqExact(run_id) AS runs, min(received_ms) AS first_ms,
                argMax(trace_id, received_ms) AS latest, argMax(service, received_ms) AS latest_service
            FROM trace_totals FINAL ARRAY JOIN {_labels_of_trace(label)} AS id
            WHERE id IN {{ids:Array(String)}} GROUP BY id {LATEST}"""
        rows = [found[row["id"]] | row for row in self._database.rows(sql, ids=list(found))] if found else []
        return sorted(rows, key=lambda row: (-row["last_ms"], row["id"]))

    def named(self, kind: Literal["tool", "model"], typed: TypedId, limit: int) -> list[Row]:
        """Tools or models, by any part of the name. Every fit is returned, the best first."""
        sql = f"""SELECT id, {typed.fit("id")} AS fit, first_ms, last_ms FROM (
                SELECT id, min(received_ms) AS first_ms, max(received_ms) AS last_ms
                FROM trace_totals ARRAY JOIN callees.name AS id, callees.is_tool AS is_tool
                WHERE is_tool = {kind == "tool":d} GROUP BY id
            ) WHERE {typed.matches_name("id")} ORDER BY fit, id LIMIT {limit:d} {LATEST}"""
        return self._database.rows(sql, **typed.parameters)

    def _best(self, sql: str, typed: TypedId, limit: int, **parameters: object) -> list[Row]:
        return best_fitting(self._database.rows(f"{sql} LIMIT {limit:d} {LATEST}", **typed.parameters, **parameters))
