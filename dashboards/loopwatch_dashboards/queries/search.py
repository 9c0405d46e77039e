"""One search for any id, or part of a tool's name, through all that is kept."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import urlencode

from msgspec import Struct

from loopwatch_alerts.store.searching import alerts_by
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.searching import Label, Searcher
from loopwatch_collector.store.typed_ids import Fit, TypedId
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.site import Site

Kind = Literal["trace", "call", "conversation", "user", "alert", "problem", "tool"]
MAX_HITS = 50
MAX_TEXT_LENGTH = 500
MAX_JOINED_TRACES = 20  # past these, an id is only quoted, as an example in a prompt is


class Hit(Struct, frozen=True):
    kind: Kind
    id: str  # whole, as stored; a tool's name
    about: str  # a trace's name, a call's tool, an alert's rule and tool, or how many runs
    service: str | None
    last_seen_at: str
    path: str  # of the page that shows it
    trace_id: str | None = None  # of a conversation or user, the latest
    span_id: str | None = None


class Found(Struct, frozen=True):
    text: str
    hits: list[Hit]
    more: bool


Ranked = tuple[int, Hit]  # with its `Fit`


def search(site: Site, text: str, limit: int = MAX_HITS) -> Found:
    """What matches whole hides what matches in part, except that tools are listed beside a tool."""
    typed = typed_id(text)
    if not typed.text:
        return Found("", [], False)
    searcher, most = Searcher(site.stores.database), limit + 1
    ranked = [
        *_traces(searcher, typed, most),
        *_calls(site, searcher, typed, most),
        *_labelled(site, searcher, "conversation", typed, most),
        *_labelled(site, searcher, "user", typed, most),
        *_alerts(site, typed, most),
        *_tools(site, searcher, typed, most),
    ]
    best = min((fit for fit, _ in ranked), default=Fit.PART)
    is_tool = any(hit.kind == "tool" for fit, hit in ranked if fit == best)
    hits = [hit for fit, hit in ranked if fit == best or (is_tool and hit.kind == "tool")]
    return Found(typed.text, hits[:limit], len(hits) > limit)


def typed_id(text: str) -> TypedId:
    if len(text) > MAX_TEXT_LENGTH:
        raise Invalid(f"An id or a name to look for has at most {MAX_TEXT_LENGTH} characters.")
    return TypedId.of(text)


def calls_by_join_key(site: Site, typed: TypedId) -> list[Hit]:
    """Calls that the totals don't list under their id: one that never ran, or one stored before ids were recovered."""
    wanted = {*typed.spellings, *(each.lower() for each in typed.spellings)}
    hits: list[Hit] = []
    holders = Searcher(site.stores.database).traces_joined_by(wanted, MAX_JOINED_TRACES)
    for run in site.stores.runs.load(holders, site.alerting.setup.prices).runs:
        for call in (call for call in run.calls if call.call_id in wanted):
            for span in [each.span for each in (*call.runs, *call.blocked)] or [call.span]:
                at = round(call.span.received * 1000)
                hits.append(_call(call.call_id, call.name, span.service, at, span.trace_id, span.span_id))
    return hits


def _traces(searcher: Searcher, typed: TypedId, most: int) -> Iterator[Ranked]:
    for row in searcher.traces(typed, most):
        found, at = row["trace_id"], _time(row["received_ms"])
        yield row["fit"], Hit("trace", found, row["name"], row["service"], at, f"/traces/{found}", found)


def _calls(site: Site, searcher: Searcher, typed: TypedId, most: int) -> list[Ranked]:
    listed: list[Ranked] = [
        (row["fit"], _call(row["id"], row["tool"], row["service"], row["received_ms"], row["trace_id"], row["span_id"]))
        for row in searcher.calls(typed, most)
    ]
    if listed:
        return listed
    return [(Fit.WHOLE, hit) for hit in calls_by_join_key(site, typed)]


def _call(call_id: str, tool: str, service: str, received_ms: int, trace_id: str, span_id: str) -> Hit:
    path = f"/traces/{trace_id}?span={span_id}"
    return Hit("call", call_id, tool, service, _time(received_ms), path, trace_id, span_id)


def _labelled(site: Site, searcher: Searcher, label: Label, typed: TypedId, most: int) -> Iterator[Ranked]:
    for row in searcher.labelled(label, typed, most):
        runs, latest = row["runs"], row["latest"]
        listed = "/traces?" + urlencode({label: row["id"], "range": _range_back_to(site, row["first_ms"])})
        about, path = ("1 run", f"/traces/{latest}") if runs == 1 else (f"{runs:,} runs", listed)
        yield row["fit"], Hit(label, row["id"], about, row["latest_service"], _time(row["last_ms"]), path, latest)


def _alerts(site: Site, typed: TypedId, most: int) -> Iterator[Ranked]:
    kinds: tuple[tuple[Kind, Literal["id", "problem_id"]], ...] = ("alert", "id"), ("problem", "problem_id")
    for kind, column in kinds:
        for row in alerts_by(site.stores.database, column, typed, most):
            found, about = row["found"], f"{row['rule']} {row['tool']}".strip()
            yield row["fit"], Hit(kind, found, about, row["service"], _time(row["updated_ms"]), f"/{kind}s/{found}")


def _tools(site: Site, searcher: Searcher, typed: TypedId, most: int) -> Iterator[Ranked]:
    for row in searcher.named("tools.name", typed, most):
        path = "/tools/calls?" + urlencode({"tool": row["id"], "range": _range_back_to(site, row["first_ms"])})
        yield row["fit"], Hit("tool", row["id"], "", None, _time(row["last_ms"]), path)


def _range_back_to(site: Site, first_ms: int) -> str:
    return f"{max(0, site.now - first_ms / 1000) // 86_400 + 1:.0f}d"


def _time(received_ms: int) -> str:
    return rfc3339(received_ms * 10**6)
