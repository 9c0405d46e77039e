"""The one line that an agent adds."""

import logging
import os
import threading
import weakref
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from loopwatch_collector.agent import sdk
from loopwatch_collector.agent.autogen_events import AutoGenEvents
from loopwatch_collector.agent.export import Sending, otlp_exporter
from loopwatch_collector.agent.processor import ToolCallProcessor
from loopwatch_collector.hashing import Hasher

logger = logging.getLogger("loopwatch")
NEEDS_GRPC = (
    "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs opentelemetry-exporter-otlp-proto-grpc; "
    "install it, or set LOOPWATCH_ENDPOINT to the server's HTTP address"
)
_lock = threading.Lock()
_instrumented: weakref.WeakKeyDictionary[Any, Sending] = weakref.WeakKeyDictionary()


def instrument(
    service_name: str | None = None,
    *,
    content: bool | None = None,
    endpoint: str | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> trace.TracerProvider:
    """Sends this process's spans to Loopwatch, with a hash of the arguments on each tool span.

    It joins the global tracer provider, or sets one up, and returns it. Spans leave in the background and are
    flushed at exit. A second call adds nothing, except that it can turn content off.

    Args:
        service_name: The agent's name in Loopwatch. By default, the provider's own or OTEL_SERVICE_NAME.
        content: False sends only facts: no prompt, argument, result or error text. By default, LOOPWATCH_CONTENT.
        endpoint: The server's address. By default LOOPWATCH_ENDPOINT, then the standard OTEL_EXPORTER_OTLP_*
            variables, then the local server.
        tracer_provider: A provider to join in place of the global one.
    """
    if content is None:
        # A value that is misspelt was still set to keep content in.
        content = os.environ.get("LOOPWATCH_CONTENT", "").strip().lower() in ("", "true", "1", "yes", "on")
    with _lock:
        provider = tracer_provider or global_provider(service_name)
        if not hasattr(provider, "add_span_processor"):
            logger.warning("Loopwatch is off: %s takes no span processors", type(provider).__name__)
            return provider
        if provider not in _instrumented:
            enrich(provider)
            try:
                exporter = otlp_exporter(endpoint or os.environ.get("LOOPWATCH_ENDPOINT"))
            except ImportError:
                logger.warning("Loopwatch sends nothing: %s", NEEDS_GRPC)
                return provider
            _instrumented[provider] = Sending(provider, exporter, service_name, content)
        if not content:
            _instrumented[provider].keep_content_in()
    return provider


def enrich(provider: Any) -> None:
    """All that `instrument` does except exporting."""
    sdk.lift_attribute_limit(provider)
    present = {type(processor) for processor in sdk.processors_of(provider)}
    if ToolCallProcessor not in present:
        provider.add_span_processor(ToolCallProcessor())
    if AutoGenEvents not in present:
        events = AutoGenEvents(provider.get_tracer("loopwatch.autogen"), Hasher.from_environment())
        provider.add_span_processor(events)
        events.listen()


def global_provider(service_name: str | None) -> trace.TracerProvider:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        resource = Resource.create({"service.name": service_name} if service_name else {})
        trace.set_tracer_provider(TracerProvider(resource=resource))
    return trace.get_tracer_provider()


class Instrumentor:
    """What `opentelemetry-instrument` loads, for a start with no change to the code."""

    def instrument(self, **options: Any) -> None:
        instrument(tracer_provider=options.get("tracer_provider"))
