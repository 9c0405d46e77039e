"""Searches all stored data for an id, or for part of a tool's name."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import urlencode

from msgspec import Struct

from loopwatch_alerts.store.searching import alerts_by
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.searching import Label, Searcher
from loopwatch_collector.store.typed_ids import Fit, TypedId
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.scope import range_back_to
from loopwatch_dashboards.site import Site

Kind = Literal["trace", "span", "call", "conversation", "user", "alert", "problem", "tool"]
MAX_HITS = 50
MAX_TEXT_LENGTH = 500
MAX_JOINED_TRACES = 20  # an id in more traces than this is probably an example in a prompt


class Hit(Struct, frozen=True):
    """One search result."""

    kind: Kind
    id: str  # the full stored id, or a tool's name
    about: str  # a trace's name, a call's tool, an alert's rule and tool, or how many runs
    service: str | None
    last_seen_at: str
    path: str  # of the page that shows it
    trace_id: str | None = None  # for a conversation or a user, the latest trace
    span_id: str | None = None


class SearchResults(Struct, frozen=True):
    """The hits for a text, and whether there are more."""

    text: str
    hits: list[Hit]
    more: bool


RankedHit = tuple[int, Hit]  # the int is a `Fit`: how well it matches


def search(site: Site, text: str, limit: int = MAX_HITS) -> SearchResults:
    """Exact matches hide partial ones, except that a matching tool is listed with all other matching tools."""
    typed = typed_id(text)
    if not typed.text:
        return SearchResults("", [], False)
    searcher, max_rows = Searcher(site.stores.database), limit + 1
    ranked = [
        *_traces(searcher, typed, max_rows),
        *_calls(site, searcher, typed, max_rows),
        *_labelled(site, searcher, "conversation", typed, max_rows),
        *_labelled(site, searcher, "user", typed, max_rows),
        *_alerts(site, typed, max_rows),
        *_tools(site, searcher, typed, max_rows),
    ]
    ranked = ranked or list(_spans(searcher, typed, max_rows))
    best = min((fit for fit, _ in ranked), default=Fit.PART)
    is_tool = any(hit.kind == "tool" for fit, hit in ranked if fit == best)
    hits = [hit for fit, hit in ranked if fit == best or (is_tool and hit.kind == "tool")]
    return SearchResults(typed.text, hits[:limit], len(hits) > limit)


def typed_id(text: str) -> TypedId:
    if len(text) > MAX_TEXT_LENGTH:
        raise Invalid(f"An id or a name to look for has at most {MAX_TEXT_LENGTH} characters.")
    return TypedId.of(text)


def calls_by_join_key(site: Site, typed: TypedId) -> list[Hit]:
    """Finds calls that are not indexed by id: those that never ran, or were stored before ids were recovered."""
    wanted = {*typed.spellings, *(spelling.lower() for spelling in typed.spellings)}
    hits: list[Hit] = []
    trace_ids = Searcher(site.stores.database).traces_joined_by(wanted, MAX_JOINED_TRACES)
    for run in site.stores.runs.load(trace_ids, site.alerting.setup.prices).runs:
        for call in (call for call in run.calls if call.call_id in wanted):
            for span in [execution.span for execution in (*call.runs, *call.blocked)] or [call.span]:
                at = round(call.span.received * 1000)
                hits.append(_call(call.call_id, call.name, span.service, at, span.trace_id, span.span_id))
    return hits


def _traces(searcher: Searcher, typed: TypedId, max_rows: int) -> Iterator[RankedHit]:
    for row in searcher.traces(typed, max_rows):
        found, at = row["trace_id"], _time(row["received_ms"])
        yield row["fit"], Hit("trace", found, row["name"], row["service"], at, f"/traces/{found}", found)


def _spans(searcher: Searcher, typed: TypedId, max_rows: int) -> Iterator[RankedHit]:
    for row in searcher.spans(typed, max_rows):
        trace_id, found, at = row["trace_id"], row["span_id"], _time(row["received_ms"])
        path = f"/traces/{trace_id}?span={found}"
        yield Fit.WHOLE, Hit("span", found, row["name"], row["service"], at, path, trace_id, found)


def _calls(site: Site, searcher: Searcher, typed: TypedId, max_rows: int) -> list[RankedHit]:
    listed: list[RankedHit] = [
        (row["fit"], _call(row["id"], row["tool"], row["service"], row["received_ms"], row["trace_id"], row["span_id"]))
        for row in searcher.calls(typed, max_rows)
    ]
    if listed:
        return listed
    return [(Fit.WHOLE, hit) for hit in calls_by_join_key(site, typed)]


def _call(call_id: str, tool: str, service: str, received_ms: int, trace_id: str, span_id: str) -> Hit:
    path = f"/traces/{trace_id}?span={span_id}"
    return Hit("call", call_id, tool, service, _time(received_ms), path, trace_id, span_id)


def _labelled(site: Site, searcher: Searcher, label: Label, typed: TypedId, max_rows: int) -> Iterator[RankedHit]:
    for row in searcher.labelled(label, typed, max_rows):
        runs, latest = row["runs"], row["latest"]
        listed = "/traces?" + urlencode({label: row["id"], "range": range_back_to(site, row["first_ms"] / 1000)})
        about, path = ("1 run", f"/traces/{latest}") if runs == 1 else (f"{runs:,} runs", listed)
        yield row["fit"], Hit(label, row["id"], about, row["latest_service"], _time(row["last_ms"]), path, latest)


def _alerts(site: Site, typed: TypedId, max_rows: int) -> Iterator[RankedHit]:
    kinds: tuple[tuple[Kind, Literal["id", "problem_id"]], ...] = ("alert", "id"), ("problem", "problem_id")
    for kind, column in kinds:
        for row in alerts_by(site.stores.database, column, typed, max_rows):
            found, about = row["found"], f"{row['rule']} {row['tool']}".strip()
            yield row["fit"], Hit(kind, found, about, row["service"], _time(row["updated_ms"]), f"/{kind}s/{found}")


def _tools(site: Site, searcher: Searcher, typed: TypedId, max_rows: int) -> Iterator[RankedHit]:
    for row in searcher.named("tool", typed, max_rows):
        path = "/tools/calls?" + urlencode({"tool": row["id"], "range": range_back_to(site, row["first_ms"] / 1000)})
        yield row["fit"], Hit("tool", row["id"], "", None, _time(row["last_ms"]), path)


def _time(received_ms: int) -> str:
    return rfc3339(received_ms * 10**6)
