"""Claude Code's log events and spans, alone and together."""

import pytest
from msgspec.structs import replace

from loopwatch_collector.otlp.batch import BadRecord, log_span
from tests.support.assembling import run_of
from tests.support.one_span import arguments_of, span_of
from tests.support.recordings import load
from tests.support.story import report

CALL_ID = "toolu_0b3b512a92e143ebab104cd1"
REQUEST = {"session.id": "s", "model": "claude-sonnet-4-5", "input_tokens": 1000, "output_tokens": 50}
EDIT = {"session.id": "s", "tool_name": "Edit", "tool_use_id": CALL_ID}


def event(name, attributes, number=1, ids=("", "")):
    attributes = {"event.name": name, "prompt.id": "p", "duration_ms": "90", **attributes}
    return log_span(*ids, "", span_of({}, number).end, f"claude_code.{name}", attributes, {})


def rules(spans):
    return [alert.rule for alert in report(spans).alerts]


def test_log_events_alone_show_a_loop_and_its_cost():
    spans = load("field/claude-code-logs")
    [trace] = run_of(spans + spans).traces
    assert (trace.counts.llm_calls, trace.counts.tool_calls, trace.cost) == (7, 6, 0.02625)
    assert rules(spans) == ["tool_loop"]


@pytest.mark.parametrize("events", [["tool_decision"], ["tool_decision", "tool_result"]])
def test_a_command_that_is_denied_again_and_again_is_a_loop(events):
    def run_with(decision):
        spans = []
        for turn in range(4):
            call = {"session.id": "s", "tool_name": "Bash", "tool_use_id": f"{CALL_ID}{turn}", "decision": decision}
            call["tool_parameters"] = '{"bash_command":"touch","full_command":"touch b.txt"}'
            spans.append(event("api_request", REQUEST | {"input_tokens": 1000 + turn}, 3 * turn))
            spans += [event(name, call, 3 * turn + 1 + place) for place, name in enumerate(events)]
        return list(filter(None, spans))

    calls = run_of(run_with("reject")).calls
    assert [(len(call.executions), call.outcome.failed) for call in calls] == [(1, True)] * 4
    assert rules(run_with("reject")) == ["tool_loop"]
    assert len(run_of(run_with("accept")).calls) == 4 * ("tool_result" in events)


def test_spans_alone_show_the_calls_and_their_cost():
    counts = run_of(load("field/claude-code-spans")).traces[0].counts
    assert (counts.llm_calls, counts.tool_calls, counts.input_tokens, counts.cost_usd) == (2, 1, 40_020, 0.08706)


@pytest.mark.parametrize("ids", [("", ""), ("1" * 32, "a" * 16)])
@pytest.mark.parametrize("request_id", [{}, {"request_id": "req_011CVq8fZk3mPw7Ln2XbT5Hd"}])
def test_an_event_and_its_span_are_one_call(ids, request_id):
    own = {"scope": "com.anthropic.claude_code.tracing", "parent_id": "a" * 16}
    run = run_of(
        [
            span_of(REQUEST | request_id | {"span.type": "llm_request"}, 1, **own),
            event("api_request", REQUEST | request_id, 1, ids),
            span_of(EDIT | {"span.type": "tool", "file_path": "a.py"}, 2, **own),
            event("tool_result", EDIT | {"tool_input": '{"old_string": "a"}'}, 2, ids),
        ]
    )
    [turn], [call] = run.turns, run.calls
    assert turn.cost == pytest.approx(0.00375)
    assert (len(call.executions), call.arguments) == (1, arguments_of({"old_string": "a"}))


@pytest.mark.parametrize("late_ms", [5, 500, 1500])
def test_a_late_event_still_gives_its_span_the_outcome(late_ms):
    span = span_of(EDIT | {"span.type": "tool"}, 1, scope="com.anthropic.claude_code.tracing", parent_id="a" * 16)
    late = event("tool_result", EDIT | {"success": "false", "error": "No such file", "duration_ms": "1"})
    late = replace(late, start=late.start + late_ms * 10**6, end=late.end + late_ms * 10**6)
    [call] = run_of([span, late]).calls
    assert (len(call.executions), call.outcome.failed) == (1, True)


def test_a_recorded_span_gets_the_outcome_of_its_event():
    run = run_of(load("recorded/claude-agent-sdk-spans/healthy"))
    assert [(len(call.executions), call.outcome is not None) for call in run.calls] == [(1, True)] * 4


def test_a_part_of_the_arguments_is_not_taken_for_the_whole():
    cut = event("tool_result", EDIT | {"tool_input": '{"old_string": "a…"}', "tool_input_size_bytes": "900"})
    only_path = span_of(EDIT | {"span.type": "tool", "file_path": "a.py"})
    assert [run_of([span]).calls[0].arguments for span in (cut, only_path)] == [None, None]


@pytest.mark.parametrize(("sizes", "alerts"), [((5, 5, 5, 5), ["tool_loop"]), ((5, 60, 700, 8000), [])])
def test_one_command_is_a_loop_unless_its_output_changes_size(sizes, alerts):
    def bash(number, size):
        given = f'{{"command": "cat log", "description": "Try {number}"}}'
        fields = {"tool_name": "Bash", "tool_use_id": f"{CALL_ID}{number}", "tool_input": given}
        return event("tool_result", EDIT | fields | {"tool_result_size_bytes": size}, number)

    assert rules([bash(number, size) for number, size in enumerate(sizes, 1)]) == alerts


def test_failures_are_read():
    failed_tool = event("tool_result", EDIT | {"success": "false", "error": "No such file"}, 2)
    counts = run_of([event("api_error", {"session.id": "s", "model": "m"}), failed_tool]).traces[0].counts
    assert (counts.failed_calls, counts.unpriced_calls) == (2, 0)


def test_other_events_are_not_stored_and_bad_ids_are_refused():
    assert event("user_prompt", {"prompt": "secret"}) is None
    assert log_span("", "", "api_request", 1, "an application's own", REQUEST, {}) is None
    with pytest.raises(BadRecord):
        event("api_request", REQUEST, ids=("not hex", "a" * 16))
