"""Erases a run, a conversation or a service."""

from loopwatch_alerts.store.stores import Erasable
from loopwatch_collector.extract.dialects.common import label
from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.site import Site


def erase_named(site: Site, kind: Erasable, name: str, who: str) -> dict[str, int]:
    """Returns how many traces and alerts were erased."""
    as_stored = label(name.lower() if kind == "trace" else name)
    record(site, who, f"erased a {kind}")  # logged first, because an interrupted erasure still completes later
    return site.alerting.erase(kind, as_stored)
