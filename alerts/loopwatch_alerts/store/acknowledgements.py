"""Acknowledged alerts, which stay out of digests."""

from collections.abc import Iterable

from loopwatch_alerts.model.problems import HistoryEvent
from loopwatch_alerts.store.histories import Histories
from loopwatch_collector.store.database import Database

ACKNOWLEDGED_IDS = """SELECT target FROM histories WHERE kind = 'alert'
    GROUP BY target HAVING argMax(action, revision) = 'acknowledged'"""


class Acknowledgements:
    def __init__(self, database: Database) -> None:
        self.history = Histories(database, "alert")

    def some(self, alert_ids: Iterable[str]) -> dict[str, HistoryEvent]:
        """The latest acknowledgement of each alert, unless it was undone."""
        histories = self.history.of(alert_ids).items()
        return {alert_id: events[-1] for alert_id, events in histories if events[-1].action == "acknowledged"}
