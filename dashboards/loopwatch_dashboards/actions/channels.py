"""Sends a test message to a channel, or retries its failed deliveries."""

from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.channels import find_sender
from loopwatch_dashboards.site import Site


def send_test(site: Site, channel: str, who: str) -> str | None:
    """Returns the error, or None if the message was delivered."""
    sender = find_sender(site, channel)
    record(site, who, f"tested the channel {channel}")
    if not (error := sender.test()):  # it works now, so what it refused need not wait
        site.alerting.outbox.retry(sender.name, not sender.is_for_programs, site.now)
    return error


def retry_deliveries(site: Site, channel: str, who: str) -> int:
    """Returns the number of notifications that will be sent again."""
    sender = find_sender(site, channel)
    record(site, who, f"retried the channel {channel}")
    return site.alerting.outbox.retry(sender.name, not sender.is_for_programs, site.now)
