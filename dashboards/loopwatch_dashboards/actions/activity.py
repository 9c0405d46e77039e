"""Writes the activity log."""

import secrets

from loopwatch_alerts.model.activity import ActivityEntry
from loopwatch_collector.store.erasures import name_digest
from loopwatch_dashboards.site import Site


def record(
    site: Site, who: str, what: str, service: str | None = None, *, silence_id: str = "", alert_id: str = ""
) -> None:
    action = ActivityEntry(site.now, who, what, name_digest(service) if service else None, silence_id, alert_id)
    site.stores.activity.put(secrets.token_hex(8), action, action.at)
