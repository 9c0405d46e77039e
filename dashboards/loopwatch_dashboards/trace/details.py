"""All that is known of one span."""

from typing import Any

from loopwatch_collector.extract.dialects import common
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Execution, Run, Turn
from loopwatch_collector.runs.content import RunContent, as_text
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.trace.prompt_diff import prompt_diff
from loopwatch_dashboards.trace.texts import cut, shown_message, why_absent

Json = dict[str, Any]
MOST_MESSAGES = 200
MOST_ATTRIBUTES = 1000


def reference(facts: SpanFacts) -> Json:
    return {"trace_id": facts.trace_id, "span_id": facts.span_id}


def span_details(site: Site, run: Run, span_id: str) -> Json | None:
    facts = next((trace.spans[span_id] for trace in run.traces if span_id in trace.spans), None)
    if facts is None:
        return None
    content = RunContent(run, site.stores.spans.content_of)
    span = content.span(facts)
    details = reference(facts) | {
        "name": facts.name,
        "started_at": rfc3339(facts.start),
        "duration_ms": (facts.end - facts.start) / 1e6,
        "process": facts.process,
        "scope": facts.scope,
        "failed": facts.failed,
        "error": cut(": ".join(filter(None, common.error_of(span)))) if span and facts.failed else None,
        "absent": why_absent(site, content, facts),
        "dropped_attributes": facts.dropped_attributes,
        "attributes": _pairs(span.attributes) if span else None,
        "resource": _pairs(span.resource) if span else None,
        "events": [{"name": e.name, "attributes": _pairs(e.attributes)} for e in span.events[-200:]] if span else [],
        "model": None,
        "tool": None,
    }
    for number, turn in enumerate(run.turns, 1):
        if facts is turn.span or facts in turn.duplicate_spans:
            return details | {"model": _model(run, turn, content) | {"number": number}}
    for call in run.calls:
        for execution in (*call.executions, *call.blocked):
            if facts is execution.span or facts in execution.duplicate_spans:
                return details | {"tool": tool_details(site, run, call, execution, content)}
    return details


def _pairs(attributes: Json) -> dict[str, str | None]:
    return {key: cut(as_text(value)) for key, value in list(attributes.items())[:MOST_ATTRIBUTES]}


def tool_details(site: Site, run: Run, call: Call, execution: Execution | None, content: RunContent) -> Json:
    facts = execution.span if execution else call.span
    following, outcome = content.next_turn(call.turn), call.outcome
    has_own = execution is not None and execution.tool.arguments is not None
    return reference(facts) | {
        "name": call.name,
        "call_id": call.call_id or None,
        "started_at": rfc3339(facts.start),
        "duration_ms": (facts.end - facts.start) / 1e6 if execution else None,
        "process": facts.process,
        "args_hash": execution.args_hash if execution else call.args_hash,
        "arguments": cut(content.arguments(call)),
        "recovered": not has_own and call.requested > 0 and call.arguments is not None,
        "result": cut(content.result(call, execution)),
        "told": cut(content.told(call)),
        "result_hash": outcome.hash if outcome else None,
        "in_next_prompt": call.shown,
        "ran": execution is not None,
        "failed": execution.failed if execution else bool(outcome and outcome.failed),
        "prevented": execution.prevented if execution else "",
        "asked_by": call.turn and reference(call.turn.span) | {"number": run.turns.index(call.turn) + 1},
        "cost_usd": call.turn.cost if call.turn else None,
        "read_by": following and reference(following.span),
        "absent": why_absent(site, content, call.turn.span if call.turn else facts),
    }


def _model(run: Run, turn: Turn, content: RunContent) -> Json:
    usage, previous = turn.model.usage, turn.previous
    prompt, output = content.input(turn), content.output(turn)
    earlier = content.input(previous) if previous and prompt else None
    before = previous.model.usage if previous else None
    unanswered = [call for call in run.calls if previous and call.turn is previous and call.shown is False]
    return {
        "model": turn.model.model,
        "input_tokens": usage and usage.input,
        "output_tokens": usage and usage.output,
        "cache_read_tokens": usage and usage.cache_read,
        "cache_write_tokens": usage and usage.cache_write,
        "cost_usd": turn.cost,
        "traced_by": 1 + len(turn.duplicate_spans),
        "input": [shown_message(message) for message in prompt[-MOST_MESSAGES:]] if prompt else None,
        "input_size": len(prompt) if prompt else turn.model.prompt and turn.model.prompt.size,
        "output": [shown_message(message) for message in output] if output else None,
        "requests": [{"name": each.name, "call_id": each.call_id} for each in turn.model.requests or ()],
        "previous": previous and reference(previous.span),
        "added_tokens": usage.input - before.input if usage and before else None,
        "changes": prompt_diff(earlier, prompt) if earlier and prompt else None,
        "missing_results": [reference(call.span) | {"name": call.name, "call_id": call.call_id} for call in unanswered],
    }
