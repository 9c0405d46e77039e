"""From facts to runs."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from loopwatch_collector.extract.prompt_prefix import join_prefixes
from loopwatch_collector.extract.prompts import join_prompts
from loopwatch_collector.model.facts import ModelCall, SpanFacts
from loopwatch_collector.model.run import Run, Task, Trace
from loopwatch_collector.runs.blank_arguments import correct_blank_arguments
from loopwatch_collector.runs.cached_answers import mark_cached_answers
from loopwatch_collector.runs.duplicate_spans import find_executions, find_turns, merge_model_calls
from loopwatch_collector.runs.inner_spans import are_served_for_other_runs
from loopwatch_collector.runs.joining import join, join_keys
from loopwatch_collector.runs.open_calls import with_stand_ins
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.runs.resuming import mark_pauses
from loopwatch_collector.runs.timeline import lay_out
from loopwatch_collector.runs.totals import count
from loopwatch_collector.runs.untraced_calls import find_untraced


def gather(facts: Iterable[SpanFacts]) -> list[Trace]:
    """Sorts facts into traces. A span sent twice counts as it first arrived."""
    by_trace: dict[str, dict[str, SpanFacts]] = defaultdict(dict)
    for span in facts:
        spans = by_trace[span.trace_id]
        if spans.setdefault(span.span_id, span).received > span.received:
            spans[span.span_id] = span
    return [trace for trace_id, spans in by_trace.items() if (trace := _trace(trace_id, list(spans.values())))]


def runs_of(traces: list[Trace], prices: PriceList) -> list[Run]:
    return [assemble(joined, prices) for joined in join(traces)]


def _trace(trace_id: str, records: list[SpanFacts]) -> Trace | None:
    records.sort(key=lambda span: (span.start, -span.end, span.span_id))
    spans = with_stand_ins({span.span_id: span for span in records if not span.is_log})
    if not spans:
        return None
    if len(spans) < len(records):
        _attach_logs(spans, [record for record in records if record.is_log])
    received = [record.received for record in records]
    start, end = next(iter(spans.values())).start, max(span.end for span in spans.values())
    trace = Trace(trace_id, spans, "", start, end, min(received), max(received), records=records)
    trace.service = trace.first_call.service
    trace.conversation = next(filter(None, [span.conversation for span in spans.values()]), "")
    trace.keys, trace.quoted_keys = join_keys(trace)
    return trace


def _attach_logs(spans: dict[str, SpanFacts], logs: list[SpanFacts]) -> None:
    told: dict[str, list[ModelCall]] = defaultdict(list)
    for log in logs:
        if log.model:
            told[log.parent_id].append(log.model)
    for span_id, pieces in told.items():
        span = spans.get(span_id)
        if span and span.model:
            prompts = [piece.prompt for piece in pieces if piece.prompt]
            prefixes = [piece.prefix for piece in pieces if piece.prefix]
            joined = ModelCall(
                prompt=join_prompts(prompts) if len(prompts) > 1 else next(iter(prompts), None),
                prefix=join_prefixes(prefixes) if prefixes else None,
            )
            rest = [replace(piece, prompt=None, prefix=None) for piece in pieces]
            spans[span_id] = replace(span, model=merge_model_calls([*rest, joined, span.model]))


def assemble(traces: list[Trace], prices: PriceList) -> Run:
    """The traces of one run, in time order."""
    turns, executions = find_turns(traces), find_executions(traces)
    if not turns and are_served_for_other_runs(traces, executions):
        executions = []
    mark_cached_answers(turns)
    by_id = {trace.trace_id: trace for trace in traces}
    for turn in turns:
        model = turn.model
        turn.cost, turn.price = prices.cost_and_price(model.model, model.provider, model.usage, turn.span.start)
        by_id[turn.span.trace_id].turns.append(turn)
    calls = lay_out(traces, turns, executions)
    correct_blank_arguments(calls)
    mark_pauses(calls)
    if untraced := find_untraced(calls):
        executions = sorted(executions + untraced, key=lambda execution: execution.span.start)
    for execution in executions:
        by_id[execution.span.trace_id].executions.append(execution)
    for trace in traces:
        trace.counts = count(trace)
    return Run(traces, turns, calls, _tasks(traces))


def _tasks(traces: list[Trace]) -> list[Task]:
    """Cuts before each trace that begins with a new user message."""
    tasks = [Task(traces[:1], traces[0].counts)]
    segments = {turn.segment for turn in traces[0].turns} if len(traces) > 1 else set()
    for trace in traces[1:]:
        own = {turn.segment for turn in trace.turns}
        # A trace can begin with a side call, such as a guardrail's, and still carry the work on.
        if segments and own and trace.turns[0].opens_task and segments.isdisjoint(own):
            tasks.append(Task([trace], trace.counts))
            segments = own
        else:
            tasks[-1].traces.append(trace)
            tasks[-1].counts += trace.counts
            segments |= own
    return tasks
