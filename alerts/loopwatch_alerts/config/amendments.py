"""Candidate changes to the settings that could keep an alert from firing, smallest first."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.config.thresholds import Threshold, switches_of, thresholds_of
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.custom import CustomRule

Amendment = dict[str, Any]  # a fragment of the settings file
Rows = Callable[[str], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class Option:
    """One candidate change. `write` turns new values for its thresholds into an amendment."""

    write: Callable[[dict[str, Any]], Amendment]
    thresholds: Sequence[Threshold] = ()


def fixed(amendment: Amendment) -> Option:
    return Option(lambda values: amendment)


def options_for(alert: Alert, settings: JudgingSettings, rows: Rows) -> Iterator[Option]:
    if alert.rule in RULES:
        yield from _for_built_in(alert, settings)
    for rule in (rule for rule in settings.custom_rules if rule.name == alert.rule):
        yield from _for_custom(alert, rule, rows)


def amended(settings: JudgingSettings, amendment: Amendment) -> JudgingSettings:
    return JudgingSettings.model_validate(merged(settings.model_dump(exclude_unset=True), amendment))


def merged(base: Amendment, overrides: Amendment) -> Amendment:
    """A deep merge, in which a custom rule replaces the one with the same name."""
    both = base | overrides
    for key in base.keys() & overrides.keys():
        if isinstance(overrides[key], dict):
            both[key] = merged(base[key], overrides[key])
        elif key == "custom_rules":
            both[key] = list({rule["name"]: rule for rule in (*base[key], *overrides[key])}.values())
    return both


def _for_built_in(alert: Alert, settings: JudgingSettings) -> Iterator[Option]:
    def write(key_path: Sequence[str], values: dict[str, Any]) -> Amendment:
        for key in reversed((*key_path, "rules", alert.rule)):
            values = {key: values}
        return values

    key_paths: list[tuple[str | None, tuple[str, ...]]] = [(None, ("services", alert.service))]
    if alert.tool and RULES[alert.rule].per_tool:
        key_paths.insert(0, (alert.tool, ("services", alert.service, "tools", alert.tool)))
    for tool, key_path in key_paths:
        current = settings.policy().tuning(alert.service, tool).of(alert.rule)
        if thresholds := list(thresholds_of(current, alert.limit)):
            yield Option(partial(write, key_path), thresholds)
        yield from (fixed(write(key_path, {key: not getattr(current, key)})) for key in switches_of(current))
    yield from (fixed(write(key_path, {"enabled": False})) for _, key_path in key_paths)


def _for_custom(alert: Alert, rule: CustomRule, rows: Rows) -> Iterator[Option]:
    def write(values: dict[str, Any]) -> Amendment:
        return {
            "custom_rules": [merged({"name": rule.name} | rule.model_dump(mode="json", exclude_unset=True), values)]
        }

    if budget := rule.budget:
        # A budget with `limits` warns by default, and this one must warn no more than it did.
        warning = {"warn_at": 1} if budget.warn_at == 1 else {}
        limit = rule.limits.get(alert.subject, rule.above or 0)
        yield Option(lambda values: write({"limits": values} | warning), [Threshold(alert.subject, limit, "amount")])
    if rule.above is not None:
        yield Option(write, [Threshold("above", rule.above, "count" if rule.trace and alert.count else "amount")])
    if rule.sql:
        for row in (row for row in rows(rule.sql) if rule.subject_of(row) == alert.subject):
            yield fixed(write({"sql": _without_row(rule.sql, rule.naming_columns(row))}))


def _without_row(sql: str, columns: Mapping[str, Any]) -> str:
    def quoted(text: object, quote: str) -> str:
        return quote + json.dumps(str(text), ensure_ascii=False)[1:-1].replace(quote, f"\\{quote}") + quote

    same = (f"""toString({quoted(name, "`")}) = {quoted(value, "'")}""" for name, value in columns.items())
    return f"SELECT * FROM (\n{sql.strip().rstrip(';')}\n) WHERE NOT ifNull({' AND '.join(same) or 1}, 0)"
