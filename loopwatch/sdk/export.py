"""The span processor that passes a provider's spans on to Loopwatch."""

import logging
import math
import os
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from loopwatch.sdk import ancestors, content_off, exits, open_calls, placement, private
from loopwatch.sdk.budgeted import BudgetedAttributes
from loopwatch.sdk.encoding import EncodedSpan, encode, request_of
from loopwatch.sdk.redacting import redaction_of
from loopwatch.sdk.sender import MEBIBYTE, Sender
from loopwatch.sdk.serverless import handler_ends, is_root
from loopwatch.sdk.spans import (
    as_span,
    facts_only,
    redacted,
    with_content,
    with_inherited,
    with_resource,
    without_surrogates,
)
from loopwatch.sdk.transport import Destination, HttpTransport, ingest_token, server_at
from loopwatch.sdk.withheld_content import is_content_hidden, is_traced_by_loopwatch
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal, token_in
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.otlp.from_protobuf import read_traces
from loopwatch_collector.redaction.masker import masker_for
from loopwatch_collector.redaction.spans import Redactor

logger = logging.getLogger("loopwatch")
DELAY_MS = 200  # the SDK's five seconds would be most of an alert's delay
BUFFER_MB = 64
EXIT_TIMEOUT = 10  # seconds, while spans keep getting through
ADDRESS_UNKNOWN = (
    "an OTEL_EXPORTER_OTLP_* address may be any backend's. If it is Loopwatch's, set LOOPWATCH_ENDPOINT or pass "
    "endpoint= to instrument(), with the server's HTTP address"
)
WOULD_BYPASS_FILTER = "what Loopwatch adds would bypass the wrapper around your own exporter to it"
USE_AN_INSTRUMENTOR = "Turn on an instrumentor yourself, such as OpenAIInstrumentor().instrument(), to go through it"
PROBE_INTERVAL = 600  # seconds, after an address has not answered as Loopwatch does

_without_content: set[str] = set()  # servers
_senders: dict[Destination, Sender] = {}  # providers that send to one server share its threads and its buffer


