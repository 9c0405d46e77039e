"""Problems as pages show them, summed from their alerts. So retention and erasure leave no sum behind."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct, convert

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.store.alerts import AlertFilter, Outgrown, conditions
from loopwatch_alerts.store.problems import during
from loopwatch_collector.store.database import Database, Row, chunks, ms

MAX_VERSIONS = 20
_OWN_ALERTS = "alert_records FINAL WHERE problem_id = {id:String} AND state != 'retracted'"


class Summary(Struct, frozen=True):
    """Of a problem's alerts in a range, unless a field says otherwise."""

    id: str
    severity: Severity  # the highest of its alerts
    first_seen: float  # also before the range
    first_version: str  # the service's at that time
    last_seen: float
    latest_alert_id: str
    open_alerts: int
    alerts_with_unknown_waste: int


class Affected(Struct, frozen=True):
    runs: int = 0
    users: int = 0


class ProblemSummaries:
    def __init__(self, database: Database, outgrown: Outgrown) -> None:
        self._database, self._outgrown = database, outgrown

    def matching(self, wanted: AlertFilter) -> list[Summary]:
        """The problems with an alert that matches, each summed over all its alerts in that range."""
        (where, parameters), (in_range, times) = conditions(replace(wanted, since=0), self._outgrown), during(wanted)
        sql = f"""WITH ({in_range}) AS counts
            SELECT problem_id, argMaxIf(severity, indexOf(['warning', 'critical'], severity), counts) AS highest,
                min(created_ms) / 1000 AS first_seen, argMin(version, (created_ms, began_ms)) AS first_version,
                maxIf(created_ms, counts) / 1000 AS last_seen,
                argMaxIf(id, (created_ms, id), counts) AS latest_alert_id,
                countIf(counts AND state = 'open') AS open_alerts,
                countIf(counts AND wasted_usd IS NULL) AS alerts_with_unknown_waste
            FROM alert_records FINAL WHERE state != 'retracted'
            GROUP BY problem_id HAVING countIf(counts AND {where}) > 0"""
        rows = self._database.rows(sql, **parameters, **times)
        return [convert(row | {"id": row["problem_id"], "severity": row["highest"]}, Summary) for row in rows]

    def affected(self, problem_ids: Sequence[str], scope: AlertFilter) -> dict[str, Affected]:
        """An alert whose traces have no totals counts as one run."""
        in_range, parameters = during(scope)
        traces = f"""SELECT problem_id, trace_ids[1] AS first_trace, arrayJoin(trace_ids) AS trace_id
            FROM alert_records FINAL WHERE problem_id IN {{ids:Array(String)}} AND {in_range}"""
        sql = f"""SELECT problem_id, uniqExactIf(known_user, known_user != '') AS users,
                uniqExactIf(if(run = '', trace_id, run), run != '' OR trace_id = first_trace) AS runs
            FROM ({traces}) AS alerted LEFT JOIN (
                SELECT trace_id, argMax(run_id, revision) AS run, argMax(user, revision) AS known_user
                FROM trace_totals WHERE trace_id IN (SELECT trace_id FROM ({traces})) GROUP BY trace_id
            ) AS totals USING trace_id GROUP BY problem_id"""
        rows = (row for some in chunks(problem_ids) for row in self._database.rows(sql, ids=some, **parameters))
        return dict.fromkeys(problem_ids, Affected()) | {row["problem_id"]: convert(row, Affected) for row in rows}

    def versions(self, problem_ids: Sequence[str], scope: AlertFilter) -> dict[str, list[Row]]:
        """The latest of each problem, newest first, with their alerts counted."""
        in_range, parameters = during(scope)
        sql = f"""SELECT problem_id, version, count() AS alert_count, min(created_ms) / 1000 AS first_seen
            FROM alert_records FINAL
            WHERE problem_id IN {{ids:Array(String)}} AND {in_range} AND version != ''
            GROUP BY problem_id, version ORDER BY first_seen DESC, version LIMIT {MAX_VERSIONS} BY problem_id"""
        found: dict[str, list[Row]] = {each: [] for each in problem_ids}
        for some in chunks(problem_ids):
            for row in self._database.rows(sql, ids=some, **parameters):
                found[row["problem_id"]].append(row)
        return found

    def trend(self, problem_id: str, since: float, step: int) -> dict[int, int]:
        """New alerts in each step of so many seconds."""
        sql = f"""SELECT intDiv(created_ms, {step * 1000:d}) * {step:d} AS at, count() AS alerts
            FROM {_OWN_ALERTS} AND created_ms >= {{since:UInt64}} GROUP BY at"""
        return {row["at"]: row["alerts"] for row in self._database.rows(sql, id=problem_id, since=ms(since))}

    def worst_alert_ids(self, problem_id: str, limit: int) -> list[str]:
        """One for each trace."""
        sql = f"""SELECT id FROM {_OWN_ALERTS} ORDER BY wasted_usd DESC, cost_usd DESC, created_ms DESC, id
            LIMIT 1 BY if(empty(trace_ids), id, trace_ids[1]) LIMIT {limit:d}"""
        return [row["id"] for row in self._database.rows(sql, id=problem_id)]

    def latest_alert_ids(self) -> dict[str, str]:
        """By problem."""
        sql = """SELECT problem_id, argMax(id, (created_ms, id)) AS latest FROM alert_records FINAL
            WHERE state != 'retracted' GROUP BY problem_id"""
        return {row["problem_id"]: row["latest"] for row in self._database.rows(sql)}

    def policies(self, problem_id: str) -> dict[str, str]:
        """The version of the settings that last found each of its alerts, the costliest first."""
        sql = f"SELECT id, JSONExtractString(body, 'policy') AS policy FROM {_OWN_ALERTS} ORDER BY cost_usd DESC, id"
        return {row["id"]: row["policy"] for row in self._database.rows(sql, id=problem_id)}
