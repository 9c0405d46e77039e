"""A rule is one module and one line. Two are added to a copy of the package, and a new process tries them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import loopwatch_alerts

OVER_RUNS = """
from loopwatch_alerts.rules.rule import Cause, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings


class BusySettings(RuleSettings):
    calls: int = 10


def judge(runs, context):
    for run in runs:
        for tool in {call.name for call in run.calls}:
            spans = [call.span for call in run.calls if call.name == tool]
            if len(spans) >= context.policy.tuning(run.service, tool).settings(RULE.name, BusySettings).calls:
                yield Finding(RULE.name, run.service, f"{tool} ran too often.", spans, tool, len(spans), "eager")


RULE = Rule(
    "busy_tool", "Overworked tool", "One tool runs often.", "warning", judge,
    causes={"eager": Cause("It ran often.", "Call it less.")}, settings=BusySettings, per_tool=True,
    counter=ToolCounter("busy_tools", "Busy tools found."), mark="loop", chart="loops", is_trouble=True,
)
"""
OVER_TIME = """
from collections import Counter

from loopwatch_alerts.rules.rule import Finding, Rule, PeriodicRule
from loopwatch_alerts.rules.tuning import RuleSettings


class BadHourSettings(RuleSettings):
    runs: int = 10


def judge(moment):
    troubled = Counter()
    for tally in moment.history.tallies(3600):
        troubled[tally.service] += tally.troubled
    for service, runs in troubled.items():
        if runs >= moment.policy.tuning(service).settings(RULE.name, BadHourSettings).runs:
            yield Finding(RULE.name, service, f"{runs} runs were troubled.", count=runs, subject=service)


RULE = Rule("bad_hour", "A bad hour", "Many fail.", "warning", periodic=PeriodicRule(judge), settings=BadHourSettings)
"""
TRIAL = """
import json
from contextlib import ExitStack
from pathlib import Path

from loopwatch.config.loading import load_settings
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.service import open_stores
from loopwatch_alerts.store.alerts import AlertFilter
from tests.support.story import Story, fired
from tests.support.timeline import Timeline


def settings(calls, runs):
    tools = {"search": {"rules": {"busy_tool": {"calls": calls}}}}
    return {"tools": tools, "services": {"shop": {"rules": {"bad_hour": {"runs": runs}}}}}


def refusal(text):
    Path("given.yaml").write_text(text)
    try:
        load_settings(Path("given.yaml"))
    except UserError as error:
        return str(error)


def backtest(server, given):
    result = server.http.post("/api/backtest", json={"since": "1d", "settings": given}).json()
    return [sorted(alert["rule"] for alert in result[key]) for key in ("added", "removed")] + [result["unchanged"]]


stories = [Story().call(arguments={"n": 1}).call(arguments={"n": 2}).finish() for _ in range(2)]
seen = {
    "misspelt": refusal("rules: {bad_hour: {run: 2}}"),
    "for a tool": refusal("tools: {search: {rules: {bad_hour: off}}}"),
    "check": [fired(*stories), fired(*stories, **settings(2, 2))],
}
with ExitStack() as closing:
    stores = open_stores(Settings(data=Path("data"), min_free_mb=16), closing)
    server = closing.enter_context(Timeline(stores, settings(2, 2))).send(*stories).wait(10)
    seen["told"] = sorted({(alert["rule"], alert["advice"], alert["fix_url"]) for alert in server.hook.alerts})
    seen["titles"] = server.titles
    seen["metrics"] = server.page("/metrics").splitlines()
    seen["page"] = server.page("/rules/busy_tool")
    seen["loops"] = sum(step["loops"] for step in stores.alerts.over_time(AlertFilter(), 3600))
    seen["later"] = [alert["state"] for alert in server.wait(4000).alerts if alert["rule"] == "bad_hour"]
    seen["backtests"] = [backtest(server, settings(2, 2)), backtest(server, settings(3, 3))]
    stores.alerts.erase(alert["id"] for alert in server.alerts)
    seen["backtests"].append(backtest(server, settings(2, 2)))
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("added")
    rules = shutil.copytree(Path(loopwatch_alerts.__file__).parent, folder / "loopwatch_alerts") / "rules"
    (rules / "busy_tool.py").write_text(OVER_RUNS)
    (rules / "bad_hour.py").write_text(OVER_TIME)
    listing = rules / "__init__.py"
    listing.write_text(listing.read_text().replace("_MODULES = (", '_MODULES = ("busy_tool", "bad_hour",'))
    path = os.pathsep.join([str(folder), str(pytestconfig.rootpath), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", TRIAL], cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_its_settings_are_checked_like_any_others(seen):
    assert seen["misspelt"] == (
        "given.yaml: rules.bad_hour.run: unknown key (did you mean runs?); allowed: enabled, severity, stop, runs"
    )
    assert "tools.search.rules.bad_hour: unknown key; allowed: busy_tool, tool_loop," in seen["for a tool"]


def test_check_applies_it_with_its_settings(seen):
    assert seen["check"] == [[], [["busy_tool", "eager", 2], ["busy_tool", "eager", 2], ["bad_hour", None, 2]]]


def test_a_server_tells_of_it_and_ends_it(seen):
    assert seen["told"] == [
        ["bad_hour", "", "http://localhost:4318/rules/bad_hour"],
        ["busy_tool", "Call it less.", "http://localhost:4318/rules/busy_tool#eager"],
    ]
    assert "A bad hour in shop" in seen["titles"]
    assert seen["later"] == ["ended"]


def test_it_has_its_metrics_its_page_and_its_place_on_the_chart(seen):
    assert 'loopwatch_busy_tools_total{service="shop",tool="search"} 2.0' in seen["metrics"]
    assert 'loopwatch_alerts_total{rule="bad_hour",service="shop"} 1.0' in seen["metrics"]
    assert "Overworked tool" in seen["page"] and "calls: 10" in seen["page"]
    assert seen["loops"] == 2


def test_a_backtest_replays_it(seen):
    both = ["bad_hour", "busy_tool", "busy_tool"]
    assert seen["backtests"] == [[[], [], {"busy_tool": 2, "bad_hour": 1}], [[], both, {}], [both, [], {}]]
