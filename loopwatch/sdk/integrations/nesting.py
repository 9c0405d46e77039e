"""Finds the hidden span inside which a library, or the application, starts a span of its own."""

import os
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from loopwatch.sdk import placement, private
from loopwatch.sdk.integrations import callers, hidden_spans
from loopwatch_collector.extract.dialects.genai import CAPTURE
from loopwatch_collector.internal_errors import report_internal_error


class NestingProcessor(SpanProcessor):
    """A span processor that puts Loopwatch's copy of a span under the hidden span around it, so that two spans of one
    call count once."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            if (hidden := _hidden_span_around(span, parent_context)) and (span.parent or not _is_content_in_logs()):
                placement.move_under(span, hidden)
        except Exception:
            report_internal_error("find the call around a span")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True


def _hidden_span_around(span: Span, parent_context: Context | None) -> Any:
    # Some instrumentors don't make their spans current.
    candidates = hidden_spans.innermost_span(parent_context), private.langchain_running_span(), callers.calling_span()
    around: list[Any] = [
        candidate for candidate in candidates if hidden_spans.hides_behind(candidate, private.place_of(span)[1])
    ]
    # A background task keeps its context for good, so an ended span takes only the guard's marks.
    if not (span.instrumentation_scope and span.instrumentation_scope.name == "loopwatch.guard"):
        around = [candidate for candidate in around if candidate.is_recording()]
    return max(around, key=lambda candidate: candidate.start_time, default=None)


def _is_content_in_logs() -> bool:
    """A log record finds its span by the application's trace id, so no span may then change its trace."""
    return os.environ.get(CAPTURE, "").lower() in ("event_only", "true")
