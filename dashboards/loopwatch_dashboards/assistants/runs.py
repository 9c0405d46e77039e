"""A run's calls as the MCP tools return them: the list, one call in full, and the changes in a prompt."""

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

ModelOrToolCall = Turn | CallSpan
PREVIEW_LENGTH = 500  # characters of each text in a list of calls
UNLIMITED = 2**40
PAGE_LENGTH = 8000  # characters of each text of one call
TEXT_FIELDS = ("arguments", "result", "result_in_next_prompt", "text", "error")


def calls_in_order(run: Run) -> list[ModelOrToolCall]:
    steps: list[ModelOrToolCall] = [*run.turns, *call_spans([run])]
    return sorted(steps, key=lambda step: step.span.start)


def find_call(run: Run, span_id: str) -> ModelOrToolCall:
    """A tool request that never ran has no span of its own, so its span id resolves to the model call."""
    for step in calls_in_order(run):
        if step.span.span_id == span_id.lower():
            return step
    raise NotFound("No model or tool call of this run has that span_id. read_run lists those that it has.")


def describe_calls(
    site: Site, run: Run, steps: list[ModelOrToolCall], max_length: int = PREVIEW_LENGTH
) -> list[Fields]:
    content = RunContent(run, site.stores.spans.content_of)
    content.fetch_turns(step for step in steps if isinstance(step, Turn))
    content.fetch_calls(step.call for step in steps if isinstance(step, CallSpan))
    return [
        _model_call(site, step, content, max_length)
        if isinstance(step, Turn)
        else tool_call(tool_details(site, run, step.call, step.execution, content, max_length))
        for step in steps
    ]


def read_call_page(site: Site, run: Run, step: ModelOrToolCall, offset: int) -> Fields:
    """The call, with one page of each of its texts, starting at character `offset`."""
    call = describe_calls(site, run, [step], UNLIMITED)[0]
    texts = {name: call[name] for name in TEXT_FIELDS if call.get(name)}
    total, length = max(map(len, texts.values()), default=0), PAGE_LENGTH
    while True:
        end = offset + length
        shown = call | {name: text[offset:end] for name, text in texts.items()}
        fields = {"total": total, "next_offset": end if end < total else None, "call": shown}
        if fits(fields) or length <= PREVIEW_LENGTH:  # escaping can make a text ten times as long
            return fields
        length //= 2


def describe_change(change: Change) -> Change | Fields:
    """An edited message is given as its changed lines only, because its full text could crowd them out."""
    if not isinstance(change, EditedMessage):
        return change
    lines = [{"change": kind, "text": text} for kind, text in change.lines]
    return {"change": change.change, "role": change.message.role, "lines": lines}


def _model_call(site: Site, turn: Turn, content: RunContent, max_length: int) -> Fields:
    usage = turn.model.usage
    fields: Fields = {
        "kind": "model",
        "name": turn.model.model,
        "trace_id": turn.span.trace_id,
        "span_id": turn.span.span_id,
        "started_at": rfc3339(turn.span.start),
        "failed": turn.span.failed,
        "input_tokens": usage.input if usage else None,
        "cached_tokens": usage.cache_read if usage and usage.knows_cache else None,
        "output_tokens": usage.output if usage else None,
        "cost_usd": turn.cost,
        "asked_for": [request.name for request in turn.model.requests or ()],
        "text": cut(content.said(turn), max_length),
        "error": cut(content.error(turn), max_length),
    }
    if content.output(turn) is None and not turn.span.failed:
        fields["absent"] = why_absent(site, content, turn.span)
    return fields
