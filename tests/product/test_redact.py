"""What `instrument()` takes out of spans before they leave the agent."""

import sys

import pytest

from loopwatch_collector.redaction.attachments import OVERSIZED
from tests.collector.test_masking import drawn
from tests.support.interpreters import Agent
from tests.support.story import report

KEY, CARD = "sk-" + drawn(48), "4242424242424242"
PYDANTIC_AI = """
        from pydantic_ai import Agent, BinaryContent
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel
        from pydantic_ai.usage import RequestUsage
        def play(task, tool, arguments, turns):
            def model(messages, info):
                is_last = len(messages) > 2 * turns
                part = TextPart("Done.") if is_last else ToolCallPart(tool.__name__, arguments(len(messages)))
                return ModelResponse([part], usage=RequestUsage(input_tokens=100_000), model_name="gpt-4o")
            Agent(FunctionModel(model, model_name="gpt-4o"), tools=[tool]).run_sync(task)
"""


def run(receiver, script, **variables):
    agent = Agent(sys.executable, receiver)
    return agent.sent(script, LOOPWATCH_ENDPOINT=receiver.address, PYDANTIC_AI_NO_BANNER=1, **variables)


def has_left(receiver, text):
    return any(text.encode() in request.body for request in receiver.requests)


def test_a_real_agents_secrets_stay_in_its_process_and_its_loop_is_found(receiver):
    script = f"""{PYDANTIC_AI}
        loopwatch.instrument("shop")
        def check(card: str, password: str):
            return "The key {KEY} is not valid."
        play("Check {CARD}", check, lambda _: {{"card": "{CARD}", "password": "hunter22"}}, 3)
    """
    [alert] = report(run(receiver, script)).alerts
    assert (alert.rule, alert.count) == ("tool_loop", 3) and has_left(receiver, "is not valid")
    assert not any(has_left(receiver, secret) for secret in (KEY, CARD, "hunter22"))


def test_other_exporters_get_the_span_as_it_was_and_all_its_other_parts_arrive(agent, receiver):
    script = f"""
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        loopwatch.instrument()
        link = trace.Link(trace.SpanContext(1, 2, True), {{"why": "{KEY}"}})
        try:
            with trace.get_tracer("app").start_as_current_span("GET {KEY}", links=[link], attributes={{"n": (1, 2)}}):
                raise ValueError("no such key: {KEY}")
        except ValueError:
            assert own.get_finished_spans()[0].name == "GET {KEY}"
    """
    [span] = agent.sent(script)
    assert not has_left(receiver, KEY) and span.name.startswith("GET [masked key ")
    assert (span.status, span.attributes["n"], span.events[0].name, len(span.links)) == (2, [1, 2], "exception", 1)


@pytest.mark.parametrize(
    ("redact", "variable", "left"),
    [
        ("None", "", {"ACME-17", "078051120", "seen"}),
        ("None", "flase", {"ACME-17", "078051120", "seen"}),
        ("None", "false", {KEY, "ACME-17", "078051120", "seen"}),
        ("False", "", {KEY, "ACME-17", "078051120", "seen"}),
        ("{'fields': ['ssn'], 'patterns': ['ACME-[0-9]+']}", "false", {"seen"}),
        ("{'patterns': ['(']}", "", set()),
        ("{'fields': 'ssn'}", "", set()),
    ],
    ids=range(7),
)
def test_redact_adds_to_it_or_turns_it_off_and_a_mistake_sends_no_content(receiver, redact, variable, left):
    script = f"    loopwatch.instrument(redact={redact}); call(text='seen {KEY} ACME-17', ssn='078051120')"
    assert len(run(receiver, script, LOOPWATCH_REDACT=variable)) == 1
    assert {each for each in (KEY, "ACME-17", "078051120", "seen") if has_left(receiver, each)} == left


@pytest.mark.slow
def test_a_real_agents_attachments_cost_no_call(receiver):
    script = f"""{PYDANTIC_AI}
        loopwatch.instrument("reader")
        def screenshot(page: int):
            return BinaryContent(os.urandom(1_000_000), media_type="image/png")
        pdf = BinaryContent(os.urandom(13_000_000), media_type="application/pdf")
        play(["Summarise", pdf], screenshot, lambda nth: {{"page": nth}}, 3)
    """
    found = report(run(receiver, script))
    [trace] = found.as_json()["traces"]
    assert (trace["llm_calls"], len(trace["tool_calls"]), trace["cost_usd"], found.alerts) == (4, 3, 1.0, [])
    assert max(len(request.body) for request in receiver.requests) < OVERSIZED * 1.1
    assert has_left(receiver, "Summarise")
