"""Tests a channel, or has it try again."""

from loopwatch_alerts.notify.courier import Courier
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.site import Site


def send_test(site: Site, channel: str) -> str | None:
    """The error, or None when the message was delivered."""
    return _courier(site, channel).test()


def retry_deliveries(site: Site, channel: str) -> int:
    """How many will be sent again."""
    return site.alerting.outbox.retry(_courier(site, channel).name, site.now)


def _courier(site: Site, name: str) -> Courier:
    couriers = site.alerting.couriers
    if name not in couriers:
        raise NotFound(f"There is no such channel; this server has: {', '.join(couriers) or 'none'}")
    return couriers[name]
