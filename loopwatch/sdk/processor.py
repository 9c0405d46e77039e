"""Puts a hash of the arguments on tool spans."""

import os
import threading
import weakref
from typing import Any

from msgspec import Struct
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from loopwatch.sdk.guarded_runs import note_call
from loopwatch.sdk.private import live_attributes, place_of
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.common import ARGS_HASH, FACTS, label
from loopwatch_collector.extract.dialects.dialect import Dialect
from loopwatch_collector.extract.span_facts import sent_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.linking import Linker
from loopwatch_collector.internal_errors import report_internal_error

MAX_REQUESTS = 10_000  # requests, and traces; a request is claimed within moments, or again when it is replayed


class _RequestedCall(Struct, gc=False):
    """A tool call that a model has asked for."""

    name: str
    call_id: str
    args_hash: str | None


class ToolCallProcessor(SpanProcessor):
    """Sets `loopwatch.tool.args_hash` on tool spans, from their own arguments or from the model output that asked
    for the call. Every exporter of the provider sees it. No argument value is copied or kept."""

    def __init__(self, hash_key: str | None = None) -> None:
        self._hash = (Hasher(hash_key) if hash_key else Hasher.from_environment()).arguments_hash
        self._reset()
        _processors.add(self)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            attributes = live_attributes(span)
            found = recognise(attributes) if attributes else None
            if found:
                note_call(span, attributes, found[1], is_ending=False)
            if found and found[1] == "tool":
                self._stamp(span, attributes, found[0], starting=True)
        except Exception:
            report_internal_error("read a starting span")

    def _on_ending(self, span: Span) -> None:
        """The SDK calls this before any processor's `on_end`, so the order of processors doesn't matter."""
        try:
            attributes = live_attributes(span)
            found = recognise(attributes) if attributes else None
            if found or FACTS in attributes:
                note_call(span, attributes, found[1] if found else "model", is_ending=True)
            if found and found[1] == "tool":
                self._stamp(span, attributes, found[0], starting=False)
            elif (found and found[1] == "model") or FACTS in attributes:
                self._remember(span, attributes, found[0] if found else None)
        except Exception:
            report_internal_error("read an ending span")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._linker: Linker[_RequestedCall] = Linker(MAX_REQUESTS)
        self._linked: weakref.WeakSet[Span] = weakref.WeakSet()

    def _remember(self, span: ReadableSpan, attributes: dict[str, Any], dialect: Dialect | None) -> None:
        requests = None
        if dialect:
            output = dialect.output(attributes)
            if output is None and span.events:
                events = ((event.name, dict(event.attributes or {})) for event in span.events)
                output = dialect.output(dialect.with_events(attributes, events))
            if output is not None:
                requests = [
                    _RequestedCall(label(call.name), label(call.call_id), self._hash(call.arguments, whole=call.whole))
                    for message in output
                    for call in message.calls
                ]
        elif (facts := sent_facts(attributes)) and facts.model and facts.model.requests is not None:
            requests = [
                _RequestedCall(r.name, r.call_id, r.arguments.hash if r.arguments else None)
                for r in facts.model.requests
            ]
        if requests != []:
            with self._lock:
                self._linker.offer(*place_of(span), requests)

    def _stamp(self, span: Span, attributes: dict[str, Any], dialect: Dialect, starting: bool) -> None:
        tool = dialect.tool(attributes)
        found = None if tool.arguments is None else self._hash(tool.arguments, whole=False)
        # Parallel tools end out of order, so a request is claimed at the start wherever the name is known by then.
        if tool.name and ARGS_HASH not in attributes and (starting or span not in self._linked):
            trace_id, parent, _, _ = place_of(span)
            with self._lock:
                request = self._linker.claim(trace_id, parent, label(tool.name), label(tool.call_id), found)
                found = found or (request.args_hash if request else None)
                if starting and not found:
                    self._linked.add(span)
        if found:
            attributes[ARGS_HASH] = found


def _reset_all() -> None:
    """A forked child may inherit a lock while it is held."""
    for processor in _processors:
        processor._reset()


_processors: weakref.WeakSet[ToolCallProcessor] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
