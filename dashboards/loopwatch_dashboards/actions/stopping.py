"""Stops an alert's run, and pauses and resumes a service."""

import threading
from collections.abc import Collection
from difflib import get_close_matches

from loopwatch_alerts.engine.stops.stopping import BY_A_PERSON, new_stop
from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.extract.dialects.common import label
from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.queries.pauses import PauseRow, pause_orders, pause_row
from loopwatch_dashboards.queries.stops import StopStatus, covering_stop, runs_behind, stop_status, target_behind
from loopwatch_dashboards.site import Site

PAUSED = "this service is paused"
_lock = threading.Lock()  # so that a double click gives one stop


def stop_run(site: Site, alert_id: str, who: str) -> StopStatus:
    alert = find_alert(site, alert_id)
    runs = runs_behind(site, alert)
    target = target_behind(site, alert, runs)
    with _lock:
        status = stop_status(site, alert, runs, target)
        if status.state == "no_run":
            raise Invalid(status.detail)
        # The stop is stored even if no guard would obey it now, since a guarded worker may resume the run later.
        if not target or target.is_finished or covering_stop(site, alert, target):
            return status
        _publish(site, new_stop(alert, target, who, BY_A_PERSON, site.now))
    record(site, who, "asked to stop a run", alert.service, alert_id=alert.id)
    site.alerting.metrics.stop_asked(alert.service, "person")
    return stop_status(site, alert, runs, target)


def pause_service(site: Site, name: str, who: str) -> PauseRow:
    service = label(name)
    if existing := pause_orders(site).get(service):
        return pause_row(site, existing)
    _require_known(site, service, candidates=())
    pause = StoredOrder(id=_pause_id(service), kind="pause", reason=PAUSED, service=service, by=who, created=site.now)
    row = pause_row(site, pause)  # first, because the order ends the long polls that this counts
    _publish(site, pause)
    record(site, who, "paused a service", service)
    return row


def resume_service(site: Site, name: str, who: str) -> bool:
    """Returns whether the service was paused."""
    service, paused = label(name), pause_orders(site)
    if service not in paused:
        _require_known(site, service, candidates=paused)
        return False
    site.stores.orders.withdraw([_pause_id(service)], 0)  # at no time, so that no step of the clock brings it back
    site.alerting.board.refresh()
    record(site, who, "resumed a service", service)
    return True


def _publish(site: Site, order: StoredOrder) -> None:
    site.stores.orders.put(order)
    site.alerting.board.refresh()


def _pause_id(service: str) -> str:
    return stable_id("pause", service)


def _require_known(site: Site, service: str, candidates: Collection[str]) -> None:
    if site.alerting.board.has_listener(service) or site.stores.browse.has_service(service):
        return
    known = sorted(candidates or {row["service"] for row in site.stores.browse.services()})
    close = get_close_matches(service, known, 1)
    hint = (
        f"Did you mean '{close[0]}'?"
        if close
        else f"{'Paused' if candidates else 'Known'}: {', '.join(known[:20]) or 'none'}."
    )
    raise NotFound(f"There is no service '{service}'. {hint}")
