"""Exports a run, and the runs that share its alerts, as OTLP/JSON. It streams, since content may not fit in memory."""

from collections.abc import Iterator

from loopwatch_collector.extract.no_content import span_from_facts
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.to_json import stream_document
from loopwatch_collector.store.content import ContentStore
from loopwatch_collector.store.database import chunks
from loopwatch_dashboards.queries.trace.alerted_runs import alerted_runs
from loopwatch_dashboards.site import Site


def run_as_otlp(site: Site, trace_id: str, alert_id: str = "") -> Iterator[bytes]:
    """Finds the spans before it returns, so that a missing trace or store is refused before the first byte."""
    trace_ids = [trace.trace_id for trace in alerted_runs(site, trace_id, alert_id).traces]
    content = ContentStore(site.stores.database)
    stored, facts = content.list_of(trace_ids), site.stores.spans.facts_of(trace_ids)

    def portions(is_log: bool) -> Iterator[list[Span]]:
        unwritten = {(each.trace_id, each.span_id): each for each in facts if each.is_log == is_log}
        for spans in content.read(each for each in stored if each.is_log == is_log):
            for span in spans:
                unwritten.pop((span.trace_id, span.span_id), None)
            yield spans
        for expired in chunks(unwritten.values()):
            yield list(map(span_from_facts, expired))

    return stream_document(portions(is_log=False), portions(is_log=True))
