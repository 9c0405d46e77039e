"""`instrument()` changes a whole process, so each test runs one of its own."""

import json
import re
import sys

import pytest

from tests.support.interpreters import PRELUDE, Agent, on_one_sdk
from tests.support.servers import python
from tests.support.story import report


def test_it_joins_a_provider_is_safe_twice_and_flushes_at_exit(agent, receiver):
    script = """
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        assert loopwatch.instrument("shop") is loopwatch.instrument("shop") is provider
        call()
        assert own.get_finished_spans()[0].attributes["loopwatch.tool.args_hash"]
    """
    [span] = agent.sent(script, OTEL_BSP_SCHEDULE_DELAY=600_000, LOOPWATCH_INGEST_TOKEN="t0ken")
    assert span.resource["service.name"] == "shop"
    assert receiver.requests[0].headers["authorization"] == "Bearer t0ken"


def test_an_exporter_that_already_sends_there_is_not_doubled_and_keeps_content_in(agent, receiver):
    script = """
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        loopwatch.instrument()
        loopwatch.instrument(content=False)
        call()
    """
    variables = {
        "LOOPWATCH_ENDPOINT": receiver.address.replace("127.0.0.1", "localhost"),
        "LOOPWATCH_INGEST_TOKEN": "t0ken",
    }
    assert len(agent.sent(script, **variables)) == 1
    assert receiver.requests[0].headers["authorization"] == "Bearer t0ken"
    assert b"private" not in receiver.requests[0].body


def test_a_missing_grpc_exporter_is_a_warning_and_no_crash():
    script = "    import sys; sys.modules['grpc'] = None; loopwatch.instrument(); call()"
    assert "install it" in python("-c", PRELUDE + script, OTEL_EXPORTER_OTLP_PROTOCOL="grpc").stderr


@pytest.mark.slow
def test_the_guards_marks_join_a_langgraph_trace_that_has_no_span_above_it(receiver, model):
    agent = Agent(sys.executable, receiver)
    script = f"""
        import asyncio
        from tests.support import agents
        loopwatch.instrument(); agents.turn_on_tracing("langgraph", ())
        asyncio.run(agents.langgraph({model.url("loop")!r}, agents.Shop(), loopwatch.Guard()))
    """
    assert [trace["prevented_calls"] for trace in report(agent.sent(script)).as_json()["traces"]] == [2]


@on_one_sdk
def test_another_backends_headers_do_not_go_to_loopwatch(agent, receiver):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-vendor-key=secret",
    }
    assert agent.sent(f"    loopwatch.instrument(endpoint='{receiver.address}'); call()", **variables)
    assert "secret" not in str(receiver.requests[0].headers)


def test_it_lifts_the_default_attribute_limit_and_keeps_a_chosen_one(agent, receiver):
    script = "    loopwatch.instrument(); call(**{f'a{n}': n for n in range(500)})"
    assert agent.sent(script)[0].dropped_attributes == 0
    assert agent.sent(script, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=128)[1].dropped_attributes > 300


@on_one_sdk
def test_half_an_emoji_and_long_prompts_cost_no_span(agent, receiver):
    script = """
        provider = loopwatch.instrument()
        call(text="cut \\ud83d")
        for _ in range(40):
            call(text="x" * 2_000_000)
    """
    spans = agent.sent(script, OTEL_BSP_SCHEDULE_DELAY=600_000)
    assert (len(spans), spans[0].attributes["text"]) == (41, "cut \\ud83d")
    assert max(len(request.body) for request in receiver.requests) < 16 * 2**20


def test_the_applications_logs_see_what_they_saw_before(receiver, model):
    script = """
        import asyncio, json, sys
        from tests.support.agents import Shop, autogen
        seen = []
        class Keep(logging.Handler):
            def emit(self, record):
                seen.append([record.filename, record.funcName, type(record.msg).__name__])
        logging.getLogger().addHandler(Keep())
        def events(url, level):
            logging.getLogger("autogen_core.events").setLevel(level)
            seen.clear()
            asyncio.run(autogen(url, Shop()))
            return [each for each in seen if each[2].endswith("Event")]
        before = events(sys.argv[1], logging.INFO)
        loopwatch.instrument()
        print(json.dumps([before, events(sys.argv[2], logging.INFO), events(sys.argv[3], logging.NOTSET)]))
    """
    urls = [model.url("parallel") for _ in range(3)]
    before, after, unasked = json.loads(
        python("-c", PRELUDE + script, *urls, LOOPWATCH_ENDPOINT=receiver.address).stdout
    )
    assert len(before) == 5
    assert (after, unasked) == (before, [])
    assert sum(request.body.count(b"model call gpt-4o-mini") for request in receiver.requests) == 4


