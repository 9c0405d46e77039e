"""Puts the id of a guard's run on its model and tool spans, so that the server can stop that run and no other.

A parent span would not work: it is exported only when the run is over, and several runs may share it.
"""

import math
import os
import sys
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace

from loopwatch.sdk import private
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.common import GUARDED_RUN, IGNORES_ORDERS, MAX_LABEL_LENGTH, PREVENTED
from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.internal_errors import report_internal_error

MAX_OPEN_CALLS = 1000
CONTENT_PREFIXES = ("llm.input_messages.", "llm.output_messages.", "llm.tools.", "gen_ai.prompt.", "gen_ai.completion.")


class GuardedRun:
    """A guard's run, as its spans identify it."""

    def __init__(self) -> None:
        self.id = os.urandom(12).hex()
        self.last_place: trace.SpanContext | None = None  # the parent of its latest call, or else that call
        self.last_labels: dict[str, Any] = {}  # the short attributes of its latest model span
        self.ignores_orders = ""  # why, so that the server offers no stop for it

    def expect(self, kind: str, *, is_prevented: bool = False) -> "ExpectedCall":
        """Notes that a "model" or "tool" call is next. Some frameworks have already opened its span."""
        _expected_call.set(expected := ExpectedCall(self, kind, is_prevented))
        try:
            span = running_span()
            attributes = private.live_attributes(span) if hasattr(span, "attributes") and span.is_recording() else {}
            if attributes and (found := recognise(attributes)) and found[1] == kind:
                expected.stamp(span, attributes, is_ending=False)
        except Exception:
            report_internal_error("name a guarded run")
        return expected

    def stamp(self, span: Any, attributes: dict[str, Any], kind: str, *, is_ending: bool) -> None:
        if attributes.setdefault(GUARDED_RUN, self.id) != self.id or PREVENTED in attributes:
            return
        if self.ignores_orders:
            attributes[IGNORES_ORDERS] = self.ignores_orders
        if kind == "model" or not self.last_labels:  # a tool's trace may hold nothing that joins it to the run
            self.last_place = span.parent or span.get_span_context()
        if kind == "model" and is_ending:
            self.last_labels = {
                name: value
                for name, value in attributes.items()
                if not name.startswith(CONTENT_PREFIXES) and (type(value) is not str or len(value) <= MAX_LABEL_LENGTH)
            }


@dataclass
class ExpectedCall:
    """The call that a run is about to make in the current context."""

    run: GuardedRun
    kind: str
    is_prevented: bool = False  # the guard answers in the model's place
    ended: float = math.inf  # a call that starts later is another one, and may have no guard

    def stamp(self, span: Any, attributes: dict[str, Any], *, is_ending: bool) -> None:
        if self.is_prevented:
            attributes[PREVENTED] = "run_stopped"
        self.run.stamp(span, attributes, self.kind, is_ending=is_ending)

    def close(self, at: int | None = None) -> None:
        self.ended = min(self.ended, at or time.time_ns())


_expected_call: ContextVar[ExpectedCall | None] = ContextVar("loopwatch_guarded_step", default=None)
_by_span_id = RecentDict[int, ExpectedCall](MAX_OPEN_CALLS)
# Set around a framework's call that makes its request in a task of its own, which can only fill the list.
handed_back: ContextVar[list[ExpectedCall] | None] = ContextVar("loopwatch_handed_back", default=None)


def note_call(span: Any, attributes: dict[str, Any], kind: str, *, is_ending: bool) -> None:
    slot = handed_back.get()
    expected = _by_span_id[span.get_span_context().span_id] or (slot[0] if slot else _expected_call.get())
    if expected and expected.kind == kind and (span.start_time or 0) <= expected.ended:
        expected.stamp(span, attributes, is_ending=is_ending)
        if is_ending:
            expected.close(span.end_time)


def expected_model_call() -> ExpectedCall | None:
    """The model call that a guard has let through in this context, until it is made."""
    expected = _expected_call.get()
    return expected if expected and expected.kind == "model" and expected.ended == math.inf else None


def hand_back(expected: ExpectedCall, span: Any) -> None:
    """For a guard inside a model client, where the framework's span ends in a context that never sees ours."""
    if span is not None:
        _by_span_id.remember(span.get_span_context().span_id, expected)
    if (slot := handed_back.get()) is not None:
        slot[:] = [expected]


def running_span() -> Any:
    """The current span, even a hidden one. OpenInference's LangChain tracer never makes its spans current."""
    langchain = sys.modules.get("openinference.instrumentation.langchain")
    return (langchain.get_current_span() if langchain else None) or private.span_in(None)
