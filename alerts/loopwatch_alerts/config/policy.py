"""The settings of the rules, and how those of a service and a tool override the general ones."""

from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from loopwatch_alerts.model.durations import Duration
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.patterns.repeats import LoopLimits
from loopwatch_alerts.patterns.tool_names import is_write

Severity = Literal["info", "warning", "critical"]
Times = Annotated[int, Field(ge=2)]
T = TypeVar("T")


class Section(BaseModel):
    """A part of the settings file. A misspelt key is an error, never a setting that silently does nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, given: Any) -> Any:
        """YAML reads a key whose lines are all commented out as null."""
        given = {} if given is None else given
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


class RuleSettings(Section):
    enabled: bool = True
    severity: Severity | None = None  # None leaves it to the rule

    @model_validator(mode="before")
    @classmethod
    def _allow_on_or_off(cls, given: Any) -> Any:
        return {"enabled": given} if isinstance(given, bool) else given


class ToolLoopSettings(RuleSettings):
    repeats: Times = LoopLimits.repeats
    rounds: Times = LoopLimits.rounds
    scattered: Times = LoopLimits.scattered
    same_error: Times = LoopLimits.same_error
    failures: Times = LoopLimits.failures
    invalid: Times = LoopLimits.invalid
    attempts: Times = LoopLimits.attempts
    patience: Times = LoopLimits.patience


class CostSettings(RuleSettings):
    usd: float = Field(1.0, gt=0)


class ModelCallSettings(RuleSettings):
    calls: int = Field(100, ge=1)


class RateSpikeSettings(RuleSettings):
    factor: float = Field(3.0, gt=1)
    min_runs: int = Field(5, ge=1)  # fewer troubled runs than this is chance
    min_share: float = Field(0.05, gt=0, le=1)


class QuietSettings(RuleSettings):
    enabled: bool = False
    after: Duration = 900

    @model_validator(mode="before")
    @classmethod
    def _giving_a_time_turns_it_on(cls, given: Any) -> Any:
        return {"enabled": True} | given if isinstance(given, dict) and "after" in given else given


class ToolRules(Section):
    tool_loop: ToolLoopSettings = ToolLoopSettings()
    duplicate_id: RuleSettings = RuleSettings()
    duplicate_write: RuleSettings = RuleSettings()


class Rules(ToolRules):
    duplicate_response: RuleSettings = RuleSettings()
    step_limit: RuleSettings = RuleSettings()
    cost_per_trace: CostSettings = CostSettings()
    llm_calls_per_trace: ModelCallSettings = ModelCallSettings()
    rate_spike: RateSpikeSettings = RateSpikeSettings()
    service_quiet: QuietSettings = QuietSettings()


class ToolSettings(Section):
    ignore: bool = False
    writes: bool | None = None  # None leaves it to the name
    polls: bool = False
    ignore_arguments: tuple[str, ...] = ()
    rules: ToolRules = ToolRules()


class ServiceSettings(Section):
    ignore: bool = False
    rules: Rules = Rules()
    tools: dict[str, ToolSettings] = {}


@dataclass(frozen=True)
class Tuning:
    """The settings in force for one service, or for one of its tools."""

    rules: Rules
    ignore: bool
    writes: bool
    polls: bool
    ignore_arguments: tuple[str, ...]

    @cached_property
    def limits(self) -> LoopLimits:
        return LoopLimits(**{limit.name: getattr(self.rules.tool_loop, limit.name) for limit in fields(LoopLimits)})

    def of(self, rule: str) -> RuleSettings:
        """A custom rule has the defaults, even if it is named like one of pydantic's attributes."""
        settings: RuleSettings = getattr(self.rules, rule) if rule in Rules.model_fields else RuleSettings()
        return settings


class PolicySettings(Section):
    rules: Rules = Rules()
    tools: dict[str, ToolSettings] = {}
    services: dict[str, ServiceSettings] = {}


class Policy:
    def __init__(self, settings: PolicySettings | None = None) -> None:
        self.settings = settings or PolicySettings()
        self.digest = blake2b(self.settings.model_dump_json(exclude_defaults=True).encode(), digest_size=6).hexdigest()
        self.tuning = lru_cache(maxsize=8192)(self._resolve)

    def _resolve(self, service: str, tool: str | None = None) -> Tuning:
        services = _matching(self.settings.services, service)
        tables = self.settings.tools, *(each.tools for each in services)
        tools = [] if tool is None else [each for table in tables for each in _matching(table, tool)]
        rules: dict[str, dict[str, Any]] = {}
        for layer in (self.settings.rules, *(each.rules for each in services), *(each.rules for each in tools)):
            for rule, given in layer.model_dump(exclude_unset=True).items():
                rules.setdefault(rule, {}).update(given)
        traits = {key: getattr(each, key) for each in tools for key in each.model_fields_set}
        ignored = [each.ignore for each in services if "ignore" in each.model_fields_set]
        return Tuning(
            Rules.model_validate(rules) if services or tools else self.settings.rules,
            ignore=any(ignored[-1:]) or traits.get("ignore", False),
            writes=traits.get("writes", is_write(tool or "")),
            polls=traits.get("polls", False),
            ignore_arguments=traits.get("ignore_arguments", ()),
        )


def _matching(by_pattern: dict[str, T], name: str) -> list[T]:
    """In the file's order, and the exact name last so that it wins."""
    patterns = [each for pattern, each in by_pattern.items() if pattern != name and matches((pattern,), name)]
    return [*patterns, by_pattern[name]] if name in by_pattern else patterns