class ExportProcessor(SpanProcessor, SpanExporter):
    """Prepares Loopwatch's copy of each span, and queues it for sending.

    If the application has its own exporter to the same server, this takes that exporter's place.
    """

    def __init__(self, provider: Any, to: Destination, service_name: str | None) -> None:
        self._service_name, self._hasher = service_name, Hasher.from_environment()
        self._seal: Seal | None = None
        self.redaction = redaction_of(None)
        self._destination, self._budgeted = to, BudgetedAttributes()
        self._replaces_exporter = self._is_filtered = False
        self._captured: dict[int, dict[str, str]] = {}  # by the id of a span that is ending
        self._batchers: list[Any] = []
        self._answers_as_loopwatch, self._next_probe = False, -math.inf
        self._handler_ends = handler_ends()
        self._replace_exporters(private.processors_of(provider))
        exits.before_exit(self)

    def _replace_exporters(self, processors: tuple[SpanProcessor, ...]) -> None:
        """Exporting beside them would send everything twice, and bypass any filter that the application has added."""
        self._processors, found = processors, []
        for holders, attribute in private.exporters_in(processors):
            exporter, to = getattr(holders[0], attribute), self._destination
            is_ours = (server_at(private.endpoint_of(exporter)), private.is_grpc(exporter)) == (to.server, to.is_grpc)
            if is_ours and (connection := private.connection_of(exporter)):
                headers, credentials = connection
                self._destination = replace(
                    to, headers=headers | (to.headers if ingest_token() else {}), credentials=credentials
                )
                found.append((holders, attribute))
        self._sender = _sender_to(self._destination)
        for holders, attribute in found:
            self._replaces_exporter = True
            self._is_filtered |= not all(map(private.is_sdk_class, holders))
            setattr(holders[0], attribute, self)
            private.skip_queue(holders, self._take)
            for batcher in filter(private.is_batcher, holders):
                self._batchers.append(batcher)
                private.after_queueing(batcher, exits.sigterm.arm)
                if "OTEL_BSP_SCHEDULE_DELAY" not in os.environ:
                    private.shorten_delay(batcher, DELAY_MS / 1000)

    def turn_content_off(self, provider: Any) -> None:
        if not self._seal:
            self._seal = Seal.from_authorization(self._destination.headers.get("authorization", ""))
            _without_content.add(self._destination.server)
            content_off.keep_content_from(self._destination, self._seal)
            provider.add_span_processor(content_off.ContentOffProcessor(self._seal))

    @property
    def why_no_content(self) -> str:
        """Why content that Loopwatch itself captures can't be sent, and how to fix that. Empty if it can be sent."""
        if not self._destination.is_loopwatch:
            return ADDRESS_UNKNOWN
        return f"{WOULD_BYPASS_FILTER}. {USE_AN_INSTRUMENTOR}" if self._is_filtered else ""

    @property
    def destination(self) -> Destination:
        return self._destination

    @property
    def _reaches_loopwatch_unfiltered(self) -> bool:
        return (self._destination.is_loopwatch or self._answers_as_loopwatch) and not self._is_filtered

    @property
    def wants_content(self) -> bool:
        return self._destination.server not in _without_content

    def capture(self, span: Span, read_content: Callable[[], dict[str, str]]) -> None:
        """Adds attributes to Loopwatch's copy of a span that is about to end, if content may go there. The span
        itself, which other exporters get, stays as it is."""
        if not self.wants_content or self.why_no_content:
            return
        span_id = span.get_span_context().span_id
        self._captured[span_id] = read_content()
        weakref.finalize(span, self._captured.pop, span_id, None)  # another processor may raise before this one

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self.look_for_exporters(span)
        open_calls.span_started(span, self)

    def look_for_exporters(self, provider_or_span: Any) -> None:
        try:
            if (processors := private.processors_of(provider_or_span)) is not self._processors:  # one was added since
                self._replace_exporters(processors)
        except Exception:
            report_internal_error("look for another exporter")

    def takes_reports(self) -> bool:
        """Whether to send reports of open calls now.

        They hold no content, so any address that answers as Loopwatch does may get them. None are queued while the
        server is down: calls that are still open are reported when it is back.
        """
        if self._sender.is_failing:
            return False
        if (
            self.why_no_content == ADDRESS_UNKNOWN
            and not self._destination.is_grpc
            and time.monotonic() >= self._next_probe
        ):
            if (answer := HttpTransport(self._destination).is_loopwatch()) is None:
                return False
            self._answers_as_loopwatch = answer
            self._next_probe = math.inf if answer else time.monotonic() + PROBE_INTERVAL
        if self._is_filtered or (self.why_no_content and not self._answers_as_loopwatch):
            why = WOULD_BYPASS_FILTER if self._is_filtered else ADDRESS_UNKNOWN
            warn_once(f"Loopwatch can't report a call that never returns: {why}")
            return False
        return True

    def take_report(self, report: ReadableSpan) -> None:
        self._sender.add(report, self._encode)

    def on_end(self, span: ReadableSpan) -> None:
        open_calls.span_ended(span)
        if not self._replaces_exporter:
            self._take(span)
        elif self._handler_ends and is_root(span):
            for batcher in filter(private.has_queued, self._batchers):  # behind a wrapper of the application's
                private.drain(batcher)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for span in spans:
            self._take(span)
        return SpanExportResult.SUCCESS

    def _take(self, span: ReadableSpan) -> None:
        try:
            span = placement.placed(span)
            if self._captured and (content := self._captured.pop(span.context.span_id, None)):
                span = with_content(span, content, self._hasher)
            if self._reaches_loopwatch_unfiltered and (inherited := ancestors.inherited_by(span)):
                span = with_inherited(span, inherited)
            self._sender.add(span, self._encode)
        except Exception:
            report_internal_error("queue a span")
        exits.sigterm.arm()
        if self._handler_ends:
            self._handler_ends.after(span, self._sender)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._sender.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        open_calls.process_ends(self)
        self._sender.flush(EXIT_TIMEOUT, is_final=True)

    def has_unsent_spans(self) -> bool:
        return any(map(private.has_queued, self._batchers)) or not self._sender.is_idle

    def send_last_spans(self) -> None:
        for batcher in self._batchers:
            private.drain(batcher)
        self.shutdown()

    def _encode(self, spans: Sequence[ReadableSpan]) -> list[EncodedSpan]:
        """A span that can't be encoded is left out, and the others still go."""
        try:
            try:
                return encode(self._copies_to_send(spans), not self._seal)
            except ValueError:  # a lone surrogate, which is too rare to search every prompt for
                return encode(self._copies_to_send(list(map(without_surrogates, spans))), not self._seal)
        except Exception:
            if len(spans) > 1:
                return [encoded for span in spans for encoded in self._encode([span])]
            report_internal_error("prepare a span for export")
            return []

    def _copies_to_send(self, spans: Sequence[ReadableSpan]) -> list[ReadableSpan]:
        """Masked, or reduced to facts. The originals stay as they are, since other exporters hold them too."""
        resources = {id(span.resource): span.resource for span in spans}
        resources = {key: self.resource_as_sent(resource) for key, resource in resources.items()}
        is_hidden, copies = is_content_hidden(), []
        for span in spans:
            copy = with_resource(span, resources[id(span.resource)])
            if self._seal or (is_hidden and is_traced_by_loopwatch(span)):
                copy = facts_only(as_span(without_surrogates(copy)), self._hasher, self._seal, self._ask_budgeted())
            copies.append(copy)
        masker = masker_for(self.redaction, token_in(self._destination.headers.get("authorization", "")))
        return redacted(copies, Redactor(self._hasher, masker, self._ask_budgeted))

    def _ask_budgeted(self) -> tuple[str, ...]:
        return self._budgeted.of(self._destination, self._sender.is_failing)

    def resource_as_sent(self, resource: Resource) -> Resource:
        # The host and process id let the server tell workers apart.
        attributes = {"host.name": socket.gethostname(), **resource.attributes, "process.pid": os.getpid()}
        return Resource(attributes | ({"service.name": self._service_name} if self._service_name else {}))


