import random

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.model.facts import ContentFacts, OpenCall
from loopwatch_collector.model.span import Span
from tests.support.story import SECOND, Story, new_id, report


class Hung:
    """A story whose tool call, or model call, takes as long as the test says."""

    def __init__(self, tool="export", story=None, **options):
        self.story = story or Story(**options)
        if tool:
            self.story.ask(tool, {"table": "<b>orders</b>"}).execute()
        else:
            self.story.answer()
        self.tool, self.span = tool, self.story.spans.pop()

    def report(self, seconds, state="running", quiet=None):
        kind, name = ("tool", self.tool) if self.tool else ("model", "gpt-4o-mini")
        told = OpenCall(self.span.span_id, kind, name, "", seconds * 1000, (quiet or seconds) * 1000, state)
        at, facts = self.span.start + seconds * SECOND, facts_attribute(ContentFacts(open_call=told))
        return [Span(self.span.trace_id, new_id(16), self.span.parent_id, "report", at, at, facts, self.span.resource)]

    def end(self, seconds, **changes):
        return [replace(self.span, end=self.span.start + seconds * SECOND, **changes)]

    def steps_inside(self, *seconds, **resource):
        inner = Story(**resource)
        inner.trace_id = self.span.trace_id
        for at in seconds:
            inner.now = self.span.start + at * SECOND
            inner.user(f"Step {at}").answer(f"Did {at}")
        return inner


def stalls(*spans, **settings):
    return [(a.severity, a.summary) for a in report(*spans, **settings).alerts if a.rule == "stalled_call"]


def test_one_alert_opens_at_ten_minutes_and_ends_with_the_call(start):
    server, hung = start(), Hung()
    server.send(hung.story, hung.report(5), hung.report(540))
    assert server.alerts == []
    [opened] = server.send(hung.report(600)).alerts
    assert (opened["state"], opened["tool"], opened["cause"]) == ("open", "export", "tool_call")
    assert opened["summary"] == "The tool export has not returned after 10 minutes."
    for minute in range(11, 20):
        server.wait(60).send(hung.report(60 * minute))
    assert [alert["state"] for alert in server.alerts] == ["open"]
    [ended] = server.send(hung.end(1150)).alerts
    assert (ended["id"], ended["state"], ended["severity"]) == (opened["id"], "ended", "warning")
    assert ended["summary"] == "The tool export ended only after 19 minutes."
    assert len(server.slack.messages) == 1
    assert 'loopwatch_stalled_calls_total{service="shop",tool="export"} 1' in server.page("/metrics")
    rows = server.get(f"/api/traces/{hung.span.trace_id}/waterfall", all=True)["rows"]
    assert [(row["kind"], row["open_state"]) for row in rows] == [("model", ""), ("tool", "")]


def test_pages_show_the_open_call_with_its_arguments_and_do_not_count_it(start):
    server, hung = start(), Hung()
    [alert] = server.send(hung.story, hung.report(5), hung.report(600)).alerts
    for page in map(server.page, (f"/alerts/{alert['id']}", f"/traces/{alert['trace_id']}")):
        assert "Still running after" in page and "&lt;b&gt;orders" in page
    waterfall = server.get(f"/api/traces/{alert['trace_id']}/waterfall")
    assert (waterfall["tool_calls"], waterfall["is_running"]) == (0, True)
    assert [(row["name"], row["open_state"]) for row in waterfall["rows"][1:]] == [("export", "running")]


def test_an_agent_that_dies_raises_no_alert_and_leaves_none_open(start):
    server, early, late = start(), Hung(), Hung(None)
    server.send(early.story, early.report(60), late.report(600)).wait(900, every=300)
    assert [(alert["cause"], alert["state"]) for alert in server.alerts] == [("model_call", "ended")]


