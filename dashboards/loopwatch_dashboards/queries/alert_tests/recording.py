"""What an alert's run was asked, and what its tools answered."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import plural
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.model.run import Call, Execution, Run, Task
from loopwatch_collector.runs.content import RunContent, as_text
from loopwatch_dashboards.queries.alert_tests.inputs import Request, first_request, later_request
from loopwatch_dashboards.queries.alert_tests.stubbed_tools import hand_offs_in, spans_above, tools_holding
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.stops import runs_behind
from loopwatch_dashboards.queries.trace.texts import cut, why_absent
from loopwatch_dashboards.site import Site

MAX_TASKS = 10
MAX_HISTORY = 20  # messages
MAX_CALLS = 200  # different ones
MAX_TRIES = 10  # of one call
MAX_LENGTH = 100_000  # characters of one text
Tool = dict[str, Any]  # as `loopwatch.stubs` reads it
Messages = list[dict[str, str]]
Answer = dict[str, str]


@dataclass
class Recording:
    """The masked texts of a run. Its `gaps` are sentences with no text from spans."""

    inputs: list[str] = field(default_factory=list)
    history: Messages = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    call_count: int = 0
    gaps: list[str] = field(default_factory=list)


def recording_of(site: Site, alert: Alert, mask: Callable[[str], str]) -> Recording:
    """Raises `Invalid` if too little of the run is left for a test."""
    if not alert.trace_id:
        raise Invalid("No test can be made: this alert is about a service over time, and has no run.")
    named = set(alert.trace_ids)
    tasks = [
        (run, task)
        for run in runs_behind(site, alert)
        for task in run.tasks
        if any(trace.trace_id in named for trace in task.traces)
    ]
    if not tasks:
        raise Invalid("No test can be made: this alert's run has expired or was erased.")
    tasks.sort(key=lambda each: each[1].traces[0].start)
    reader = _Reader(site, alert, mask)
    for run, task in tasks[:MAX_TASKS]:
        reader.read(run, task)
    recording = reader.finish()
    if not any(recording.inputs) and not any(tool["calls"] for tool in recording.tools):
        run, task = tasks[0]
        why = why_absent(site, RunContent(run, site.stores.spans.content_of), task.traces[0].first_call)
        raise Invalid(f"No test can be made without the run's input or its tools' results. {why}")
    if len(tasks) > MAX_TASKS:
        recording.gaps.append(f"It has only the first {MAX_TASKS} of the alert's {len(tasks):,} inputs.")
    return recording


class _Reader:
    def __init__(self, site: Site, alert: Alert, mask: Callable[[str], str]) -> None:
        self._fetch, self._mask = site.stores.spans.content_of, mask
        self._evidence = {span.span_id for span in alert.evidence.spans}
        self._is_about_a_tool = bool(alert.tool)
        self._recording = Recording()
        self._tools: dict[str, Tool] = {}
        self._answers: dict[object, list[Answer]] = {}  # by `_identity`, one for each try
        self._left: Counter[str] = Counter()

    def read(self, run: Run, task: Task) -> None:
        content, trace_ids = RunContent(run, self._fetch), {trace.trace_id for trace in task.traces}
        request, since = self._request(content, task)
        said = request.said[-MAX_HISTORY - 1 :] if request else []
        *history, last = [{"role": each.role, "content": self._text(each.text)} for each in said] or [{"content": ""}]
        if not self._recording.inputs:
            self._recording.history = history
        self._recording.inputs.append(last["content"])
        holding = tools_holding(run, self._evidence)
        self._left["holding"] += len(holding)
        unstubbed = holding | hand_offs_in(run)
        own = (call for call in run.calls if not call.by_provider and call.name not in unstubbed)
        calls = [call for call in own if call.span.trace_id in trace_ids and call.span.start >= since]
        self._recording.call_count += sum(len(_tries(call)) for call in calls)
        self._read_answers(content, calls)
        for call in calls:
            tool = self._tools.get(call.name) or self._new_tool(content, call)
            if tool and not (call.never_ran or call.prevented):
                self._add_answers(tool, call)

    def finish(self) -> Recording:
        gaps, left = self._recording.gaps, self._left
        if not all(self._recording.inputs):
            gaps.append("The run's input was not recorded, or has expired. Write it into INPUTS.")
        if left["holding"]:
            gaps.append("The tool that the alert's calls ran inside, such as a sub-agent, has no stub. Add your own.")
        if left["unknown"]:
            gaps.append(f"It lacks the result of {plural(left['unknown'], 'tool call')}: not recorded, or expired.")
        if left["too many"]:
            gaps.append(f"The run is long, so it leaves out {plural(left['too many'], 'tool call')}.")
        if left["cut"]:
            gaps.append(f"Texts of over {MAX_LENGTH:,} characters are cut.")
        self._recording.tools = list(self._tools.values())
        return self._recording

    def _request(self, content: RunContent, task: Task) -> tuple[Request | None, int]:
        """With the time before which the task's calls served other requests."""
        turns = [
            turn
            for trace in task.traces
            for turn in trace.turns
            if not any(span.tool for span in spans_above(trace, turn.span))
        ]
        first = first_request(content, turns or task.turns)
        starts = (trace.spans[each].start for trace in task.traces for each in trace.spans.keys() & self._evidence)
        began = min(starts, default=0) if self._is_about_a_tool else 0
        later = first and later_request(content, first, [turn for turn in turns if turn.span.start <= began])
        return (later, later.turn.span.start) if later else (first, 0)

    def _read_answers(self, content: RunContent, calls: Sequence[Call]) -> None:
        """Reads each different call once, and the alert's own first."""
        unread: dict[object, Call] = {}
        for call in sorted(calls, key=lambda call: call.span.span_id not in self._evidence):
            if len(self._answers) + len(unread) < MAX_CALLS and _identity(call) not in self._answers:
                unread.setdefault(_identity(call), call)
        content.fetch(ran.span for call in unread.values() for ran in _tries(call) if ran)
        for identity, call in unread.items():
            self._answers[identity] = list(filter(None, (self._answer(content, call, ran) for ran in _tries(call))))

    def _answer(self, content: RunContent, call: Call, ran: Execution | None) -> Answer | None:
        result, raises = content.result(call, ran), None
        span = content.span(ran.span) if ran else None
        if span and common.has_failed(span):
            # With no exception, the span may hold only a status. The model is then told what it was told before.
            was_raised = ran is not call.executions[-1] or any(event.name == "exception" for event in span.events)
            told = None if was_raised else content.told(call)
            result, raises = (result, common.error_of(span)[0] or "RuntimeError") if told is None else (told, None)
        if result is None:
            return None
        answer = {"arguments": content.arguments(call) or "{}"} | (
            {"raises": raises, "message": result} if raises else {"result": result}
        )
        return {key: self._text(text) for key, text in answer.items()}

    def _new_tool(self, content: RunContent, call: Call) -> Tool | None:
        """None for a tool that the model made up."""
        tools = content.tools(call.turn) if call.turn else None
        offered = next((each for each in tools or () if each.name == call.name), None)
        if not offered and (call.never_ran or (call.outcome and call.outcome.rejected)):
            return None
        tool: Tool = {"name": self._text(call.name)}
        if offered and offered.description:
            tool["description"] = self._text(offered.description)
        if offered and offered.schema:
            tool["parameters"] = self._text(as_text(offered.schema) or "")
        self._tools[call.name] = tool | {"calls": []}
        return self._tools[call.name]

    def _add_answers(self, tool: Tool, call: Call) -> None:
        if not (answers := self._answers.get(_identity(call))):
            self._left["too many" if answers is None else "unknown"] += 1
        for answer in answers or ():
            self._add_answer(tool["calls"], answer)

    def _add_answer(self, calls: list[dict[str, Any]], answer: Answer) -> None:
        last = next((each for each in reversed(calls) if each["arguments"] == answer["arguments"]), None)
        if last and answer.items() <= last.items():
            last["times"] = last.get("times", 1) + 1
        elif len(calls) < 2 * MAX_CALLS:
            calls.append(dict(answer))
        else:
            self._left["too many"] += 1

    def _text(self, text: str) -> str:
        """Masks before it cuts, since half of a secret may not look like one."""
        masked = self._mask(text)
        self._left["cut"] += len(masked) > MAX_LENGTH
        return cut(masked, MAX_LENGTH) or ""


def _tries(call: Call) -> Sequence[Execution | None]:
    """A retry that the model never saw happens again only if the stub fails as the tool did."""
    return [ran for ran in call.executions if not ran.was_paused][-MAX_TRIES:] or [None]


def _identity(call: Call) -> object:
    outcome = call.outcome if len(call.executions) <= 1 else None
    return (call.name, call.args_hash, outcome.hash) if call.args_hash and outcome and outcome.hash else call
