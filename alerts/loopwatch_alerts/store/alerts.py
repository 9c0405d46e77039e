"""Stored alerts."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_alerts.model.normals import MEASURES
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.standings import standings
from loopwatch_alerts.store.waste import IN_SCOPE, UNPRICED, WASTED
from loopwatch_collector.store.database import Database, Row, chunks, ms
from loopwatch_collector.store.revisions import next_revision

_decoder = msgspec.json.Decoder(Alert)
_RAISED_IN_RANGE = "state != 'retracted' AND created_ms >= {since:UInt64}"
_OF_TRACES = "arrayExists(trace -> trace IN {ids:Array(String)}, trace_ids)"

Outgrown = Callable[[], list[str]]  # reads which problems have outgrown their acknowledgement


@dataclass(frozen=True)
class AlertFilter:
    service: str = ""
    environment: str = ""
    rule: str = ""
    tool: str = ""
    severity: str = ""
    state: str = ""  # also "unacknowledged" and "acknowledged"
    since: float = 0
    until: float = 2**40
    without_spans: bool = False
    version: str = ""
    problem_id: str = ""
    acknowledged: bool | None = None  # an alert that was resolved with its problem is neither
    kind: str = ""  # "loops" or "duplicates", as the overview counts them


class ToldAlert(NamedTuple):
    service: str
    environment: str
    rule: str
    problem_id: str
    version: str
    created: float
    cost_usd: float | None


class AlertStore:
    def __init__(self, database: Database, outgrown: Outgrown) -> None:
        self._database, self._outgrown = database, outgrown

    def write(self, alerts: Sequence[Alert]) -> None:
        columns = "id", "rule", "severity", "state", "service", "environment", "cost_usd", "wasted_usd", "trace_ids"
        rows = [
            {name: getattr(alert, name) for name in columns}
            | {
                "revision": next_revision(),
                "created_ms": ms(alert.created),
                "updated_ms": ms(alert.updated),
                "began_ms": ms(alert.began or alert.created),
                "problem_id": alert.problem_id,
                "version": alert.version,
                "imported": alert.imported,
                "tool": alert.tool or "",
                "cause": alert.cause or "",
                "body": msgspec.json.encode(alert).decode(),
            }
            for alert in alerts
        ]
        self._database.insert("alert_records", rows)

    def write_all_spans(self, spans_by_alert: Mapping[str, Sequence[tuple[str, str]]]) -> None:
        """Each span is a trace id and a span id."""
        rows = [
            {"alert_id": each, "revision": next_revision(), "spans": spans} for each, spans in spans_by_alert.items()
        ]
        self._database.insert("alert_calls", rows)

    def all_spans(self, alert: Alert) -> Sequence[SpanRef]:
        """With those between the two ends that the alert keeps. Version 0.2.0 stored only the ends."""
        sql = "SELECT spans FROM alert_calls WHERE alert_id = {id:String} ORDER BY revision DESC LIMIT 1"
        stored = self._database.value(sql, id=alert.id) if alert.evidence.may_be_cut else None
        return msgspec.convert(stored, list[SpanRef]) if stored else alert.evidence.spans

    def by_id(self, ids: Iterable[str]) -> dict[str, Alert]:
        found = (alert for some in chunks(ids) for alert in self._select("id IN {ids:Array(String)}", ids=some))
        return {alert.id: alert for alert in found}

    def of_traces(self, trace_ids: Iterable[str]) -> list[Alert]:
        sql = f"SELECT id FROM alert_records WHERE {_OF_TRACES} GROUP BY id"
        ids = {row["id"] for some in chunks(trace_ids) for row in self._database.rows(sql, ids=some)}
        return sorted(self.by_id(ids).values(), key=lambda alert: (alert.created, alert.id))

    def open_without_spans(self) -> list[Alert]:
        return self._select("state = 'open' AND empty(trace_ids)")

    def open_and_not_updated(self, since: float, until: float) -> list[Alert]:
        where = "state = 'open' AND notEmpty(trace_ids) AND updated_ms NOT BETWEEN {since:UInt64} AND {until:UInt64}"
        return self._select(where, since=ms(since), until=ms(until))

    def newest(self, wanted: AlertFilter, limit: int, offset: int = 0) -> list[Alert]:
        where, parameters = conditions(wanted, self._outgrown)
        sql = f"""SELECT id FROM alert_records FINAL WHERE {where} ORDER BY created_ms DESC, id
            LIMIT {limit:d} OFFSET {offset:d}"""
        ids = [row["id"] for row in self._database.rows(sql, **parameters)]
        found = self.by_id(ids)
        return [found[each] for each in ids if each in found]

    def count(self, wanted: AlertFilter) -> int:
        where, parameters = conditions(wanted, self._outgrown)
        return int(self._database.value(f"SELECT count() FROM alert_records FINAL WHERE {where}", **parameters))

    def told_of_limits(self, since: float, services: Iterable[str], latest: int) -> list[ToldAlert]:
        """The latest alerts on a run's limit that told a channel, for each problem and version."""
        sql = f"""SELECT service, environment, rule, problem_id, version, created_ms / 1000 AS created, cost_usd
            FROM alert_records FINAL WHERE {_RAISED_IN_RANGE} AND severity != 'info' AND NOT imported
                AND rule IN {{rules:Array(String)}} AND service IN {{services:Array(String)}}
            ORDER BY created_ms DESC LIMIT {latest:d} BY problem_id, version"""
        names = {"rules": [measure.rule for measure in MEASURES], "services": list(services)}
        return [ToldAlert(**row) for row in self._database.rows(sql, since=ms(since), **names)]

    def versions(self, wanted: AlertFilter, limit: int) -> list[str]:
        """The latest to have alerted first."""
        where, parameters = conditions(wanted, self._outgrown)
        sql = f"""SELECT version FROM alert_records WHERE {where} AND version != ''
            GROUP BY version ORDER BY max(created_ms) DESC, version LIMIT {limit:d}"""
        return [row["version"] for row in self._database.rows(sql, **parameters)]

    def over_time(self, wanted: AlertFilter, step: int) -> list[Row]:
        """The loops and duplicates that were raised in each step of so many seconds."""
        where, parameters = conditions(wanted, self._outgrown)
        sql = f"""SELECT intDiv(created_ms, {step * 1000:d}) * {step:d} AS at,
                countIf(rule IN {{loop_rules:Array(String)}}) AS loops,
                countIf(rule IN {{duplicate_rules:Array(String)}}) AS duplicates
            FROM alert_records FINAL WHERE {where} AND {_RAISED_IN_RANGE} GROUP BY at"""
        return self._database.rows(
            sql, loop_rules=_charted("loops"), duplicate_rules=_charted("duplicates"), **parameters
        )

    def by_tool(self, wanted: AlertFilter) -> list[Row]:
        where, parameters = conditions(wanted, self._outgrown)
        sql = f"""SELECT service, tool, alerts, if(unpriced > 0, usd, ifNull(usd, known)) AS wasted, unpriced FROM (
                SELECT service, tool, count() AS alerts, 0 * max(wasted_usd) AS known FROM alert_records FINAL
                WHERE {where} AND {_RAISED_IN_RANGE} AND tool != '' AND rule NOT IN {{blameless:Array(String)}}
                GROUP BY service, tool
            ) AS alerted LEFT JOIN (
                SELECT service, tool, sum(share_usd) AS usd, {UNPRICED} AS unpriced FROM {WASTED} AND {IN_SCOPE}
                GROUP BY service, tool
            ) AS waste USING (service, tool) ORDER BY alerts DESC, wasted DESC LIMIT 6"""
        parameters |= {"service": wanted.service, "environment": wanted.environment}
        blameless = [name for name, rule in RULES.items() if rule.ends_run]  # their tool is only the last one called
        return self._database.rows(sql, blameless=blameless, **parameters)

    def problems_with_only(self, alert_ids: set[str]) -> list[str]:
        """Those that have no alert but these."""
        own = Counter(alert.problem_id for alert in self.by_id(alert_ids).values())
        sql = """SELECT problem_id, count() AS n FROM alert_records FINAL WHERE problem_id IN {ids:Array(String)}
            GROUP BY problem_id"""
        rows = (row for some in chunks(own) for row in self._database.rows(sql, ids=some))
        return [row["problem_id"] for row in rows if row["n"] <= own[row["problem_id"]]]

    def expire(self, cutoff: float) -> None:
        old = "SELECT id FROM alert_records GROUP BY id HAVING max(updated_ms) < {at:UInt64}"
        self.erase(row["id"] for row in self._database.rows(old, at=ms(cutoff)))

    def erase(self, alert_ids: Iterable[str]) -> None:
        for ids in chunks(alert_ids):
            for table in ("alert_calls", "wasted_calls"):
                self._database.delete(table, "alert_id IN {ids:Array(String)}", ids=ids)
            self._database.delete("alert_records", "id IN {ids:Array(String)}", ids=ids)

    def _select(self, where: str, **parameters: object) -> list[Alert]:
        return self._database.documents(_decoder, f"SELECT body FROM alert_records FINAL WHERE {where}", **parameters)


