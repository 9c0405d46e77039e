"""A tool or model call has been running for ten minutes, with no other call made inside it.

The time comes from spans and the agent's reports, never from the server's clock. An agent that has gone silent may have
died, and then its call is no longer running.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from pydantic import Field

from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.model.durations import Duration
from loopwatch_alerts.patterns.tool_names import is_sleep, words_in
from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings, Tunings
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.runs.open_calls import reports_by_call

SECOND, MILLISECOND = 10**9, 10**6
REPORT_TIMEOUT = 150  # seconds; reports come every minute, so after this long their process has died
# Matched against a tool name's words. It must not match `get_user` or `approve_refund`.
_WAITS_FOR_A_PERSON = re.compile(
    r"\b(?:(?:ask|prompt|consult|(?:confirm|check|clarify) with|(?:wait|await)(?: for)?) (?:the |a )?"
    r"(?:user|customer|person|operator|manager|reviewer)|human(?! resources?| readable)|hitl|user (?:input|proxy)"
    r"|(?:ask|request|require|get|seek|wait|await)(?: for)?(?: user| manager)?"
    r" (?:approval|confirmation|permission|clarification|consent|input)(?! status| history))\b"
    r"|^(?:approval|confirm|input|interrupt|ask question|ask followup question)$"
)


class StallSettings(RuleSettings):
    after: Duration = Field(600, ge=1)
    waiting_after: Duration = Field(3600, ge=1)  # for a tool that polls or sleeps


@dataclass(frozen=True)
class _SlowCall:
    """A call that has taken long, read from its span or, if it has none yet, from its latest report."""

    tool: str | None  # None for a model call
    model: str
    span: SpanFacts
    start: int
    reports: Sequence[SpanFacts]

    @property
    def state(self) -> str:
        if self.span.open_call:
            return self.span.open_call.state
        return "failed" if self.span.failed else "ended"

    @property
    def spans_suffice(self) -> bool:
        """The call has ended, and its agent reported no inner call, whose span could be in another trace."""
        reported = (report.open_call for report in self.reports if report.open_call)
        return not self.span.open_call and all(call.quiet_ms == call.running_ms for call in reported)


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        slow = [(trace, call) for trace in run.traces for call in _slow_calls(trace, context.policy)]
        if not slow:
            continue
        others = (span for trace in run.traces for span in trace.spans.values())
        calls = sorted((span for span in others if span.model or span.tool or span.open_call), key=attrgetter("start"))
        stalls: dict[tuple[Trace, str, str | None], list[tuple[_SlowCall, bool]]] = defaultdict(list)
        for trace, call in slow:
            limit = _limit(context.policy, call.span.service, call.tool)
            was_seen_open = any(_was_stalled_when_reported(report, calls, limit) for report in reversed(call.reports))
            if was_seen_open or (call.spans_suffice and _has_idle_gap(call.start, call.span.end, calls, limit)):
                stalls[trace, call.span.service, call.tool].append((call, was_seen_open))
        # Calls of one tool that hang side by side are one incident, as are two instrumentors' spans of one call.
        for (trace, _, _), together in stalls.items():
            yield _finding(trace, [call for call, _ in together], any(seen for _, seen in together))


def _slow_calls(trace: Trace, policy: Tunings) -> Iterator[_SlowCall]:
    reports = reports_by_call(trace.records)
    found = []
    for span in trace.spans.values():
        # A start of 0 means that the sender gave none.
        if (span.model or span.tool) and span.start and span.end - span.start >= SECOND:
            tool, model = span.tool.name if span.tool else None, span.model.model if span.model else ""
            found.append(_SlowCall(tool, model, span, span.start, reports.pop(span.span_id, ())))
    for span_id, its_reports in reports.items():
        latest = its_reports[-1]
        call = latest.open_call
        assert call
        tool, model = (call.name, "") if call.kind == "tool" else (None, call.name)
        start = latest.end - call.running_ms * MILLISECOND
        found.append(_SlowCall(tool, model, trace.spans.get(span_id, latest), start, its_reports))
    for slow in found:
        if slow.span.end - slow.start >= _limit(policy, slow.span.service, slow.tool):
            yield slow


def _limit(policy: Tunings, service: str, tool: str | None) -> float:
    """The time limit in nanoseconds. A limit set on the tool itself applies even if it polls or waits for a person."""
    tuning = policy.tuning(service, tool)
    settings = tuning.settings(RULE.name, StallSettings)
    if tool is None or (RULE.name, "after") in tuning.set_for_tool:
        return settings.after * SECOND
    if _waits_for_a_person(tool):
        return float("inf")
    waits = tuning.polls or is_sleep(tool)
    return (max(settings.after, settings.waiting_after) if waits else settings.after) * SECOND


def _waits_for_a_person(tool: str) -> bool:
    return bool(_WAITS_FOR_A_PERSON.search(" ".join(words_in(tool))))


def _was_stalled_when_reported(report: SpanFacts, calls: Sequence[SpanFacts], limit: float) -> bool:
    """A report covers inner calls in the agent's own process. A sub-agent's in another are checked here."""
    call = report.open_call
    assert call
    began, quiet = report.end - call.running_ms * MILLISECOND, call.quiet_ms * MILLISECOND
    if quiet < limit:
        return False
    elsewhere = [span for span in calls if span.process != report.process and span.start > began]
    return _has_idle_gap(began, report.end, elsewhere, limit, quiet_since=report.end - quiet)


def _has_idle_gap(start: int, end: int, calls: Sequence[SpanFacts], limit: float, quiet_since: int = 0) -> bool:
    """Whether `limit` passed between `start` and `end` with no inner call running. `calls` are sorted by start."""
    quiet_since = max(start, quiet_since)
    for index in range(bisect_right(calls, start, key=attrgetter("start")), len(calls)):
        inner = calls[index]
        if inner.start >= end or end - quiet_since < limit:
            break
        if inner.start - quiet_since >= limit:
            return True
        quiet_since = max(quiet_since, inner.end)
    return end - quiet_since >= limit


def _finding(trace: Trace, calls: list[_SlowCall], was_seen_open: bool) -> Finding:
    running = [
        call for call in calls if call.state == "running" and trace.last_received - call.span.received < REPORT_TIMEOUT
    ]
    call = max(running or calls, key=lambda slow: slow.span.end - slow.start)
    what = f"The tool {call.tool}" if call.tool is not None else f"A call to {call.model or 'the model'}"
    outcomes = {"running": "has not returned after", "abandoned": "was given up after", "failed": "failed after"}
    took = _format_duration(call.span.end - call.start)
    evidence = {span.span_id: span for slow in calls for span in (*slow.reports, slow.span)}
    return Finding(
        RULE.name,
        call.span.service,
        f"{what} {outcomes.get(call.state, 'ended only after')} {took}.",
        sorted(evidence.values(), key=attrgetter("end", "span_id")),
        call.tool,
        cause="model_call" if call.tool is None else "tool_call",
        # If the call had already returned when we learned of it, nobody needs to be woken.
        severity=None if was_seen_open or any(slow.state == "failed" for slow in calls) else "info",
        is_over=not running,
    )


def _format_duration(nanoseconds: int) -> str:
    seconds = nanoseconds // SECOND
    if seconds < 120:
        return plural(seconds, "second")
    return plural(seconds // 60, "minute") if seconds < 7200 else plural(seconds // 3600, "hour")


RULE = Rule(
    "stalled_call",
    "Stalled call",
    "A tool or model call has been running for too long.",
    "warning",
    judge,
    causes={
        "tool_call": Cause(
            "A tool kept the run waiting, and no model or tool call was made inside it meanwhile.",
            "Give the tool a timeout, and have it return an error that the model can act on. Look for a request, lock "
            "or subprocess that waits without one. If it is meant to take this long, raise its stalled_call.after.",
        ),
        "model_call": Cause(
            "A request to the model kept the run waiting for the end of its answer.",
            "Set a timeout on the model client, with few retries, and check the provider and any proxy before it. "
            "If answers are meant to take this long, raise the service's stalled_call.after.",
        ),
    },
    settings=StallSettings,
    per_tool=True,
    counter=ToolCounter("stalled_calls", "Alerts on calls that kept a run waiting, by tool. A model call has none."),
)
