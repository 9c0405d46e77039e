"""Runs real agents in a subprocess, in an application that already has its own exporter."""

import json

from tests.support.interpreters import PRELUDE, spans_at
from tests.support.servers import python
from tests.support.story import report

APPLICATION = """
    import asyncio, contextlib, json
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

    def url(scenario):
        return f"{sys.argv[1]}/{os.urandom(8).hex()}/{scenario}/v1"

    @contextlib.contextmanager
    def recorded(name, has_parent=True):
        began = time.time_ns()
        own.clear()
        with tracer.start_as_current_span("request") if has_parent else contextlib.nullcontext():
            yield
        spans = [json.loads(span.to_json()) for span in own.get_finished_spans()]
        print(json.dumps([name, [began, time.time_ns()], spans]))

    def run(framework, name="", has_parent=True, shop=Shop, **options):
        with recorded(f"{name} {framework}".strip(), has_parent):
            asyncio.run(getattr(agents, framework)(url("loop"), shop(), **options))
"""


class Outcome:
    """Runs a script, and holds each of its runs by name: what the application exported, and what Loopwatch got."""

    def __init__(self, script, model, receiver, **variables):
        defaults = {"LOOPWATCH_ENDPOINT": receiver.address, "OPENAI_AGENTS_DISABLE_TRACING": ""}
        done = python("-c", PRELUDE + APPLICATION + script, model.address, **defaults | variables)
        runs = [json.loads(line) for line in done.stdout.splitlines()]
        self.log = done.stderr.splitlines()
        self.own = {name: spans for name, _, spans in runs}
        self.all_spans = spans_at(receiver)
        self.spans = {name: [span for span in self.all_spans if span.start in range(*times)] for name, times, _ in runs}

    def judged(self, name):
        """The run's number of model calls, and the (rule, cause) of its alerts."""
        found = report(self.spans[name])
        return sum(len(trace.turns) for trace in found.traces), [(alert.rule, alert.cause) for alert in found.alerts]

    def model_spans(self, name):
        attributes = [span.attributes for span in self.spans[name]]
        kinds = [found.get("openinference.span.kind") or found.get("gen_ai.operation.name") for found in attributes]
        return kinds.count("LLM") + kinds.count("chat")

    def missing(self):
        """The instrumentor packages that the agent reported as not installed."""
        facts = (json.loads(span.attributes.get("loopwatch.facts", "{}")) for span in self.all_spans)
        return [package for found in facts for package in found.get("uninstrumented", ())]
