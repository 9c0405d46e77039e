"""The way out of the agent's process: the SDK's batching and OTLP exporter, with what Loopwatch adds before them."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import Status, StatusCode
from opentelemetry.util.re import parse_env_headers

from loopwatch_collector.agent import sdk
from loopwatch_collector.agent.bare_logs import keep_content_out_of_logs
from loopwatch_collector.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.jsontext import printable
from loopwatch_collector.no_content import kept_resource, without_content
from loopwatch_collector.reading import read_meaning

DELAY_MS = 200  # the SDK's five seconds would be most of an alert's delay
QUEUE = 8192  # spans
REQUEST_CHARACTERS = 12 * 2**20  # the prompts of a long loop make 512 spans larger than a server takes
EXIT_WAIT = 2  # seconds


def otlp_exporter(endpoint: str | None) -> SpanExporter:
    """Set up by the standard OTEL_EXPORTER_OTLP_* variables, unless an endpoint is given."""

    def setting(name: str) -> str:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    headers = dict(parse_env_headers(setting("HEADERS"), liberal=True))
    if endpoint and setting("ENDPOINT") and sdk.server_at(setting("ENDPOINT")) != sdk.server_at(endpoint):
        headers = dict.fromkeys(headers, "")  # they are another backend's keys, and the exporter would add them
    if (token := _token()) and (endpoint or "authorization" not in headers):
        headers["authorization"] = f"Bearer {token}"
    if not endpoint and setting("PROTOCOL") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(headers=headers)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    url = endpoint and endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    return OTLPSpanExporter(url, headers=headers)


class Sending:
    """A provider's way to Loopwatch."""

    def __init__(self, provider: Any, exporter: SpanExporter, service_name: str | None, content: bool) -> None:
        self._server = sdk.server_of(exporter)
        self._outgoing: list[Outgoing] = []
        # Where the application already sends there, a second exporter would send everything twice.
        for holder, attribute in sdk.exporters_sending_to(sdk.processors_of(provider), self._server):
            # Its own exporter may have certificates and headers, but only ours has the token.
            chosen = exporter if _token() and not self._outgoing else getattr(holder, attribute)
            self._outgoing.append(Outgoing(chosen, service_name, content))
            setattr(holder, attribute, self._outgoing[-1])
            if "OTEL_BSP_SCHEDULE_DELAY" not in os.environ:
                sdk.hurry(holder, DELAY_MS / 1000)
        if not self._outgoing:
            self._outgoing.append(Outgoing(exporter, service_name, content))
            provider.add_span_processor(_Batcher(self._outgoing[0]))

    def keep_content_in(self) -> None:
        for outgoing in self._outgoing:
            outgoing.sends_content = False
        keep_content_out_of_logs(self._server)


def _token() -> str:
    return os.environ.get("LOOPWATCH_INGEST_TOKEN", "").strip()


class _Batcher(BatchSpanProcessor):
    def __init__(self, exporter: "Outgoing") -> None:
        super().__init__(
            exporter,
            max_queue_size=None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else QUEUE,
            schedule_delay_millis=None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else DELAY_MS,
        )
        self._outgoing = exporter

    def shutdown(self) -> None:
        """Waits only while spans are getting through. The SDK would wait half a minute for a server that is down."""
        began = time.monotonic()
        if sdk.drain(
            self._batch_processor, lambda: time.monotonic() < max(self._outgoing.last_success, began) + EXIT_WAIT
        ):
            self._outgoing.shutdown()


class Outgoing(SpanExporter):
    """Runs on the batching thread, and changes only its own copies of the spans."""

    def __init__(self, exporter: SpanExporter, service_name: str | None, content: bool) -> None:
        self._exporter, self._service_name, self._hasher = exporter, service_name, Hasher.from_environment()
        self.sends_content = content
        self.last_success = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        resources: dict[int, Resource] = {}
        copies = []
        for span in spans:
            try:
                if id(span.resource) not in resources:
                    resources[id(span.resource)] = self._resource(span.resource)
                copies.append(self._copy(span, resources[id(span.resource)]))
            except Exception:
                report_internal_error("prepare a span for export")
        result = SpanExportResult.SUCCESS
        for request in _requests(copies):
            if self._exporter.export(request) is SpanExportResult.SUCCESS:
                self.last_success = time.monotonic()
            else:
                result = SpanExportResult.FAILURE
        return result

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _resource(self, resource: Resource) -> Resource:
        # The process tells two workers from one.
        attributes: dict[str, Any] = {
            "host.name": socket.gethostname(),
            **resource.attributes,
            "process.pid": os.getpid(),
        }
        if self._service_name:
            attributes["service.name"] = self._service_name
        return Resource(attributes if self.sends_content else kept_resource(attributes), resource.schema_url)

    def _copy(self, span: ReadableSpan, resource: Resource) -> ReadableSpan:
        attributes: Any = span._attributes  # as it is, since it also knows how many were dropped
        events, links, status = span.events, span.links, span.status
        if not self.sends_content:
            original = sdk.as_span(span)
            bare = without_content(original, read_meaning(self._hasher, original))
            attributes, events, links, status = bare.attributes, (), (), Status(StatusCode(bare.status))
        else:
            values = sdk.live_attributes(span)
            # Protobuf refuses a lone surrogate, and a model can cut an emoji in half.
            mended = {k: text for k, v in values.items() if type(v) is str and (text := printable(v)) != v}
            attributes = values | mended if mended else attributes
            status = Status(status.status_code, printable(status.description)) if status.description else status
        return ReadableSpan(
            printable(span.name),
            span.context,
            span.parent,
            resource,
            attributes,
            events,
            links,
            span.kind,
            status=status,
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )


def _requests(spans: list[ReadableSpan]) -> Iterator[list[ReadableSpan]]:
    request: list[ReadableSpan] = []
    size = 0
    for span in spans:
        own = sum(len(value) + 80 for value in sdk.live_attributes(span).values() if type(value) is str)
        if request and size + own > REQUEST_CHARACTERS:
            yield request
            request, size = [], 0
        request.append(span)
        size += own
    if request:
        yield request
