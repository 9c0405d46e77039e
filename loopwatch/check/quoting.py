"""Puts the content behind each clue into a check's alerts, for a user who has asked for it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from loopwatch_alerts.diagnosis.quotes import QuotedClue, Quoter
from loopwatch_alerts.model.alert import Alert, Clue
from loopwatch_collector.model.run import Run
from loopwatch_collector.model.span import Span
from loopwatch_collector.redaction.spans import Redactor
from loopwatch_collector.runs.content import RunContent


def with_quotes(alerts: Iterable[Alert], runs: Sequence[Run], spans: Iterable[Span], redactor: Redactor) -> list[Alert]:
    by_span: dict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in spans:
        by_span[span.trace_id, span.parent_id if span.is_log else span.span_id].append(span)

    def fetch(trace_ids: Iterable[str], span_ids: Sequence[str]) -> list[Span]:
        """Masks before anything is cut, since half a secret is no longer recognised."""
        keys = ((trace_id, span_id) for trace_id in trace_ids for span_id in span_ids)
        return redactor.spans(span for key in keys for span in by_span.get(key, ()))

    quoter = Quoter({run: RunContent(run, fetch) for run in runs})
    return [replace(each, clues=tuple(map(_with_quote, each.clues, quoter.quoted(each.clues)))) for each in alerts]


def _with_quote(clue: Clue, quoted: QuotedClue) -> Clue:
    line = " ".join((quoted.quote or "").split())
    return replace(clue, text=f"{clue.text.removesuffix('.')}: “{line}”.") if line else clue
