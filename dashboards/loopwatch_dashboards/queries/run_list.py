"""The Traces page's list of runs. Its filters accept partial ids and names, as the search box does."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import MAX_IDS, Row
from loopwatch_collector.store.run_list import Order, RunFilter, list_runs
from loopwatch_collector.store.searching import Searcher
from loopwatch_collector.store.typed_ids import TypedId, best_fitting
from loopwatch_dashboards.queries.budgets import subjects_traces
from loopwatch_dashboards.queries.previews import first_messages
from loopwatch_dashboards.queries.scope import FOREVER, PAGE_SIZE, QueryScope
from loopwatch_dashboards.queries.search import calls_by_join_key, typed_id
from loopwatch_dashboards.queries.traces import TraceRow
from loopwatch_dashboards.site import Site

MAX_VALUES = 200  # stored values that one filter can match


@dataclass(frozen=True)
class Filters:
    """The filters as the user typed them."""

    tool: str = ""
    model: str = ""
    conversation: str = ""
    user: str = ""
    call_id: str = ""  # or a trace id
    alert: str = ""  # a rule, or "any"
    error: bool = False
    prevented: bool = False
    without_calls: bool = False
    budget: str = ""  # with `subject`, as the budget names it
    subject: str = ""


class RunRow(TraceRow, frozen=True):
    """One run in the list. `trace_id` is its first trace, or the trace that the `call_id` filter matched."""

    trace_ids: list[str]
    span_id: str | None  # of the call that the `call_id` filter found
    first_message: str | None  # its start; None where no content is stored


class RunPage(Struct, frozen=True):
    traces: list[RunRow]
    page: int
    more: bool
    matched: dict[str, list[str]]  # the stored values that each filter matched, if they differ from what was typed
    outside_range: bool = False


def page_of_runs(
    site: Site, scope: QueryScope, filters: Filters, order: Order, page: int, may_leave_range: bool = False
) -> RunPage:
    """With `may_leave_range`, an id that matches no run in the range is looked up in all stored data."""
    values = _stored_values(site, filters)
    matched = {name: found for name, found in values.items() if found != [getattr(filters, name)]}

    def runs(scope: QueryScope, limit: int, offset: int) -> list[RunRow]:
        call = typed_id(filters.call_id)
        spans = _traces_with_id(site, scope, call) if call.text else {}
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
        among = subjects_traces(site, scope, filters.budget, filters.subject) if filters.budget else None
        rows = list_runs(site.stores.database, scope.traces, wanted, order, limit, offset, among)
        messages = first_messages(site, [row["trace_ids"] for row in rows])
        return [_run_row(row | {"first_message": said}, spans) for row, said in zip(rows, messages, strict=True)]

    offset, has_id = (page - 1) * PAGE_SIZE, filters.call_id or filters.conversation or filters.user
    rows = runs(scope, PAGE_SIZE + 1, offset)
    widens_range = bool(may_leave_range and has_id and not rows and not (offset and runs(scope, 1, 0)))
    if widens_range:
        rows = runs(replace(scope, since=0, end=FOREVER, is_fixed=False), PAGE_SIZE + 1, offset)
    return RunPage(rows[:PAGE_SIZE], page, len(rows) > PAGE_SIZE, matched, widens_range and bool(rows))


def _stored_values(site: Site, filters: Filters) -> dict[str, list[str]]:
    """Maps each filter that is filled in to the stored values that it matches."""
    searcher = Searcher(site.stores.database)
    finders: dict[str, Callable[[TypedId], list[Row]]] = {
        "tool": lambda typed: searcher.named("tool", typed, MAX_VALUES),
        "model": lambda typed: searcher.named("model", typed, MAX_VALUES),
        "conversation": lambda typed: searcher.labels("conversation", typed, MAX_VALUES),
        "user": lambda typed: searcher.labels("user", typed, MAX_VALUES),
    }
    filled_in = {name: typed for name in finders if (typed := typed_id(getattr(filters, name))).text}
    return {name: [row["id"] for row in best_fitting(finders[name](typed))] for name, typed in filled_in.items()}


def _traces_with_id(site: Site, scope: QueryScope, typed: TypedId) -> dict[str, str | None]:
    """Maps each trace that has this id, or contains a call with it, to that call's span id."""
    searcher = Searcher(site.stores.database)
    rows = best_fitting(
        [*searcher.traces(typed, MAX_VALUES), *searcher.call_holders(typed, MAX_IDS - MAX_VALUES, scope.traces)]
    )
    if not rows:
        return {hit.trace_id: hit.span_id for hit in calls_by_join_key(site, typed) if hit.trace_id}
    ids = list(dict.fromkeys(row["trace_id"] for row in rows))
    # An id like `call_0` is in most traces, so linking to that call's span would not help.
    calls = searcher.calls_in(ids, typed, MAX_IDS) if len(ids) <= PAGE_SIZE else []
    return dict.fromkeys(ids) | {row["trace_id"]: row["span_id"] for row in calls}


def _run_row(row: Row, spans: dict[str, str | None]) -> RunRow:
    trace_id = next((candidate for candidate in row["trace_ids"] if candidate in spans), row["trace_ids"][0])
    times = {"started_at": rfc3339(row["start_ns"]), "received_at": rfc3339(row["received_ms"] * 10**6)}
    return convert(row | times | {"trace_id": trace_id, "span_id": spans.get(trace_id)}, RunRow)
