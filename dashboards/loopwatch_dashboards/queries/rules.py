"""The rules, and the settings that they have on this server."""

from typing import Any

from msgspec import Struct

from loopwatch_alerts.engine.evaluation.isolation import rule_task
from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.durations import FOR_PEOPLE
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Rule
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.site import Site

Settings = dict[str, Any]  # a part of the settings file, whose keys each rule or channel chooses


class RuleRow(Struct, frozen=True):
    """A rule and its current settings, as the Status page lists it."""

    name: str
    built_in: bool
    fires_when: str
    enabled: bool
    severity: Severity
    settings: Settings
    error: str | None


class RuleDetails(Struct, frozen=True):
    """A built-in rule and its current settings, for the rule's own page."""

    rule: Rule
    settings: Settings


def mark_of(rule: str) -> str:
    """The badge that pages put on this rule's evidence. Empty if the rule is not about single calls."""
    return RULES[rule].mark if rule in RULES else ""


def count_label(rule: str) -> str:
    """What the `count` of this rule's alerts counts."""
    return RULES[rule].count_label if rule in RULES else "Count"


def rule_details(site: Site, name: str) -> RuleDetails:
    if name not in RULES:
        raise NotFound("There is no such rule.")
    return RuleDetails(RULES[name], _general_settings(site)[name])


def rules_in_force(site: Site) -> list[RuleRow]:
    errors, internal = site.stores.rule_errors.all(), site.alerting.errors.of_last_day()
    general = _general_settings(site)
    rows = []
    for name, rule in site.alerting.setup.rules.items():
        given = general.get(name, {})
        enabled, severity = given.pop("enabled", True), given.pop("severity", rule.severity)
        bug = internal.get(rule_task(name)) if rule.judge else None
        error = errors.get(name) or (bug.error if bug else None)
        rows.append(RuleRow(name, name in RULES, rule.fires_when, enabled, severity, given, error))
    return rows


def _general_settings(site: Site) -> dict[str, Settings]:
    rules = site.alerting.setup.policy.settings.rules
    not_stopping = {name: {"stop"} for name, given in rules if not given.stop}
    return rules.model_dump(mode="json", exclude_none=True, exclude=not_stopping, context=FOR_PEOPLE)
