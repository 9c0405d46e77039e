"""What Codex 0.177 and Gemini CLI 0.72 really sent. tools/recorder/log_events.py has the scripts that they played."""

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.model.facts import Usage
from tests.support.recordings import load
from tests.support.story import report

PRICES = {model: {"input": 1, "cache_read": 0.1, "output": 10} for model in ("gpt-5", "gemini-2.5-pro")}
ONE_ANSWER = (200 * 1 + 800 * 0.1 + 50 * 10) / 1e6


@pytest.mark.parametrize(("agent", "tool"), [("codex", "exec_command"), ("gemini-cli", "read_file")])
def test_each_call_counts_once_beside_the_agents_own_spans_and_the_loop_is_found(agent, tool):
    found = report(load(f"log_events/{agent}-loop"), prices=PRICES)
    [trace] = [trace for trace in found.traces if trace.turns or trace.executions or trace.conversation]
    assert [turn.span.failed for turn in trace.turns] == [False, True, *[False] * 5]
    assert {turn.model.usage for turn in trace.turns} == {None, Usage(1000, 50, cache_read=800, reasoning=20)}
    assert (len(trace.executions), trace.cost) == (5, pytest.approx(6 * ONE_ANSWER))
    assert [(alert.rule, alert.tool, alert.count) for alert in found.alerts] == [("tool_loop", tool, 4)]
    assert (found.wasted_usd, found.blind_spots) == (pytest.approx(3 * ONE_ANSWER), [])


def test_a_person_who_asks_codex_the_same_again_starts_no_loop():
    spans = load("log_events/codex-asked_again")
    assert report(spans).alerts == []
    assert [alert.count for alert in report([each for each in spans if each.name != "codex.user_prompt"]).alerts] == [4]


def test_codexs_results_are_compared_without_their_chunk_id_and_time():
    spans = [span for span in load("log_events/codex-asked_again") if span.name == "codex.tool_result"]
    assert len({span.attributes["output"] for span in spans}) == 4
    assert len({content_of(span).result for span in spans}) == 1


def test_gemini_cli_without_prompts_is_told_how_to_show_arguments():
    def without_prompts(span):
        hidden = "function_args", "response_text"
        return replace(span, attributes={key: value for key, value in span.attributes.items() if key not in hidden})

    [spot] = report(list(map(without_prompts, load("log_events/gemini-cli-loop")))).blind_spots
    assert "GEMINI_TELEMETRY_LOG_PROMPTS=true" in spot.fix
