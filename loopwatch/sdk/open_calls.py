"""Reports the model and tool calls that are still running, since a span that never ends is never exported.

A span is only noted as it starts and ends. A native thread looks at those that stay open, so it works while the
application's event loop is blocked, and sees attributes that were set after the start. Nothing here takes a lock:
a call can end in a finaliser or a signal handler.
"""

import os
import time
import weakref
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from loopwatch.sdk import native, placement, private
from loopwatch.sdk.spans import as_span
from loopwatch.sdk.transport import session_class
from loopwatch_collector.extract.dialects import common, recognise
from loopwatch_collector.extract.dialects.dialect import ModelContent, ToolContent
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, OpenCall

# In seconds. The server has the threshold, so a call is reported at each round time that it may be set to.
EARLY_REPORT_TIMES, REPORT_INTERVAL = (5, 10, 20, 30), 60
SCAN_INTERVAL = 1
MAX_FOLLOW_TIME = 24 * 3600
MAX_FOLLOWED = 20_000  # open spans
MAX_REPORTS_AT_ONCE = 500
SCOPE = InstrumentationScope("loopwatch")


class ReportSink(Protocol):
    """Where reports of open calls go."""

    def takes_reports(self) -> bool:
        """May wait for the network."""

    def take_report(self, report: ReadableSpan) -> None: ...


class CallDescription(NamedTuple):
    """What a report says about a call. Its kind is "model" or "tool"."""

    kind: str
    name: str
    call_id: str = ""


class OpenSpan:
    """A span that has not ended, or a call that gets its span only when it ends. Times are monotonic, but for
    `began_ns`."""

    __slots__ = (
        *("began", "began_ns", "description", "due_by_age", "due_by_quiet", "is_over", "outer", "parent_id"),
        *("quiet_since", "reported", "sink", "span", "span_id", "trace_id"),
    )

    def __init__(self, sink: ReportSink, span: Any, trace_id: int, span_id: int, parent_id: int, start: int):
        self.sink, self.span = sink, weakref.ref(span)
        self.trace_id, self.span_id, self.parent_id = trace_id, span_id, parent_id
        self.began_ns = start
        self.began = self.quiet_since = time.monotonic() - max(time.time_ns() - start, 0) / 1e9
        self.due_by_age: float = EARLY_REPORT_TIMES[0]  # seconds after `began`
        self.due_by_quiet: float = EARLY_REPORT_TIMES[0]  # and after `quiet_since`
        self.outer = _open.get(parent_id)
        self.description: CallDescription | None = None  # known from the start only for a call with no span
        self.reported: tuple[CallDescription, ContentFacts, Resource] | None = None
        self.is_over = False

    def is_due(self, now: float) -> bool:
        return now - self.began >= self.due_by_age or now - self.quiet_since >= self.due_by_quiet

    def note_progress(self, now: float) -> None:
        self.quiet_since, self.due_by_quiet = now, EARLY_REPORT_TIMES[0]


enclosing: ContextVar[OpenSpan | None] = ContextVar("loopwatch_enclosing_call", default=None)  # a call with no span
_open: dict[int, OpenSpan] = {}  # by span id, oldest first
_to_close: deque[tuple[OpenSpan, str, float]] = deque(maxlen=MAX_FOLLOWED)  # with its last state, and when
_unstarted = [True]


def span_started(span: Any, sink: ReportSink) -> None:
    try:
        trace_id, parent_id, start, _ = placement.place_of(span)
        _follow(OpenSpan(sink, span, trace_id, span.context.span_id, parent_id, start))
    except Exception:
        report_internal_error("note that a span has started")


def span_ended(span: ReadableSpan) -> None:
    try:
        if ended := _open.pop(span.context.span_id, None):
            _leave(ended)
            if ended.outer and _kind_of(span):
                _note_progress(ended)
    except Exception:
        report_internal_error("note that a span has ended")


def followed(span_id: int) -> OpenSpan | None:
    return _open.get(span_id)


def has_other_root(ending: ReadableSpan) -> bool:
    return any(not other.outer and other.span_id != ending.context.span_id for other in _open.copy().values())


def call_started(parent: Any, sink: ReportSink, description: CallDescription) -> OpenSpan:
    """Tracks a call that has no span. While it is `enclosing`, spans that start under its parent count as inside it."""
    place = parent.get_span_context()
    call = OpenSpan(sink, parent, place.trace_id, _random_id(), place.span_id, time.time_ns())
    call.description = description
    _follow(call)
    return call


def call_ended(call: OpenSpan) -> None:
    if _open.pop(call.span_id, None):
        _note_progress(call)
        _close(call, "ended")


def process_ends(sink: ReportSink) -> None:
    """Reports the open calls as abandoned. They stay tracked, in case the process goes on after all."""
    now = time.monotonic()
    try:
        for call in _open.copy().values():
            if call.sink is sink and call.reported:
                _report(call, "abandoned", now)
                call.reported = None
        _send_last_reports()
    except Exception:
        report_internal_error("report the calls that are left running")


def _follow(started: OpenSpan) -> None:
    around = enclosing.get()
    if around and not around.is_over and around.parent_id == started.parent_id:
        started.outer = around
    elif around := _open.get(private.langchain_running_span_id()):
        # Its instrumentor makes no span current, so what a tool calls by other means has a parent further out.
        started.outer = started.outer if started.outer and started.outer.began >= around.began else around
    if len(_open) < MAX_FOLLOWED:
        _open[started.span_id] = started
    if _unstarted:
        with suppress(IndexError):  # another thread was quicker
            _unstarted.pop()
            session_class()  # in this thread: a fork in the middle of another's import would hang the child
            native.start_thread(_scan_forever)


