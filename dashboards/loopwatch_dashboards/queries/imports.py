"""What was found in some imported traces. The figures of different traces add up."""

from collections.abc import Sequence
from typing import Any

from loopwatch_collector.store.imported import sums_of_traces
from loopwatch_dashboards.site import Site


def findings_in(site: Site, trace_ids: Sequence[str]) -> dict[str, Any]:
    """An alert counts with its first trace."""
    stores, asked = site.stores, set(trace_ids)
    alerts = [each for each in stores.alerts.of_traces(asked) if each.state != "retracted" and each.trace_id in asked]
    return sums_of_traces(stores.database, trace_ids) | {
        "alerts": [
            {"problem_id": each.problem_id, "title": each.title, "service": each.service, "tool": each.tool}
            for each in alerts
        ],
        "wasted": [{"problem_id": call.problem_id, "usd": call.share_usd} for call in stores.waste.of_traces(asked)],
    }
