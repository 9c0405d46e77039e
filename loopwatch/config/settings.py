"""The schema of all settings. They come from `loopwatch.yaml`, and LOOPWATCH_* variables override them."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from loopwatch.sdk.redacting import checked_field_name
from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.channels.slack_app import SLACK_API_URL
from loopwatch_alerts.notify.routes import Route
from loopwatch_alerts.rules import RULES
from loopwatch_collector.redaction.masker import Redaction
from loopwatch_dashboards.people import THE_ADMIN, Person, Role

# The channels that variables can set up. A route may name them in a file that is checked without those variables.
CHANNEL_VARIABLES = {
    "slack": "LOOPWATCH_SLACK_WEBHOOK_URL",
    "slack_app": "LOOPWATCH_SLACK_BOT_TOKEN",
    "webhook": "LOOPWATCH_WEBHOOK_URL",
}


def _web_address(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("give an address that begins with http:// or https://")
    return url.strip().rstrip("/")


def _secret_address(url: SecretStr) -> SecretStr:
    return SecretStr(_web_address(url.get_secret_value()))


def checked_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value().strip()
    if not text or not text.isascii() or not text.isprintable():
        raise ValueError("a token must be printable ASCII, and not empty")
    return SecretStr(text)


Token = Annotated[SecretStr, AfterValidator(checked_token)]


UserName = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]


def _slack_member_id(given: str) -> str:
    if not re.fullmatch(r"[UW][A-Z0-9_]+", given):
        raise ValueError("give the member ID, such as U012AB3CD; Slack has 'Copy member ID' in a profile's menu")
    return given


class UserSettings(Section):
    role: Role
    slack: Annotated[str, AfterValidator(_slack_member_id)] | None = None
    token: Token | None = None  # optional here, since it may be in a variable that only the server has


class RetentionSettings(Section):
    content_days: float = Field(7, gt=0, le=36_500)
    facts_days: float = Field(30, gt=0, le=36_500)
    max_gb: float | None = Field(None, gt=0, allow_inf_nan=False)


class RedactSettings(Section):
    enabled: bool = True
    fields: list[Annotated[str, AfterValidator(checked_field_name)]] = []
    patterns: list[re.Pattern[str]] = []

    @model_validator(mode="before")
    @classmethod
    def _allow_on_or_off(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool | str) else given  # a variable gives it as text


class Settings(JudgingSettings):
    """All of a server's settings."""

    host: str = "127.0.0.1"
    port: int = Field(4318, ge=0, le=65_535)
    grpc_port: int = Field(4317, ge=0, le=65_535)
    public_url: Annotated[str, AfterValidator(_web_address)] | None = None
    ingest_token: Token | None = None
    admin_token: Token | None = None
    users: dict[UserName, UserSettings] = {}

    data: Path = Path("loopwatch-data")
    min_free_mb: int = Field(256, ge=0)
    store_memory_mb: int = Field(4096, ge=256)
    clickhouse_url: Annotated[SecretStr, AfterValidator(_secret_address)] | None = None
    clickhouse_cluster: str | None = Field(None, pattern=r"^[\w{}-]+$")
    clickhouse_replicated: bool = False
    retention: RetentionSettings = RetentionSettings()
    store_content: bool = True
    hash_key: SecretStr | None = None
    redact: Annotated[RedactSettings, NoDecode] = RedactSettings()

    slack_webhook_url: SecretStr | None = None
    slack_bot_token: SecretStr | None = None
    slack_app_token: SecretStr | None = None
    slack_channel: str | None = None
    slack_api_url: Annotated[str, AfterValidator(_web_address)] = SLACK_API_URL
    webhook_url: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    channels: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], ChannelSettings] = {}
    routes: list[Route] = []

    @property
    def all_channels(self) -> dict[str, ChannelSettings]:
        """`channels`, plus those that the `slack_…` and `webhook_…` keys set up."""
        shorthand: dict[str, dict[str, Any]] = {}
        if self.slack_webhook_url:
            shorthand["slack"] = {"type": "slack", "url": self.slack_webhook_url}
        if self.slack_bot_token:
            tokens = {"bot_token": self.slack_bot_token, "app_token": self.slack_app_token}
            shorthand["slack_app"] = {"type": "slack_app", "channel": self.slack_channel, **tokens}
            shorthand["slack_app"]["api_url"] = self.slack_api_url
        if self.webhook_url:
            shorthand["webhook"] = {"type": "webhook", "url": self.webhook_url, "secret": self.webhook_secret}
        return {name: ChannelSettings(**given) for name, given in shorthand.items()} | self.channels

    @property
    def people(self) -> list[Person]:
        """Everyone with a token."""
        users = {THE_ADMIN: UserSettings(role="admin", token=self.admin_token)} | self.users
        return [Person(name, user.role, user.token.get_secret_value()) for name, user in users.items() if user.token]

    @property
    def people_in_slack(self) -> dict[str, Person] | None:
        """By member ID. None without `users`."""
        mapped = {user.slack: Person(name, user.role, token="") for name, user in self.users.items() if user.slack}
        return mapped if self.users else None

    @property
    def redaction(self) -> Redaction | None:
        return Redaction(tuple(self.redact.fields), tuple(self.redact.patterns)) if self.redact.enabled else None

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def kept(self) -> RetentionSettings:
        """The effective retention. Unless `facts_days` is set, it is extended to cover the longest budget window."""
        needed = [rule.budget.period.days_to_keep for rule in self.custom_rules if rule.budget]
        return self.retention.model_copy(update={"facts_days": max([self.retention.facts_days, *needed])})

    @model_validator(mode="after")
    def _budgets_are_within_retention(self) -> Self:
        if "facts_days" in self.retention.model_fields_set and self.kept.facts_days > self.retention.facts_days:
            raise ValueError(
                f"retention.facts_days: a spend rule's window needs {self.kept.facts_days:g}, "
                "or part of its spend would be deleted before the window ends"
            )
        return self

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        rules = [*RULES, *(rule.name for rule in self.custom_rules), "blind_spot"]
        channels = dict.fromkeys([*self.channels, *CHANNEL_VARIABLES])
        for index, route in enumerate(self.routes):
            for name in route.channels:
                if name not in channels:
                    raise ValueError(
                        f"routes[{index}].channels: '{name}' is no channel; allowed: {', '.join(channels)}"
                    )
            for name in route.rule:
                if name not in rules and "*" not in name:
                    raise ValueError(f"routes[{index}].rule: '{name}' is no rule; allowed: {', '.join(rules)}")
        return self

    @model_validator(mode="after")
    def _slack_app_is_whole(self) -> Self:
        keys = "slack_bot_token", "slack_app_token", "slack_channel"
        missing = [f"LOOPWATCH_{key.upper()}" for key in keys if not getattr(self, key)]
        if 0 < len(missing) < len(keys):
            raise ValueError(f"the Slack app also needs {' and '.join(missing)}")
        return self

    @model_validator(mode="after")
    def _slack_members_differ(self) -> Self:
        first_with: dict[str, str] = {}
        for name, user in self.users.items():
            if user.slack and (first := first_with.setdefault(user.slack, name)) != name:
                raise ValueError(f"users.{first}.slack and users.{name}.slack must differ")
        return self

    @model_validator(mode="after")
    def _tokens_differ(self) -> Self:
        tokens = {"ingest_token": self.ingest_token, "admin_token": self.admin_token}
        tokens |= {f"users.{name}.token": user.token for name, user in self.users.items()}
        first_with: dict[SecretStr, str] = {}
        for key, token in tokens.items():
            if token and (first := first_with.setdefault(token, key)) != key:
                harm = (
                    "every agent could read all the data" if first == "ingest_token" else "one could act as the other"
                )
                raise ValueError(f"{first} and {key} must differ, or {harm}")
        return self
