"""Each service's blind spots as they stand now. One goes once enough clean runs have followed its last sighting."""

from collections import Counter

from loopwatch_collector.model.totals import Sighting
from loopwatch_collector.runs.blind_spots import LOSSES, OF_TOOL_CALLS, Activity, Coverage, coverage
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

CLEAN_RUNS = 3
MOST_FOLLOWED = 30  # sightings of one service for which clean runs are counted; any others stay
_ROWS = """trace_totals FINAL {join} WHERE page = 0 AND received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
    AND first_received_ms <= {{begun:UInt64}}
    AND ({{environment:String}} = '' OR environment = {{environment:String}})"""
_SIGHTINGS = f"""SELECT service, environment, spot.kind AS kind, spot.stack AS stack, spot.model AS detail,
        count() AS traces, uniq(run_id) AS runs,
        min((received_ms, start_ns)) AS first_at, max((received_ms, start_ns)) AS last_at
    FROM {_ROWS.format(join="ARRAY JOIN blind_spots AS spot")} GROUP BY service, environment, kind, stack, detail"""
# A run counts only if it could have shown the same blind spot.
_FOLLOWED = f"""SELECT service, environment, kind, stack, detail, any(runs) AS blind_runs, any(last_at).1 AS last_ms,
        uniqIf(run_id, at <= last_at) AS runs_until, uniq(run_id) AS all_runs
    FROM (
        SELECT service, environment, run_id, (received_ms, start_ns) AS at, llm_calls, tool_calls, scopes, blind_spots
        FROM {_ROWS.format(join="")}
    ) AS totals JOIN (
        SELECT * FROM ({_SIGHTINGS}) WHERE kind NOT IN {{losses:Array(String)}}
        ORDER BY traces DESC LIMIT {MOST_FOLLOWED} BY service
    ) AS sighted USING (service, environment)
    WHERE at >= first_at AND (has(blind_spots, (kind, stack, detail)) OR multiIf(
        kind = 'uninstrumented', has(scopes, detail), kind IN {{of_tools:Array(String)}}, tool_calls > 0, llm_calls > 0
    ))
    GROUP BY service, environment, kind, stack, detail"""
_ACTIVITY = f"""SELECT service, any(environment) AS its_environment, count() AS traces, sum(llm_calls) AS models,
        sum(tool_calls + prevented_calls) AS tools, sum(output_tokens) AS tokens
    FROM {_ROWS.format(join="")} GROUP BY service ORDER BY traces DESC LIMIT 2000"""
Place = tuple[str, str, Sighting]  # with its service and environment


class CoverageStore:
    def __init__(self, database: Database, environment: str = "") -> None:
        self._database, self._environment = database, environment

    def between(self, since: float, until: float, begun_by: float = 2**40) -> Coverage:
        times = {"since": ms(since), "until": ms(until), "begun": ms(begun_by)}
        sighted, gone = self._sightings(times)
        services = {
            row["service"]: Activity(row["its_environment"], row["traces"], row["models"], row["tools"], row["tokens"])
            for row in self._rows(f"{_ACTIVITY} {LATEST}", **times)
        }
        traces: Counter[tuple[str, Sighting]] = Counter()
        for (service, environment, sighting), count in reversed(sighted.items()):
            if (service, environment, sighting) not in gone:
                traces[service, sighting] += count
                services.setdefault(service, Activity()).environment = environment
        return coverage(traces, services)

    def gone(self, since: float, until: float) -> dict[tuple[str, Sighting], int]:
        """What had gone by `until` in all of a service's environments, with when it was last received, in ms."""
        sighted, gone = self._sightings({"since": ms(since), "until": ms(until), "begun": ms(until)})
        staying = {(service, sighting) for service, _, sighting in sighted.keys() - gone.keys()}
        in_order = sorted(gone.items(), key=lambda each: each[1])
        return {(service, seen): at for (service, _, seen), at in in_order if (service, seen) not in staying}

    def _sightings(self, times: dict[str, int]) -> tuple[dict[Place, int], dict[Place, int]]:
        """The traces with each, the most first; and for those that have gone, the time of the last."""
        sighted = self._rows(f"{_SIGHTINGS} ORDER BY traces DESC LIMIT 2000 {LATEST}", **times)
        kinds = {"losses": list(LOSSES), "of_tools": list(OF_TOOL_CALLS)}
        followed = self._rows(f"{_FOLLOWED} {LATEST}", **times, **kinds) if sighted else []
        gone = {_place(row): row["last_ms"] for row in followed if _has_gone(row)}
        return {_place(row): row["traces"] for row in sighted}, gone

    def _rows(self, sql: str, **parameters: object) -> list[Row]:
        return self._database.rows(sql, environment=self._environment, **parameters)


def _place(row: Row) -> Place:
    return row["service"], row["environment"], (row["kind"], row["stack"], row["detail"])


def _has_gone(row: Row) -> bool:
    """One that shows in every tenth run is not gone after three, so it takes three times its usual gap."""
    usual_gap = (row["runs_until"] - row["blind_runs"]) / row["blind_runs"]
    return bool(row["all_runs"] - row["runs_until"] >= CLEAN_RUNS * max(usual_gap, 1))
