"""What Loopwatch costs the agent's process, and how soon its loop is heard of."""

import json
import logging
import multiprocessing
import secrets
import statistics
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Tracer

import loopwatch
from bench.load import RECORDINGS, Load
from bench.measure import cpu_share, seconds, server_with_webhook, show, steady_load
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.files import read_file
from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Masker
from loopwatch_collector.redaction.spans import Redactor
from tests.support.receivers import Receiver
from tests.support.servers import Server, eventually, free_port

PAIRS = 4000
LOOPS = 60
INPUT = "gen_ai.input.messages"


class RecordedTurn:
    """The second model span of the recorded healthy run, and its tool span."""

    def __init__(self) -> None:
        spans = sorted(read_file(RECORDINGS / "healthy.json"), key=lambda span: span.start)
        self._model = [span.attributes for span in spans if "llm.model_name" in span.attributes][1]
        self._tool = [span.attributes for span in spans if "gen_ai.tool.name" in span.attributes][1]

    def again(self) -> tuple[dict[str, Any], dict[str, Any]]:
        old, new = self._tool["gen_ai.tool.call.id"], f"call_{secrets.token_hex(12)}"
        model = {
            key: value.replace(old, new) if isinstance(value, str) else value for key, value in self._model.items()
        }
        return model, self._tool | {"gen_ai.tool.call.id": new}


def trace_turn(tracer: Tracer, model: dict[str, Any], tool: dict[str, Any]) -> None:
    tracer.start_span("ChatCompletion", attributes=model).end()
    tracer.start_span("execute_tool", attributes=tool).end()


def processor() -> None:
    recorded = RecordedTurn()

    def microseconds(with_processor: bool) -> float:
        provider = TracerProvider()
        if with_processor:
            provider.add_span_processor(loopwatch.ToolCallProcessor())
        tracer, turns = provider.get_tracer("bench"), [recorded.again() for _ in range(PAIRS)]
        with tracer.start_as_current_span("run"):
            return seconds(lambda: [trace_turn(tracer, *turn) for turn in turns]) / PAIRS * 1e6

    rounds = [(microseconds(False), microseconds(True)) for _ in range(9)]
    alone, both = (min(times) for times in zip(*rounds, strict=True))
    show("SDK, a model span and a tool span", f"{alone:.0f} µs")
    show("the processor adds", f"{both - alone:.0f} µs, {(both - alone) / alone:.0%} of the SDK's time")


def masking() -> None:
    """What it adds to the thread that encodes spans. The text is Python's own source, 5 KB more each turn."""
    source = "".join(path.read_text() for path in sorted(Path(logging.__file__).parents[1].glob("[a-d]*.py")))

    def spans(first_message: str) -> Iterator[Span]:
        texts = [first_message, *(source[at : at + 5000] for at in range(0, 400_000, 5000))]
        prompt = [{"role": "user", "parts": [{"type": "text", "content": text}]} for text in texts]
        for size in range(1, len(prompt) + 1):
            yield Span("", "", attributes={"gen_ai.operation.name": "chat", INPUT: json.dumps(prompt[:size])})

    def milliseconds(given: Iterable[Span]) -> list[float]:
        redactor = Redactor(Hasher(), Masker(DEFAULT_REDACTION, "bench"))
        return [seconds(partial(redactor.spans, [span])) * 1e3 for span in given]

    recorded = RecordedTurn()
    pairs = [Span("", "", attributes=attributes) for _ in range(PAIRS) for attributes in recorded.again()]
    show("masking a model span and a tool span", f"{statistics.mean(milliseconds(pairs)) * 2e3:.0f} µs")
    for name, first in (("no secret", "Hello"), ("a secret", "password=hunter22")):
        show(f"one more turn at 400 KB, with {name}", f"{statistics.median(milliseconds(spans(first))[-9:]):.1f} ms")
    show("400 KB that are all new", f"{milliseconds(list(spans('Hello'))[-1:])[0]:.1f} ms")


def _loop(tracer: Tracer) -> tuple[str, float]:
    """Three equal calls in a run that is still going."""
    prompt: list[Any] = [{"role": "user", "parts": [{"type": "text", "content": "Find it."}]}]
    root = tracer.start_span("run")
    context = trace.set_span_in_context(root)
    for _ in range(3):
        call = {"type": "tool_call", "id": f"call_{secrets.token_hex(12)}", "name": "search", "arguments": {"q": 1}}
        output = [{"role": "assistant", "parts": [call]}]
        messages = {"gen_ai.input.messages": json.dumps(prompt), "gen_ai.output.messages": json.dumps(output)}
        tracer.start_span("chat", context, attributes={"gen_ai.operation.name": "chat"} | messages).end()
        tool = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.call.id": call["id"],
        }
        tracer.start_span("execute_tool", context, attributes=tool).end()
        prompt += [
            *output,
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": call["id"], "response": "[]"}]},
        ]
    return f"{root.get_span_context().trace_id:032x}", time.time()


def alert_delays(server: Server, hook: Receiver) -> list[float]:
    """Seconds from the third call of each of some loops to its webhook."""
    provider = TracerProvider()
    loopwatch.instrument("looper", endpoint=server.url, tracer_provider=provider)
    ended = {}
    for _ in range(LOOPS):
        time.sleep(0.437)  # out of step with every timer
        trace_id, ended[trace_id] = _loop(provider.get_tracer("bench"))
    eventually(lambda: ended.keys() <= {alert["trace_id"] for alert in hook.alerts}, 300)
    provider.shutdown()
    heard = {alert["trace_id"]: request.at for request in reversed(hook.requests) for alert in request.json["alerts"]}
    return [heard[trace_id] - at for trace_id, at in ended.items()]


def show_delays(name: str, delays: list[float]) -> None:
    show(name, f"p50 {statistics.median(delays):.2f} s, p95 {statistics.quantiles(delays, n=20)[-1]:.2f} s")


def latency() -> None:
    with server_with_webhook() as (server, hook):
        time.sleep(30)  # past the work of starting
        show("idle CPU", f"{cpu_share(server, 20):.1%} of a core")
        show_delays("third call to webhook, idle", alert_delays(server, hook))
        with steady_load(server, Load(2)):
            show_delays("third call to webhook, at 1,000 spans/s", alert_delays(server, hook))


def _a_million_spans() -> None:
    logging.disable()
    provider, recorded, sizes = TracerProvider(), RecordedTurn(), []
    loopwatch.instrument("lonely", endpoint=f"http://127.0.0.1:{free_port()}", tracer_provider=provider)
    tracer = provider.get_tracer("bench")
    for _ in range(5):
        for _ in range(100_000):
            trace_turn(tracer, *recorded.again())
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    show("agent memory each 200,000 spans, server down", f"{', '.join(sizes)} MB")


def memory() -> None:
    process = multiprocessing.get_context("spawn").Process(target=_a_million_spans)
    process.start()
    process.join()