def _note_progress(inner: OpenSpan) -> None:
    now, outer = time.monotonic(), inner.outer
    while outer:
        outer.note_progress(now)
        outer = outer.outer


def _leave(span: OpenSpan) -> None:
    """Marks a span as ended, and unlinks its ended ancestors so that open descendants don't keep a long chain alive."""
    span.is_over = True
    while span.outer and span.outer.is_over:
        span.outer = span.outer.outer


def _close(call: OpenSpan, state: str) -> None:
    _leave(call)
    if call.reported:
        _to_close.append((call, state, time.monotonic()))


def _scan_forever() -> None:
    private.keep_this_thread_untraced()
    timer = native.Wakeup()  # gevent patches `time.sleep`
    while True:
        timer.wait(SCAN_INTERVAL)
        try:
            _scan(time.monotonic())
            _send_last_reports()
        except Exception:
            report_internal_error("report the calls that are still running")


def _scan(now: float) -> None:
    """Reports the calls that are due. A call that waits for an inner call counts as making progress."""
    followed = list(_open.copy().values())
    if not any(entry.is_due(now) for entry in followed):
        return
    langchain_calls = private.langchain_open_calls()
    calls: list[OpenSpan] = []
    waiting: set[OpenSpan] = set()
    for entry in followed:
        span, outer = entry.span(), entry.outer
        is_call = entry.description or entry.span_id in langchain_calls or (span and _kind_of(span))
        if span and span.end_time and not entry.description:  # a processor before ours raised, or is slow
            continue
        # A cancelled call can leave its span open for good. Then its caller has ended without it.
        if span is None or now - entry.began > MAX_FOLLOW_TIME or (is_call and outer and outer.is_over):
            if _open.pop(entry.span_id, None):
                _close(entry, "abandoned")
        elif is_call:
            calls.append(entry)
            while outer and outer not in waiting:
                waiting.add(outer)
                outer = outer.outer
    for caller in waiting:
        caller.note_progress(now)
    # A span inside a call that has no span is that same call, and is reported in its place.
    due = [call for call in calls if call.is_due(now) and not (call.description and call in waiting)]
    ready = {sink for sink in {call.sink for call in due} if sink.takes_reports()}
    for call in [call for call in due if call.sink in ready][:MAX_REPORTS_AT_ONCE]:
        call.due_by_age, call.due_by_quiet = _next_due(now - call.began), _next_due(now - call.quiet_since)
        if (span := call.span()) and not call.is_over:
            known = langchain_calls.get(call.span_id)
            call.reported = call.reported or _describe(
                span, call.description or (CallDescription(*known) if known else None)
            )
            _report(call, "running", now)
            if call.is_over and call.description:  # it ended meanwhile, perhaps too soon to know of the report
                _close(call, "ended")


def _next_due(seconds: float) -> float:
    return next((at for at in EARLY_REPORT_TIMES if at > seconds), (seconds // REPORT_INTERVAL + 1) * REPORT_INTERVAL)


def _kind_of(span: Any) -> str:
    found = recognise(private.live_attributes(span))
    return found[1] if found and found[1] != "agent" else ""


def _describe(span: Any, description: CallDescription | None) -> tuple[CallDescription, ContentFacts, Resource] | None:
    """Names and ids only, so a report is the same with content off."""
    read = as_span(span)
    content = None if description else content_of(read)
    if isinstance(content, ToolContent):
        description = CallDescription("tool", content.name, content.call_id)
    elif isinstance(content, ModelContent):
        description = CallDescription("model", content.model)
    owner_facts = ContentFacts(
        conversation=common.conversation(read.attributes),
        user=common.user(read.attributes),
        guarded_run=common.label(read.attributes.get(common.GUARDED_RUN)),
    )
    return (description, owner_facts, span.resource) if description else None


def _send_last_reports() -> None:
    with suppress(IndexError):
        while True:
            _report(*_to_close.popleft())


def _report(call: OpenSpan, state: str, now: float) -> None:
    if not (reported := call.reported):
        return
    (kind, name, call_id), owner_facts, resource = reported
    running_ms, quiet_ms = (max(int((now - since) * 1000), 0) for since in (call.began, call.quiet_since))
    open_call = OpenCall(
        f"{call.span_id:016x}", kind, common.label(name), common.label(call_id), running_ms, quiet_ms, state
    )
    at = call.began_ns + running_ms * 10**6
    report = ReadableSpan(
        "loopwatch open call",
        SpanContext(call.trace_id, _random_id(), is_remote=False),
        SpanContext(call.trace_id, call.parent_id, is_remote=False) if call.parent_id else None,
        resource,
        facts_attribute(replace(owner_facts, open_call=open_call)),
        start_time=at,
        end_time=at,
        instrumentation_scope=SCOPE,
    )
    call.sink.take_report(report)


def _random_id() -> int:
    return int.from_bytes(os.urandom(8), "big") or 1


def _forget_all() -> None:
    """In a forked child. The open calls are the parent's to report, and its thread is gone."""
    _open.clear()
    _to_close.clear()
    _unstarted[:] = [True]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
