"""Joins a window's totals to those before it, and moves a long trace's earlier calls to pages that never change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from loopwatch_collector.model.run import Execution, Run, Trace, Turn
from loopwatch_collector.model.totals import TotalsRow

T = TypeVar("T")
PAGE = 320  # calls; more than a run may have spans and still be judged without a window
SHARED = (
    "trace_id",
    "run_id",
    "first_received_ms",
    "service",
    "environment",
    "version",
    "name",
    "conversation",
    "user",
)


@dataclass(frozen=True)
class _Start:
    """Of a trace that began before the edge."""

    row: TotalsRow  # with the calls before the edge that fill no page yet
    model_pages: int = 0
    tool_pages: int = 0


class EarlierTotals:
    def __init__(self) -> None:
        self.run_id = self._conversation = ""
        self._users: set[str] = set()
        self._starts: dict[str, _Start] = {}

    def cut(self, run: Run, rows: Sequence[TotalsRow], edge: int) -> list[TotalsRow]:
        """The rows to store in place of these."""
        traces, starts, to_store = {trace.trace_id: trace for trace in run.traces}, {}, []
        self._users |= {trace.user for trace in run.traces} - {""}
        for row in rows:
            self.run_id, self._conversation = row.run_id, row.conversation
            trace, start = traces[row.trace_id], self._starts.get(row.trace_id) or _Start(row)
            models, tools = _before(row.models, trace.turns, edge), _before(row.tools, trace.counted_executions, edge)
            paged_models, paged_tools = len(models) // PAGE * PAGE, len(tools) // PAGE * PAGE
            # Model calls take the odd pages, and tool calls the even ones.
            for number, calls in _pages(models, start.model_pages, len(row.models)):
                received = max((call.received_ms for call in calls), default=row.received_ms)
                to_store.append(replace(_blank(row), page=2 * number + 1, received_ms=received, models=calls))
            for number, ran in _pages(tools, start.tool_pages, len(row.tools)):
                to_store.append(replace(_blank(row), page=2 * number + 2, tools=ran))
            to_store.append(replace(row, models=row.models[paged_models:], tools=row.tools[paged_tools:]))
            if row.start_ns < edge <= row.end_ns:
                starts[row.trace_id] = _Start(
                    replace(row, models=models[paged_models:], tools=tools[paged_tools:]),
                    start.model_pages + paged_models // PAGE,
                    start.tool_pages + paged_tools // PAGE,
                )
        self._starts = starts
        return to_store

    def joined_with(self, run: Run, rows: Sequence[TotalsRow], edge: int) -> list[TotalsRow]:
        """Of the traces that reach past the edge."""
        traces, joined = {trace.trace_id: trace for trace in run.traces}, []
        for row in rows:
            trace = traces[row.trace_id]
            user = trace.user or (next(iter(self._users)) if len(self._users) == 1 else "")
            row = replace(row, run_id=self.run_id, conversation=self._conversation, user=user)
            if start := self._starts.get(row.trace_id):
                first = start.row
                joined.append(
                    replace(
                        row,
                        **{name: getattr(first, name) for name in SHARED},
                        received_ms=max(row.received_ms, first.received_ms),
                        rules=tuple(sorted({*first.rules, *row.rules})),
                        sightings=tuple(sorted({*first.sightings, *row.sightings})),
                        guards=tuple(sorted({*first.guards, *row.guards})),
                        scopes=tuple(sorted({*first.scopes, *row.scopes})),
                        guests=_guests(first, row),
                        models=first.models + row.models[len(_before(row.models, trace.turns, edge)) :],
                        tools=first.tools + row.tools[len(_before(row.tools, trace.counted_executions, edge)) :],
                    )
                )
            elif row.start_ns >= edge:
                joined.append(row)
        return joined

    def is_of_others(self, trace: Trace) -> bool:
        return bool(trace.user and self._users) and trace.user not in self._users

    def start_of(self, trace: Trace) -> int:
        return start.row.start_ns if (start := self._starts.get(trace.trace_id)) else trace.start

    def has_news_for_all(self, run: Run, edge: int) -> bool:
        """Whether the window shows something that changes rows before it."""
        has_new_user = len(self._users) < 2 and any(each.user not in ("", *self._users) for each in run.traces)
        is_named = (run.conversation and not self._conversation) or has_new_user
        is_resumed = (each.start < edge <= each.end and each.trace_id not in self._starts for each in run.traces)
        return bool(is_named) or any(is_resumed)


def _guests(first: TotalsRow, later: TotalsRow) -> tuple[tuple[str, str], ...]:
    places = {*first.guests, *later.guests, (later.service, later.environment)}
    return tuple(sorted(places - {(first.service, first.environment)}))


def _before(totals: tuple[T, ...], calls: Sequence[Turn | Execution], edge: int) -> tuple[T, ...]:
    return totals[: len(totals) - sum(call.span.start >= edge for call in calls)]


def _pages(calls: tuple[T, ...], first: int, total: int) -> Iterator[tuple[int, tuple[T, ...]]]:
    """The full ones. Empty ones follow them, in case a shorter window, or calls that seemed more, once filled those."""
    full = len(calls) // PAGE
    for index in range(full):
        yield first + index, calls[index * PAGE : (index + 1) * PAGE]
    if not first and total > PAGE // 2:
        yield from ((index, ()) for index in range(full, total // PAGE + 1))


def _blank(row: TotalsRow) -> TotalsRow:
    shared = {name: getattr(row, name) for name in (*SHARED, "received_ms", "start_ns", "end_ns")}
    return TotalsRow(**shared)
