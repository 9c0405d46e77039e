"""Counts a call once when several spans trace it: nested in each other, or side by side under one id."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from loopwatch_collector.extract.merging import merged
from loopwatch_collector.extract.replies import highest_usage
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import ModelCall, Request, SpanFacts, ToolCall
from loopwatch_collector.model.run import Execution, Trace, Turn
from loopwatch_collector.runs.inner_spans import inner_tool_spans, is_mcp_request, with_clients_spans

Group = list[SpanFacts]  # the spans of one call, the one that stands for it first
MAX_WRAPPING_DEPTH = 32  # spans between two that trace one call; it also ends a cycle of parents
MAX_DUPLICATE_DELAY = 2 * 10**9  # a second instrumentor may report a call just after it ended
MAX_COMPARED = 8  # of the latest calls under one id


class _TracedCall(Struct):
    """A group while it grows at either end."""

    spans: deque[SpanFacts]
    scopes: set[str]


def find_turns(traces: Sequence[Trace]) -> list[Turn]:
    groups: list[Group] = []
    for trace in traces:
        models = _without_preparations([span for span in trace.spans.values() if span.model])
        nestings = list(_nestings(trace, models, lambda outer, inner: outer.model is not None))
        # A wrapper around several attempts returns what the last one gave.
        last_inside = {wrapper.span_id: own for own, wrappers in nestings for wrapper in wrappers}
        counted = (wrappers for own, wrappers in nestings if wrappers and any(s.model and s.model.usage for s in own))
        counted_inside = {wrapper.span_id for wrappers in counted for wrapper in wrappers}
        for own, wrappers in nestings:
            last = [each for each in wrappers if last_inside[each.span_id] is own]
            borrowed = [_without_usage(each) if each.span_id in counted_inside else each for each in last]
            groups.append(own + borrowed)
    agent_traces = {trace.trace_id for trace in traces if any(span.tool or span.agent for span in trace.spans.values())}
    groups = _merge_duplicates(
        groups, _model_keys, lambda span: (span.trace_id not in agent_traces, not span.parent_id)
    )
    return [Turn(group[0], _one_model_call(group), tuple(group[1:])) for group in with_clients_spans(groups)]


def find_executions(traces: Sequence[Trace]) -> list[Execution]:
    groups = [group for trace in traces for group in _tool_groups(trace)]
    groups = _merge_duplicates(groups, _tool_keys, lambda span: (not span.parent_id,), same_call=_by_two_instrumentors)
    return [Execution(group[0], _one_tool_call(group), tuple(group[1:])) for group in groups]


def _tool_groups(trace: Trace) -> list[Group]:
    alone: list[Group] = []
    attempts: list[Group] = []  # each shares a wrapper with others
    requests: dict[str, list[tuple[Group, Group]]] = defaultdict(list)  # over MCP, by the id of the span they share
    for own, wrappers in _nestings(trace, [span for span in trace.spans.values() if span.tool], _same_tool):
        if wrappers and is_mcp_request(own[0]) and not is_mcp_request(wrappers[0]):
            requests[wrappers[0].span_id].append((own, wrappers))
        elif wrappers:
            attempts.append(own + wrappers)
        elif not (is_mcp_request(own[0]) and (above := _call_above(trace, own[0])) and above.tool):
            alone.append(own)
    for shared in requests.values():
        # A tool may page, or ask several servers. Only equal arguments show that it sent one request again.
        hashes = {own[0].tool.arguments.hash if own[0].tool and own[0].tool.arguments else None for own, _ in shared}
        if len(hashes) == 1 and None not in hashes:
            attempts += [own + wrappers for own, wrappers in shared]
        else:
            alone.append(shared[0][1][::-1])
    inner = inner_tool_spans([group[0] for group in alone])
    return attempts + [group for group in alone if group[0].span_id not in inner]


def _without_preparations(models: list[SpanFacts]) -> list[SpanFacts]:
    """Some instrumentors also mark as a model call the step that builds its request, as LlamaIndex's does."""
    if not any(span.model and span.model.is_hollow for span in models):
        return models
    following: dict[tuple[str, str], SpanFacts] = {}  # under each parent, by each instrumentor
    wrappers = {span.parent_id for span in models}
    kept, preparing = [], set()
    for span in reversed(models):
        after = following.get((span.parent_id, span.scope))
        if after and span.span_id not in wrappers and _prepares(span, after):
            preparing.add((span.name, span.scope))
        else:
            following[span.parent_id, span.scope] = span
            kept.append(span)
    # The same step with no call after it: that call is still open, or a guard has answered it.
    lone = {span.span_id for span in kept if (span.name, span.scope) in preparing and _only_prepares(span)} - wrappers
    return [span for span in reversed(kept) if span.span_id not in lone]


