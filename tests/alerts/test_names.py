"""Names and patterns of names in the settings."""

import pytest

from loopwatch_alerts.config.policy import Policy, PolicySettings, Rules
from loopwatch_alerts.model.matchers import as_regex, matches
from tests.support.story import loop


def test_a_custom_rule_may_be_named_like_any_attribute(start):
    names = sorted({name for name in (*dir(Rules), *dir(dict)) if name[0] != "_"} - set(Rules.model_fields))
    assert {"schema", "copy", "json", "items"} <= set(names)
    rules = [{"name": name, "trace": "tool_calls", "above": 1} for name in names]
    server = start(custom_rules=rules, slack_webhook_url=None).send(loop())
    assert sorted(alert["rule"] for alert in server.hook.alerts) == sorted([*names, "tool_loop"])
    assert "<code>schema</code>" in server.page("/status")


@pytest.mark.parametrize(
    ("services", "is_ignored"),
    [
        ({"dev-*": {"ignore": True}, "dev-a": {"rules": {"tool_loop": {"repeats": 4}}}}, True),
        ({"dev-*": {"ignore": True}, "*": {"rules": {"step_limit": False}}}, True),
        ({"dev-a": {"ignore": False}, "dev-*": {"ignore": True}}, False),
        ({"dev-*": {"ignore": False}, "dev-a": {"ignore": True}}, True),
    ],
)
def test_a_block_changes_ignore_only_if_it_gives_it(services, is_ignored):
    assert Policy(PolicySettings(services=services)).tuning("dev-a").ignore == is_ignored


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("dev-*", "dev-a", True),
        ("dev-*", "Dev-a", False),
        ("*a*b", "a\nb", True),
        ("dev-?", "dev-a", False),
        ("why?*", "why? so", True),
        ("dev-[ab]", "dev-a", False),
        ("[eu] *", "[eu] shop", True),
        ("a.b", "axb", False),
        ("a\\*", "a\\b", True),
    ],
)
def test_only_the_star_is_special_wherever_a_pattern_is_taken(stores, pattern, name, expected):
    policy = Policy(PolicySettings(services={pattern: {"ignore": True}}, tools={pattern: {"polls": True}}))
    sql = "SELECT match({name:String}, {regex:String})"
    in_store = stores.database.value(sql, name=name, regex=as_regex((pattern,)))
    found = matches((pattern,), name), policy.tuning(name).ignore, policy.tuning("shop", name).polls, bool(in_store)
    assert found == (expected,) * 4
