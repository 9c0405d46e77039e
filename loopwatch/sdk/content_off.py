"""With content off, the application's own exporters send Loopwatch only facts too.

They can be wrapped, belong to any provider or be made later, so the check sits in the OTLP exporters' classes.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import wrapt
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.sdk.trace import Span as LiveSpan

from loopwatch.sdk import private
from loopwatch.sdk.spans import as_span, facts_only
from loopwatch.sdk.transport import Destination, HttpTransport, server_at
from loopwatch_collector.extract.dialects.common import ARGS_HASH, CONTENT_OFF, FACTS
from loopwatch_collector.extract.no_content import facts_attribute, kept_resource
from loopwatch_collector.extract.span_facts import content_facts_of, sent_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.span import Span

USUAL_PORTS = {"4317", "4318"}


class ContentOffProcessor(SpanProcessor):
    """A span processor for `content=False`.

    It seals the hashes that Loopwatch puts on spans. It also marks each span, so that the server drops content that
    still reaches it, as through a Collector.
    """

    def __init__(self, seal: Seal) -> None:
        self._seal = seal

    def on_start(self, span: LiveSpan, parent_context: Context | None = None) -> None:
        span.set_attribute(CONTENT_OFF, True)

    def _on_ending(self, span: LiveSpan) -> None:
        try:
            attributes = private.live_attributes(span)
            attributes[CONTENT_OFF] = True  # the SDK's limit may have dropped it
            if isinstance(stamp := attributes.get(ARGS_HASH), str):
                attributes[ARGS_HASH] = self._seal.hash(stamp)
            if FACTS in attributes and (facts := sent_facts(attributes)):
                attributes.update(facts_attribute(self._seal.facts(facts)))
        except Exception:
            report_internal_error("seal a span's hashes")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


@dataclass
class _ContentOffServer:
    """A Loopwatch server that must get no content."""

    destination: Destination
    seal: Seal
    grpc_port: int | None = None

    def is_behind(self, exporter: Any) -> bool:
        """Whether the exporter sends to this server, over either HTTP or gRPC."""
        theirs, ours = server_at(private.endpoint_of(exporter)), self.destination.server
        (host, _, port), (our_host, _, our_port) = (
            address.partition("/")[0].partition(":") for address in (theirs, ours)
        )
        if theirs == ours or host != our_host or private.is_grpc(exporter) == self.destination.is_grpc:
            return theirs == ours
        if self.grpc_port is None and not self.destination.is_grpc:
            self.grpc_port = HttpTransport(self.destination).grpc_port()
        # Behind a proxy, the port that the server names is not the one that agents use.
        if self.grpc_port is not None and our_port:
            return port == str(self.grpc_port)
        return not our_port or {port, our_port} == USUAL_PORTS


_servers: dict[Destination, _ContentOffServer] = {}


def keep_content_from(destination: Destination, seal: Seal) -> None:
    _servers.setdefault(destination, _ContentOffServer(destination, seal))
    _watch_exporters()


@functools.cache
def _watch_exporters() -> None:
    for module in private.OTLP_EXPORTERS:
        wrapt.register_post_import_hook(_watch, module)


def _watch(module: ModuleType) -> None:
    try:
        _wrap(getattr(module, private.OTLP_EXPORTERS[module.__name__]))
    except Exception:
        report_internal_error(f"keep content out of {module.__name__}")


@functools.cache  # a class can be known under two modules
def _wrap(kind: Any) -> None:
    export = kind.export
    as_facts: Callable[[Any, Hasher, Seal], Iterator[Any]] = (
        _span_as_facts if "Span" in kind.__name__ else _log_as_facts
    )

    @functools.wraps(export)
    def export_facts(self: Any, *args: Sequence[Any], **kwargs: Sequence[Any]) -> Any:
        server = next((known for known in list(_servers.values()) if known.is_behind(self)), None)
        if server is None:
            return export(self, *args, **kwargs)
        hasher, stripped = Hasher.from_environment(), []
        for item in (*args, *kwargs.values())[0]:
            try:
                stripped += list(as_facts(item, hasher, server.seal))
            except Exception:
                report_internal_error("take the content out of an export")
        return export(self, stripped)

    kind.export = export_facts


def _span_as_facts(span: ReadableSpan, hasher: Hasher, seal: Seal) -> Iterator[ReadableSpan]:
    yield facts_only(as_span(span), hasher, seal)


def _log_as_facts(readable: Any, hasher: Hasher, seal: Seal) -> Iterator[Any]:
    """Yields nothing for a record that is not about a model call."""
    record = copy.copy(readable.log_record)
    attributes = dict(record.attributes or {})
    name = record.event_name or str(attributes.get("event.name", ""))
    log = Span("", "", name=name, attributes=attributes, is_log=True, body=record.body)
    if name.startswith("gen_ai.") and (facts := facts_attribute(seal.facts(content_facts_of(hasher, log)))):
        record.body, record.attributes, record.event_name = None, facts, name
        yield replace(readable, log_record=record, resource=Resource(kept_resource(readable.resource.attributes)))
