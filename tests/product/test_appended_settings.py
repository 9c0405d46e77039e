"""Suggested settings apply when they are added at the end of the file, one after the other."""

import pytest

from loopwatch.config.loading import FileSnapshot, SettingsFile, parsed
from loopwatch.errors import UserError
from tests.alerts.rules.test_budgets import request
from tests.support.story import Story, loop, report


def settings_of(text):
    return SettingsFile().settings(FileSnapshot(data=text.encode()))


def suggestions(server):
    return "".join(server.get(f"/api/alerts/{alert['id']}/quiet")["yaml"] for alert in server.alerts)


def test_suggested_prices_add_to_those_of_the_file():
    fixes = [report(Story(model=model).finish()).blind_spots[0].fix for model in ("acme/7b:q4", "ours")]
    text = "prices:\n  old: {input: 1, output: 2}\nport: 1\n" + "".join(
        f"{fix[fix.index('prices: {') :]}\n" for fix in fixes
    )
    with pytest.raises(UserError, match=r"prices\.ours\.input: should be a valid number"):
        settings_of(text)
    filled_in = settings_of(text.replace("INPUT_PRICE", "3").replace("OUTPUT_PRICE", "4"))
    assert {model: price.input for model, price in filled_in.prices.items()} == {"old": 1, "acme/7b:q4": 3, "ours": 3}


def test_two_suggestions_for_one_service_both_apply(start):
    text = "services:\n  shop:\n    tools:\n      search: {polls: false, rules: {tool_loop: {repeats: 2}}}\n"
    stories = loop(4), Story().call("read", times=3).finish()
    server = start(**parsed(FileSnapshot(data=text.encode()))).send(*stories)
    assert len(server.alerts) == 2
    both = parsed(FileSnapshot(data=(text + suggestions(server)).encode()))
    assert report(*stories, **both).alerts == [] and both["services"]["shop"]["tools"]["search"]["polls"] is False


def test_two_suggestions_for_one_budget_both_apply(start):
    text = """prices: {dollar: {input: 1, output: 0}}
rules: {cost_per_trace: false}
custom_rules:
  - {name: tenants, spend_by: tenant.id, window: day, limits: {a: 1, b: 1, c: 1}}
"""
    server = start(**parsed(FileSnapshot(data=text.encode())))
    server.send(request(server, "a", 2), request(server, "b", 3)).wait(60).wait(60)
    [rule] = settings_of(text + suggestions(server)).custom_rules
    assert rule.limits["a"] >= 2 and rule.limits["b"] >= 3 and rule.limits["c"] == 1


@pytest.mark.parametrize(
    ("text", "same_as"),
    [
        ("rules: {a: {x: 1, y: 2}}\nrules: {a: {x: 3}}", "rules: {a: {x: 3, y: 2}}"),
        ("rules: {a: {x: 1}}\nrules: {a: false}", "rules: {a: {x: 1, enabled: false}}"),
        ("rules: {a: true, b: true}\nrules: {a: {x: 1}, b: false}", "rules: {a: {enabled: true, x: 1}, b: false}"),
        ("services:\n  a: {x: 1}\n  a: {y: 2}", "services: {a: {x: 1, y: 2}}"),
        ("prices:\nprices: {a: 1}\nprices:", "prices: {a: 1}"),
        ("{}  # none yet\nprices: {a: 1}", "prices: {a: 1}"),
        ("tools: {a: &t {x: 1}, b: *t}\ntools: {a: {x: 2}}", "tools: {a: {x: 2}, b: {x: 1}}"),
        ("tools: {a: &t {x: 1, y: 1}, on: {<<: [{y: 3}, *t], x: 2}}", "tools: {a: {x: 1, y: 1}, 'on': {x: 2, y: 3}}"),
        ("custom_rules: [{name: a}]\ncustom_rules: [{name: b}]", "custom_rules: [{name: a}, {name: b}]"),
    ],
)
def test_sections_add_up_and_the_later_one_wins(text, same_as):
    assert parsed(FileSnapshot(data=text.encode())) == parsed(FileSnapshot(data=same_as.encode()))


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ("rules:\n  tool_loop:\n    repeats: 4\n    repeats: 5", "line 4: the key 'repeats' is given twice; keep one"),
        ("rules: {}\nusers: {}\nusers: {}", "line 3: the key 'users' is given twice"),
        ("rules: {}\nchannels:\n  a: {}\n  a: {}", "line 4: the key 'a' is given twice"),
        ("rules: &r {a: *r}", "recursive"),
        ("rules: {<<: 1}", "a mapping after <<"),
        ("rules: {[a]: 1}", "a plain key"),
    ],
)
def test_a_contradiction_is_refused_with_its_line(text, refusal):
    with pytest.raises(UserError, match=refusal):
        settings_of(text)
