"""Routes the spans that Loopwatch turns on to Loopwatch alone, bypassing the application's processors and exporters."""

import secrets
import time
import weakref
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from loopwatch.sdk import content_off, open_calls, private
from loopwatch.sdk.export import ADDRESS_UNKNOWN, ExportProcessor
from loopwatch.sdk.identifying import IdentityProcessor
from loopwatch.sdk.integrations.repeated_prompts import drop_raw_request, drop_run_history
from loopwatch.sdk.listener import Listener
from loopwatch.sdk.processor import ToolCallProcessor
from loopwatch.sdk.withheld_content import HiddenResource, watch_trace_configs
from loopwatch_collector.extract.dialects.common import origin
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts

NOTICE_INTERVAL = 600  # seconds; a blind spot is shown only while it is recent

_outlets: weakref.WeakValueDictionary[int, "Outlet"] = weakref.WeakValueDictionary()  # oldest first
_has_guard = False


class Outlet(SpanProcessor):
    """The route for hidden spans: private tracers with the resource and sampler of one of the application's providers.

    It is registered as that provider's processor only so that it can be found from a span, and is shut down with it.
    """

    def __init__(self, provider: Any, limits: SpanLimits) -> None:
        self.export: ExportProcessor | None = None
        self.test_collector: SpanProcessor | None = None
        self.last_notices: dict[str, float] = {}
        self._provider, self._limits = weakref.ref(provider), limits
        resource = getattr(provider, "resource", None) or Resource.create()
        self._resource = HiddenResource(resource.attributes, resource.schema_url)
        self._tracers: dict[tuple[str, str | None], trace.Tracer] = {}
        self._listener: Listener | None = None
        _outlets[id(self)] = self
        watch_trace_configs()

    @property
    def takes_content(self) -> bool:
        return self.test_collector is not None or not self.why_no_content

    @property
    def why_no_content(self) -> str:
        """Why the spans may not be exported. Empty if they may."""
        if not self.export:
            return ADDRESS_UNKNOWN
        self.export.look_for_exporters(self._provider())  # the application may start no span that would
        return self.export.why_no_content

    def tracer(self, name: str, version: str | None) -> trace.Tracer:
        if (name, version) not in self._tracers:
            sampler = getattr(self._provider(), "sampler", None)
            provider = TracerProvider(
                sampler, self._resource, shutdown_on_exit=False, id_generator=_SecureIds(), span_limits=self._limits
            )
            provider.add_span_processor(_ForwardingProcessor(self))
            self._tracers[name, version] = provider.get_tracer(name, version)
        return self._tracers[name, version]

    def stamping_processors(self) -> list[SpanProcessor]:
        """Loopwatch's processors that stamp names and hashes. They link calls across both providers."""
        kinds = (IdentityProcessor, ToolCallProcessor, content_off.ContentOffProcessor)
        return [processor for processor in private.processors_of(self._provider()) if isinstance(processor, kinds)]

    def report_missing(self, package: str) -> None:
        """Sends a span that the server shows as a blind spot."""
        if time.monotonic() < self.last_notices.get(package, -NOTICE_INTERVAL) + NOTICE_INTERVAL:
            return
        self.last_notices[package], now, ids = time.monotonic(), time.time_ns(), _SecureIds()
        notice = ReadableSpan(
            "loopwatch missing instrumentor",
            trace.SpanContext(ids.generate_trace_id(), ids.generate_span_id(), is_remote=False),
            resource=self._resource,
            attributes=facts_attribute(ContentFacts(uninstrumented=(package,))),
            start_time=now,
            end_time=now,
            instrumentation_scope=InstrumentationScope("loopwatch"),
        )
        if self.export:
            self.export.export([notice])
        if self.test_collector:
            self.test_collector.on_end(notice)

    def applications_tracer(self, name: str) -> trace.Tracer:
        return trace.get_tracer(name, tracer_provider=self._provider())

    def resource_attributes(self) -> dict[str, Any]:
        return dict((self.export.resource_as_sent(self._resource) if self.export else self._resource).attributes)

    def listen(self, *, waits: bool = False) -> Listener | None:
        """The listener for the server's orders to this provider's service. It is started on first use."""
        if self.export and not self._listener:
            made = Listener(self.export.destination, *origin(self.resource_attributes())[:2])
            self._listener = self._listener or made  # another thread may have been quicker
        if self._listener:
            self._listener.start(waits=waits)
        return self._listener

    def shutdown(self) -> None:
        if self._listener:
            self._listener.close()
        _outlets.pop(id(self), None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


class _ForwardingProcessor(SpanProcessor):
    """The only span processor of an outlet's tracers."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        for processor in self._outlet.stamping_processors():
            processor.on_start(span, parent_context)
        if self._outlet.export:
            open_calls.span_started(span, self._outlet.export)

    def _on_ending(self, span: Span) -> None:
        for processor in self._outlet.stamping_processors():
            processor._on_ending(span)
        drop_run_history(private.live_attributes(span))
        if not span.dropped_attributes:
            drop_raw_request(private.live_attributes(span))

    def on_end(self, span: ReadableSpan) -> None:
        open_calls.span_ended(span)
        if self._outlet.export and not self._outlet.why_no_content:
            self._outlet.export.export([span])
        if self._outlet.test_collector:
            self._outlet.test_collector.on_end(span)


class _SecureIds(IdGenerator):
    """An id generator that leaves `random` alone. In a seeded application, the SDK's ids would repeat and change what
    the application draws."""

    def generate_span_id(self) -> int:
        return secrets.randbits(64) or 1

    def generate_trace_id(self) -> int:
        return secrets.randbits(128) or 1


def current_outlet() -> Outlet | None:
    """The outlet of the provider that traces the caller, or else the newest."""
    own = [processor for processor in private.processors_of(trace.get_current_span()) if isinstance(processor, Outlet)]
    return next(reversed(own or list(_outlets.values())), None)


def listen_for_guards(*, has_new_guard: bool = False) -> None:
    """Starts to listen once there is both a guard and a server, whichever comes last."""
    global _has_guard
    _has_guard |= has_new_guard
    try:
        if _has_guard and (outlet := current_outlet()):
            outlet.listen(waits=True)
    except Exception:
        report_internal_error("listen for orders")


def any_takes_content() -> bool:
    return any(outlet.takes_content for outlet in list(_outlets.values()))


def is_joined(provider: Any) -> bool:
    inner = private.provider_behind(provider)
    return isinstance(inner, trace.ProxyTracerProvider) or any(
        outlet._provider() is inner for outlet in list(_outlets.values())
    )
