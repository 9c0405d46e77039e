"""Tool calls that have no span, and calls whose recorded arguments are wrong."""

import json

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from tests.support.recordings import load
from tests.support.story import Story, fired, new_id, report, spans_of

OUTPUT = "gen_ai.output.messages"


def calls_of(*stories):
    return [call for trace in report(*stories).as_json()["traces"] for call in trace["tool_calls"]]


def by_hand(**options):
    return Story(tool_spans=False, **options)


def hidden(spans):
    return [without_content(*each, Seal("key")) for each in zip(spans, read_facts(Hasher(), spans), strict=True)]


def with_schema(story, tool, required):
    definitions = json.dumps([{"type": "function", "name": tool, "parameters": {"required": required}}])
    return [
        replace(span, attributes=span.attributes | {"gen_ai.tool.definitions": definitions}) for span in story.spans
    ]


def blanked(story):
    """As a stream reader that loses the arguments of each response."""
    for span in story.spans:
        if OUTPUT in span.attributes:
            [message] = json.loads(span.attributes[OUTPUT])
            parts = [part | {"arguments": {}} if "arguments" in part else part for part in message["parts"]]
            span.attributes[OUTPUT] = json.dumps([message | {"parts": parts}])
    return story


@pytest.mark.parametrize("form", [list, hidden])
@pytest.mark.parametrize(
    ("name", "rules", "llm_calls", "tool_calls", "hashes", "blind_spots"),
    [
        ("litellm-no-parent", ["tool_loop"], 9, 8, 1, []),
        ("openai-no-tool-spans", ["tool_loop"], 9, 8, 1, []),
        ("llamaindex-healthy", [], 5, 4, 4, []),
        ("stream-blanks-arguments", [], 5, 4, 4, []),
        ("gateway-blanks-arguments", [], 5, 4, 0, ["arguments_unseen"]),
    ],
)
def test_the_known_answer_with_and_without_content(form, name, rules, llm_calls, tool_calls, hashes, blind_spots):
    spans = form(load(f"field/{name}"))
    checked, calls = report(spans), calls_of(spans)
    assert [alert.rule for alert in checked.alerts] == rules
    assert sum(trace.counts.llm_calls for trace in checked.traces) == llm_calls
    assert (len(calls), len({call["args_hash"] for call in calls} - {None})) == (tool_calls, hashes)
    assert [spot.kind for spot in checked.blind_spots] == blind_spots


def test_a_step_that_builds_a_request_is_no_model_call_even_if_none_follows():
    spans = load("field/llamaindex-healthy")
    last = max(
        (span for span in spans if "llm.output_messages.0.message.role" in span.attributes), key=lambda span: span.start
    )
    answered = [span for span in spans if span.start < last.start or not span.attributes.get("llm.model_name")]
    assert sum(trace.counts.llm_calls for trace in report(answered).traces) == 4


def test_a_call_counts_once_its_result_is_shown_and_has_no_duration():
    story = by_hand().call()
    assert calls_of(story) == []
    assert [(call["name"], call["duration_ms"]) for call in calls_of(story.finish())] == [("search", None)]


@pytest.mark.parametrize(
    ("arguments", "told", "ran"),
    [
        ('{"q": ', "Please send JSON.", 0),
        ({"q": 1}, "Error: unknown tool search", 0),
        ({"q": 1}, {"loopwatch_guard": "This call was not run."}, 0),
        ({"q": 1}, "Error: 503", 1),
        ("*** Begin Patch", "Done.", 1),
    ],
)
def test_a_request_that_never_ran_is_no_call(arguments, told, ran):
    assert len(calls_of(by_hand().call(arguments=arguments, result=told).finish())) == ran


def test_a_tool_that_is_not_offered_or_that_the_framework_refused_never_ran():
    assert calls_of(with_schema(by_hand().call("invented", result="Sorry.").finish(), "search", [])) == []
    assert len(calls_of(Story().call().ask("get", {"n": "x"}).tell("1 validation error").finish())) == 1


def test_a_call_that_the_provider_ran_counts_and_is_owed_no_result():
    story = by_hand(conversation="c")
    for question in ("One?", "Two?", "Three?"):
        call_id = f"ws_{new_id()}"
        call = {"type": "server_tool_call", "id": call_id, "name": "web_search", "server_tool_call": {"q": "news"}}
        result = {"type": "server_tool_call_response", "id": call_id, "server_tool_call_response": {"found": "None."}}
        story.new_trace(5).user(question).think(call, result, {"type": "text", "content": "No news."}).end()
    assert ([call["name"] for call in calls_of(story)], fired(story)) == (["web_search"] * 3, [])


