"""Spans that look like calls, and only tell what a library did inside one.

Their parents don't always show it. LangChain makes no span current, an application can't see the spans that
`instrument()` turns on, and an MCP server may be told no parent at all. So these go by time.
"""

import re
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Execution, Trace

# These trace only MCP. Traceloop's sets no MCP attribute, and facts from version 0.2.0 have no `over_mcp`.
MCP_SCOPES = ("fastmcp", "mcp-python-sdk", "opentelemetry.instrumentation.mcp")
FRAMEWORK_SCOPES = ("openinference.instrumentation.", "pydantic-ai")  # those that `instrument()` turns on
_RELEASE = re.compile(r"-(?:\d{4}-?\d\d-?\d\d|latest)$")  # of a model; one span names it as asked for, one as served


class _Periods:
    """The times of some spans."""

    def __init__(self, spans: Iterable[SpanFacts]) -> None:
        periods = sorted((span.start, span.end) for span in spans)
        self._starts = [start for start, _ in periods]
        self._latest_ends = list(accumulate((end for _, end in periods), max))

    def enclose(self, span: SpanFacts) -> bool:
        begun = bisect_right(self._starts, span.start)
        return begun > 0 and self._latest_ends[begun - 1] >= span.end


def is_mcp_request(span: SpanFacts) -> bool:
    """A span with the model's call id is the framework's own, even where it has MCP's attributes."""
    tool = span.tool
    if tool is None or not (tool.over_mcp or span.scope.startswith(MCP_SCOPES)):
        return False
    return not is_random(tool.call_id, tool.name)


def serves_mcp(span: SpanFacts) -> bool:
    """An MCP server's span of a request that it answered, for a tool or anything else."""
    return span.is_server and _is_of_mcp(span)


def inner_tool_spans(spans: Sequence[SpanFacts]) -> set[str]:
    """Of one trace's tool spans, the ids of those that are part of another's call."""
    if len({span.scope for span in spans}) < 2:
        return set()
    requests = [span for span in spans if is_mcp_request(span)]
    tools = [span for span in spans if not is_mcp_request(span)]
    during_tools = _Periods(tools)
    tracers: dict[str, set[tuple[str, str]]] = defaultdict(set)  # the processes that trace each tool
    for span in tools:
        tracers[_tool_name(span)].add(_process(span))
    # Another process has another clock, so there the tool's name must do.
    inner = [span for span in requests if during_tools.enclose(span) or tracers[_tool_name(span)] - {_process(span)}]
    inner += _inside_framework_tools(tools)
    return {span.span_id for span in inner}


def with_clients_spans(calls: list[list[SpanFacts]]) -> list[list[SpanFacts]]:
    """Takes the spans of each model call. Adds a client's own span to the framework's around it.

    Their response id has merged most, but a failed call has none, and nor has a stream in LangChain.
    """
    if all(_is_frameworks(spans[0]) for spans in calls) or not any(_is_frameworks(spans[0]) for spans in calls):
        return calls
    kept = []
    unpaired: dict[object, list[list[SpanFacts]]] = defaultdict(list)  # the framework's, by their end
    for spans in sorted(calls, key=lambda spans: (spans[0].start, not _is_frameworks(spans[0]))):
        span = spans[0]
        assert span.model
        waiting = unpaired[span.trace_id, _process(span), _RELEASE.sub("", span.model.model), span.failed]
        if not any(map(_is_frameworks, spans)):
            # The tightest fit leaves a span for each of several calls that run side by side.
            if (tightest := bisect_left(waiting, span.end, key=_end)) < len(waiting):
                waiting.pop(tightest).extend(spans)
                continue
        elif len(spans) == 1 and not span.model.response_id:
            insort(waiting, spans, key=_end)
        kept.append(spans)
    return kept


def are_served_for_other_runs(traces: Sequence[Trace], executions: Sequence[Execution]) -> bool:
    """For a run with no model call: whether it holds only MCP requests that were cut off from their agent's trace.

    Several under one root are an agent's whose model is not traced, unless that root is the server's own.
    """
    is_cut_off = len(executions) == 1 or not any(trace.root and not _is_servers_own(trace) for trace in traces)
    return is_cut_off and all(is_mcp_request(execution.span) for execution in executions)


def _is_servers_own(trace: Trace) -> bool:
    """It began in an MCP server, as under a span around its main loop, and holds the requests of all its clients."""
    root = trace.root
    requests = (span for span in trace.spans.values() if root and _process(span) == _process(root) and _is_of_mcp(span))
    first = next(requests, None)  # a client in the same process starts its span before the server does
    return bool(first and first.is_server)


def _inside_framework_tools(tools: Sequence[SpanFacts]) -> list[SpanFacts]:
    """Those with no call id that lie within a framework's span of the same tool, as a decorator's span does."""
    outer: dict[object, list[SpanFacts]] = defaultdict(list)
    for span in filter(_is_frameworks, tools):
        outer[_tool_name(span), _process(span)].append(span)
    periods = {key: _Periods(spans) for key, spans in outer.items()}
    return [
        span
        for span in tools
        if span.tool and not (_is_frameworks(span) or span.tool.call_id or _is_prevented(span))
        if (during := periods.get((span.tool.name, _process(span)))) and during.enclose(span)
    ]


def _is_of_mcp(span: SpanFacts) -> bool:
    return span.scope.startswith(MCP_SCOPES) or is_mcp_request(span)


def _is_frameworks(span: SpanFacts) -> bool:
    return span.scope.startswith(FRAMEWORK_SCOPES)


def _end(spans: list[SpanFacts]) -> int:
    return spans[0].end


def _tool_name(span: SpanFacts) -> str:
    return span.tool.name if span.tool else ""


def _process(span: SpanFacts) -> tuple[str, str]:
    return span.service, span.process


def _is_prevented(span: SpanFacts) -> bool:
    return bool(span.tool and span.tool.outcome and span.tool.outcome.prevented)
