"""A run's calls in order, one call at length, and the changes in its prompt."""

from loopwatch_collector.model.run import Run, Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.assistants.answers import Fields, fits
from loopwatch_dashboards.assistants.explanation import tool_call
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.trace.calls import tool_details
from loopwatch_dashboards.queries.trace.marks import CallSpan, call_spans
from loopwatch_dashboards.queries.trace.prompt_diff import Change, EditedMessage
from loopwatch_dashboards.queries.trace.texts import cut, why_absent
from loopwatch_dashboards.site import Site

Step = Turn | CallSpan
SHORT = 500  # characters of each text in a list of calls
WHOLE = 2**40
STRETCH = 8000  # characters of each text of one call
TEXTS = ("arguments", "result", "result_in_next_prompt", "text", "error")


def steps_of(run: Run) -> list[Step]:
    steps: list[Step] = [*run.turns, *call_spans([run])]
    return sorted(steps, key=lambda step: step.span.start)


def step_at(run: Run, span_id: str) -> Step:
    """A request that never ran has its model call's span, which then means the model call."""
    for step in steps_of(run):
        if step.span.span_id == span_id.lower():
            return step
    raise NotFound("No model or tool call of this run has that span_id. read_run lists those that it has.")


def described(site: Site, run: Run, steps: list[Step], longest: int = SHORT) -> list[Fields]:
    content = RunContent(run, site.stores.spans.content_of)
    content.fetch_turns(step for step in steps if isinstance(step, Turn))
    content.fetch_calls(step.call for step in steps if isinstance(step, CallSpan))
    return [
        _model_call(site, step, content, longest)
        if isinstance(step, Turn)
        else tool_call(tool_details(site, run, step.call, step.execution, content, longest))
        for step in steps
    ]


def stretch_of(site: Site, run: Run, step: Step, offset: int) -> Fields:
    """The call, with each of its texts from this character on."""
    call = described(site, run, [step], WHOLE)[0]
    texts = {name: call[name] for name in TEXTS if call.get(name)}
    total, length = max(map(len, texts.values()), default=0), STRETCH
    while True:
        end = offset + length
        shown = call | {name: text[offset:end] for name, text in texts.items()}
        fields = {"total": total, "next_offset": end if end < total else None, "call": shown}
        if fits(fields) or length <= SHORT:  # escaping can make a text ten times as long
            return fields
        length //= 2


def change_of(change: Change) -> Change | Fields:
    """Of an edited message only the lines, since a long text would crowd them out."""
    if not isinstance(change, EditedMessage):
        return change
    lines = [{"change": kind, "text": text} for kind, text in change.lines]
    return {"change": change.change, "role": change.message.role, "lines": lines}


def _model_call(site: Site, turn: Turn, content: RunContent, longest: int) -> Fields:
    usage = turn.model.usage
    fields: Fields = {
        "kind": "model",
        "name": turn.model.model,
        "trace_id": turn.span.trace_id,
        "span_id": turn.span.span_id,
        "started_at": rfc3339(turn.span.start),
        "failed": turn.span.failed,
        "input_tokens": usage.input if usage else None,
        "output_tokens": usage.output if usage else None,
        "cost_usd": turn.cost,
        "asked_for": [request.name for request in turn.model.requests or ()],
        "text": cut(content.said(turn), longest),
        "error": cut(content.error(turn), longest),
    }
    if content.output(turn) is None and not turn.span.failed:
        fields["absent"] = why_absent(site, content, turn.span)
    return fields
