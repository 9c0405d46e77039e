"""Tests a channel, or has it try again."""

from loopwatch_dashboards.queries.channels import find_courier
from loopwatch_dashboards.site import Site


def send_test(site: Site, channel: str) -> str | None:
    """The error, or None when the message was delivered."""
    return find_courier(site, channel).test()


def retry_deliveries(site: Site, channel: str) -> int:
    """How many will be sent again."""
    return site.alerting.outbox.retry(find_courier(site, channel).name, site.now)
