"""What can't be seen of one run."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from loopwatch_collector.extract.dialects import DIALECTS
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run, Trace, Turn
from loopwatch_collector.model.totals import Sighting

STACKS = [stack for dialect in DIALECTS for stack in dialect.stacks]
CUT, BLANK = "cut", "blank"  # stand for the stack where the spans show what became of the arguments
MOST_SCOPES = 16
_PACKAGE = re.compile(r"[A-Za-z0-9][\w.-]{0,100}", re.ASCII)  # it goes into a command that a person will paste
Seen = Iterator[tuple[SpanFacts, Sighting]]


def sightings(run: Run) -> dict[str, set[Sighting]]:
    """By trace id."""
    found: dict[str, set[Sighting]] = defaultdict(set)
    for span, sighting in (*_of_tool_calls(run), *_of_model_calls(run), *_of_other_spans(run)):
        found[span.trace_id].add(sighting)
    return found


def instrumentors_of(trace: Trace) -> tuple[str, ...]:
    """The scopes of its spans, spelled as packages are."""
    return tuple(sorted(map(_as_package, {span.scope for span in trace.spans.values()}))[:MOST_SCOPES])


@lru_cache(maxsize=256)
def _as_package(name: str) -> str:
    return re.sub(r"[._]", "-", name.lower())


@lru_cache(maxsize=256)
def _stack(scope: str) -> str:
    return next((stack.name for stack in STACKS if re.search(stack.scope, scope)), "")


def _of_tool_calls(run: Run) -> Seen:
    for call in run.calls:
        for execution in call.runs:
            if execution.args_hash is None:
                requester = call.turn.span if call.turn else execution.span
                was_cut = call.requested or (call.turn and call.turn.model.prompt and not call.turn.model.requests)
                stack = BLANK if call.was_blank else _stack(requester.scope) or (CUT if was_cut else "")
                if not requester.dropped_attributes:
                    yield execution.span, ("arguments_unseen", stack, "")
            if not run.turns:
                yield execution.span, ("no_model_spans", _stack(execution.span.scope), "")


def _of_model_calls(run: Run) -> Seen:
    some_ran = any(trace.executions for trace in run.traces)
    for turn in run.turns:
        span, model = turn.span, turn.model
        if span.dropped_attributes:
            yield span, ("attributes_dropped", "", "")
        if turn.unpriced and model.usage:
            yield span, ("no_price", "", model.model)
        if span.dropped_attributes:
            continue
        if turn.unpriced and not model.usage and not (model.is_hollow and _more_may_come(run, turn)):
            yield span, ("no_usage", _stack(span.scope), "")
        if model.requests and not some_ran and model.prompt is None and not _more_may_come(run, turn):
            yield span, ("prompts_unseen", "", "")
        if run.calls or span.failed or model.embeds:
            continue
        if model.asks_for_tools and not _more_may_come(run, turn):
            yield span, ("arguments_unseen", _stack(span.scope), "")
        elif model.requests is None and not model.asks_for_tools:
            yield span, ("outputs_unseen", _stack(span.scope), "")
    if len(run.turns) == 1 and _is_cut_off(run.turns[0]):
        yield run.turns[0].span, ("turns_not_joined", "", "")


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
            if lost := span.dropped:
                counts = {"spans_dropped": lost.spans, "content_dropped": lost.content}
                yield from ((span, (kind, "", str(count))) for kind, count in counts.items() if count)
            if span.uninstrumented:
                packages = filter(_PACKAGE.fullmatch, span.uninstrumented[:MOST_SCOPES])
                yield from ((span, ("uninstrumented", "", _as_package(package))) for package in packages)
        if any(span.looks_like for span in trace.spans.values()):
            yield from _of_unread_spans(run, trace)


def _of_unread_spans(run: Run, trace: Trace) -> Seen:
    """A span around or inside a call that is understood adds nothing to it."""
    last_start = max(span.start for span in trace.spans.values())
    turns = iter(run.turns)
    turn = next(turns, None)
    for span in trace.spans.values():
        if not span.looks_like or (span.start == last_start and _has_open_parent(span, trace)):
            continue
        while turn and turn.span.end < span.start:
            turn = next(turns, None)
        if span.looks_like == "tool":
            if not run.calls:
                yield span, ("unread_tool_spans", "", span.scope)
        elif turn is None or turn.span.start > span.end:
            yield span, ("unread_model_spans" if span.looks_like == "model" else "only_http_spans", "", span.scope)
