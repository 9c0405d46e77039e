"""What `instrument()` turns on, with real frameworks. Importing them is slow, so each process tries several things."""

import json
from collections import Counter

from tests.support.interpreters import PRELUDE, spans_at
from tests.support.servers import eventually, python
from tests.support.story import report

LOOPED = (6, [("tool_loop", "no_progress")])  # model calls, and alerts
FRAMEWORKS = ["openai_by_hand", "langgraph", "pydantic_ai", "openai_agents"]
APPLICATION = """
    import asyncio, json
    from tests.support import agents
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
    tracer = trace.get_tracer("app")

    class Shop(agents.Shop):
        def tools(self):
            async def lookup_orders(customer: str, limit: int) -> str:
                '''List a customer's orders.'''
                trace.get_current_span().set_attribute("looked", True)
                tracer.start_span("query").end()
                return "no confidential orders"
            return [lookup_orders]

    def run(framework, name="", **options):
        url = f"{sys.argv[1]}/{os.urandom(8).hex()}/loop/v1"
        own.clear()
        with tracer.start_as_current_span("request") as request:
            asyncio.run(getattr(agents, framework)(url, Shop(), **options))
        spans = [json.loads(span.to_json()) for span in own.get_finished_spans()]
        print(json.dumps([name or framework, f"{request.context.trace_id:032x}", spans]))
"""


class Outcome:
    """Of a script's runs, by name: what the application's own exporter saw, and what Loopwatch made of each."""

    def __init__(self, script, model, receiver, **variables):
        usual = {"LOOPWATCH_ENDPOINT": receiver.address, "OPENAI_AGENTS_DISABLE_TRACING": ""}
        done = python("-c", PRELUDE + APPLICATION + script, model.address, **usual | variables)
        runs = [json.loads(line) for line in done.stdout.splitlines()]
        self.log, self.sent = done.stderr.splitlines(), b"".join(request.body for request in receiver.requests)
        self.own = {name: spans for name, _, spans in runs}
        self.all_spans = spans_at(receiver)
        self.spans = {name: [each for each in self.all_spans if each.trace_id == id] for name, id, _ in runs}

    def judged(self, name):
        found = report(self.spans[name])
        return sum(len(trace.turns) for trace in found.traces), [(alert.rule, alert.cause) for alert in found.alerts]

    def model_spans(self, name):
        attributes = [span.attributes for span in self.spans[name]]
        kinds = [each.get("openinference.span.kind") or each.get("gen_ai.operation.name") for each in attributes]
        return kinds.count("LLM") + kinds.count("chat")

    def missing(self):
        facts = (json.loads(span.attributes.get("loopwatch.facts", "{}")) for span in self.all_spans)
        return [package for each in facts for package in each.get("uninstrumented", ())]


def test_a_hand_written_loop_alerts_with_the_readmes_lines_and_a_second_exporter_sees_nothing(server, model):
    script = f"""
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
    import asyncio, openai
    from tests.support import agents

    import loopwatch
    loopwatch.instrument(service_name="by-hand")

    asyncio.run(agents.openai_by_hand({model.url("loop")!r}, agents.Shop()))
    assert not own.get_finished_spans()
    """
    assert python("-c", PRELUDE + script, LOOPWATCH_ENDPOINT=server.url).stderr == ""
    [alert] = eventually(lambda: [each for each in server.alerts(service="by-hand") if each["count"] >= 4])
    assert (alert["rule"], alert["cause"]) == ("tool_loop", "no_progress")
    assert "ada@example.com" in server.http.get(alert["url"]).text


