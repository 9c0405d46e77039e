"""Parts of a settings file that could quiet an alert, from the least change to the greatest."""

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

Amendment = dict[str, Any]  # as the file would have it
Rows = Callable[[str], Sequence[Mapping[str, Any]]]


@dataclass(frozen=True)
class Option:
    """`write` makes an amendment of new values for some of the thresholds."""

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


def merged(under: Amendment, over: Amendment) -> Amendment:
    """A custom rule takes the place of the one with its name."""
    both = under | over
    for key in under.keys() & over.keys():
        if isinstance(over[key], dict):
            both[key] = merged(under[key], over[key])
        elif key == "custom_rules":
            both[key] = list({rule["name"]: rule for rule in (*under[key], *over[key])}.values())
    return both


def _for_built_in(alert: Alert, settings: JudgingSettings) -> Iterator[Option]:
    def write(place: Sequence[str], values: dict[str, Any]) -> Amendment:
        for key in reversed((*place, "rules", alert.rule)):
            values = {key: values}
        return values

    places: list[tuple[str | None, tuple[str, ...]]] = [(None, ("services", alert.service))]
    if alert.tool and RULES[alert.rule].per_tool:
        places.insert(0, (alert.tool, ("services", alert.service, "tools", alert.tool)))
    for tool, place in places:
        in_force = settings.policy().tuning(alert.service, tool).of(alert.rule)
        if thresholds := list(thresholds_of(in_force)):
            yield Option(partial(write, place), thresholds)
        yield from (fixed(write(place, {key: not getattr(in_force, key)})) for key in switches_of(in_force))
    yield from (fixed(write(place, {"enabled": False})) for _, place in places)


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
    def quoted(text: object, mark: str) -> str:
        return mark + json.dumps(str(text), ensure_ascii=False)[1:-1].replace(mark, f"\\{mark}") + mark

    same = (f"""toString({quoted(name, "`")}) = {quoted(value, "'")}""" for name, value in columns.items())
    return f"SELECT * FROM (\n{sql.strip().rstrip(';')}\n) WHERE NOT ifNull({' AND '.join(same) or 1}, 0)"
