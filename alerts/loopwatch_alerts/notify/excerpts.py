"""The arguments and result behind an alert, for channels that opt in to content."""

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.channels.channel import Excerpt
from loopwatch_alerts.rules import agent_loop
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.extract.repetition import repetition_in
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.prices import PriceList

MAX_LENGTH = 500


def excerpt_of(stores: Stores, prices: PriceList, alert: Alert) -> Excerpt | None:
    is_circle = alert.rule == agent_loop.RULE.name
    run = stores.runs.run_of(alert.trace_id, prices) if alert.trace_id and (alert.tool or is_circle) else None
    if not run:
        return None
    content, evidence = RunContent(run, stores.spans.content_of), {span.span_id for span in alert.evidence.spans}
    # A circle's evidence can be model calls: those that asked for its tool, or with no tool, those that went round.
    turns = [turn for turn in run.turns if turn.span.span_id in evidence] if is_circle else []
    if not alert.tool:
        return _from_model(content, turns[0]) if turns else None
    asked = set(turns)
    call = next(
        (c for c in run.calls if c.name == alert.tool and (c.span.span_id in evidence or c.turn in asked)), None
    )
    if not call:
        return None
    content.fetch_calls([call])
    return Excerpt((content.arguments(call) or "")[:MAX_LENGTH], (content.result(call) or "")[:MAX_LENGTH])


def _from_model(content: RunContent, turn: Turn) -> Excerpt | None:
    """The model call's error or its answer, and never its prompt."""
    text = content.error(turn) or content.said(turn)
    if repetition := repetition_in(content.output(turn) or ()):
        text = printable(repetition.passage)
    return Excerpt("", text[:MAX_LENGTH]) if text else None
