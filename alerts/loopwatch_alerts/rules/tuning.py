"""The settings as a rule sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from pydantic import model_validator

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.section import Section


class RuleSettings(Section):
    """The settings that every rule has. In a subclass, raising any number must make the rule fire less."""

    enabled: bool = True
    severity: Severity | None = None  # None: the rule's default
    stop: bool = False  # stop the run when the rule fires

    @model_validator(mode="before")
    @classmethod
    def _allow_on_or_off(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given


S = TypeVar("S", bound=RuleSettings)
DEFAULTS = RuleSettings()


@dataclass(frozen=True)
class Tuning:
    """The settings in force for one service, or for one of its tools."""

    rules: Mapping[str, RuleSettings]
    ignore: bool
    writes: bool
    polls: bool
    ignore_arguments: tuple[str, ...]
    set_for_tool: frozenset[tuple[str, str]] = frozenset()  # the (rule, key) pairs set on the tool itself

    def of(self, rule: str) -> RuleSettings:
        """A custom rule has the defaults."""
        return self.rules.get(rule, DEFAULTS)

    def is_on(self, rule: str) -> bool:
        return not self.ignore and self.rules.get(rule, DEFAULTS).enabled

    def settings(self, rule: str, kind: type[S]) -> S:
        """A rule's settings, as the class that it declares."""
        settings = self.rules[rule]
        assert type(settings) is kind
        return settings


class Tunings(Protocol):
    """Looks up the settings for a service or a tool. `config.policy.Policy` implements it."""

    def tuning(self, service: str, tool: str | None = None, /) -> Tuning: ...
