"""The state and the size of problems."""

import threading
from collections.abc import Iterable, Iterator, Sequence

from msgspec import convert
from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.problems import HistoryEvent, ProblemSize, ProblemStatus
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.histories import Entry, Histories
from loopwatch_alerts.store.standings import ACKNOWLEDGED_PROBLEMS
from loopwatch_alerts.store.waste import IN_SCOPE, WASTED
from loopwatch_collector.store.database import MAX_IDS, Database, Row, chunks, ms

Change = tuple[Alert | None, Alert]  # as it was, and as it is now
ANY_TIME = AlertFilter()
_IMPORTED = "SELECT id FROM alert_records FINAL WHERE problem_id IN {ids:Array(String)} AND imported"


def during(scope: AlertFilter) -> tuple[str, dict[str, object]]:
    """A condition for the alerts that count in a range. One that went on into the range stays in it once it ends."""
    where = "state != 'retracted' AND created_ms <= {last_ms:UInt64}"
    if scope.since:
        where += f""" AND (created_ms >= {{first_ms:UInt64}} OR state = 'open'
            OR (empty(trace_ids) AND updated_ms >= {{first_ms:UInt64}})
            OR id IN (SELECT alert_id FROM {WASTED}
                AND received_ms BETWEEN {{first_ms:UInt64}} AND {{last_ms:UInt64}}))"""
    return where, {"first_ms": ms(scope.since), "last_ms": ms(scope.until)}


class ProblemStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.history = Histories(database, "problem")
        self.lock = threading.Lock()  # for acting on problems and alerts, so that a double click acts once

    def statuses(self, problem_ids: Iterable[str]) -> dict[str, ProblemStatus]:
        """One for each id. A problem that nobody has touched is open."""
        ids = set(problem_ids)
        histories = self.history.of(ids)
        return {problem_id: ProblemStatus.after(histories.get(problem_id, ())) for problem_id in ids}

    def sizes(self, problem_ids: Iterable[str], scope: AlertFilter = ANY_TIME) -> dict[str, ProblemSize]:
        """One for each id, within the scope. Several alerts on one trace each carry that trace's cost."""
        ids = set(problem_ids)
        rows = self._size_rows(ids, scope)
        sizes = dict.fromkeys(ids, ProblemSize()) | {key: convert(row, ProblemSize) for key, row in rows.items()}
        mixed = [key for key, row in rows.items() if row["has_imported"]]
        live = self._size_rows(mixed, scope, only_live=True)
        return sizes | {
            key: replace(sizes[key], without_imported=convert(live.get(key, {}), ProblemSize)) for key in mixed
        }

    def _size_rows(self, ids: Iterable[str], scope: AlertFilter, only_live: bool = False) -> dict[str, Row]:
        in_range, parameters = during(scope)
        of_alerts, of_waste = ("AND NOT imported", f"AND alert_id NOT IN ({_IMPORTED})") if only_live else ("", "")
        parameters |= {"since": ms(scope.since), "until": ms(scope.until)}
        parameters |= {"service": scope.service, "environment": scope.environment}
        sql = f"""SELECT problem_id, alert_count, cost_usd, ifNull(shares, known) AS wasted_usd, critical, has_imported
            FROM (
                SELECT problem_id, sum(n) AS alert_count, sum(cost) AS cost_usd, 0 * max(waste) AS known,
                    toBool(max(is_critical)) AS critical, max(is_imported) AS has_imported
                FROM (
                    SELECT problem_id, count() AS n, max(cost_usd) AS cost, max(wasted_usd) AS waste,
                        max(severity = 'critical') AS is_critical, max(imported) AS is_imported
                    FROM alert_records FINAL WHERE problem_id IN {{ids:Array(String)}} AND {in_range} {of_alerts}
                    GROUP BY problem_id, if(empty(trace_ids), id, trace_ids[1])
                ) GROUP BY problem_id
            ) AS alerted LEFT JOIN (
                SELECT problem_id, round(sum(share_usd), 10) AS shares FROM {WASTED}
                AND problem_id IN {{ids:Array(String)}} AND {IN_SCOPE} {of_waste} GROUP BY problem_id
            ) AS waste USING problem_id"""
        rows = (row for some in chunks(ids) for row in self._database.rows(sql, ids=some, **parameters))
        return {row["problem_id"]: row for row in rows}

    def outgrown(self, alerts: str = "", **parameters: object) -> list[str]:
        """The acknowledged problems that need someone again. `alerts` is a condition that one of theirs must meet."""
        among = f" AND target IN (SELECT problem_id FROM alert_records WHERE {alerts})" if alerts else ""
        statuses = self.statuses(
            row["target"] for row in self._database.rows(ACKNOWLEDGED_PROBLEMS + among, **parameters)
        )
        found = (key for key, size in self.sizes(statuses).items() if statuses[key].needs_someone(size))
        return sorted(found)[:MAX_IDS]  # they are one parameter of a query

    def regressions(self, changes: Sequence[Change]) -> dict[str, Alert]:
        """The alerts that bring resolved problems back, by problem. It stores nothing: pass them to `record`."""
        joining = [alert for before, alert in changes if _member_of(alert) not in (None, _member_of(before))]
        joining = [alert for alert in joining if not alert.imported]
        statuses = self.statuses(alert.problem_id for alert in joining)
        found: dict[str, Alert] = {}
        for alert in joining:
            status = statuses[alert.problem_id]
            is_repeated = status.regression is not None and status.regression.alert_id == alert.id  # after a crash
            if is_repeated or status.comes_back_with(alert):
                found.setdefault(alert.problem_id, alert)
        return found

    def record(self, changes: Sequence[Change], regressions: dict[str, Alert], now: float) -> None:
        """Stores what these changes do to their problems. Call it before the alerts are written."""
        statuses = self.statuses(regressions)
        regressed = [
            (problem_id, alert.service, HistoryEvent(now, "regressed", alert_id=alert.id, version=alert.version))
            for problem_id, alert in regressions.items()
            if statuses[problem_id].state == "resolved"
        ]
        self.history.add([*regressed, *self._withdrawals(changes, now)])

    def _withdrawals(self, changes: Sequence[Change], now: float) -> Iterator[Entry]:
        """A problem has not come back if the alerts that said so were disproved, or now have another cause."""
        left = {
            before.problem_id: before.service
            for before, alert in changes
            if before and _member_of(before) not in (None, _member_of(alert))
        }
        sql = """SELECT id FROM alert_records FINAL WHERE problem_id = {problem:String} AND state != 'retracted'
            AND NOT imported AND began_ms > {at:UInt64} LIMIT {limit:UInt32}"""
        for problem_id, status in self.statuses(left).items():
            if not (status.resolution and status.regression):
                continue
            since = status.history[status.history.index(status.regression) + 1 :]
            if any(event.action != "noted" for event in since):  # a person has taken it over
                continue
            stored = self._database.rows(sql, problem=problem_id, at=ms(status.resolution.at), limit=len(changes) + 1)
            unchanged = {row["id"] for row in stored} - {alert.id for _, alert in changes}
            changed = (alert for _, alert in changes if _member_of(alert) == problem_id)
            if not unchanged and not any(map(status.began_after_resolution, changed)):
                yield problem_id, left[problem_id], HistoryEvent(now, "regression_withdrawn")


def _member_of(alert: Alert | None) -> str | None:
    return alert.problem_id if alert and alert.state != "retracted" else None
