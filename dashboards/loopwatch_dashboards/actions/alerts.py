"""Acknowledges an alert."""

from loopwatch_alerts.model.problems import Event
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows, find_alert
from loopwatch_dashboards.site import Site


def acknowledge_alert(site: Site, alert_id: str, note: str = "") -> AlertRow:
    alert = find_alert(site, alert_id)
    site.stores.acknowledgements.history.add([(alert_id, alert.service, Event(site.now, note=printable(note)))])
    return alert_rows(site, [alert])[0]
