"""The recorded runs and invented cases in tests/data, with their right answers."""

import json
from functools import cache
from pathlib import Path

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

from loopwatch import ToolCallProcessor
from loopwatch_collector.otlp.files import read_file

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "expected.json").read_text())
TRUTHS = {
    f"{path.parent.name}/{scenario}": truth
    for path in sorted(DATA.glob("recorded/*/truth.json"))
    for scenario, truth in json.loads(path.read_text())["scenarios"].items()
}


@cache
def load(name):
    """The spans and logs of `cases/paging`, `recordings/pydantic-ai/loop` or `recorded/strands/loop`."""
    paths = (DATA / f"{name}{suffix}" for suffix in (".json", ".logs.json"))
    return [span for path in paths if path.exists() for span in read_file(path)]


def name_of(case):
    return case["files"][0].removesuffix(".json")


class _RecordedIds(IdGenerator):
    def generate_span_id(self):
        return int(self.span.span_id, 16)

    def generate_trace_id(self):
        return int(self.span.trace_id, 16)


def replay(spans):
    """Runs the spans through a real SDK and the processor, and returns them as an exporter gets them."""
    ids, exporter, live = _RecordedIds(), InMemorySpanExporter(), {}
    limits = SpanLimits(max_span_attributes=10_000)
    provider = TracerProvider(resource=Resource({}), id_generator=ids, span_limits=limits, shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.add_span_processor(ToolCallProcessor())
    unique = list({span.span_id: span for span in spans if not span.is_log}.values())
    moments = [(s.start, 1, -s.end, index) for index, s in enumerate(unique)]
    moments += [(max(s.end, s.start + 1), 0, 0, index) for index, s in enumerate(unique)]
    for _, starting, _, index in sorted(moments):
        ids.span = span = unique[index]
        if starting:
            above = trace.SpanContext(int(span.trace_id, 16), int(span.parent_id or "0", 16), True, trace.TraceFlags(1))
            context = trace.set_span_in_context(trace.NonRecordingSpan(above))
            # As with the real instrumentors, only a GenAI span says what it is from the start.
            early = {
                key: value for key, value in span.attributes.items() if key.startswith(("gen_ai.op", "gen_ai.tool."))
            }
            early.pop("gen_ai.tool.call.arguments", None)
            live[index] = provider.get_tracer(span.scope).start_span(
                span.name, context, attributes=early, start_time=span.start
            )
        else:
            live[index].set_attributes(span.attributes)
            for event in span.events:
                live[index].add_event(event.name, event.attributes)
            live[index].end(span.end)
    return exporter.get_finished_spans()
