"""Acknowledges alerts, and undoes that."""

import threading
from dataclasses import replace
from typing import Literal

from loopwatch_alerts.model.problems import Action, HistoryEvent
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows, find_alert
from loopwatch_dashboards.site import Site

Verb = Literal["acknowledge", "unacknowledge"]
_ACTIONS: dict[Verb, Action] = {"acknowledge": "acknowledged", "unacknowledge": "unacknowledged"}
_lock = threading.Lock()  # so that a double click acts once


def act_on_alert(site: Site, alert_id: str, verb: Verb, who: str, note: str = "") -> AlertRow:
    alert, event = find_alert(site, alert_id), _event(site, verb, who, note)
    history = site.stores.acknowledgements.history
    with _lock:
        last = history.of([alert_id]).get(alert_id, [HistoryEvent(0, "unacknowledged")])[-1]
        if last.action != event.action or (event.note and (last.by, last.note) != (who, event.note)):
            history.add([(alert_id, alert.service, event)])
    return alert_rows(site, [alert])[0]


def act_on_matching(site: Site, wanted: AlertFilter, verb: Verb, who: str, note: str = "") -> int:
    """Returns the number of alerts that changed."""
    event = _event(site, verb, who, note)
    with _lock:
        services = site.stores.alerts.services_by_id(replace(wanted, acknowledged=verb == "unacknowledge"))
        site.stores.acknowledgements.history.add([(alert_id, service, event) for alert_id, service in services.items()])
    return len(services)


def _event(site: Site, verb: Verb, who: str, note: str) -> HistoryEvent:
    return HistoryEvent(site.now, _ACTIONS[verb], who, printable(note).strip())
