"""A trace's page and download hold all that its alert is about."""

import pytest

from loopwatch_alerts.rules import RULES
from loopwatch_collector.otlp import from_json
from loopwatch_dashboards.queries.trace import waterfall
from tests.alerts.rules.test_stalled_call import Hung
from tests.dashboards.test_pages import flat
from tests.support import circling
from tests.support.recordings import load
from tests.support.story import NOON, Story, loop, new_id, report, spans_of

HOUR = 3600


def replays(times):
    call_id = f"call_{new_id()}"
    return [Story(at=NOON - HOUR * 2 + n * 2000).call("get", call_id=call_id).finish() for n in range(times)]


def redeliveries(jobs, writes):
    """Each job makes one write several times."""
    return [Story(at=NOON + 17 * n, history=40).call("send_email", times=writes).finish() for n in range(jobs)]


def stall():
    hung = Hung()
    return [hung.story, hung.report(5), hung.report(600)]


CASES = {
    "tool_loop": lambda: [loop(4)],
    "agent_loop": lambda: [circling.handoff_cycle(Story())],
    "duplicate_id": lambda: replays(2),
    "duplicate_id, in more runs than its evidence names": lambda: replays(104),
    "duplicate_call": lambda: [load("field/nine-copies-in-one-response")],
    "duplicate_write": lambda: redeliveries(2, 1),
    "duplicate_write, in more runs than its evidence names": lambda: redeliveries(16, 8),
    "duplicate_response": lambda: [load("cases/answered-twice")],
    "step_limit": lambda: [load("cases/out-of-steps")],
    "stalled_call": stall,
    "cost_per_trace": lambda: [Story(tokens=4_000_000, parent=False).call().finish()],
    "llm_calls_per_trace, in more traces than its evidence names": lambda: [sweep()],
}


def sweep():
    story = Story(parent=False, history=3)
    for n in range(104):
        story.call("read", {"page": n}, f"Page {n}")
    return story.finish()


def test_every_rule_over_runs_has_a_case():
    assert {case.split(",")[0] for case in CASES} == {name for name, rule in RULES.items() if rule.judge}


@pytest.mark.parametrize("case", CASES)
def test_the_page_opens_on_the_evidence_and_check_finds_the_alert_in_the_download(start, case):
    sent, rule = spans_of(*CASES[case]()), case.split(",")[0]
    server = start(slack_webhook_url=None, webhook_url=None).send(sent, Story("other").finish()).wait(10)
    [alert] = [each for each in server.alerts if each["rule"] == rule and each["state"] != "retracted"]
    named = alert["evidence"]["spans"]
    trace_ids = {span.trace_id for span in sent}
    assert ("more" in case) == (len(named) == 100 and {span["trace_id"] for span in named} < trace_ids)

    for trace_id, query in (named[0]["trace_id"], {}), (named[-1]["trace_id"], {"alert": alert["id"]}):
        got = from_json.traces_in(server.get(f"/api/traces/{trace_id}/otlp", **query)).spans
        [again] = [each.public(None) for each in report(got).alerts if each.rule == rule]
        for name in "id", "summary", "count", "cause", "cost_usd", "wasted_usd":
            assert again[name] == alert[name]
        assert {span.trace_id for span in got} == trace_ids
    page = server.get(f"/api/traces/{trace_id}/waterfall", **query)
    assert {row["trace_id"] for row in flat(page["rows"])} == trace_ids
    assert page["suggested_span"].split(".")[0] in {span["span_id"] for span in named}


def test_an_alert_about_another_run_adds_nothing(start):
    server = start().send(loop(), quiet := Story().call().finish())
    for alert_id in server.alerts[0]["id"], "expired":
        page = server.get(f"/api/traces/{quiet.trace_id}/waterfall", alert=alert_id)
        assert (page["trace_ids"], page["alerts"], page["chosen_alert"]) == ([quiet.trace_id], [], None)


def test_a_linked_span_has_a_row_past_the_limit_and_among_the_plumbing(start, monkeypatch):
    monkeypatch.setattr(waterfall, "MAX_ROWS", 4)
    story = Story().call(times=5).span("parse", {})
    span_id = story.spans[-1].span_id
    page = start().send(story.finish()).page(f"/traces/{story.trace_id}?span={span_id.upper()}")
    assert f'data-span="{span_id}" aria-current' in page
    assert page.count('<a class="row"') == 4


def test_a_link_to_an_open_call_holds_when_the_call_has_ended(start):
    hung = Hung()
    [told] = hung.report(600)
    server = start().send(hung.story, [told]).send(hung.end(700))
    assert server.get(f"/api/traces/{told.trace_id}/spans/{told.span_id}")["span_id"] == hung.span.span_id
