"""The settings of the rules, and how those of a service and a tool override the general ones."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pydantic import create_model, model_validator

from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.model.section import Section
from loopwatch_alerts.patterns.tool_names import is_write
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Rule
from loopwatch_alerts.rules.tuning import Tuning

T = TypeVar("T")


class RulesSection(Section):
    @model_validator(mode="after")
    def _stops_only_runs(self) -> Self:
        for name, settings in self:
            if settings.stop and not RULES[name].judge:
                raise ValueError(f"{name} is about a whole service, so it has no run to stop; see 'loopwatch pause'")
        return self


def _section_of(name: str, rules: Iterable[Rule]) -> type[Section]:
    """A key for each rule, which holds that rule's settings."""
    keys: dict[str, Any] = {rule.name: (rule.settings, rule.settings()) for rule in rules}
    return create_model(name, __base__=RulesSection, __module__=__name__, **keys)


if TYPE_CHECKING:  # a class that is built at run time can't be an annotation
    Rules = Section
    ToolRules = Section
else:
    Rules = _section_of("Rules", RULES.values())
    ToolRules = _section_of("ToolRules", (rule for rule in RULES.values() if rule.per_tool))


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


class PolicySettings(Section):
    rules: Rules = Rules()
    tools: dict[str, ToolSettings] = {}
    services: dict[str, ServiceSettings] = {}


class Policy:
    def __init__(self, settings: PolicySettings | None = None, stopping: Collection[str] = (), basis: str = "") -> None:
        """`stopping` names the custom rules with `stop: true`. `basis` spells out all that a run's verdict rests on."""
        self._stopping = stopping
        self.settings = settings or PolicySettings()
        self.digest = blake2b(self.settings.model_dump_json(exclude_defaults=True).encode(), digest_size=6).hexdigest()
        self.version = blake2b(basis.encode(), digest_size=6).hexdigest() if basis else self.digest
        self.tuning = lru_cache(maxsize=8192)(self._resolve)

    def judges_as(self, version: str) -> bool:
        """Alerts that 0.1.0 stored have the digest, which leaves out prices and custom rules."""
        return version in (self.version, self.digest)

    def stops(self, rule: str, service: str, tool: str | None) -> bool:
        return rule in self._stopping or self.tuning(service, tool).of(rule).stop

    def is_off_everywhere(self, rule: str) -> bool:
        """Then the store need not be asked anything for it."""
        if rule not in RULES or RULES[rule].per_tool:
            return False
        blocks = self.settings.rules, *(service.rules for service in self.settings.services.values())
        return not any(getattr(block, rule).enabled for block in blocks)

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
            dict(Rules.model_validate(rules) if services or tools else self.settings.rules),
            ignore=any(ignored[-1:]) or traits.get("ignore", False),
            writes=traits.get("writes", is_write(tool or "")),
            polls=traits.get("polls", False),
            ignore_arguments=traits.get("ignore_arguments", ()),
            set_for_tool=frozenset(
                (rule, key) for each in tools for rule, given in each.rules for key in given.model_fields_set
            ),
        )


def _matching(by_pattern: dict[str, T], name: str) -> list[T]:
    """In the file's order, and the exact name last so that it wins."""
    patterns = [each for pattern, each in by_pattern.items() if pattern != name and matches((pattern,), name)]
    return [*patterns, by_pattern[name]] if name in by_pattern else patterns
