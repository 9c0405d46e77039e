"""Finds the blind spots that one run shows. Each service is checked by its own calls, not by another's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from loopwatch_collector.extract.dialects import DIALECTS
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run, Trace, Turn
from loopwatch_collector.model.totals import BlindSpotRecord
from loopwatch_collector.runs.inner_spans import serves_mcp
from loopwatch_collector.runs.languages import PYTHON, language_of

STACKS = [stack for dialect in DIALECTS for stack in dialect.stacks]
CUT, BLANK = "cut", "blank"  # stand for the stack where the spans show what became of the arguments
NOT_PYTHON = "not-python:"  # goes before the stack of a service that can't follow advice for Python
SERVES_TOOLS = "serves_tools"  # no blind spot: it tells why a service has no calls of its own
MAX_SCOPES = 32
_PACKAGE = re.compile(r"[A-Za-z0-9][\w.-]{0,100}", re.ASCII)  # it goes into a command that a person will paste
Seen = Iterator[tuple[str, BlindSpotRecord]]  # with its trace's id


def blind_spots_in(run: Run) -> dict[str, set[BlindSpotRecord]]:
    """By trace id."""
    found: dict[str, set[BlindSpotRecord]] = defaultdict(set)
    for trace_id, record in (*_of_tool_calls(run), *_of_model_calls(run), *_of_other_spans(run)):
        found[trace_id].add(record)
    return found


def instrumentors_of(trace: Trace) -> tuple[str, ...]:
    """The scopes of its spans, spelled as packages are, each after its service."""
    scopes = {(span.service, span.scope) for span in trace.spans.values()}
    return tuple(sorted(f"{service} {_as_package(scope)}" for service, scope in scopes)[:MAX_SCOPES])


def _seen(
    span: SpanFacts, kind: str, source: str = "", *, stack: str = "", detail: str = ""
) -> tuple[str, BlindSpotRecord]:
    stack = stack if language_of(span) == PYTHON else NOT_PYTHON + stack
    return span.trace_id, BlindSpotRecord(span.service, span.environment, kind, stack, detail, source)


@lru_cache(maxsize=256)
def _as_package(name: str) -> str:
    return re.sub(r"[._]", "-", name.lower())


@lru_cache(maxsize=256)
def _stack(scope: str) -> str:
    return next((stack.name for stack in STACKS if re.search(stack.scope, scope)), "")


def _of_tool_calls(run: Run) -> Seen:
    without_models, traces = _services_without_models(run), {trace.trace_id: trace for trace in run.traces}
    for call in run.calls:
        for execution in call.runs:
            span, turn = execution.span, _asker(call, execution.span.service)
            requester = turn.span if turn else span
            if execution.args_hash is None and not requester.dropped_attributes:
                was_cut = call.requested or (turn and turn.model.prompt and not turn.model.requests)
                stack = BLANK if call.was_blank else _stack(requester.scope) or (CUT if was_cut else "")
                yield _seen(span, "arguments_unseen", call.name, stack=stack)
            if not run.turns and (client := _client_of(span, traces[span.trace_id])):
                yield _seen(client, "no_model_spans")
            elif not run.turns or span.service in without_models:
                yield _seen(span, "no_model_spans", call.name, stack=_stack(span.scope))


def _client_of(span: SpanFacts, trace: Trace) -> SpanFacts | None:
    """For an MCP server's span, the nearest above it of another service. That is where a model is missing."""
    above = trace.spans.get(span.parent_id) if serves_mcp(span) else None
    for _ in trace.spans:  # parents may form a cycle
        if above is None or above.service != span.service:
            return above
        above = trace.spans.get(above.parent_id)
    return None


def _asker(call: Call, service: str) -> Turn | None:
    """The model call that asked for it. Another service's doesn't count if its visible answer lacks the request."""
    turn = call.turn
    return turn if turn and (call.requested or turn.span.service == service or turn.model.requests is None) else None


def _services_without_models(run: Run) -> set[str]:
    """Agents whose tools no traced model call asked for. A tool server has no agent, and a gateway's calls do ask."""
    agents = {span.service for trace in run.traces for span in trace.spans.values() if span.agent}
    agents -= {turn.span.service for turn in run.turns}
    spans = ((call, execution.span) for call in (run.calls if agents else ()) for execution in call.runs)
    return agents - {span.service for call, span in spans if _asker(call, span.service)}


