"""The services behind one proxy. They share one exporter and one poll for orders."""

import asyncio
import copy
import os
import time
from collections import OrderedDict
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

from loopwatch.sdk.export import ExportProcessor
from loopwatch.sdk.instrument import ATTRIBUTE_LIMIT
from loopwatch.sdk.listener import FIRST_ANSWER_TIMEOUT, Listener
from loopwatch.sdk.order_poller import OrderPoller
from loopwatch.sdk.redacting import RedactOptions, redaction_of
from loopwatch.sdk.transport import LOCAL_HTTP, destination
from loopwatch.sdk.variables import is_on
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.model.orders import MAX_POLLED_SERVICES

DEFAULT_SERVICE = "litellm-proxy"


class Service:
    """One service's tracer and orders. It is the `OrderSource` of that service's guarded runs."""

    def __init__(self, name: str, provider: TracerProvider, poller: OrderPoller) -> None:
        self.name, self._provider, self._poller = name, provider, poller
        self._resource = provider.resource.merge(Resource({"service.name": name}))
        self.listener, self._first_poll = poller.follow(name)
        self._waits_until = time.monotonic() + FIRST_ANSWER_TIMEOUT

    async def wait_for_orders(self) -> None:
        """Only its first requests wait. Without that, a paused service would get one call through."""
        if not (self._first_poll.done() or self._poller.is_down) and (left := self._waits_until - time.monotonic()) > 0:
            await asyncio.wait([asyncio.wrap_future(self._first_poll)], timeout=left)

    def listen(self) -> Listener:
        return self.listener

    def resource_attributes(self) -> dict[str, Any]:
        return dict(self._resource.attributes)

    def applications_tracer(self, name: str) -> trace.Tracer:
        tracer: Any = copy.copy(self._provider.get_tracer(name))
        tracer.resource = self._resource
        return tracer  # type: ignore[no-any-return]


class Services:
    """Keeps those that made a request most recently. Use it only on the proxy's event loop."""

    def __init__(self, redact: bool | RedactOptions | None) -> None:
        # The OTEL_EXPORTER_OTLP_* variables of a proxy are for its own callback, and may name any vendor.
        to = destination(os.environ.get("LOOPWATCH_ENDPOINT") or LOCAL_HTTP)
        limits = SpanLimits(max_span_attributes=ATTRIBUTE_LIMIT, max_span_attribute_length=SpanLimits.UNSET)
        self._provider = TracerProvider(sampling.ALWAYS_ON, span_limits=limits)
        export = ExportProcessor(self._provider, to, None)
        export.redaction = redaction_of(redact)
        self._provider.add_span_processor(export)
        if not is_on("LOOPWATCH_CONTENT"):
            export.turn_content_off(self._provider)
        self._poller = OrderPoller(to, common.origin(dict(self._provider.resource.attributes))[1])
        self._default = os.environ.get("OTEL_SERVICE_NAME") or DEFAULT_SERVICE
        self._recent: OrderedDict[str, Service] = OrderedDict()

    def of_key(self, key: Any) -> Service:
        """`key` is LiteLLM's `UserAPIKeyAuth`."""
        name = common.label(key.key_alias or key.team_alias or key.team_id or self._default)
        if name not in self._recent:
            if len(self._recent) >= MAX_POLLED_SERVICES:
                self._poller.forget(self._recent.popitem(last=False)[0])
            self._recent[name] = Service(name, self._provider, self._poller)
        self._recent.move_to_end(name)
        return self._recent[name]
