"""Monocle's spans, and those that Google ADK sends beside them."""

import json

from loopwatch_collector.model.span import Event, Span
from tests.support.story import report

START = 1_790_000_000 * 10**9
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def span(number, attributes, start, end, parent=99, events=()):
    ids = "a" * 32, f"{number:016x}", f"{parent:016x}"
    return Span(*ids, "span", START + start * 10**9, START + end * 10**9, attributes, events=events)


def monocle(number, kind, entities, **events):
    names = {"given": "data.input", "said": "data.output", "usage": "metadata"}
    attributes = {"monocle_apptrace.version": "0.6.0", "span.type": kind} | entities
    return span(
        number, attributes, 2 * number, 2 * number + 1, events=[Event(names[k], 0, v) for k, v in events.items()]
    )


def inference(number, history, answer, **more):
    model = {"entity.1.type": "inference.openai", "entity.2.name": "gpt-4o"} | more
    given, said = {"input": list(map(json.dumps, history))}, {"response": json.dumps({"ai": answer})}
    return monocle(number, "inference.framework", model, given=given, said=said, usage=USAGE)


def test_a_loop_is_found_and_priced():
    spans, history = [], [{"human": "Is it raining?"}]
    for turn in range(3):
        call = {"name": "weather", "args": {"city": "Oslo"}, "id": f"call_{turn}", "type": "tool_call"}
        content = {"given": {"input": "{'city': 'Oslo'}"}, "said": {"response": "No data"}}
        spans.append(inference(2 * turn + 1, history, call))
        spans.append(monocle(2 * turn + 2, "agentic.tool.invocation", {"entity.1.name": "weather"}, **content))
        history += [{"ai": json.dumps([call])}, {"tool": "No data"}]
    found = report(spans)
    assert [(alert.rule, alert.tool, alert.count) for alert in found.alerts] == [("tool_loop", "weather", 3)]
    assert [round(turn.cost, 6) for turn in found.traces[0].turns] == [0.00035] * 3 and not found.blind_spots


def test_a_message_whose_call_was_left_out_is_no_second_answer():
    history = [{"human": "Book it"}, {"ai": "Booked."}, {"ai": "Handing back"}, {"tool": "Handed back"}]
    [turn] = report([inference(1, history, "All done.")]).traces[0].turns
    assert (turn.model.prompt.calls, turn.model.prompt.stacked_answers) == (1, None)


def test_a_tool_that_runs_inside_its_model_span_counts_once_though_its_request_has_no_id():
    call, result = (
        {"function_call": {"name": "get", "args": {}}},
        {"function_response": {"name": "get", "response": {}}},
    )
    history = [{"role": "model", "parts": [call]}, {"role": "user", "parts": [result]}]
    model = {"gen_ai.request.model": "gemini-2.0-flash"}
    [trace] = report(
        [
            span(1, model | {"gcp.vertex.agent.llm_response": json.dumps({"content": history[0]})}, 0, 3),
            span(2, {"gen_ai.tool.name": "get", "gen_ai.tool.call.id": "adk-1"}, 1, 2, parent=1),
            span(3, model | {"gcp.vertex.agent.llm_request": json.dumps({"contents": history})}, 4, 5),
            inference(4, [], "Done.", span_source="C:\\venv\\google\\adk\\models\\google_llm.py:198"),
        ]
    ).traces
    assert (len(trace.turns), len(trace.tool_runs)) == (2, 1)
