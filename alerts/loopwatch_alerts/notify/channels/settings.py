"""Channels and routes as the settings file gives them."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, SecretStr, model_validator

from loopwatch_alerts.config.policy import Section, Severity
from loopwatch_alerts.model.durations import Duration
from loopwatch_alerts.model.matchers import Patterns, matches, one_or_many


class ChannelSettings(Section):
    type: Literal["slack", "webhook", "apprise"]
    url: SecretStr | None = None
    url_env: str | None = None
    url_file: Path | None = None
    secret: SecretStr | None = None
    secret_env: str | None = None
    secret_file: Path | None = None
    digest_every: Duration = 300
    include_content: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if sum(source is not None for source in (self.url, self.url_env, self.url_file)) != 1:
            raise ValueError("give exactly one of url_env, url_file and url")
        secrets = sum(source is not None for source in (self.secret, self.secret_env, self.secret_file))
        if secrets > (self.type == "webhook"):
            raise ValueError("only a webhook takes a secret, from one of secret_env, secret_file and secret")
        return self

    def reveal(self, name: Literal["url", "secret"]) -> str | None:
        """Read only when a server starts, so that `check` can use the same file without the secrets."""
        given, variable, file = (getattr(self, name + suffix) for suffix in ("", "_env", "_file"))
        if given is None and variable is None and file is None:
            return None
        try:
            text = file.expanduser().read_text("utf-8-sig") if file else os.environ.get(variable or "", "")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{name}_file can't be read: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
        value: str = (given.get_secret_value() if given is not None else text).strip()
        if not value:
            # A secret pasted in place of the variable's name must not be repeated.
            named = f"the variable {variable}" if variable and variable.isidentifier() and variable.isupper() else None
            raise ValueError(
                f"{named} is not set" if named else f"its {name} is empty, or names no variable that is set"
            )
        return value


class Route(Section):
    service: Patterns = ()
    environment: Patterns = ()
    rule: Patterns = ()
    severity: Annotated[tuple[Severity, ...], BeforeValidator(one_or_many)] = ()
    channels: Patterns

    def takes(self, service: str, environment: str, rule: str, severity: str) -> bool:
        wanted = (self.service, service), (self.environment, environment), (self.rule, rule), (self.severity, severity)
        return all(matches(patterns, value) for patterns, value in wanted)
