"""The list of channels, and one channel as the settings file gives it."""

from typing import Self

from pydantic import field_validator, model_validator

from loopwatch_alerts.notify.channels.apprise import AppriseSettings
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.common_settings import CommonSettings
from loopwatch_alerts.notify.channels.slack import SlackSettings
from loopwatch_alerts.notify.channels.slack_app import SlackAppSettings
from loopwatch_alerts.notify.channels.webhook import WebhookSettings


class ChannelSettings(SlackSettings, WebhookSettings, AppriseSettings, SlackAppSettings):
    """One channel's settings. It inherits the keys of every type of channel, and `type` says which may be given."""

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in TYPES:
            raise ValueError(f"should be one of {', '.join(map(repr, TYPES))}")
        return name

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> Self:
        for key in self.model_dump(exclude_defaults=True):
            if key not in TYPES[self.type].model_fields:
                owners = " or ".join(name for name, settings in TYPES.items() if key in settings.model_fields)
                raise ValueError(f"only a {owners} takes {key}")
        for name in TYPES[self.type].REQUIRED_SECRETS:
            if self.count_sources(name) != 1:
                raise ValueError(f"give exactly one of {name}_env, {name}_file and {name}")
        return self

    def build(self) -> Channel:
        return TYPES[self.type].build(self)


TYPES = {base.TYPE: base for base in ChannelSettings.__bases__ if issubclass(base, CommonSettings)}
