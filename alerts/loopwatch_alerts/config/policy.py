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
    """Builds a settings section with one key for each rule."""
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
    writes: bool | None = None  # None: guess from the tool's name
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
    """Resolves the rules' settings for a given service and tool."""

    def __init__(self, settings: PolicySettings | None = None, stopping: Collection[str] = (), basis: str = "") -> None:
        """`stopping` names the custom rules with `stop: true`.

        `basis` serializes every setting that can affect a run's alerts, and is hashed into `version`.
        """
        self._stopping = stopping
        self.settings = settings or PolicySettings()
        self.digest = blake2b(self.settings.model_dump_json(exclude_defaults=True).encode(), digest_size=6).hexdigest()
        self.version = blake2b(basis.encode(), digest_size=6).hexdigest() if basis else self.digest
        self.tuning = lru_cache(maxsize=8192)(self._resolve)

    def judges_as(self, version: str) -> bool:
        """Whether an alert with this version was judged by the current settings.

        Alerts stored by 0.1.0 have `digest` instead, which leaves out prices and custom rules.
        """
        return version in (self.version, self.digest)

    def stops(self, rule: str, service: str, tool: str | None) -> bool:
        return rule in self._stopping or self.tuning(service, tool).of(rule).stop

    def is_off_everywhere(self, rule: str) -> bool:
        """Whether no service has the rule on, so that its queries can be skipped."""
        if rule not in RULES or RULES[rule].per_tool:
            return False
        blocks = self.settings.rules, *(service.rules for service in self.settings.services.values())
        return not any(getattr(block, rule).enabled for block in blocks)

    def _resolve(self, service: str, tool: str | None = None) -> Tuning:
        services = _matching(self.settings.services, service)
        tables = self.settings.tools, *(entry.tools for entry in services)
        tools = [] if tool is None else [entry for table in tables for entry in _matching(table, tool)]
        rules: dict[str, dict[str, Any]] = {}
        for layer in (self.settings.rules, *(entry.rules for entry in services), *(entry.rules for entry in tools)):
            for rule, given in layer.model_dump(exclude_unset=True).items():
                rules.setdefault(rule, {}).update(given)
        traits = {key: getattr(entry, key) for entry in tools for key in entry.model_fields_set}
        ignored = [entry.ignore for entry in services if "ignore" in entry.model_fields_set]
        return Tuning(
            dict(Rules.model_validate(rules) if services or tools else self.settings.rules),
            ignore=any(ignored[-1:]) or traits.get("ignore", False),
            writes=traits.get("writes", is_write(tool or "")),
            polls=traits.get("polls", False),
            ignore_arguments=traits.get("ignore_arguments", ()),
            set_for_tool=frozenset(
                (rule, key) for entry in tools for rule, given in entry.rules for key in given.model_fields_set
            ),
        )


def _matching(by_pattern: dict[str, T], name: str) -> list[T]:
    """The entries whose pattern matches `name`, in the file's order. An exact match comes last, so it wins."""
    patterns = [entry for pattern, entry in by_pattern.items() if pattern != name and matches((pattern,), name)]
    return [*patterns, by_pattern[name]] if name in by_pattern else patterns
