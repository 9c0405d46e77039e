"""Writes the pytest file. Text from spans goes into it only through `repr`, so it can't become code or a comment."""

from collections.abc import Iterator
from string import Template
from textwrap import fill

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES, stalled_call
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.alert_tests.recording import Recording, recording_of
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.site import Site

# A fixed agent needs no more calls than the run made. Twice as many leaves room, and bounds what a loop can cost.
MIN_CALL_LIMIT, MAX_CALL_LIMIT = 30, 400
LINE_LENGTH = 110
_TWICE_AT_ONCE = "The test runs the agent once at a time. To show two copies that overlap, start both in run_agent()."
# Causes that lie outside the agent's input and its tools' results.
NOT_REPLAYED = {
    "concurrent_workers": _TWICE_AT_ONCE,
    "overlapping_runs": _TWICE_AT_ONCE,
    "replayed": "The run was resumed or replayed. Do the same in run_agent(), or the test can't show that.",
    "model_error": "The model's errors are not replayed. Give the agent a model that fails as it did.",
    "redelivered": "INPUTS has one job each time that it came. In run_agent(), call your handler with one id for all.",
}

FILE = Template('''\
"""Made from a Loopwatch alert. It runs your agent on that run's input, against its tools' recorded results.

Fill in run_agent(). The test fails while a Loopwatch rule fires on the run.
Secrets are masked, but the data below is from a real run: read it before you commit it.
"""
$caveats
import pytest


def run_agent(user_input, tools):
    # YOUR AGENT GOES HERE, in place of the pytest.fail line. Build it with `tools` instead of its real tools, and
    # run it on `user_input`. Each tool is a plain function. Run an async agent with asyncio.run(). For example:
    #
    #     create_agent(model, tools).invoke({"messages": [*HISTORY, ("user", user_input)]})
    pytest.fail("This test has no agent yet. Put yours in run_agent(), at the top of this file.", pytrace=False)


def test_the_alert_does_not_come_back(loopwatch):
    tools = loopwatch.stubs(TOOLS, max_calls=$max_calls)
    for user_input in INPUTS:
        run_agent(user_input, tools)


ALERT = $alert

INPUTS = $inputs

# The conversation before the first input.
HISTORY = $history

TOOLS = $tools
''')


class AlertTest(Struct, frozen=True):
    """A pytest file, and what it can't show."""

    filename: str
    source: str
    caveats: list[str]


def alert_test(site: Site, alert_id: str) -> AlertTest:
    alert, mask = find_alert(site, alert_id), site.new_masker().text
    recording = recording_of(site, alert, mask)
    caveats = [*recording.gaps, *_why_it_may_pass(alert)]
    about = {"url": f"{site.base_url}/alerts/{alert.id}", "raised_at": timestamp(alert.created) or ""}
    about |= {name: mask(getattr(alert, name) or "") for name in ("service", "version", "rule", "cause", "summary")}
    return AlertTest(f"test_alert_{alert.id[:8]}.py", _source(about, recording, caveats), caveats)


def _why_it_may_pass(alert: Alert) -> Iterator[str]:
    if alert.rule == stalled_call.RULE.name:
        yield "Stubs answer at once, so this test can't show a call that stalls."
    if alert.cause in NOT_REPLAYED:
        yield NOT_REPLAYED[alert.cause]
    if alert.rule not in RULES:
        yield "The alert is from a custom rule. Put that rule in the loopwatch.yaml of your tests."
    if alert.limit:
        yield f"The run passed a limit of {alert.limit:,g}. A test learns no limits, so set it in its loopwatch.yaml."
    if alert.severity == "info":
        yield "An info alert fails no test. Give its rule a higher severity in the loopwatch.yaml of your tests."


def _source(about: dict[str, str], recording: Recording, caveats: list[str]) -> str:
    comments = (fill(each, LINE_LENGTH, initial_indent="# ", subsequent_indent="# ") for each in caveats)
    return FILE.substitute(
        caveats="".join(f"\n{comment}\n" for comment in comments),
        max_calls=min(max(2 * recording.call_count, MIN_CALL_LIMIT), MAX_CALL_LIMIT),
        alert=_literal({name: value for name, value in about.items() if value}),
        inputs=_literal(recording.inputs),
        history=_literal(recording.history),
        tools=_literal(recording.tools),
    )


def _literal(value: object, indent: str = "") -> str:
    """With an item on each line, so that it is easy to edit."""
    inner = indent + "    "
    if isinstance(value, dict) and value:
        items = "".join(f"{inner}{key!r}: {_literal(item, inner)},\n" for key, item in value.items())
        return f"{{\n{items}{indent}}}"
    if isinstance(value, list) and value:
        items = "".join(f"{inner}{_literal(item, inner)},\n" for item in value)
        return f"[\n{items}{indent}]"
    return repr(value)