def exports_of(span: Any) -> list[ExportProcessor]:
    return [processor for processor in private.processors_of(span) if isinstance(processor, ExportProcessor)]


@cache
def warn_once(message: str) -> None:
    logger.warning(message)


def _sender_to(to: Destination) -> Sender:
    if to not in _senders:
        max_bytes = int(_number("LOOPWATCH_BUFFER_MB", BUFFER_MB) * MEBIBYTE)
        delay = _number("OTEL_BSP_SCHEDULE_DELAY", DELAY_MS) / 1000
        _senders[to] = sender = Sender(to, _strip, max_bytes, delay, exits.sigterm.update)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=sender.reset)
    return _senders[to]


def _strip(span: EncodedSpan) -> list[EncodedSpan]:
    """Reduces an encoded span to its facts. Its hashes stay unsealed, to equal those of spans that keep their
    content."""
    try:
        hasher = Hasher.from_environment()
        return encode([facts_only(decoded, hasher, None) for decoded in read_traces(request_of([span])).spans], False)
    except Exception:
        report_internal_error("reduce a span to its facts")
        return []


def _number(variable: str, default: float) -> float:
    try:
        if 0 < (number := float(os.environ.get(variable) or default)) < 2**31:
            return number
    except ValueError:
        pass
    logger.warning("Loopwatch: %s must be a number above zero, so %s is used", variable, default)
    return default
