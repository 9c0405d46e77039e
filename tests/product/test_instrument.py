"""`instrument()` changes a whole process, so each test runs one of its own."""

import json

from loopwatch_collector.hashing import Hasher
from loopwatch_collector.otlp import from_protobuf
from loopwatch_collector.reading import read_facts
from tests.support.servers import free_port, python
from tests.support.story import report

PRELUDE = """
import loopwatch, logging, os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, SpanLimits
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
TOOL = {"gen_ai.tool.name": "get", "gen_ai.tool.call.arguments": '{"q": "private"}'}
def call(**more):
    trace.get_tracer("app").start_span("call", attributes=TOOL | more).end()
if True:
"""


def sent(receiver, script, **variables):
    python("-c", PRELUDE + script, **{"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.address} | variables)
    return [span for request in receiver.requests for span in from_protobuf.read_traces(request.body).spans]


def test_it_joins_a_provider_is_safe_twice_and_flushes_at_exit(receiver):
    script = """
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
        assert loopwatch.instrument("shop") is loopwatch.instrument("shop") is provider
        call()
        assert own.get_finished_spans()[0].attributes["loopwatch.tool.args_hash"]
    """
    [span] = sent(receiver, script, OTEL_BSP_SCHEDULE_DELAY=600_000, LOOPWATCH_INGEST_TOKEN="t0ken")
    assert span.resource["service.name"] == "shop"
    assert receiver.requests[0].headers["authorization"] == "Bearer t0ken"


def test_an_exporter_that_already_sends_there_is_not_doubled_and_keeps_content_in(receiver):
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
    assert len(sent(receiver, script, **variables)) == 1
    assert receiver.requests[0].headers["authorization"] == "Bearer t0ken"
    assert b"private" not in receiver.requests[0].body


def test_with_content_off_a_log_exporter_to_the_same_server_sends_facts(receiver):
    script = """
        from opentelemetry import _logs
        from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
        from opentelemetry.sdk._logs import LoggerProvider
        from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
        _logs.set_logger_provider(logs := LoggerProvider())
        logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
        loopwatch.instrument(content=False)
        with trace.get_tracer("app").start_as_current_span("chat"):
            logs.get_logger("app").emit(event_name="gen_ai.user.message", body={"content": "private"})
            logs.get_logger("app").emit(body="private too")
    """
    python("-c", PRELUDE + script, OTEL_EXPORTER_OTLP_ENDPOINT=receiver.address)
    assert not any(b"private" in request.body for request in receiver.requests)
    [body] = [request.body for request in receiver.requests if b"gen_ai.user.message" in request.body]
    [facts] = read_facts(Hasher(), from_protobuf.read_logs(body).spans)
    assert facts.model.prompt.users[0].hash == Hasher().hash(b"private")


def test_a_missing_grpc_exporter_is_a_warning_and_no_crash():
    script = (
        "    import sys; sys.modules['opentelemetry.exporter.otlp.proto.grpc'] = None; loopwatch.instrument(); call()"
    )
    assert "install it" in python("-c", PRELUDE + script, OTEL_EXPORTER_OTLP_PROTOCOL="grpc").stderr


def test_the_guards_marks_join_a_langgraph_trace_that_has_no_span_above_it(receiver, model):
    script = f"""
        import asyncio
        from tests.support import agents
        loopwatch.instrument(); agents.turn_on_tracing("langgraph", ())
        asyncio.run(agents.langgraph({model.url("loop")!r}, agents.Shop(), loopwatch.Guard()))
    """
    assert [trace["prevented_calls"] for trace in report(sent(receiver, script)).as_json()["traces"]] == [2]


def test_another_backends_headers_do_not_go_to_loopwatch(receiver):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-vendor-key=secret",
    }
    assert sent(receiver, f"    loopwatch.instrument(endpoint='{receiver.address}'); call()", **variables)
    assert "secret" not in str(receiver.requests[0].headers)


def test_it_lifts_the_default_attribute_limit_and_keeps_a_chosen_one(receiver):
    script = "    loopwatch.instrument(); call(**{f'a{n}': n for n in range(500)})"
    assert sent(receiver, script)[0].dropped_attributes == 0
    assert sent(receiver, script, OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=128)[1].dropped_attributes > 300


def test_half_an_emoji_and_long_prompts_cost_no_span(receiver):
    script = """
        provider = loopwatch.instrument()
        call(text="cut \\ud83d")
        for _ in range(40):
            call(text="x" * 2_000_000)
    """
    spans = sent(receiver, script, OTEL_BSP_SCHEDULE_DELAY=600_000)
    assert (len(spans), spans[0].attributes["text"]) == (41, "cut \\ud83d")
    assert max(len(request.body) for request in receiver.requests) < 16 * 2**20


def test_a_forked_child_sends_too(receiver):
    script = """
        provider = loopwatch.instrument()
        if (child := os.fork()) == 0:
            call(); provider.force_flush(); os._exit(0)
        os.waitpid(child, 0); call()
    """
    assert len({span.resource["process.pid"] for span in sent(receiver, script)}) == 2


def test_the_agent_finishes_while_the_server_hangs_or_is_down(receiver):
    script = PRELUDE + "    loopwatch.instrument(); [call() for _ in range(20_000)]; print('finished')"
    receiver.gate.clear()
    for endpoint in (receiver.address, f"http://127.0.0.1:{free_port()}"):
        done = python("-c", script, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, OTEL_EXPORTER_OTLP_TIMEOUT=600)
        assert done.stdout == "finished\n"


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