def test_the_one_line_raises_no_warning(receiver):
    script = "import loopwatch; loopwatch.instrument(content=False)"
    assert python("-W", "error", "-c", script, LOOPWATCH_ENDPOINT=receiver.address).stderr == ""


PROVIDERS = {
    "unhashable": "type('P', (TracerProvider,), {'__hash__': None})()",
    "a proxy": "type('Proxy', (), {'provider': (p := TracerProvider()), 'get_tracer': p.get_tracer})()",
    "another SDK's": """type('P', (), {
        'add_span_processor': (p := TracerProvider()).add_span_processor, 'get_tracer': p.get_tracer})()""",
}


@on_one_sdk
@pytest.mark.parametrize("provider", PROVIDERS.values(), ids=PROVIDERS)
def test_it_joins_a_provider_of_any_kind_once(agent, provider):
    script = f"    trace.set_tracer_provider({provider}); loopwatch.instrument(); loopwatch.instrument(); call()"
    [span] = agent.sent(script)
    assert span.attributes["loopwatch.tool.args_hash"]


@pytest.mark.parametrize(
    "options",
    [
        "tracer_provider=trace.NoOpTracerProvider()",
        "tracer_provider=object()",
        "tracer_provider=type('P', (TracerProvider,), {'add_span_processor': lambda *_: 1 / 0})()",
        "tracer_provider=type('P', (), {'__getattr__': lambda *_: 1 / 0})()",
        "endpoint=4318",
    ],
)
def test_what_it_cannot_join_is_a_warning_and_no_crash(receiver, options):
    script = f"    internal_errors.raise_errors = False; loopwatch.instrument({options}); call()"
    assert re.search("Loopwatch .*is off", Agent(sys.executable, receiver).run(script).stderr)


def test_a_provider_that_the_application_sets_later_works_and_is_joined(agent):
    script = """
        loopwatch.instrument("shop"); loopwatch.instrument(content=False)
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        call()
        assert trace.get_tracer_provider() is provider and len(own.get_finished_spans()) == 1
    """
    [span] = agent.sent(script)
    assert span.resource["service.name"] == "shop" and "private" not in str(span)


@pytest.mark.parametrize(
    "order", ["configure(); instrument()", "instrument(); configure()", "configure(); instrument(); configure()"]
)
def test_it_joins_logfire_in_any_order(interpreters, receiver, order):
    script = f"""
        import logfire
        instrument = loopwatch.instrument
        configure = lambda: logfire.configure(send_to_logfire=False, console=False, inspect_arguments=False)
        {order}
        with logfire.span("run"):
            call()
    """
    spans = Agent(interpreters("oldest"), receiver).sent(script)
    tool, run = sorted(spans, key=lambda span: span.name)
    assert tool.parent_id == run.span_id and tool.attributes["loopwatch.tool.args_hash"]


def test_a_run_whose_caller_was_not_sampled_reaches_only_loopwatch(agent):
    script = """
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        tracer = trace.get_tracer("app")
        loopwatch.instrument()
        caller = trace.set_span_in_context(trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=True)))
        with tracer.start_as_current_span("request", caller) as span:
            call()
        assert not own.get_finished_spans() and not span.get_span_context().trace_flags.sampled
    """
    assert len(agent.sent(script)) == 2


def test_the_applications_own_way_to_loopwatch_loses_no_unsampled_run_and_no_burst(agent):
    script = """
        class Filter(BatchSpanProcessor):
            def on_end(self, span):
                if span.name != "secret":
                    super().on_end(span)
        for kind in (BatchSpanProcessor, Filter):
            (provider := TracerProvider()).add_span_processor(kind(OTLPSpanExporter(), 4, None, 4))
            tracer = loopwatch.instrument(tracer_provider=provider).get_tracer("app")
            for name in ["burst"] * 200 + ["secret"] * (kind is Filter):
                tracer.start_span(name).end()
            if kind is not Filter:
                caller = trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=True))
                tracer.start_span("unsampled", trace.set_span_in_context(caller)).end()
    """
    assert sorted(span.name for span in agent.sent(script)) == ["burst"] * 400 + ["unsampled"]


@pytest.mark.slow
def test_a_thousand_providers_share_two_threads_and_leave_logging_whole(receiver, model):
    script = f"""
        import asyncio
        from tests.support.agents import Shop, autogen
        for _ in range(1100):
            loopwatch.instrument(tracer_provider=TracerProvider())
        assert len(sys._current_frames()) <= 3
        loopwatch.instrument()
        asyncio.run(autogen({model.url("healthy")!r}, Shop()))
    """
    spans = Agent(sys.executable, receiver).sent(script)
    assert sum(span.name.startswith("model call") for span in spans) == 5
