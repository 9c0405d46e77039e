"""Tests a channel, or has it try again."""

from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.channels import find_sender
from loopwatch_dashboards.site import Site


def send_test(site: Site, channel: str, who: str) -> str | None:
    """The error, or None when the message was delivered."""
    sender = find_sender(site, channel)
    record(site, who, f"tested the channel {channel}")
    return sender.test()


def retry_deliveries(site: Site, channel: str, who: str) -> int:
    """How many will be sent again."""
    sender = find_sender(site, channel)
    record(site, who, f"retried the channel {channel}")
    return site.alerting.outbox.retry(sender.name, site.now)