def test_each_library_is_traced_once_for_loopwatch_alone_until_the_application_takes_over(model, receiver):
    script = f"""
    loopwatch.instrument()
    assert not {{"openai", "langchain_core", "agents", "pydantic_ai", "openinference"}} & set(sys.modules)
    import agents as sdk
    class Uploader(sdk.TracingProcessor):
        traces = []
        on_trace_start = traces.append
        on_trace_end = on_span_start = on_span_end = shutdown = force_flush = lambda *_: None
    sdk.set_trace_processors([Uploader()])
    for framework in {FRAMEWORKS}:
        run(framework)
    assert len(Uploader.traces) == 1
    run("autogen"); run("autogen", "autogen stream", stream=True)
    sdk.set_tracing_disabled(True)
    run("openai_agents", "untraced agents")

    from openinference.instrumentation.openai import OpenAIInstrumentor
    assert not OpenAIInstrumentor().is_instrumented_by_opentelemetry
    for framework in {FRAMEWORKS[1:]}:
        agents.turn_on_tracing(framework, ())
        run(framework, "own " + framework)
    OpenAIInstrumentor().instrument()
    run("openai_by_hand", "own openai_by_hand")
    OpenAIInstrumentor().uninstrument()
    run("openai_by_hand", "given back")
    """
    outcome = Outcome(script, model, receiver)
    assert outcome.log == outcome.missing() == []
    assert {name: outcome.judged(name) for name in outcome.spans} == dict.fromkeys(outcome.spans, LOOPED)
    for name in (*FRAMEWORKS, "untraced agents", "given back"):
        *queries, request = outcome.own[name]
        assert [(each["name"], each["parent_id"]) for each in queries] == [("query", request["context"]["span_id"])] * 5
        assert request["attributes"] == {"looked": True}
        assert outcome.model_spans(name) == 6 and "confidential orders" in str(outcome.spans[name])
    for name in (f"own {framework}" for framework in FRAMEWORKS):
        assert len(outcome.own[name]) == len(outcome.spans[name]) and "confidential" in str(outcome.own[name])
        assert outcome.model_spans(name) == 6
    assert not any("openinference" in span.scope for span in outcome.spans["autogen"] + outcome.spans["autogen stream"])


def test_with_content_off_the_same_alerts_fire_and_the_guards_marks_find_their_run(model, receiver):
    script = f"""
    import agents as sdk, langchain_core, pydantic_ai
    sdk.set_trace_processors([])
    loopwatch.instrument(content=False)
    for framework in {FRAMEWORKS}:
        run(framework)
    for framework in {FRAMEWORKS[1:]}:
        url = f"{{sys.argv[1]}}/{{os.urandom(8).hex()}}/loop/v1"
        asyncio.run(getattr(agents, framework)(url, agents.Shop(), loopwatch.Guard()))
    """
    outcome = Outcome(script, model, receiver)
    assert [outcome.judged(name) for name in FRAMEWORKS] == [LOOPED] * 4
    assert not any(text in outcome.sent for text in (b"confidential", b"example.com", b"customer"))
    traces = report(outcome.all_spans).as_json()["traces"]
    assert Counter((each["llm_calls"], each["prevented_calls"]) for each in traces) == {(6, 0): 4, (4, 2): 3}


def test_a_missing_instrumentor_is_named_once_and_only_for_a_library_that_the_application_calls(model, receiver):
    script = """
    sys.modules["openinference.instrumentation.openai"] = sys.modules["openinference.instrumentation.langchain"] = None
    loopwatch.instrument()
    run("autogen"); run("langgraph"); run("langgraph")
    print("now by hand", file=sys.stderr)
    run("openai_by_hand"); run("openai_by_hand")
    """
    outcome = Outcome(script, model, receiver)
    packages = ["openinference-instrumentation-langchain", "openinference-instrumentation-openai"]
    assert [line.rpartition("pip install ")[2] for line in outcome.log] == [packages[0], "now by hand", packages[1]]
    assert outcome.missing() == packages


def test_nothing_is_turned_on_for_an_unknown_address_past_a_filter_or_against_the_setting(model, receiver):
    unknown = {"LOOPWATCH_ENDPOINT": "", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.address}
    filtered = f"""
    class Filter(SimpleSpanProcessor):
        def on_end(self, span):
            super().on_end(span)
    provider.add_span_processor(Filter(OTLPSpanExporter("{receiver.address}/v1/traces")))"""
    for set_up, variables, advice in (
        ("", unknown, ["set LOOPWATCH_ENDPOINT"]),
        (filtered, {}, ["Turn its instrumentor on yourself"]),
        ("", {"LOOPWATCH_INTEGRATIONS": "false"}, []),
    ):
        script = f"    import openai; loopwatch.instrument(){set_up}\n    run('openai_by_hand')"
        outcome = Outcome(script, model, receiver, **variables)
        assert {span.name for span in outcome.all_spans} == {"request", "query"}
        assert len(outcome.log) == len(advice) and all(text in outcome.log[0] for text in advice)
