"""What alerting takes from the settings."""

from collections.abc import Mapping, Sequence

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.runtime.retention import KeptDays
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.routes import Route
from loopwatch_alerts.rules import RULES

Channels = Mapping[str, tuple[ChannelSettings, Channel]]


class ActiveSettings:
    """The rules, prices, channels and routes in force. It is replaced whole when the settings change."""

    def __init__(
        self, settings: JudgingSettings, channels: Channels, routes: Sequence[Route], kept: KeptDays | None
    ) -> None:
        self.settings, self.channels, self.routes, self.kept = settings, channels, routes, kept
        self.policy, self.prices = settings.policy(), settings.price_list()
        self.custom_rules = [rule.as_rule() for rule in settings.custom_rules]
        self.rules = RULES | {rule.name: rule for rule in self.custom_rules}