def test_where_responses_are_not_recorded_the_prompts_tell_the_calls():
    story = by_hand().call(times=3).finish()
    for span in story.spans:
        span.attributes.pop(OUTPUT, None)
    assert (len(calls_of(story)), fired(story)) == (3, [("tool_loop", "no_progress", 3)])
    assert len(calls_of(by_hand().call().answer().user("More?").finish())) == 1


@pytest.mark.parametrize("call_id", [None, "call_0", ""])
def test_blank_arguments_are_taken_from_the_next_prompt(call_id):
    healthy = Story()
    for name in ("bug", "docs", "urgent"):
        assert fired(blanked(healthy.call("create_label", {"name": name}, "created", call_id=call_id))) == []
    assert len({call["args_hash"] for call in calls_of(healthy.finish())}) == 3
    assert fired(blanked(Story().call(times=3, call_id=call_id).finish())) == [("tool_loop", "no_progress", 3)]


@pytest.mark.parametrize(
    ("required", "result", "rules"),
    [(["q"], "ok", []), ([], "ok", ["tool_loop"]), (["q"], "Error: q is missing", ["tool_loop"])],
)
def test_blank_arguments_are_unknown_where_the_schema_needs_some(required, result, rules):
    spans = with_schema(by_hand().call(arguments={}, result=result, times=3).finish(), "search", required)
    assert [rule for rule, _, _ in fired(spans)] == rules


def test_blank_writes_with_different_results_are_no_duplicates():
    story = by_hand().call("send_email", {}, "Sent to Ada.").call("send_email", {}, "Sent to Bob.").finish()
    assert fired(story) == []
    assert "recorded as {}" in report(story).blind_spots[0].fix


def test_a_late_tool_span_takes_the_place_of_its_call(start):
    server, story = start(), Story().call("refund", {"order": 1}, "Paid.").call(times=3).finish()
    tools = [span for span in spans_of(story) if span.name.startswith("execute_tool")]
    for spans, took in (([span for span in story.spans if span not in tools], None), (tools, 490)):
        server.send(spans).wait(11)
        assert [(row["tool"], row["calls"], row["p50_ms"]) for row in server.get("/api/tools")["tools"]] == [
            ("search", 3, took),
            ("refund", 1, took),
        ]
        assert server.stores.database.rows("SELECT duration_ms FROM tool_calls") == [{"duration_ms": took}] * 4
        assert [(alert["rule"], alert["count"]) for alert in server.alerts] == [("tool_loop", 3)]
    assert len(server.titles) == 1


@pytest.mark.slow
@pytest.mark.parametrize("parent", [True, False])
def test_the_pages_show_a_hand_written_loop(start, parent):
    story = by_hand(parent=parent).call(times=3).finish()
    server = start().send(story)
    found = server.get("/api/traces", tool="search")["traces"]
    assert (sum(trace["tool_calls"] for trace in found), server.get("/api/overview")["totals"]["runs"]) == (3, 1)
    [run] = server.get("/api/overview")["costliest"]
    assert (run["llm_calls"], run["cost_usd"]) == (4, pytest.approx(4 * 0.00018))
    assert len(server.get("/api/traces", call_id=story.call_id)["traces"]) == 1
    waterfall = server.get(f"/api/traces/{story.trace_id}/waterfall")
    rows = [(row["kind"], row["mark"], row["duration_ms"]) for row in waterfall["rows"][parent:]]
    assert rows == [("model", "", 490), ("tool", "loop", None)] * 3 + [("model", "", 490)]
    assert (waterfall["tool_calls"], waterfall["hidden_spans"]) == (3, 0)
    call = server.get("/api/tools/calls", tool="search")["calls"][0]
    tool = server.get(f"/api/traces/{call['trace_id']}/spans/{call['span_id']}")["tool"]
    assert (json.loads(tool["arguments"]), tool["result"], tool["ran"]) == ({"q": "order"}, "Nothing found.", True)
    assert "This call has no span" in server.page(f"/traces/{call['trace_id']}?span={call['span_id']}")
    assert "Nothing found." in server.page(f"/alerts/{server.alerts[0]['id']}")


@pytest.mark.parametrize(("parent", "call_id"), [(True, None), (False, None), (True, "call_0")])
def test_side_calls_that_read_the_history_hide_no_loop(parent, call_id):
    story = by_hand(parent=parent)
    for _ in range(4):
        history = story.call(call_id=call_id).prompt
        for question in ("Sum up the progress.", "Is this safe?"):
            story.prompt = list(history)
            story.user(question).answer("Fine.")
        story.prompt = history
    assert fired(story.finish()) == [("tool_loop", "no_progress", 4)]
