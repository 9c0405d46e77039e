"""Acknowledges alerts and undoes that, and keeps their problems in step."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct, convert
from msgspec.structs import replace

from loopwatch_alerts.model.problems import HistoryEvent, ProblemSize
from loopwatch_alerts.store.alerts import AlertFilter, conditions
from loopwatch_alerts.store.histories import Histories
from loopwatch_alerts.store.problems import ProblemStore
from loopwatch_alerts.store.standings import ACKNOWLEDGED_ALERTS, Standing, standings
from loopwatch_collector.store.database import Database, chunks


class AlertStanding(Struct, frozen=True):
    """How one alert is being handled. A retracted alert has none."""

    id: str
    problem_id: str
    service: str
    standing: Standing
    own_revision: int  # of the latest change in its history
    problem_revision: int  # and in its problem's

    @property
    def is_acknowledged(self) -> bool:
        return self.standing in ("own", "covered")


class Handling(NamedTuple):
    needs_someone: bool = False
    acknowledgement: HistoryEvent | None = None


class Acknowledgements:
    """Hold `ProblemStore.lock` from reading a standing until the change that follows from it is stored."""

    def __init__(self, database: Database, problems: ProblemStore) -> None:
        self._database, self._problems = database, problems
        self.history = Histories(database, "alert")

    def standings(self, alert_ids: Iterable[str]) -> list[AlertStanding]:
        return self._among("id", alert_ids)

    def matching(self, wanted: AlertFilter) -> list[AlertStanding]:
        where, parameters = conditions(wanted, self._problems.outgrown)
        return self._select(where, parameters | {"outgrown": self._problems.outgrown()})

    def handling(self, alert_ids: Iterable[str]) -> dict[str, Handling]:
        """Retracted alerts are left out."""
        found = self.standings(alert_ids)
        events = self._events(found)
        return {each.id: Handling(each.standing == "waiting", events.get(each.id)) for each in found}

    def some(self, alert_ids: Iterable[str]) -> dict[str, HistoryEvent]:
        """The acknowledgement that holds for each alert that has one: its own, or else its problem's."""
        return self._events(self.standings(alert_ids))

    def acknowledge(self, alerts: Sequence[AlertStanding], event: HistoryEvent) -> None:
        self.history.add([(each.id, each.service, event) for each in alerts])
        for some in chunks({each.problem_id for each in alerts}):
            self._complete("problem_id IN {ids:Array(String)}", ids=some)

    def undo(self, alerts: Sequence[AlertStanding], event: HistoryEvent) -> None:
        """Their acknowledged problems reopen, and the other alerts of those stay acknowledged."""
        services, undone = {each.problem_id: each.service for each in alerts}, {each.id for each in alerts}
        reopening = [key for key, status in self._problems.statuses(services).items() if status.acknowledgement]
        others = [each for each in self._among("problem_id", reopening) if each.id not in undone]
        kept = self._events(others)
        self._problems.history.add([(key, services[key], replace(event, action="reopened")) for key in reopening])
        self.history.add(
            [(each.id, each.service, event) for each in alerts]
            + [
                (each.id, each.service, replace(kept[each.id], size=ProblemSize()))
                for each in others
                if each.id in kept
            ]
        )

    def complete_problems(self) -> None:
        """Acknowledges each problem that is left with only acknowledged alerts.

        Its other alerts may have expired, moved or been disproved. Stores of 0.1.0 and 0.2.0 also have such problems.
        """
        with self._problems.lock:
            if self._database.value(f"SELECT count() FROM ({ACKNOWLEDGED_ALERTS})"):
                self._complete(
                    f"problem_id IN (SELECT problem_id FROM alert_records WHERE id IN ({ACKNOWLEDGED_ALERTS}))"
                )

    def _complete(self, where: str, **parameters: object) -> None:
        """A problem with no waiting alert takes their latest acknowledgement, if that is newer than its state."""
        sql = f"""SELECT problem_id, any(service) AS its_service, argMaxIf(id, own_revision, standing = 'own') AS latest
            FROM ({standings(where)}) GROUP BY problem_id
            HAVING countIf(standing = 'waiting') = 0
                AND countIf(standing = 'own' AND own_revision > problem_revision) > 0"""
        outgrown = self._problems.outgrown(where, **parameters)
        rows = {row["problem_id"]: row for row in self._database.rows(sql, outgrown=outgrown, **parameters)}
        statuses = self._problems.statuses(rows)
        due = {key: row for key, row in rows.items() if statuses[key].state == "open" or key in outgrown}
        sizes, events = self._problems.sizes(due), self.some(row["latest"] for row in due.values())
        self._problems.history.add(
            [
                (key, row["its_service"], replace(event, size=sizes[key], alert_id=row["latest"]))
                for key, row in due.items()
                if (event := events.get(row["latest"]))
            ]
        )

    def _events(self, alerts: Sequence[AlertStanding]) -> dict[str, HistoryEvent]:
        histories = self.history.of(each.id for each in alerts if each.standing == "own")
        own = {key: event for key, events in histories.items() for event in events if event.action == "acknowledged"}
        covered = [each for each in alerts if each.standing == "covered"]
        statuses = self._problems.statuses(each.problem_id for each in covered)
        return own | {each.id: event for each in covered if (event := statuses[each.problem_id].acknowledgement)}

    def _among(self, column: str, ids: Iterable[str]) -> list[AlertStanding]:
        found = []
        for some in chunks(set(ids)):
            where = f"{column} IN {{ids:Array(String)}}"
            found += self._select(where, {"ids": some, "outgrown": self._problems.outgrown(where, ids=some)})
        return found

    def _select(self, where: str, parameters: dict[str, object]) -> list[AlertStanding]:
        return convert(self._database.rows(standings(where), **parameters), list[AlertStanding])