def _only_prepares(span: SpanFacts) -> bool:
    assert span.model
    return span.model.is_hollow and not (span.model.embeds or span.failed or span.dropped_attributes)


def _prepares(span: SpanFacts, after: SpanFacts) -> bool:
    """Whether it only built the next call's request. A real call would have content, or the same span name."""
    assert span.model and after.model
    if not (_only_prepares(span) and span.parent_id):
        return False
    is_different = after.model.prompt is not None or (after.name != span.name and not after.model.is_hollow)
    same_model = after.model.model.startswith(span.model.model)
    return is_different and same_model and 0 <= after.start - span.end < MAX_DUPLICATE_DELAY


def _nestings(
    trace: Trace, spans: list[SpanFacts], wraps: Callable[[SpanFacts, SpanFacts], bool]
) -> Iterator[tuple[Group, Group]]:
    """For each innermost span: it with the wrappers that hold only it, and the wrappers that it shares."""
    parents = map(trace.spans.get, {span.parent_id for span in spans})
    if all(parent is None or parent.agent for parent in parents):  # as in most traces
        yield from (([span], []) for span in spans)
        return
    wrapper_of = {span.span_id: outer for span in spans if (outer := _call_above(trace, span)) and wraps(outer, span)}
    wrappers = {outer.span_id for outer in wrapper_of.values()}
    chains = []
    for span in spans:
        if span.span_id not in wrappers:
            chain = [span]
            while len(chain) < MAX_WRAPPING_DEPTH and (outer := wrapper_of.get(chain[-1].span_id)):
                chain.append(outer)
            chains.append(chain)
    holds = Counter(span.span_id for chain in chains for span in chain)
    for chain in chains:
        yield [s for s in reversed(chain) if holds[s.span_id] == 1], [s for s in chain if holds[s.span_id] > 1]


def _call_above(trace: Trace, span: SpanFacts) -> SpanFacts | None:
    above = trace.spans.get(span.parent_id)
    for _ in range(MAX_WRAPPING_DEPTH):
        if above is None or above.agent or above is span:
            return None
        if above.model or above.tool:
            return above
        above = trace.spans.get(above.parent_id)
    return None


def _same_tool(outer: SpanFacts, inner: SpanFacts) -> bool:
    """A tool that calls another tool is two calls. `mcp__desk__get_ticket` around `get_ticket` is one."""
    if not outer.tool or not inner.tool:
        return False
    if outer.tool.call_id and outer.tool.call_id == inner.tool.call_id:
        return True
    if is_random(outer.tool.call_id) and is_random(inner.tool.call_id):
        return False
    short, long = sorted((outer.tool.name, inner.tool.name), key=len)
    return long == short or (long.endswith(short) and not long[-len(short) - 1].isalnum())


def _model_keys(span: SpanFacts) -> Iterator[str]:
    assert span.model
    if is_random(span.model.response_id):
        yield span.model.response_id
    for request in (span.model.requests or ())[:1]:
        if is_random(request.call_id, request.name):
            yield span.service + request.call_id


def _tool_keys(span: SpanFacts) -> Iterator[str]:
    if span.tool and is_random(span.tool.call_id, span.tool.name):
        yield f"{span.service} {span.process} {span.tool.name} {span.tool.call_id}"


def _overlap(one: SpanFacts, other: SpanFacts, slack: int = 0) -> bool:
    return one.start < other.end + slack and other.start < one.end + slack