@pytest.mark.slow
def test_a_long_run_keeps_one_alert_while_other_calls_go_on(start):
    server, story = start(rules={"llm_calls_per_trace": False}), Story(history=2)
    hung = Hung(story=story)
    for minute in range(10, 18):
        story.now = hung.span.start + (minute - 1) * 60 * SECOND
        for step in range(30):
            story.call("read", {"page": [minute, step]}, f"Page {minute} {step}")
        server.send(story, hung.report(60 * minute))
        story.spans.clear()
        assert [(alert["rule"], alert["state"]) for alert in server.alerts] == [("stalled_call", "open")]
    assert [alert["state"] for alert in server.send(hung.end(1100)).wait(5).alerts] == ["ended"]


def test_a_backtest_tries_another_threshold_on_open_and_ended_calls(start):
    server, open_call, ended = start(), Hung(), Hung()
    server.send(open_call.story, open_call.report(120), ended.story, ended.end(130))
    tried = server.http.post("/api/backtest", json={"settings": {"rules": {"stalled_call": {"after": "2m"}}}})
    assert tried.raise_for_status().text.count("The tool export") == 2


def test_a_call_first_seen_at_its_end_wakes_someone_only_if_it_failed():
    hung = Hung()
    assert stalls(hung.story, hung.end(599)) == []
    assert stalls(hung.story, hung.end(700)) == [("info", "The tool export ended only after 11 minutes.")]
    assert stalls(hung.story, hung.end(700, status=2)) == [("warning", "The tool export failed after 11 minutes.")]


def test_a_tool_whose_sub_agent_makes_progress_is_no_stall():
    hung = Hung()
    assert stalls(hung.story, hung.steps_inside(300, 700, 1200), hung.end(1500)) == []
    assert stalls(hung.story, hung.report(1500, quiet=300)) == []
    assert stalls(hung.story, hung.report(5, quiet=1), hung.end(1500)) == []  # its steps are in other traces
    assert stalls(hung.story, hung.steps_inside(300, 700, process_pid=2), hung.report(900)) == []
    assert len(stalls(hung.story, hung.steps_inside(200, process_pid=2), hung.report(900))) == 1
    assert len(stalls(hung.story, hung.steps_inside(300, 700), hung.report(900))) == 1  # the agent knows better


def test_a_hung_inner_call_is_the_only_one_named():
    outer = Hung("research")
    inner = Hung(None, outer.steps_inside(1, process_pid=2))
    assert stalls(outer.story, outer.report(720), inner.report(660)) == [
        ("warning", "A call to gpt-4o-mini has not returned after 11 minutes.")
    ]
    assert len(stalls(outer.story, outer.end(720), inner.end(700))) == 1


@pytest.mark.parametrize("tool", ["ask_user", "AskUserQuestion", "human", "hr__request_approval", "wait_for_user"])
def test_waiting_for_a_person_is_no_stall_unless_the_tool_has_its_own_time(tool):
    hung = Hung(tool)
    assert stalls(hung.report(50_000), rules={"stalled_call": {"after": "1m"}}) == []
    assert len(stalls(hung.report(600), tools={tool: {"rules": {"stalled_call": {"after": "10m"}}}})) == 1


@pytest.mark.parametrize("tool", ["get_user", "approve_refund", "confirm_order", "get_approval_status"])
def test_other_tools_about_people_do_stall(tool):
    assert len(stalls(Hung(tool).report(600))) == 1


@pytest.mark.parametrize("tool", ["job_status", "sleep", "wait_for_deploy"])
def test_a_tool_that_polls_or_sleeps_gets_an_hour(tool):
    hung, tools = Hung(tool), {"job_status": {"polls": True}}
    assert [len(stalls(hung.report(seconds), tools=tools)) for seconds in (3540, 3600)] == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_reports_change_no_total_and_no_other_alert(seed):
    chance, story, reports = random.Random(seed), Story(), []
    for _ in range(chance.randint(1, 6)):
        hung = Hung(chance.choice(["export", "export", None]), story)
        story.spans += hung.end(40)
        story.now += 40 * SECOND
        story.tell("Nothing.") if hung.tool else story.user("Go on.")
        reports += [span for at in chance.sample([5, 10, 20, 30], 2) for span in hung.report(at) * chance.randint(1, 2)]
    spans = story.finish().spans + reports
    chance.shuffle(spans)
    assert report(spans).as_json() == report(story).as_json()
