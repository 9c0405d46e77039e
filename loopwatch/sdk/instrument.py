"""Joins a tracer provider, and sends its spans to Loopwatch."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

from loopwatch.sdk import private
from loopwatch.sdk.autogen_events import AutoGenEvents
from loopwatch.sdk.export import ExportProcessor
from loopwatch.sdk.identifying import IdentityProcessor
from loopwatch.sdk.integrations.nesting import NestingProcessor
from loopwatch.sdk.integrations.outlets import Outlet, listen_for_guards
from loopwatch.sdk.integrations.switches import set_integrations
from loopwatch.sdk.processor import ToolCallProcessor
from loopwatch.sdk.redacting import RedactOptions, redaction_of
from loopwatch.sdk.transport import destination
from loopwatch.sdk.variables import is_on
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.redaction.masker import DEFAULT_REDACTION

logger = logging.getLogger("loopwatch")
NEEDS_GRPC = (
    "OTEL_EXPORTER_OTLP_PROTOCOL=grpc needs opentelemetry-exporter-otlp; "
    "install it, or set LOOPWATCH_ENDPOINT to the server's HTTP address"
)
SDK_ATTRIBUTE_LIMIT = 128  # it drops a model span's calls and tokens from about turn 15, just when an agent loops
ATTRIBUTE_LIMIT = 10_000  # OpenInference takes seven attributes a turn
LIMIT_VARIABLES = ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT")
# By default, a caller's "not sampled" would hide the whole run. The SDK's exporters skip what is only recorded.
_RECORD = sampling.StaticSampler(sampling.Decision.RECORD_ONLY)
SAMPLER = sampling.ParentBased(sampling.ALWAYS_ON, remote_parent_not_sampled=_RECORD, local_parent_not_sampled=_RECORD)

_lock = threading.RLock()
_joined: dict[int, dict[type, Any]] = {}  # by the provider's id, since not every provider can be hashed
_content_off: set[int] = set()  # it stays off in whatever provider takes the place of one of these


def start_tracing(
    service_name: str | None = None,
    *,
    content: bool | None = None,
    endpoint: str | None = None,
    integrations: bool | None = None,
    redact: bool | RedactOptions | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> trace.TracerProvider:
    """As `loopwatch.instrument`, without the guard."""
    if content is None:
        content = is_on("LOOPWATCH_CONTENT")
    try:
        redaction = redaction_of(redact)
    except Exception as problem:
        logger.warning("Loopwatch sends no content, since it can't mask as asked. redact: %s", problem)
        content, redaction = False, DEFAULT_REDACTION
    provider = trace.NoOpTracerProvider() if tracer_provider is None else tracer_provider

    def again(**options: Any) -> None:
        has_content = content and id(provider) not in _content_off
        start_tracing(
            service_name, content=has_content, endpoint=endpoint, integrations=integrations, redact=redact, **options
        )

    try:
        with _lock:
            if tracer_provider is None:
                provider = global_provider(service_name, again)
            inner = private.provider_behind(provider)
            if not hasattr(inner, "add_span_processor"):
                logger.warning("Loopwatch is off: %s takes no span processors", type(inner).__name__)
                return provider
            private.after_provider_is_swapped(provider, partial(again, tracer_provider=provider))
            enrich(inner)
            to = destination(endpoint or os.environ.get("LOOPWATCH_ENDPOINT"))
            export = _add_once(inner, ExportProcessor, lambda: ExportProcessor(inner, to, service_name))
            if redact is not None:
                export.redaction = redaction
            if not content:
                _content_off.add(id(provider))
                export.turn_content_off(inner)
            outlet_of(inner).export = export
        set_integrations(integrations)
        listen_for_guards()
    except ImportError:
        logger.warning("Loopwatch sends nothing: %s", NEEDS_GRPC)
    except Exception:
        report_internal_error("instrument this process, and is off")
    return provider


def enrich(provider: Any) -> None:
    """Sets a provider up as `instrument` does, except for exporting."""
    if not any(os.environ.get(name) for name in LIMIT_VARIABLES):
        private.replace_attribute_limit(provider, SDK_ATTRIBUTE_LIMIT, ATTRIBUTE_LIMIT)
    if getattr(provider, "sampler", None) is sampling.DEFAULT_ON:
        private.replace_sampler(provider, SAMPLER)
    _add_once(provider, NestingProcessor, NestingProcessor)
    _add_once(provider, IdentityProcessor, IdentityProcessor)
    if not any(isinstance(processor, ToolCallProcessor) for processor in private.processors_of(provider)):
        _add_once(provider, ToolCallProcessor, ToolCallProcessor)
    _add_once(provider, AutoGenEvents, lambda: AutoGenEvents(provider, Hasher.from_environment()))


def outlet_of(provider: Any) -> Outlet:
    limit = None if any(os.environ.get(name) for name in LIMIT_VARIABLES) else ATTRIBUTE_LIMIT
    outlet: Outlet = _add_once(provider, Outlet, lambda: Outlet(provider, SpanLimits(max_span_attributes=limit)))
    return outlet


def _add_once(provider: Any, kind: type, make: Callable[[], Any]) -> Any:
    if id(provider) not in _joined:
        weakref.finalize(provider, _joined.pop, id(provider), None).atexit = False
    added = _joined.setdefault(id(provider), {})
    if kind not in added:
        provider.add_span_processor(added.setdefault(kind, make()))
    return added[kind]


def global_provider(service_name: str | None, rejoin: Callable[[], object] | None = None) -> trace.TracerProvider:
    """`rejoin` is called if the application later sets a provider of its own in place of the one made here."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        resource = Resource.create({"service.name": service_name} if service_name else {})
        trace.set_tracer_provider(TracerProvider(resource=resource))
        if rejoin:
            private.let_global_provider_be_set_again(rejoin)
    return trace.get_tracer_provider()
