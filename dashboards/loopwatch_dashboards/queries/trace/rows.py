"""A run's spans as the rows of a waterfall, with repeats and retries folded."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict, replace

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Execution, Run, Trace, Turn
from loopwatch_collector.runs.continuity import speaker_of
from loopwatch_collector.runs.totals import repeated_executions

MAX_EXPANDED_REPEATS = 10  # a fold with more starts collapsed
Kind = Literal["model", "tool", "agent", "guard", "span"]


class Row(Struct, frozen=True):
    """One span in the waterfall."""

    trace_id: str
    span_id: str
    kind: Kind
    name: str
    agent: str  # who made the call, where the run has several agents
    depth: int
    left: float  # in percent of the run's duration, like `width`
    width: float
    duration_ms: float | None
    failed: bool
    prevented: bool
    step_limit: bool
    input_tokens: int | None
    cached_tokens: int | None  # among the input; None where the span doesn't say
    output_tokens: int | None
    cost_usd: float | None
    unpriced: bool
    mark: str
    repeat: bool
    open_state: str  # for a call that has not ended, "running" or "abandoned" as its agent last reported


class Fold(Row, frozen=True):
    """A collapsible group of rows, drawn like its last row. The fold of a cycle is named after all its tools."""

    fold: Literal["attempts", "repeats"]
    count: int
    rows: list[Row]
    open: bool | UnsetType = UNSET


class KeyedRow(NamedTuple):
    """A row with a key that identifies its call."""

    row: Row
    call: Hashable  # equal for the attempts of one call


def rows_of(run: Run, marks: Mapping[str, str], all_spans: bool, wanted: set[str]) -> Iterator[KeyedRow]:
    """Spans in `wanted` get a row even if they are framework internals, which are otherwise hidden."""
    start = run.traces[0].start
    length = max(max(trace.end for trace in run.traces) - start, 1)
    repeats = repeated_executions(run)
    speakers = _speakers(run)
    untraced: dict[str, list[SpanFacts]] = defaultdict(list)  # by the span of the model call that asked
    for call in run.calls:
        if call.untraced:
            untraced[call.span.span_id].append(call.untraced.span)
    for trace in run.traces:
        turns = {turn.span.span_id: turn for turn in trace.turns}
        executions = {execution.span.span_id: execution for execution in trace.executions}
        shown = _depth_first(trace, set(trace.spans) if all_spans else _worth_showing(trace) | wanted)
        for span, depth in _with_untraced(shown, untraced):
            turn, execution = turns.get(span.span_id), executions.get(span.span_id)
            usage = turn.model.usage if turn else None
            row = Row(
                trace_id=span.trace_id,
                span_id=span.span_id,
                kind=_kind(span, turn, execution),
                name=(turn.model.model if turn else execution.tool.name if execution else span.agent) or span.name,
                agent=speakers.get(turn or execution, ""),
                depth=depth,
                left=round(min(100 * (span.start - start) / length, 99.5), 2),
                width=round(max(100 * (span.end - span.start) / length, 0.5), 2),
                duration_ms=execution.duration_ms if execution else (span.end - span.start) / 1e6,
                failed=execution.failed if execution else span.failed,
                prevented=bool(execution and execution.prevented),
                step_limit=span.step_limit,
                input_tokens=usage.input if usage else None,
                cached_tokens=usage.cache_read if usage and usage.knows_cache else None,
                output_tokens=usage.output if usage else None,
                cost_usd=turn.cost if turn else None,
                unpriced=bool(turn and turn.unpriced),
                mark=marks.get(span.span_id, ""),
                repeat=execution in repeats if execution else span.span_id in marks,
                open_state=span.open_call.state if span.open_call else "",
            )
            tool = (execution.tool.name, execution.args_hash or execution.tool.call_id) if execution else None
            yield KeyedRow(row, (row.kind, depth, tool))


def _speakers(run: Run) -> dict[Turn | Execution | None, str]:
    """Empty for a run of one agent."""
    speakers: dict[Turn | Execution | None, str] = {turn: speaker_of(turn) for turn in run.turns}
    if len(set(speakers.values()) - {""}) < 2:
        return {}
    return speakers | {ran: speakers.get(call.turn, "") for call in run.calls for ran in (*call.runs, *call.blocked)}


def folded(rows: Sequence[KeyedRow], open_at: str) -> list[Row]:
    """Folds retries and repeats. The folds that contain the span `open_at` are expanded."""
    return [_opened(row, open_at) or row for row in _fold_repeats(_fold_attempts(rows))]


def _opened(row: Row, span_id: str) -> Row | None:
    """Expands the folds down to the span. Returns None if the span is neither this row nor inside it."""
    if not isinstance(row, Fold):
        return row if row.span_id == span_id else None
    for at, inner in enumerate(row.rows):
        if opened := _opened(inner, span_id):
            return replace(row, open=True, rows=[*row.rows[:at], opened, *row.rows[at + 1 :]])
    return None


def _kind(span: SpanFacts, turn: Turn | None, execution: Execution | None) -> Kind:
    if span.open_call:
        return "tool" if span.open_call.kind == "tool" else "model"
    return "model" if turn else "tool" if execution else "agent" if span.agent else "guard" if span.guard else "span"


def _worth_showing(trace: Trace) -> set[str]:
    """The ids of the spans shown by default: calls, agents, the root, and spans that say why the run stopped."""
    calls = {turn.span.span_id for turn in trace.turns} | {execution.span.span_id for execution in trace.executions}
    spans = trace.spans.values()
    calls |= {span.span_id for span in spans if span.open_call}
    return calls | {s.span_id for s in spans if s.agent or s.step_limit or s.guard or (calls and not s.parent_id)}


def _depth_first(trace: Trace, shown: set[str]) -> Iterator[tuple[SpanFacts, int]]:
    """Each shown span, with the number of shown spans above it."""
    children: dict[str, list[SpanFacts]] = defaultdict(list)
    stand_ins = {span.open_call.span_id: span.span_id for span in trace.spans.values() if span.open_call}
    for span in trace.spans.values():
        children[span.parent_id if span.parent_id in trace.spans else stand_ins.get(span.parent_id, "")].append(span)
    seen: set[str] = set()
    stack = [(span, 0) for span in reversed([*children[""], *trace.spans.values()])]  # the rest: a cycle of parents
    while stack:
        span, depth = stack.pop()
        if span.span_id in seen:
            continue
        seen.add(span.span_id)
        is_shown = span.span_id in shown
        if is_shown:
            yield span, depth
        stack += [(child, depth + is_shown) for child in reversed(children.get(span.span_id, ()))]


def _with_untraced(
    shown: Iterable[tuple[SpanFacts, int]], untraced: Mapping[str, Sequence[SpanFacts]]
) -> Iterator[tuple[SpanFacts, int]]:
    for span, depth in shown:
        yield from ((shown_span, depth) for shown_span in (span, *untraced.get(span.span_id, ())))


def _fold_attempts(rows: Sequence[KeyedRow]) -> list[Row]:
    """Folds consecutive failures of one call together with the success that ends them."""
    done: list[Row] = []
    failures: list[Row] = []
    last = None
    for row, call in rows:
        if failures and (call != last or row.prevented):
            done += failures
            failures = []
        last = call
        if row.failed and row.kind in ("model", "tool") and not row.mark:
            failures.append(row)
        elif failures:
            attempts, failures = [*failures, row], []
            took = None if row.duration_ms is None else sum(attempt.duration_ms or 0 for attempt in attempts)
            done.append(replace(_fold("attempts", len(attempts), attempts), duration_ms=took, repeat=False))
        else:
            done.append(row)
    return done + failures


def _fold_repeats(rows: list[Row]) -> list[Row]:
    """Folds a loop from its second repeat to its last, with the model calls between them."""
    loops: list[list[int]] = [[]]
    for index, row in enumerate(rows):
        if row.mark == "loop" and row.repeat:
            loops[-1].append(index)
        elif row.kind == "tool" and loops[-1]:
            loops.append([])
    done, position = [], 0
    for repeats in (loop for loop in loops if len(loop) > 2):
        fold = _fold("repeats", len(repeats) - 1, rows[repeats[0] + 1 : repeats[-1] + 1])
        costs = [row.cost_usd for row in fold.rows if row.cost_usd is not None]
        cost, is_open = sum(costs) if costs else None, fold.count <= MAX_EXPANDED_REPEATS
        done += rows[position : repeats[0] + 1]
        names = ", ".join(dict.fromkeys(rows[at].name for at in repeats[1:]))
        agents = ", ".join(dict.fromkeys(filter(None, (rows[at].agent for at in repeats[1:]))))
        fold = replace(fold, duration_ms=None, input_tokens=None, cached_tokens=None)
        done.append(replace(fold, name=names, agent=agents, open=is_open, cost_usd=cost))
        position = repeats[-1] + 1
    return done + rows[position:]


def _fold(kind: Literal["attempts", "repeats"], count: int, rows: list[Row]) -> Fold:
    """The last row is never a fold itself: it is a success, or a repeat."""
    first, last = rows[0], rows[-1]
    fold = Fold(**asdict(last), fold=kind, count=count, rows=rows)
    return replace(fold, left=first.left, width=round(last.left + last.width - first.left, 2))
