"""Adds up a run's traces."""

from collections.abc import Iterator, Mapping, Set
from itertools import pairwise
from operator import attrgetter

from loopwatch_collector.model.facts import Subject, Usage
from loopwatch_collector.model.run import Execution, Run, Trace, Turn
from loopwatch_collector.model.totals import UNKNOWN_DURATION, CallSubject, Counts, ModelTotals, ToolTotals, TotalsRow
from loopwatch_collector.runs.attribution import attribute_turns, nearest_names
from loopwatch_collector.runs.resuming import runs_through
from loopwatch_collector.runs.sightings import instrumentors_of, sightings

NO_USAGE = Usage()


def count(trace: Trace) -> Counts:
    failed = priced = unpriced = input_tokens = output_tokens = prevented = 0
    usd = 0.0
    for turn in trace.turns:
        usage = turn.model.usage or NO_USAGE
        input_tokens, output_tokens = input_tokens + usage.input, output_tokens + usage.output
        failed += turn.span.failed
        if turn.cost is None:
            unpriced += turn.unpriced
        else:
            priced, usd = priced + 1, usd + turn.cost
    executions = trace.counted_executions
    for execution in executions:
        if outcome := execution.tool.outcome:
            failed, prevented = failed + outcome.failed, prevented + bool(outcome.prevented)
    return Counts(
        spans=len(trace.spans),
        llm_calls=len(trace.turns),
        tool_calls=len(executions) - prevented,
        prevented_calls=prevented,
        failed_calls=failed,
        priced_calls=priced,
        unpriced_calls=unpriced,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        usd=usd,
        embedding_calls=sum([turn.model.embeds for turn in trace.turns]),
    )


def totals_of(run: Run, rules_by_trace: Mapping[str, Set[str]]) -> Iterator[TotalsRow]:
    """A row for each trace, in order. Its `models` and `tools` follow the trace's turns and executions."""
    repeats, unseen = repeated_executions(run), sightings(run)
    # Some frameworks put no call id on a tool's span, so it comes from the request that the span was linked to.
    call_ids = {each: call.call_id for call in run.calls for each in (*call.runs, *call.blocked)}
    conversation, user = run.conversation, run.user
    for trace in run.traces:
        first, counts = trace.first_call, trace.counts
        owners = nearest_names(trace, attrgetter("user")), nearest_names(trace, attrgetter("conversation"))
        yield TotalsRow(
            trace_id=trace.trace_id,
            run_id=run.traces[0].trace_id,
            first_received_ms=round(trace.first_received * 1000),
            received_ms=round(trace.last_received * 1000),
            service=trace.service,
            environment=first.environment,
            version=first.version,
            name=trace.name,
            conversation=conversation,
            user=trace.user or user,
            start_ns=trace.start,
            end_ns=trace.end,
            spans=counts.spans,
            errors=trace.errors,
            llm_calls=counts.llm_calls,
            tool_calls=counts.tool_calls,
            prevented_calls=counts.prevented_calls,
            unpriced_calls=counts.unpriced_calls,
            input_tokens=counts.input_tokens,
            output_tokens=counts.output_tokens,
            cost_usd=counts.cost_usd,
            rules=tuple(sorted(rules_by_trace.get(trace.trace_id, ()))),
            sightings=tuple(sorted(unseen.get(trace.trace_id, ()))),
            scopes=instrumentors_of(trace),
            guards=_guards(trace),
            guests=_guests(trace),
            models=tuple(map(_model_totals, trace.turns, attribute_turns(trace), *owners)),
            tools=tuple(
                [_tool_totals(each, call_ids.get(each, ""), each in repeats) for each in trace.counted_executions]
            ),
        )


def _guards(trace: Trace) -> tuple[tuple[str, bool], ...]:
    """A run that an order refuses makes no call, so there only the guard's mark shows that it obeys."""
    guarded = [span for span in trace.spans.values() if span.guarded_run]
    by_calls = {(span.service, not span.guard) for span in guarded if span.model or span.tool}
    return tuple(sorted(by_calls | {(span.service, span.guard == "stopped") for span in guarded if span.obeyed}))


def _guests(trace: Trace) -> tuple[tuple[str, str], ...]:
    places = {(span.service, span.environment) for span in trace.spans.values() if span.model or span.tool}
    return tuple(sorted(places - {(trace.service, trace.first_call.environment)}))


def _model_totals(turn: Turn, subjects: tuple[Subject, ...], user: str | None, conversation: str | None) -> ModelTotals:
    span, usage = turn.span, turn.model.usage or NO_USAGE
    return ModelTotals(
        model=turn.model.model,
        received_ms=round(span.received * 1000),
        input_tokens=usage.input,
        output_tokens=usage.output,
        cost_usd=turn.cost or 0.0,
        priced=turn.cost is not None,
        unpriced=turn.unpriced,
        subjects=tuple([CallSubject(each.attribute, each.key, each.name) for each in subjects]) if subjects else (),
        service=span.service,
        environment=span.environment,
        user=user,
        conversation=conversation,
    )


def _tool_totals(execution: Execution, call_id: str, repeated: bool) -> ToolTotals:
    span, took = execution.span, execution.duration_ms
    return ToolTotals(
        name=execution.tool.name,
        span_id=span.span_id,
        call_id=call_id or execution.tool.call_id,
        args_hash=execution.args_hash or "",
        start_ns=span.start,
        duration_ms=UNKNOWN_DURATION if took is None else took,
        failed=execution.failed,
        repeated=repeated,
        prevented=bool(execution.prevented),
        service=span.service,
        environment=span.environment,
        received_ms=round(span.received * 1000),
    )


def repeated_executions(run: Run) -> set[Execution]:
    """Those whose tool and arguments the agent had already run since the last user message."""
    seen, repeats = set(), set()
    for call in run.calls:
        key = call.segment, call.name, call.args_hash
        if call.arguments and key in seen:
            repeats.update(call.runs)
        elif len(call.executions) > 1:  # a retry after a failure is no repeat
            repeats.update(later for earlier, later in pairwise(runs_through(call)) if not earlier.failed)
        seen.add(key)
    return repeats
