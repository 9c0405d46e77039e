"""Adds up a run's traces, and makes the rows that are stored of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import replace

from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.run import Execution, Run, Trace
from loopwatch_collector.model.totals import BlindSpotRecord, Callee, CallRow, CallSubject, Counts, TaskCost, TotalsRow
from loopwatch_collector.runs.attribution import attribute_turns, nearest_names
from loopwatch_collector.runs.blind_spot_records import blind_spots_in, instrumentors_of
from loopwatch_collector.runs.resuming import runs_through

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


def totals_of(run: Run, task_costs: Mapping[Trace, TaskCost]) -> Iterator[tuple[TotalsRow, list[CallRow]]]:
    """The rows of each trace."""
    blind_spots, calls = blind_spots_in(run), CallRows(run)
    run_id, conversation, user = run.traces[0].trace_id, run.conversation, run.user
    for trace in run.traces:
        row = trace_row(trace, run_id, conversation, user, blind_spots.get(trace.trace_id, ()))
        rows = calls.of(trace, row)
        yield replace(with_calls(row, trace, rows), task=task_costs.get(trace)), rows


def trace_row(
    trace: Trace, run_id: str, conversation: str, user: str, blind_spots: Iterable[BlindSpotRecord]
) -> TotalsRow:
    """With no sums yet. `conversation` and `user` are those of the run."""
    first = trace.first_call
    return TotalsRow(
        trace_id=trace.trace_id,
        run_id=run_id,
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
        blind_spots=tuple(sorted(blind_spots)),
        scopes=instrumentors_of(trace),
        guards=_guards(trace),
        other_services=_other_services(trace),
        guest_versions=_guest_versions(trace),
        imported=trace.is_imported,
    )


def with_calls(row: TotalsRow, trace: Trace, calls: Sequence[CallRow]) -> TotalsRow:
    """Takes the sums from `trace.counts`, and adds what the calls name to the row's lists."""
    counts = trace.counts
    callees: set[Callee] = {
        (
            call.service,
            call.is_tool,
            call.name,
            call.cost_usd is not None,
            call.input_tokens > 0,
            call.output_tokens > 0,
        )
        for call in calls
    }
    users = {call.user for call in calls}.union(row.other_users) - {row.user}
    conversations = {call.conversation for call in calls}.union(row.other_conversations) - {row.conversation}
    return replace(
        row,
        received_ms=max(row.received_ms, round(trace.last_received * 1000)),
        end_ns=max(row.end_ns, trace.end),
        imported=row.imported and trace.is_imported,
        spans=counts.spans,
        errors=trace.errors or row.errors,
        llm_calls=counts.llm_calls,
        tool_calls=counts.tool_calls,
        prevented_calls=counts.prevented_calls,
        unpriced_calls=counts.unpriced_calls,
        input_tokens=counts.input_tokens,
        output_tokens=counts.output_tokens,
        cost_usd=counts.cost_usd,
        callees=tuple(sorted(callees.union(row.callees))),
        other_users=tuple(sorted(users)),
        other_conversations=tuple(sorted(conversations)),
    )


class CallRows:
    """Makes the rows of one run's calls."""

    def __init__(self, run: Run) -> None:
        self._repeats = repeated_executions(run)
        # Some frameworks put no call id on a tool's span, so it comes from the request that the span was linked to.
        self._call_ids = {ran: call.call_id for call in run.calls for ran in (*call.runs, *call.blocked)}

    def of(self, trace: Trace, totals: TotalsRow) -> list[CallRow]:
        of_trace = totals.first_received_ms, totals.run_id, totals.version
        users, conversations = (nearest_names(trace, attrgetter(name)) for name in ("user", "conversation"))
        rows = []
        for turn, subjects, user, conversation in zip(
            trace.turns, attribute_turns(trace), users, conversations, strict=True
        ):
            span, usage = turn.span, turn.model.usage or NO_USAGE
            rows.append(
                CallRow(
                    round(span.received * 1000),
                    span.trace_id,
                    span.span_id,
                    *of_trace,
                    span.service,
                    span.environment,
                    totals.user if user is None else user,
                    totals.conversation if conversation is None else conversation,
                    turn.model.model,
                    span.start,
                    span.failed,
                    imported=span.imported,
                    input_tokens=usage.input,
                    output_tokens=usage.output,
                    cached_tokens=usage.cache_read if usage.knows_cache else None,
                    cost_usd=turn.cost,
                    unpriced=turn.unpriced,
                    embeds=turn.model.embeds,
                    subjects=tuple([CallSubject(each.attribute, each.key, each.name) for each in subjects]),
                )
            )
        for execution in trace.counted_executions:
            span = execution.span
            rows.append(
                CallRow(
                    round(span.received * 1000),
                    span.trace_id,
                    span.span_id,
                    *of_trace,
                    span.service,
                    span.environment,
                    totals.user,
                    totals.conversation,
                    execution.tool.name,
                    span.start,
                    execution.failed,
                    is_tool=True,
                    imported=span.imported,
                    call_id=self._call_ids.get(execution) or execution.tool.call_id,
                    args_hash=execution.args_hash or "",
                    duration_ms=execution.duration_ms,
                    repeated=execution in self._repeats,
                    prevented=bool(execution.prevented),
                )
            )
        return rows


def _guards(trace: Trace) -> tuple[tuple[str, bool], ...]:
    """A run that an order refuses makes no call, so there only the guard's mark shows that it obeys."""
    guarded = [span for span in trace.spans.values() if span.guarded_run]
    can_pause = not trace.turns or any(span.model for span in guarded)  # a guard around tools alone can't
    obeys = {(span.service, not span.guard) for span in guarded if span.model or span.tool}
    obeys |= {(span.service, span.guard == "stopped") for span in guarded if span.obeyed}
    return tuple(sorted({(service, can_pause and does) for service, does in obeys}))


def _other_services(trace: Trace) -> tuple[tuple[str, str], ...]:
    places = {(span.service, span.environment) for span in trace.spans.values() if span.model or span.tool}
    return tuple(sorted(places - {(trace.service, trace.first_call.environment)}))


def _guest_versions(trace: Trace) -> tuple[tuple[str, str, str, int], ...]:
    host = trace.service, trace.first_call.environment
    first: dict[tuple[str, str, str], float] = {}
    for span in trace.spans.values():
        if span.version and (span.model or span.tool) and (span.service, span.environment) != host:
            key = span.service, span.environment, span.version
            first[key] = min(span.received, first.get(key, span.received))
    return tuple(sorted((*key, round(received * 1000)) for key, received in first.items()))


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
