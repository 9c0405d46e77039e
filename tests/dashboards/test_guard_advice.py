"""An alert's page and a blind spot's fix speak the service's own language and framework."""

import html
import re

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import KIND_SERVER, Span
from loopwatch_dashboards.queries.guard_advice import advice_for_spans
from tests.support.recordings import load
from tests.support.story import Story, new_id, report

ONE_ARGUMENT, MIDDLEWARE, PROXY = "instrument(guard=True)", "guardMiddleware()", "loopwatch.litellm.proxy_handler"
LINES = {
    "recordings/autogen-bare": "loopwatch.autogen",
    "recordings/autogen-openinference": "loopwatch.autogen",
    "recordings/langgraph-openinference": "loopwatch.langgraph",
    "recorded/langchain-traceloop": "loopwatch.langgraph",
    "recordings/pydantic-ai": "loopwatch.pydantic_ai",
    "recordings/openai-agents-openinference": "loopwatch.openai_agents",
    **dict.fromkeys(("recorded/crewai", "recorded/strands", "recorded/google-adk"), ONE_ARGUMENT),
    **dict.fromkeys(("recorded/llamaindex", "recorded/litellm-callback", "recorded/dspy-litellm"), ONE_ARGUMENT),
    **dict.fromkeys(("recorded/vercel-ai", "recorded/vercel-ai-6"), MIDDLEWARE),
    **dict.fromkeys(("recorded/langchain-js", "recorded/mastra"), MIDDLEWARE),
    **dict.fromkeys(("recorded/claude-code-logs", "recorded/claude-agent-sdk-spans"), PROXY),
}
PYTHON_WORDS = re.compile(r"loopwatch\.instrument|pip |=True|: True|openinference-instrumentation")


def advice_for(spans):
    assert spans
    return advice_for_spans(read_facts(Hasher(), spans))


@pytest.mark.parametrize("recording", LINES)
def test_a_recorded_framework_gets_its_own_lines(recording):
    advice = advice_for(load(f"{recording}/loop"))
    assert LINES[recording] in advice.lines and LINES[recording] in advice.add_guard


def test_litellm_gets_the_proxys_setting_only_where_it_answers_requests():
    spans = load("recorded/litellm-callback/loop")
    request = replace(spans[0], span_id=new_id(16), scope="litellm", kind=KIND_SERVER, attributes={})
    assert PROXY in advice_for([*spans, request]).lines


@pytest.mark.parametrize(("language", "lines"), [("python", ONE_ARGUMENT), ("nodejs", MIDDLEWARE), ("go", PROXY)])
def test_the_page_and_the_api_go_by_the_alerts_service_and_not_its_caller(start, language, lines):
    story = Story(telemetry_sdk_language=language).call(times=4)
    gateway = {"service.name": "gateway", "telemetry.sdk.language": "java"}
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "router"}
    story.spans.append(Span(story.trace_id, new_id(16), story.root, "route", story.began, story.now, agent, gateway))
    server = start().send(story)
    path = f"/alerts/{server.alerts[0]['id']}"
    stop, page = server.get(f"/api{path}")["stop"], html.unescape(server.page(path))
    assert lines in stop["fix"] and stop["fix_lines"] in page
    assert [each for each in (ONE_ARGUMENT, MIDDLEWARE, PROXY) if each in page] == [lines]


def test_no_blind_spot_tells_a_node_service_to_call_python():
    def fixes(language):
        def story(service, **options):
            return Story(service, telemetry_sdk_language=language, **options)

        tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}
        spans = [
            *story("no usage", tokens=0).call().finish().spans,
            *(replace(span, scope="loopwatch.node") for span in story("only tools").span("tool", tool).spans),
            *(replace(span, dropped_attributes=9) for span in story("dropped").call().finish().spans),
            *story("no calls").span("GET /", {}).spans,
        ]
        return {spot.kind: spot.fix for spot in report(spans).blind_spots}

    for_node = fixes("nodejs")
    assert for_node.keys() == {"no_usage", "no_model_spans", "arguments_unseen", "attributes_dropped", "no_calls"}
    assert [fix for fix in for_node.values() if PYTHON_WORDS.search(fix)] == []
    assert sum(bool(PYTHON_WORDS.search(fix)) for fix in fixes("python").values()) == 4
