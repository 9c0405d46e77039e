"""What the filter bar offers."""

from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.site import Site


def choices(site: Site) -> Json:
    rows = site.stores.browse.services()
    return {
        "services": sorted({row["service"] for row in rows}),
        "environments": sorted({row["environment"] for row in rows} - {""}),
        "rule_names": list(site.alerting.rules),
    }
