"""The arguments and result behind an alert, for channels that opt in to content."""

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.channels.channel import Excerpt
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.prices import PriceList

LONGEST = 500


def excerpt_of(stores: Stores, prices: PriceList, alert: Alert) -> Excerpt | None:
    run = stores.runs.run_of(alert.trace_id, prices) if alert.trace_id and alert.tool else None
    evidence = {span.span_id for span in alert.evidence.spans}
    call = next((c for c in run.calls if c.name == alert.tool and c.span.span_id in evidence), None) if run else None
    if not run or not call:
        return None
    content = RunContent(run, stores.spans.content_of)
    content.fetch_calls([call])
    return Excerpt((content.arguments(call) or "")[:LONGEST], (content.result(call) or "")[:LONGEST])
