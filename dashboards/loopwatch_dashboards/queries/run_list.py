"""The Traces page: runs, narrowed by filters that take ids and names as the search box does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import MAX_IDS, Row
from loopwatch_collector.store.run_list import Order, RunFilter, list_runs
from loopwatch_collector.store.searching import Searcher
from loopwatch_collector.store.typed_ids import TypedId, best_fitting
from loopwatch_dashboards.queries.scope import FOREVER, PAGE, Scope
from loopwatch_dashboards.queries.search import calls_by_join_key, typed_id
from loopwatch_dashboards.queries.traces import TraceRow
from loopwatch_dashboards.site import Site

MAX_VALUES = 200  # that one box can stand for


@dataclass(frozen=True)
class Filters:
    """As they were typed."""

    tool: str = ""
    model: str = ""
    conversation: str = ""
    user: str = ""
    call_id: str = ""  # or a trace id
    alert: str = ""  # a rule, or "any"
    error: bool = False
    prevented: bool = False
    without_calls: bool = False


class RunRow(TraceRow, frozen=True):
    """Its `trace_id` is that of its first trace, or of the one that the `call_id` filter found."""

    trace_ids: list[str]
    span_id: str | None  # of the call that the `call_id` filter found


class RunPage(Struct, frozen=True):
    traces: list[RunRow]
    page: int
    more: bool
    matched: dict[str, list[str]]  # what each box was taken for, where that is not what was typed
    outside_range: bool = False


def page_of_runs(
    site: Site, scope: Scope, filters: Filters, order: Order, page: int, may_leave_range: bool = False
) -> RunPage:
    """With `may_leave_range`, an id that has no run in the range is looked for in all that is kept."""
    values = _stored_values(site, filters)
    matched = {box: found for box, found in values.items() if found != [getattr(filters, box)]}

    def runs(scope: Scope, limit: int, offset: int) -> list[RunRow]:
        call = typed_id(filters.call_id)
        spans = _holders(site, scope, call) if call.text else {}
        if not all(values.values()) or (call.text and not spans):
            return []
        wanted = RunFilter(
            tools=values.get("tool", ()),
            models=values.get("model", ()),
            conversations=values.get("conversation", ()),
            users=values.get("user", ()),
            trace_ids=list(spans),
            alert=filters.alert,
            error=filters.error,
            prevented=filters.prevented,
            with_calls=not (filters.without_calls or spans),
        )
        return [
            _typed(row, spans) for row in list_runs(site.stores.database, scope.traces, wanted, order, limit, offset)
        ]

    offset, has_id = (page - 1) * PAGE, filters.call_id or filters.conversation or filters.user
    rows = runs(scope, PAGE + 1, offset)
    leaves = bool(may_leave_range and has_id and not rows and not (offset and runs(scope, 1, 0)))
    if leaves:
        rows = runs(replace(scope, since=0, end=FOREVER, is_fixed=False), PAGE + 1, offset)
    return RunPage(rows[:PAGE], page, len(rows) > PAGE, matched, leaves and bool(rows))


def _stored_values(site: Site, filters: Filters) -> dict[str, list[str]]:
    """For each box that is filled in."""
    searcher = Searcher(site.stores.database)
    finders: dict[str, Callable[[TypedId], list[Row]]] = {
        "tool": lambda typed: searcher.named("tools.name", typed, MAX_VALUES),
        "model": lambda typed: searcher.named("models.model", typed, MAX_VALUES),
        "conversation": lambda typed: searcher.labels("conversation", typed, MAX_VALUES),
        "user": lambda typed: searcher.labels("user", typed, MAX_VALUES),
    }
    boxes = {box: typed for box in finders if (typed := typed_id(getattr(filters, box))).text}
    return {box: [row["id"] for row in best_fitting(finders[box](typed))] for box, typed in boxes.items()}


def _holders(site: Site, scope: Scope, typed: TypedId) -> dict[str, str | None]:
    """The traces that have this id, or a call with it, and that call's span."""
    searcher = Searcher(site.stores.database)
    rows = best_fitting(
        [*searcher.traces(typed, MAX_VALUES), *searcher.call_holders(typed, MAX_IDS - MAX_VALUES, scope.traces)]
    )
    if not rows:
        return {hit.trace_id: hit.span_id for hit in calls_by_join_key(site, typed) if hit.trace_id}
    ids = list(dict.fromkeys(row["trace_id"] for row in rows))
    # An id like `call_0` is in most traces, and names no call worth opening on.
    calls = searcher.calls_in(ids, typed, MAX_IDS) if len(ids) <= PAGE else []
    return dict.fromkeys(ids) | {row["trace_id"]: row["span_id"] for row in calls}


def _typed(row: Row, spans: dict[str, str | None]) -> RunRow:
    trace_id = next((each for each in row["trace_ids"] if each in spans), row["trace_ids"][0])
    times = {"started_at": rfc3339(row["start_ns"]), "received_at": rfc3339(row["received_ms"] * 10**6)}
    return convert(row | times | {"trace_id": trace_id, "span_id": spans.get(trace_id)}, RunRow)