def _charted(series: str) -> list[str]:
    return [name for name, rule in RULES.items() if rule.chart == series]


def conditions(wanted: AlertFilter, outgrown: Outgrown) -> tuple[str, dict[str, object]]:
    labels = "service", "environment", "version", "rule", "tool", "severity", "state", "problem_id"
    equal = {name: getattr(wanted, name) for name in labels}
    # One that is still open belongs to every range since it was raised.
    where = ["(created_ms >= {since:UInt64} OR state = 'open') AND created_ms <= {until:UInt64}"]
    by_state = equal.pop("state") == "acknowledged" if wanted.state in ("acknowledged", "unacknowledged") else None
    if wanted.kind:
        where.append("state != 'retracted' AND rule IN {rules_of_kind:Array(String)}")
    if wanted.without_spans:
        where.append("empty(trace_ids)")
    given = {name: value for name, value in equal.items() if value}
    where += [f"{name} = {{{name}:String}}" for name in given]
    handling = {by_state, wanted.acknowledged} - {None}
    if handling:
        tests = ("standing IN ('own', 'covered')" if each else "standing = 'waiting'" for each in handling)
        where = [f"id IN (SELECT id FROM ({standings(' AND '.join(where))}) WHERE {' AND '.join(tests)})"]
    return " AND ".join(where), given | {
        "outgrown": outgrown() if handling else [],
        "rules_of_kind": _charted(wanted.kind),
        "since": ms(wanted.since),
        "until": ms(wanted.until),
    }
