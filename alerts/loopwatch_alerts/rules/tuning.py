"""The settings as a rule sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from pydantic import model_validator

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.section import Section


class RuleSettings(Section):
    """What every rule takes. A rule with settings of its own extends it, with numbers that quiet it as they rise."""

    enabled: bool = True
    severity: Severity | None = None  # None leaves it to the rule
    stop: bool = False  # the run that fires it is stopped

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
    set_for_tool: frozenset[tuple[str, str]] = frozenset()  # each rule and key that the tool's own settings give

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
    def tuning(self, service: str, tool: str | None = None, /) -> Tuning: ...
