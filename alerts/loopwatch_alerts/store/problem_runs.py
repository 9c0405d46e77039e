"""Counts the runs that had a problem, and those that could have, on each side of its resolution."""

from collections.abc import Sequence

from msgspec import Struct, convert

from loopwatch_alerts.model.alert import Alert
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.store.database import Database, ms
from loopwatch_collector.store.totals import LATEST

_ALERTS = "alert_records FINAL WHERE state != 'retracted'"
_OWN_ALERTS = f"{_ALERTS} AND problem_id = {{problem:String}}"
_ALERTED_TRACES = f"SELECT arrayJoin(trace_ids) FROM {_OWN_ALERTS}"
_SIBLINGS_TRACES = f"""SELECT arrayJoin(trace_ids) FROM {_ALERTS} AND problem_id != {{problem:String}}
    AND service = {{service:String}} AND environment = {{environment:String}} AND rule IN {{rules:Array(String)}}
    AND tool IN ({{tool:String}}, '')"""
# A service also runs as a guest in the traces of others. A trace is dated as `Alert.began` is.
_TRACES = f"""WITH service = {{service:String}} AND environment = {{environment:String}} AS is_own,
        arrayFirst(g -> g.1 = {{service:String}} AND g.2 = {{environment:String}}, guest_versions).3 AS guest_version
    SELECT run_id, received_ms, task.is_finished AS ends_task, if(is_own, version, guest_version) AS own_version,
        if(start_ns = 0, first_received_ms, least(intDiv(start_ns, 1000000), first_received_ms)) AS began_ms,
        arrayExists((is_tool, name) -> is_tool AND name = {{tool:String}}, callees.is_tool, callees.name) AS has_tool,
        trace_id IN ({_ALERTED_TRACES} AND began_ms <= {{resolved:UInt64}}) AS had_it_before,
        trace_id IN ({_ALERTED_TRACES} AND began_ms > {{resolved:UInt64}}) AS had_it_since,
        trace_id IN ({_SIBLINGS_TRACES}) AS had_sibling
    FROM trace_totals FINAL WHERE first_received_ms >= {{since:UInt64}} AND llm_calls + tool_calls + prevented_calls > 0
        AND (is_own OR arrayExists(g -> g.1 = {{service:String}} AND g.2 = {{environment:String}}, guests))"""
# A run with an alert is on that alert's side, so that these counts agree with whether the problem came back.
_RUNS = f"""SELECT min(began_ms) AS run_began_ms, max(has_tool) AS is_caller, max(had_sibling) AS has_sibling,
        max(had_it_before OR had_it_since) AS is_affected,
        max(had_it_since) OR (NOT is_affected AND run_began_ms > {{resolved:UInt64}}) AS run_is_since,
        is_affected OR argMax(ends_task, began_ms) OR max(received_ms) < {{idle:UInt64}} AS is_known,
        argMax(own_version, (had_it_since, had_it_before, -began_ms)) AS run_version
    FROM ({_TRACES}) GROUP BY cityHash64(run_id)"""
_COUNTS = f"""SELECT toBool(run_is_since) AS is_since, run_version AS version, min(run_began_ms) / 1000 AS first_began,
        countIf(is_known) AS runs, countIf(is_known AND is_caller) AS callers, countIf(is_affected) AS affected,
        countIf(is_affected AND is_caller) AS affected_callers, countIf(NOT is_known) AS running,
        countIf(has_sibling) AS with_other_cause
    FROM ({_RUNS}) GROUP BY is_since, version ORDER BY first_began, version {LATEST}"""


class EarlierAlerts(Struct, frozen=True):
    """A problem's alerts from before its resolution."""

    last_began: float  # 0 if none is kept
    versions: set[str]


class VersionRuns(Struct, frozen=True):
    """One version's runs on one side of a resolution. A run that is still going counts only once it has the problem."""

    is_since: bool
    version: str
    first_began: float
    runs: int
    callers: int  # of the problem's tool
    affected: int
    affected_callers: int
    running: int
    with_other_cause: int  # an alert of a like rule, on the same tool or on none


class ProblemRuns:
    def __init__(self, database: Database) -> None:
        self._database = database

    def earlier_alerts(self, problem_id: str, resolved_at: float) -> EarlierAlerts:
        sql = f"""SELECT max(began_ms) / 1000 AS last_began, groupUniqArray(version) AS versions
            FROM {_OWN_ALERTS} AND began_ms <= {{resolved:UInt64}}"""
        return convert(self._database.rows(sql, problem=problem_id, resolved=ms(resolved_at))[0], EarlierAlerts)

    def by_version(
        self, alert: Alert, like_rules: Sequence[str], since: float, resolved_at: float, now: float
    ) -> list[VersionRuns]:
        """The runs of the service and environment of this alert's problem, the earliest version first."""
        labels = {"service": alert.service, "environment": alert.environment, "rules": list(like_rules)}
        times = {"since": ms(since), "resolved": ms(resolved_at), "idle": ms(now - IDLE)}
        rows = self._database.rows(_COUNTS, problem=alert.problem_id, tool=alert.tool or "", **labels, **times)
        return convert(rows, list[VersionRuns])
