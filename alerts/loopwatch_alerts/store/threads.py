"""The stored threads of each channel, and the queries that keep their messages up to date."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.threads import Thread
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.database import Database, chunks

_OWN_ALERTS = "alert_records FINAL WHERE problem_id = {id:String}"


class Scope(NamedTuple):
    """Whose threads they are: an entry of the settings, and the Slack channel as that entry spells it."""

    name: str
    channel: str

    def key(self, problem_id: str) -> str:
        return f"{stable_id(self.name)} {stable_id(self.channel)} {problem_id}"


class ProblemRevisions(NamedTuple):
    """Sums of revisions, which change with any row that is added, replaced or deleted."""

    alerts: int
    history: int
    latest_alert_id: str


class ProblemAlerts(NamedTuple):
    """The alerts that a problem's message may show."""

    running_count: int
    running: list[str]  # the costliest of those that nobody has asked to stop
    stopped: list[str]  # those that were last asked to stop


class ThreadStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._notes = Notes(database, "thread", Thread)

    def take_over(self, scope: Scope, names_in_use: Collection[str], now: float) -> dict[str, Thread]:
        """Its threads by problem id, with those from before its entry was renamed or given the channel's ID."""
        others = {stable_id(name) for name in names_in_use if name != scope.name}
        own, moved = {}, {}
        for key, thread in self._notes.all().items():
            name, channel, problem_id = key.split()
            is_same_channel = channel == stable_id(scope.channel) or thread.message.channel == scope.channel
            if key == scope.key(problem_id):
                own[problem_id] = thread
            elif is_same_channel and name not in others:
                moved[key] = problem_id, thread
        taken = {problem_id: thread for problem_id, thread in moved.values() if problem_id not in own}
        self._notes.put_all({scope.key(problem_id): thread for problem_id, thread in taken.items()}, now)
        self._notes.erase(moved)
        return own | taken

    def put(self, scope: Scope, problem_id: str, thread: Thread, keep_from: float) -> None:
        self._notes.put(scope.key(problem_id), thread, keep_from)

    def has(self, scope: Scope, problem_id: str) -> bool:
        return self._notes.get(scope.key(problem_id)) is not None

    def erase(self, scope: Scope, problem_id: str) -> None:
        self._notes.erase([scope.key(problem_id)])

    def expire(self, cutoff: float) -> None:
        self._notes.expire(cutoff)

    def problems_version(self) -> object:
        """Differs whenever `revisions` may. It makes no query."""
        return self._database.version("alert_records", "histories", "orders")

    def revisions(self, problem_ids: Iterable[str]) -> dict[str, ProblemRevisions]:
        """Problems with no stored alert are left out. The latest alert is a retracted one only if all are."""
        sql = """SELECT problem_id, alerts, history, latest_alert_id FROM (
                SELECT problem_id, sum(cityHash64(revision, stops)) AS alerts,
                    argMax(id, (state != 'retracted', created_ms, id)) AS latest_alert_id
                FROM (
                    SELECT problem_id, id, revision, state, created_ms FROM alert_records FINAL
                    WHERE problem_id IN {ids:Array(String)}
                ) AS own LEFT JOIN (
                    SELECT alert_id AS id, sum(revision) AS stops FROM orders FINAL GROUP BY alert_id
                ) AS ordered USING id GROUP BY problem_id
            ) AS alerted LEFT JOIN (
                SELECT target AS problem_id, sum(revision) AS history FROM histories FINAL
                WHERE kind = 'problem' AND target IN {ids:Array(String)} GROUP BY target
            ) AS handled USING problem_id"""
        rows = (row for some in chunks(problem_ids) for row in self._database.rows(sql, ids=some))
        return {row.pop("problem_id"): ProblemRevisions(**row) for row in rows}

    def alerts_of(self, problem_id: str, max_running: int, max_stopped: int) -> ProblemAlerts:
        sql = f"""SELECT countIf(is_running) AS running_count,
                groupArraySortedIf({max_running:d})((-ifNull(cost_usd, 0), id), is_running AND asked = 0).2 AS running,
                groupArraySortedIf({max_stopped:d})((-asked, id), asked > 0).2 AS stopped
            FROM (
                SELECT id, cost_usd, state = 'open' AND notEmpty(trace_ids) AS is_running FROM {_OWN_ALERTS}
            ) AS own LEFT JOIN (
                SELECT alert_id AS id, max(JSONExtractFloat(body, 'created')) AS asked FROM orders
                WHERE notEmpty(keys) GROUP BY alert_id
            ) AS ordered USING id"""
        return ProblemAlerts(**self._database.rows(sql, id=problem_id)[0])
