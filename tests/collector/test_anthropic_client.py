"""The spans that Anthropic's client makes by itself, here for its tool runner."""

import anthropic
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loopwatch.sdk.spans import as_span
from loopwatch_collector.extract.dialects import genai
from tests.support.story import report
from tests.support.task_model import TaskModel


@anthropic.beta_tool
def lookup_orders(customer: str, limit: int) -> str:
    """Lists a customer's orders."""
    return f"no orders for {customer}"


def spans_of_a_loop(content_mode):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing = {"tracer_provider": provider, "traces": {"content_mode": content_mode}}
    with TaskModel() as llm, anthropic.Anthropic(base_url=llm.url, api_key="unused", open_telemetry=tracing) as client:
        asked = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": "five task 1"}]}
        client.beta.messages.tool_runner(**asked, max_tokens=100, tools=[lookup_orders]).until_done()
    return [as_span(span) for span in exporter.get_finished_spans()]


def test_with_content_they_show_the_loop_and_each_tools_result():
    spans = spans_of_a_loop("content")
    found = report(spans)
    assert ([(alert.rule, alert.count) for alert in found.alerts], found.blind_spots) == ([("tool_loop", 5)], [])
    tools = [genai.tool(span.attributes) for span in spans if genai.kind(span.attributes) == "tool"]
    assert [tool.result for tool in tools] == ["no orders for ada"] * 5


def test_without_content_the_blind_spot_names_the_clients_own_setting():
    [spot] = report(spans_of_a_loop("metadata_only")).blind_spots
    assert (spot.kind, spot.fix) == ("arguments_unseen", "Set ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE=content.")
