"""What stored alerts rely on: their titles, and the digest of the settings that they were judged by."""

import msgspec
import pytest

from loopwatch.config.settings import Settings
from loopwatch_alerts.model.alert import Alert


@pytest.mark.parametrize(
    ("rule", "title", "fix_path"),
    [
        ("duplicate_id", "Duplicate execution", "/rules/duplicate_id"),
        ("cost_per_trace", "Costly run", "/rules/cost_per_trace"),
        ("my_own_rule", "My own rule", None),
    ],
)
def test_an_alert_stored_without_a_title_has_one(rule, title, fix_path):
    body = {"id": "1", "rule": rule, "severity": "info", "service": "shop", "summary": "", "advice": ""}
    alert = msgspec.json.decode(msgspec.json.encode(body), type=Alert)
    assert (alert.title, alert.fix_path) == (title, fix_path)
    assert "rule_title" not in alert.public(None)


EVERY_RULE = {
    "service_quiet": {"after": "10m"},
    "rate_spike": {"factor": 5},
    "llm_calls_per_trace": {"calls": 7},
    "cost_per_trace": {"usd": 2},
    "step_limit": False,
    "duplicate_response": False,
    "duplicate_write": False,
    "duplicate_id": {"severity": "info"},
    "tool_loop": {"patience": 9, "repeats": 4},
}
SEARCH = {"search": {"rules": {"duplicate_id": False, "tool_loop": {"rounds": 4}}}}
OVERRIDES = {
    "services": {"shop": {"rules": {"step_limit": False}, "tools": SEARCH}},
    "custom_rules": [{"name": "mine", "trace": "errors", "above": 1}],
}


@pytest.mark.parametrize(
    ("given", "digest"), [({}, "b4b8bf78e9ad"), ({"rules": EVERY_RULE}, "e4b00bfef36b"), (OVERRIDES, "cf872dc242a7")]
)
def test_unchanged_settings_keep_the_digest_that_was_released(given, digest):
    assert Settings.model_validate(given).policy().digest == digest
