"""Erases a run, a conversation or a service."""

from loopwatch_alerts.store.stores import Erasable
from loopwatch_collector.extract.dialects.common import label
from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.site import Site


def erase_named(site: Site, kind: Erasable, name: str, who: str) -> dict[str, int]:
    """How many of each kind of thing were erased."""
    as_stored = label(name.lower() if kind == "trace" else name)
    record(site, who, f"erased a {kind}")  # first, since an erasure that is cut short is finished later
    return site.alerting.erase(kind, as_stored)