def _services_of(calls: Iterable[Call]) -> set[str]:
    """Those that ran them or asked for them."""
    found = set()
    for call in calls:
        found.add(service := call.span.service)
        if turn := _asker(call, service):
            found.add(turn.span.service)
    return found


def _of_model_calls(run: Run) -> Seen:
    with_calls = _services_of(run.calls)
    with_executions = _services_of(call for call in run.calls if call.runs or call.blocked)
    for turn in run.turns:
        span, model = turn.span, turn.model
        if span.dropped_attributes:
            yield _seen(span, "attributes_dropped", model.model)
        if turn.unpriced and model.usage:
            yield _seen(span, "no_price", model.model, detail=model.model)
        if span.dropped_attributes:
            continue
        if turn.unpriced and not model.usage and not (model.is_hollow and _more_may_come(run, turn)):
            yield _seen(span, "no_usage", model.model, stack=_stack(span.scope))
        some_ran = span.service in with_executions
        if model.requests and not some_ran and model.prompt is None and not _more_may_come(run, turn):
            yield _seen(span, "prompts_unseen", model.model)
        if span.service in with_calls or span.failed or model.embeds:
            continue
        if model.asks_for_tools and not _more_may_come(run, turn):
            yield _seen(span, "arguments_unseen", model.model, stack=_stack(span.scope))
        elif model.requests is None and not model.asks_for_tools:
            yield _seen(span, "outputs_unseen", model.model, stack=_stack(span.scope))
    if len(run.turns) == 1 and _is_cut_off(turn := run.turns[0]):
        yield _seen(turn.span, "turns_not_joined", turn.model.model)


def _more_may_come(run: Run, turn: Turn) -> bool:
    """The span that explains the latest one may still be open, as a slow tool's is."""
    return turn is run.turns[-1] and _has_open_parent(turn.span, run.traces[-1])


def _has_open_parent(span: SpanFacts, trace: Trace) -> bool:
    return bool(span.parent_id) and span.trace_id == trace.trace_id and span.parent_id not in trace.spans


def _is_cut_off(turn: Turn) -> bool:
    """It is a trace of its own, and reads results under ids that lead to no earlier model call."""
    prompt = turn.model.prompt
    if turn.span.parent_id or turn.span.conversation or not prompt or not prompt.answers:
        return False
    has_user_last = any(text.unanswered for text in prompt.users)
    return not has_user_last and not any(is_random(answer.call_id, answer.tool) for answer in prompt.answers)


def _of_other_spans(run: Run) -> Seen:
    for trace in run.traces:
        for span in trace.spans.values():
            if not (run.turns or run.calls) and serves_mcp(span):
                yield _seen(span, SERVES_TOOLS)
            if lost := span.dropped:
                counts = {"spans_dropped": lost.spans, "content_dropped": lost.content}
                yield from (_seen(span, kind, detail=str(count)) for kind, count in counts.items() if count)
            if span.uninstrumented:
                packages = filter(_PACKAGE.fullmatch, span.uninstrumented[:MAX_SCOPES])
                yield from (_seen(span, "uninstrumented", detail=_as_package(package)) for package in packages)
        if any(span.looks_like for span in trace.spans.values()):
            yield from _of_unread_spans(run, trace)


def _of_unread_spans(run: Run, trace: Trace) -> Seen:
    """A span around or inside a call that is understood adds nothing to it."""
    last_start = max(span.start for span in trace.spans.values())
    # A service with no model call may only serve the tool calls of the others.
    served, agents = _services_of(run.calls), {turn.span.service for turn in run.turns}
    turns = iter(run.turns)
    turn = next(turns, None)
    for span in trace.spans.values():
        if not span.looks_like or (span.start == last_start and _has_open_parent(span, trace)):
            continue
        while turn and turn.span.end < span.start:
            turn = next(turns, None)
        if span.looks_like == "tool":
            if not run.calls or (span.service in agents and span.service not in served):
                yield _seen(span, "unread_tool_spans", _as_package(span.scope), detail=span.scope)
        elif turn is None or turn.span.start > span.end:
            kind = "unread_model_spans" if span.looks_like == "model" else "only_http_spans"
            yield _seen(span, kind, _as_package(span.scope), detail=span.scope)