def _by_two_instrumentors(one: _TracedCall, other: _TracedCall) -> bool:
    """Whether both trace one call. A guard's span just after an execution is a second attempt, not a copy."""
    spans = one.spans[0], other.spans[0]
    is_stopped = any(span.tool and span.tool.outcome and span.tool.outcome.prevented for span in spans)
    return _overlap(*spans, 0 if is_stopped else MAX_DUPLICATE_DELAY) and one.scopes.isdisjoint(other.scopes)


def _same_response(one: _TracedCall, other: _TracedCall) -> bool:
    """A cache or a replay serves one id twice, and those are two calls."""
    return _overlap(one.spans[0], other.spans[0]) or _by_two_instrumentors(one, other)


def _merge_duplicates(
    groups: list[Group],
    keys_of: Callable[[SpanFacts], Iterable[str]],
    rank: Callable[[SpanFacts], tuple[bool, ...]],
    same_call: Callable[[_TracedCall, _TracedCall], bool] = _same_response,
) -> list[Group]:
    """The span with the lowest rank stands for its duplicates."""
    groups.sort(key=lambda group: (group[0].start, group[0].end, group[0].span_id))
    if len({span.scope for group in groups for span in group}) == 1 and all(
        a[0].end <= b[0].start for a, b in pairwise(groups)
    ):
        return groups  # one instrumentor and one call at a time, as in most runs
    kept: list[_TracedCall] = []
    by_key: dict[str, list[_TracedCall]] = defaultdict(list)
    for group in groups:
        new = _TracedCall(deque(group), {span.scope for span in group})
        keys = [key for span in group for key in keys_of(span)]
        earlier = (each for key in keys for each in reversed(by_key[key][-MAX_COMPARED:]))
        call = next((each for each in earlier if same_call(each, new)), new)
        if call is new:
            kept.append(new)
        elif rank(group[0]) < rank(call.spans[0]):
            call.spans.extendleft(reversed(group))
        else:
            call.spans.extend(group)
        call.scopes |= new.scopes
        for key in keys:
            by_key[key].append(call)
    return [list(call.spans) for call in kept]


def _without_usage(span: SpanFacts) -> SpanFacts:
    assert span.model
    return replace(span, model=replace(span.model, usage=None))


def _one_model_call(group: Group) -> ModelCall:
    calls = [span.model for span in group if span.model]
    return calls[0] if len(calls) == 1 else merge_model_calls(calls)


def merge_model_calls(calls: Sequence[ModelCall]) -> ModelCall:
    """Field by field: often only one span has the id, the arguments or the cached tokens."""
    outputs = [call.requests for call in calls if call.requests is not None]
    # The span that counted the tokens saw the provider's reply, and so the model that really answered.
    named = min(reversed(calls), key=lambda call: (not call.model, call.usage is None, not call.response_id))
    prompts = [call.prompt for call in calls if call.prompt]
    return merged(
        calls,
        model=named.model,
        provider=next((call.provider for call in (named, *calls) if call.provider), ""),
        usage=highest_usage(call.usage for call in calls),
        requests=max(outputs, key=_detail, default=None),
        prompt=max(prompts, key=lambda prompt: (bool(prompt.users), len(prompt.answers)), default=None),
    )


def _detail(requests: tuple[Request, ...]) -> tuple[int, int, int]:
    filled = sum(0 if not r.arguments else 1 if r.arguments.is_empty else 2 for r in requests)
    return filled, sum(bool(r.call_id) for r in requests), len(requests)


def _one_tool_call(group: Group) -> ToolCall:
    calls = [span.tool for span in group if span.tool]
    if len(calls) == 1:
        return calls[0]
    # The framework's span has the model's id and name for the call; an MCP client counts its own.
    named = min(calls, key=lambda call: (not is_random(call.call_id, call.name), not call.call_id))
    # A wider span may hold other attempts too, and its outcome is then the last one's.
    held_alone = [span.tool for span in group if (span.start, -span.end) >= (group[0].start, -group[0].end)]
    outcomes = [call.outcome for call in held_alone if call and call.outcome]
    outcome = min(outcomes, key=lambda outcome: (not outcome.prevented, not outcome.failed), default=None)
    return merged(calls, name=named.name, call_id=named.call_id, outcome=outcome)
