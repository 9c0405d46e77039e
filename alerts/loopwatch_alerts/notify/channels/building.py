"""From settings to working channels."""

from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.channels.slack import Slack
from loopwatch_alerts.notify.channels.webhook import Webhook


def build_channel(settings: ChannelSettings) -> Channel:
    """Raises ValueError, with no secret in its text."""
    url = settings.reveal("url") or ""
    if settings.type == "slack":
        return Slack(url)
    if settings.type == "webhook":
        return Webhook(url, settings.reveal("secret"))
    from loopwatch_alerts.notify.channels.apprise import Apprise

    return Apprise(url)
