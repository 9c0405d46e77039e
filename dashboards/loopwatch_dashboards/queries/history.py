"""Who did what about a problem or an alert."""

from collections.abc import Iterable

from msgspec import Struct

from loopwatch_alerts.model.problems import Action, HistoryEvent
from loopwatch_collector.runs.summary import timestamp


class EventRow(Struct, frozen=True):
    """One entry in the history of a problem or an alert."""

    action: Action
    at: str | None
    by: str | None
    note: str
    alert_id: str | None
    version: str | None


def event_row(event: HistoryEvent) -> EventRow:
    at = timestamp(event.at)
    return EventRow(event.action, at, event.by or None, event.note, event.alert_id or None, event.version or None)


def event_rows(events: Iterable[HistoryEvent]) -> list[EventRow]:
    """An acknowledgement that was stored again, to outlast a reopening, is listed once."""
    rows, last_change = [], None
    for event in events:
        if event != last_change:
            rows.append(event_row(event))
        if event.action != "noted":
            last_change = event
    return rows
