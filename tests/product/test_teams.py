"""Hand-offs, speakers and resumed runs of real frameworks, with only `instrument()`."""

import pytest

from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.resuming import runs_through
from tests.support.assembling import run_of
from tests.support.interpreters import PRELUDE, spans_at
from tests.support.receivers import Receiver
from tests.support.servers import python
from tests.support.story import Story, new_id, report

SCRIPT = """
    import asyncio, agents
    from agents.extensions.handoff_filters import remove_all_tools
    from tests.support import stuck_teams
    from tests.support.teams import BACK_AND_FORTH, desks, supervised
    class Uploader(agents.TracingProcessor):
        traces = []
        on_trace_start = traces.append
        on_trace_end = on_span_start = on_span_end = shutdown = force_flush = lambda *_: None
    agents.set_trace_processors([Uploader()])
    loopwatch.instrument()
    def run(name, team):
        began = time.time_ns()
        asyncio.run(team)
        print(name, began, time.time_ns())

    run("resumed", desks([["refund_order"], ["get_invoice"]]))
    run("resumed_loop", desks([["refund_order"], *[["get_invoice"]] * 5]))
    assert len(Uploader.traces) == 2
    run("plain", desks(BACK_AND_FORTH))
    run("filtered", desks(BACK_AND_FORTH, input_filter=remove_all_tools))
    run("renamed", desks([["transfer_to_tech_desk"], ["escalate", "get_invoice"]], tool_name_override="escalate"))
    run("supervised", supervised(['{"next": "researcher"}', "I could not find any policy on parental leave."] * 8))
    for kind in ("round_robin", "selector", "magentic"):
        for speakers in (2, 3):
            run(f"{kind}_{speakers}", stuck_teams.talk(kind, speakers, is_stuck=True))
        run(f"{kind}_at_work", stuck_teams.talk(kind, 3, is_stuck=False))
    run("search_in_turns", stuck_teams.search_in_turns())
    run("ask_again", stuck_teams.ask_again())
    loopwatch.instrument().force_flush()
    loopwatch.instrument(content=False)
    run("no_content", desks(BACK_AND_FORTH))
"""


@pytest.fixture(scope="module")
def spans():
    with Receiver() as receiver:
        done = python("-c", PRELUDE + SCRIPT, LOOPWATCH_ENDPOINT=receiver.address, OPENAI_AGENTS_DISABLE_TRACING="")
        sent = spans_at(receiver)
    runs = map(str.split, done.stdout.splitlines())
    return {name: [span for span in sent if int(began) <= span.start < int(ended)] for name, began, ended in runs}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["round_robin", "selector", "magentic"])
def test_paraphrased_talk_is_a_circle_whoever_picks_the_speaker(spans, kind):
    causes = [[alert.cause for alert in report(spans[f"{kind}_{case}"]).alerts] for case in (2, 3, "at_work")]
    assert causes == [["chat_circle"], ["chat_circle"], []]


def test_two_agents_that_take_turns_at_one_search_raise_one_alert_with_the_calls_of_both(spans):
    [alert] = report(spans["search_in_turns"]).alerts
    named = {span.span_id for span in alert.evidence.spans}
    agents = {call.agent for call in run_of(spans["search_in_turns"]).calls if call.span.span_id in named}
    assert (alert.cause, agents) == ("reworded_call", {"researcher", "librarian"})


def test_a_person_may_ask_the_same_six_times_in_one_thread(spans):
    found = report(spans["ask_again"])
    assert (tools_run(found), found.alerts) == (["search"] * 6, [])


def tools_run(found):
    return [execution.tool.name for trace in found.traces for execution in trace.executions]


@pytest.mark.parametrize("name", ["plain", "filtered", "no_content"])
def test_each_hand_off_counts_once(spans, name):
    found = report(spans[name])
    assert [alert.summary for alert in found.alerts] == [
        "billing and Tech Desk handed the work on 12 times with nothing new done between."
    ]
    assert tools_run(found) == ["transfer_to_tech_desk", "transfer_to_billing"] * 6
    assert found.blind_spots == []


def test_a_hand_off_of_any_name_is_told_from_the_tool_beside_it(spans):
    found = report(spans["renamed"])
    assert tools_run(found) == ["transfer_to_tech_desk", "get_invoice", "escalate"]
    assert (found.alerts, found.blind_spots) == ([], [])


def test_a_hand_off_shows_the_arguments_that_the_model_gave(spans):
    run = run_of(spans["plain"])
    content = RunContent(run, lambda *_: spans["plain"])
    assert [content.arguments(call) for call in run.calls] == ["{}"] * 12


def test_a_graphs_nodes_name_the_speakers(spans):
    [alert] = report(spans["supervised"]).alerts
    assert alert.cause == "chat_circle"
    assert set(alert.summary.partition(" took ")[0].split(" and ")) == {"supervisor", "researcher"}


def test_a_resumed_run_is_seen_and_its_approved_call_is_no_duplicate(spans):
    found = report(spans["resumed"])
    assert sum(len(trace.turns) for trace in found.traces) == 3
    ran = [call.name for call in run_of(spans["resumed"]).calls for _ in runs_through(call)]
    assert ran == ["refund_order", "get_invoice"]
    assert (found.alerts, found.blind_spots) == ([], [])
    assert [(alert.rule, alert.count) for alert in report(spans["resumed_loop"]).alerts] == [("tool_loop", 5)]


def test_a_hand_off_that_only_the_next_agents_prompt_shows_is_its_askers():
    """As under Traceloop, which records no output of Chat Completions and no tool span for a hand-off."""
    story = Story(tool_spans=False)
    handed = [("billing", "transfer_to_tech"), ("tech", "transfer_to_billing")] * 3
    for agent, tool in handed:
        story.agent = agent
        story.call(tool, {}, "Transferred.").end()
        story.root = new_id(16)
    story.agent = "billing"
    for span in story.finish().spans:
        span.attributes.pop("gen_ai.output.messages", None)
    assert [(call.agent, call.name) for call in run_of(story.spans).calls if call.runs] == handed
