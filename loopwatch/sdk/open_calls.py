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
FIRST_REPORTS, THEN_EVERY = (5, 10, 20, 30), 60
LOOK_EVERY = 1
MAX_FOLLOW_TIME = 24 * 3600
MAX_FOLLOWED = 20_000  # open spans
MAX_REPORTS_AT_ONCE = 500
SCOPE = InstrumentationScope("loopwatch")


class Recipient(Protocol):
    def takes_reports(self) -> bool:
        """It may wait for the network."""

    def take_report(self, report: ReadableSpan) -> None: ...


class About(NamedTuple):
    kind: str
    name: str
    call_id: str = ""


class OpenSpan:
    """Or a call that will get its span only as it ends. Its times are monotonic."""

    __slots__ = (
        *("about", "began", "began_ns", "due_by_age", "due_by_quiet", "is_over", "outer", "parent_id", "quiet_since"),
        *("recipient", "reported", "span", "span_id", "trace_id"),
    )

    def __init__(self, recipient: Recipient, span: Any, trace_id: int, span_id: int, parent_id: int, start: int):
        self.recipient, self.span = recipient, weakref.ref(span)
        self.trace_id, self.span_id, self.parent_id = trace_id, span_id, parent_id
        self.began_ns = start
        self.began = self.quiet_since = time.monotonic() - max(time.time_ns() - start, 0) / 1e9
        self.due_by_age: float = FIRST_REPORTS[0]  # seconds after `began`
        self.due_by_quiet: float = FIRST_REPORTS[0]  # and after `quiet_since`
        self.outer = _open.get(parent_id)
        self.about: About | None = None  # known from the start only for a call with no span
        self.reported: tuple[About, ContentFacts, Resource] | None = None
        self.is_over = False

    def is_due(self, now: float) -> bool:
        return now - self.began >= self.due_by_age or now - self.quiet_since >= self.due_by_quiet

    def note_progress(self, now: float) -> None:
        self.quiet_since, self.due_by_quiet = now, FIRST_REPORTS[0]


enclosing: ContextVar[OpenSpan | None] = ContextVar("loopwatch_enclosing_call", default=None)  # one with no span
_open: dict[int, OpenSpan] = {}  # by span id, oldest first
_to_close: deque[tuple[OpenSpan, str, float]] = deque(maxlen=MAX_FOLLOWED)  # with its last state, and when
_unstarted = [True]


def span_started(span: Any, recipient: Recipient) -> None:
    try:
        trace_id, parent_id, start, _ = placement.place_of(span)
        _follow(OpenSpan(recipient, span, trace_id, span.context.span_id, parent_id, start))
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
    return any(not each.outer and each.span_id != ending.context.span_id for each in _open.copy().values())


def call_started(parent: Any, recipient: Recipient, about: About) -> OpenSpan:
    """For a call with no span. While it is `enclosing`, spans that start under the same parent lie inside it."""
    place = parent.get_span_context()
    call = OpenSpan(recipient, parent, place.trace_id, _random_id(), place.span_id, time.time_ns())
    call.about = about
    _follow(call)
    return call


def call_ended(call: OpenSpan) -> None:
    if _open.pop(call.span_id, None):
        _note_progress(call)
        _close(call, "ended")


def process_ends(recipient: Recipient) -> None:
    """The calls stay followed, in case it goes on after all."""
    now = time.monotonic()
    try:
        for each in _open.copy().values():
            if each.recipient is recipient and each.reported:
                _report(each, "abandoned", now)
                each.reported = None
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
            native.start_thread(_keep_looking)


def _note_progress(inner: OpenSpan) -> None:
    now, outer = time.monotonic(), inner.outer
    while outer:
        outer.note_progress(now)
        outer = outer.outer


def _leave(span: OpenSpan) -> None:
    """What is still open inside it keeps a way out, which doesn't grow with the spans that have ended."""
    span.is_over = True
    while span.outer and span.outer.is_over:
        span.outer = span.outer.outer


def _close(call: OpenSpan, state: str) -> None:
    _leave(call)
    if call.reported:
        _to_close.append((call, state, time.monotonic()))


