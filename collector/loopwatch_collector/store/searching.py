"""Finds ids and tools' names among all that is kept. Each row has its `id` as stored, and how well it `fit`."""

from collections.abc import Iterable
from typing import Literal

from loopwatch_collector.runs.joining import CALL
from loopwatch_collector.store.database import Database, Row, number_array
from loopwatch_collector.store.erasures import key_digest
from loopwatch_collector.store.typed_ids import TypedId, best_fitting

Label = Literal["conversation", "user"]
Listed = Literal["tools.name", "models.model"]
# No query here needs FINAL: an id in an older revision of a row is still that trace's.
_THREADS = "SETTINGS max_threads = 4"


class Searcher:
    def __init__(self, database: Database) -> None:
        self._database = database

    def traces(self, typed: TypedId, limit: int) -> list[Row]:
        sql = f"""SELECT trace_id AS id, {typed.fit("trace_id")} AS fit, service, name, received_ms FROM trace_totals
            WHERE {typed.matches_id("trace_id")} AND page = 0 ORDER BY fit, revision DESC LIMIT 1 BY trace_id"""
        return self._best(sql, typed, limit)

    def calls(self, typed: TypedId, limit: int) -> list[Row]:
        """The newest first. Only the ids are read of every trace, and the rest only of those that match."""
        holders = f"""SELECT trace_id, {typed.fit("id")} AS fit FROM trace_totals ARRAY JOIN tools.call_id AS id
            WHERE {typed.matches_id("id")} ORDER BY fit, received_ms DESC"""
        ids = list({row["trace_id"] for row in self._best(holders, typed, 4 * limit)})
        sql = f"""SELECT id, {typed.fit("id")} AS fit, trace_id, span_id, service, tool, received_ms
            FROM trace_totals FINAL
            ARRAY JOIN tools.call_id AS id, tools.span_id AS span_id, tools.name AS tool, tools.start_ns AS began
            WHERE trace_id IN {{ids:Array(String)}} AND {typed.matches_id("id")}
            ORDER BY fit, received_ms DESC, began DESC"""
        return self._best(sql, typed, limit, ids=ids) if ids else []

    def call_ids(self, typed: TypedId, limit: int) -> list[Row]:
        sql = f"""SELECT id, {typed.fit("id")} AS fit FROM trace_totals ARRAY JOIN tools.call_id AS id
            WHERE {typed.matches_id("id")} GROUP BY id ORDER BY fit"""
        return self._best(sql, typed, limit)

    def traces_joined_by(self, call_ids: Iterable[str], limit: int) -> list[str]:
        """Those that hold a whole, random call id anywhere, even where no tool call of their totals has it."""
        services = [
            row["service"] for row in self._database.rows("SELECT DISTINCT service FROM trace_totals LIMIT 1000")
        ]
        keys = {key_digest(f"{CALL}{service} {call_id}") for call_id in call_ids for service in services}
        sql = f"""SELECT trace_id FROM trace_keys WHERE key IN {{keys:Array(UInt64)}}
            GROUP BY trace_id ORDER BY min(start_s), trace_id LIMIT {limit:d}"""
        return [row["trace_id"] for row in self._database.rows(sql, keys=number_array(keys))] if keys else []

    def labelled(self, label: Label, typed: TypedId, limit: int) -> list[Row]:
        """Conversations or users, each with its latest trace."""
        sql = f"""SELECT {label} AS id, {typed.fit(label)} AS fit, max(received_ms) AS last_ms FROM trace_totals
            WHERE {typed.matches_id(label)} GROUP BY id ORDER BY fit, last_ms DESC, id"""
        found = {row["id"]: row for row in self._best(sql, typed, limit)}
        sql = f"""SELECT {label} AS id, uniqExact(run_id) AS runs, min(received_ms) AS first_ms,
                argMax(trace_id, received_ms) AS latest, argMax(service, received_ms) AS latest_service
            FROM trace_totals FINAL WHERE page = 0 AND {label} IN {{ids:Array(String)}} GROUP BY id {_THREADS}"""
        rows = [found[row["id"]] | row for row in self._database.rows(sql, ids=list(found))] if found else []
        return sorted(rows, key=lambda row: (-row["last_ms"], row["id"]))

    def named(self, column: Listed, typed: TypedId, limit: int) -> list[Row]:
        """Tools or models, by any part of the name. Every fit is returned, the best first."""
        sql = f"""SELECT id, {typed.fit("id")} AS fit, first_ms, last_ms FROM (
                SELECT id, min(received_ms) AS first_ms, max(received_ms) AS last_ms
                FROM trace_totals ARRAY JOIN {column} AS id GROUP BY id
            ) WHERE {typed.matches_name("id")} ORDER BY fit, id LIMIT {limit:d} {_THREADS}"""
        return self._database.rows(sql, **typed.parameters)

    def _best(self, sql: str, typed: TypedId, limit: int, **parameters: object) -> list[Row]:
        return best_fitting(self._database.rows(f"{sql} LIMIT {limit:d} {_THREADS}", **typed.parameters, **parameters))
