"""A line of content for each row of a list: a run's first message, and a call's arguments and error."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.dialects.dialect import ModelContent, ToolContent
from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.content import RunContent, as_text, is_named
from loopwatch_collector.store.run_list import first_model_calls
from loopwatch_dashboards.queries.trace.attachments import with_placeholders
from loopwatch_dashboards.site import Site

LENGTH = 200  # characters
MAX_RUN_SPANS = 1000  # a longer run is not loaded for a list, so its calls show only what their own spans hold
SpanKey = tuple[str, str]  # a trace's id and a span's


class CallPreview(NamedTuple):
    arguments: str | None = None
    error: str | None = None


class _Spans:
    """The content that one page needs. What is asked for together takes one query, and is not read again."""

    def __init__(self, site: Site) -> None:
        self._read = site.stores.spans.content_of
        self._asked: set[SpanKey] = set()
        self._found: dict[SpanKey, list[Span]] = defaultdict(list)  # a span, and its log records

    def of(self, keys: Sequence[SpanKey]) -> list[Span]:
        if missing := set(keys) - self._asked:
            self._asked |= missing
            for span in self._read({trace_id for trace_id, _ in missing}, [span_id for _, span_id in missing]):
                if (key := (span.trace_id, span.parent_id if span.is_log else span.span_id)) in missing:
                    self._found[key].append(span)
        return [span for key in keys for span in self._found.get(key, ())]

    def fetch(self, trace_ids: Iterable[str], span_ids: Sequence[str]) -> list[Span]:
        return self.of([(trace_id, span_id) for trace_id in trace_ids for span_id in span_ids])


def first_messages(site: Site, runs: Sequence[Sequence[str]]) -> list[str | None]:
    """For each run's trace ids, the last thing that the user had said when its first model call began."""
    first_calls = first_model_calls(site.stores.database, [trace_id for run in runs for trace_id in run[:3]])
    keys = [next(((each, first_calls[each]) for each in run if each in first_calls), None) for run in runs]
    spans = _Spans(site)
    spans.of(list(filter(None, keys)))
    return [_line(_last_user_text(spans.of([key]))) if key else None for key in keys]


def call_previews(site: Site, failed: dict[SpanKey, bool]) -> dict[SpanKey, CallPreview]:
    """`failed` has each call's span. Where that span lacks something, the model calls around it are read."""
    spans = _Spans(site)
    spans.of(list(failed))
    previews = {key: _of_own_span(spans.of([key])) for key in failed}
    lacking = {key for key, own in previews.items() if not is_named(own.arguments) or (failed[key] and not own.error)}
    previews.update(_of_runs(site, lacking, spans) if lacking else ())
    return {
        key: CallPreview(_line(own.arguments), _line(own.error) if failed[key] else None)
        for key, own in previews.items()
    }


def _last_user_text(spans: Sequence[Span]) -> str | None:
    contents = map(content_of, sorted(spans, key=lambda span: span.start))
    messages = [each for content in contents if isinstance(content, ModelContent) for each in content.input or ()]
    return next((each.text for each in reversed(messages) if each.role == "user" and each.text.strip()), None)


def _of_own_span(spans: Sequence[Span]) -> CallPreview:
    for span in spans:
        if isinstance(tool := content_of(span), ToolContent):
            error = common.error_of(span)[1] if common.has_failed(span) else None
            return CallPreview(as_text(tool.arguments), as_text(error or tool.result))
    return CallPreview()


def _of_runs(site: Site, keys: set[SpanKey], spans: _Spans) -> Iterator[tuple[SpanKey, CallPreview]]:
    runs = site.stores.runs.load({trace_id for trace_id, _ in keys}, site.alerting.setup.prices, MAX_RUN_SPANS).runs
    contents = {run: RunContent(run, spans.fetch) for run in runs}
    wanted = [
        (key, contents[run], call, execution)
        for run in runs
        for call in run.calls
        for execution in (*call.runs, *call.blocked)
        if (key := (execution.span.trace_id, execution.span.span_id)) in keys
    ]
    turns = [turn for _, _, call, ran in wanted for turn in (call.turn, call.read_by if ran.failed else None) if turn]
    spans.of([(facts.trace_id, facts.span_id) for turn in turns for facts in (turn.span, *turn.duplicate_spans)])
    for key, content, call, execution in wanted:
        yield key, CallPreview(content.arguments(call), content.result(call, execution) if execution.failed else None)


def _line(text: str | None) -> str | None:
    if text is None:
        return None
    line = " ".join(with_placeholders(text)[: 10 * LENGTH].split())
    return as_text(line if len(line) <= LENGTH else f"{line[:LENGTH]}…")