def _keep_looking() -> None:
    private.keep_this_thread_untraced()
    timer = native.Wakeup()  # gevent patches `time.sleep`
    while True:
        timer.wait(LOOK_EVERY)
        try:
            _look(time.monotonic())
            _send_last_reports()
        except Exception:
            report_internal_error("report the calls that are still running")


def _look(now: float) -> None:
    """A call that waits for another inside it is not the one that hangs, so it is reported as not quiet."""
    followed = list(_open.copy().values())
    if not any(each.is_due(now) for each in followed):
        return
    langchain_calls = private.langchain_open_calls()
    calls: list[OpenSpan] = []
    waiting: set[OpenSpan] = set()
    for each in followed:
        span, outer = each.span(), each.outer
        is_call = each.about or each.span_id in langchain_calls or (span and _kind_of(span))
        if span and span.end_time and not each.about:  # a processor before ours raised, or is slow
            continue
        # A cancelled call can leave its span open for good. Then its caller has ended without it.
        if span is None or now - each.began > MAX_FOLLOW_TIME or (is_call and outer and outer.is_over):
            if _open.pop(each.span_id, None):
                _close(each, "abandoned")
        elif is_call:
            calls.append(each)
            while outer and outer not in waiting:
                waiting.add(outer)
                outer = outer.outer
    for each in waiting:
        each.note_progress(now)
    # The span inside a call with none is of the same call.
    due = [each for each in calls if each.is_due(now) and not (each.about and each in waiting)]
    ready = {recipient for recipient in {each.recipient for each in due} if recipient.takes_reports()}
    for each in [each for each in due if each.recipient in ready][:MAX_REPORTS_AT_ONCE]:
        each.due_by_age, each.due_by_quiet = _next_due(now - each.began), _next_due(now - each.quiet_since)
        if (span := each.span()) and not each.is_over:
            known = langchain_calls.get(each.span_id)
            each.reported = each.reported or _describe(span, each.about or (About(*known) if known else None))
            _report(each, "running", now)
            if each.is_over and each.about:  # it ended meanwhile, perhaps too soon to know of the report
                _close(each, "ended")


def _next_due(seconds: float) -> float:
    return next((at for at in FIRST_REPORTS if at > seconds), (seconds // THEN_EVERY + 1) * THEN_EVERY)


def _kind_of(span: Any) -> str:
    found = recognise(private.live_attributes(span))
    return found[1] if found and found[1] != "agent" else ""


def _describe(span: Any, about: About | None) -> tuple[About, ContentFacts, Resource] | None:
    """Names and ids only, so a report is the same with content off."""
    read = as_span(span)
    content = None if about else content_of(read)
    if isinstance(content, ToolContent):
        about = About("tool", content.name, content.call_id)
    elif isinstance(content, ModelContent):
        about = About("model", content.model)
    whose = ContentFacts(
        conversation=common.conversation(read.attributes),
        user=common.user(read.attributes),
        guarded_run=common.label(read.attributes.get(common.GUARDED_RUN)),
    )
    return (about, whose, span.resource) if about else None


def _send_last_reports() -> None:
    with suppress(IndexError):
        while True:
            _report(*_to_close.popleft())


def _report(call: OpenSpan, state: str, now: float) -> None:
    if not (reported := call.reported):
        return
    (kind, name, call_id), whose, resource = reported
    running_ms, quiet_ms = (max(int((now - since) * 1000), 0) for since in (call.began, call.quiet_since))
    told = OpenCall(
        f"{call.span_id:016x}", kind, common.label(name), common.label(call_id), running_ms, quiet_ms, state
    )
    at = call.began_ns + running_ms * 10**6
    report = ReadableSpan(
        "loopwatch open call",
        SpanContext(call.trace_id, _random_id(), is_remote=False),
        SpanContext(call.trace_id, call.parent_id, is_remote=False) if call.parent_id else None,
        resource,
        facts_attribute(replace(whose, open_call=told)),
        start_time=at,
        end_time=at,
        instrumentation_scope=SCOPE,
    )
    call.recipient.take_report(report)


def _random_id() -> int:
    return int.from_bytes(os.urandom(8), "big") or 1


def _forget_all() -> None:
    """In a forked child. The open calls are the parent's to report, and its thread is gone."""
    _open.clear()
    _to_close.clear()
    _unstarted[:] = [True]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
