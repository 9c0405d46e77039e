"""The settings that every channel has."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from pydantic import SecretStr

from loopwatch_alerts.model.durations import Duration
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.notify.channels.channel import Channel

SOURCES = "", "_env", "_file"  # a secret is given as itself, as the name of a variable, or as a file


class CommonSettings(Section):
    TYPE: ClassVar[str]
    REQUIRED_SECRETS: ClassVar[tuple[str, ...]]

    type: str
    digest_every: Duration = 300
    include_content: bool = False

    @abstractmethod
    def build(self) -> Channel:
        """Raises ValueError, with no secret in its text."""

    def count_sources(self, name: str) -> int:
        return sum(getattr(self, name + suffix) is not None for suffix in SOURCES)

    def reveal(self, name: str) -> str:
        """Reads a secret. Only a server calls this, so that `check` can use the same file without the secrets."""
        given, variable, file = (getattr(self, name + suffix) for suffix in SOURCES)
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


class UrlSettings(CommonSettings):
    """Of a channel whose address is its secret."""

    REQUIRED_SECRETS: ClassVar[tuple[str, ...]] = ("url",)

    url: SecretStr | None = None
    url_env: str | None = None
    url_file: Path | None = None
