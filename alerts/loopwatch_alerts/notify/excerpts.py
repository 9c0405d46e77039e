"""The arguments, result and prompt changes behind an alert, for channels that opt in to content."""

from dataclasses import replace
from itertools import chain

from loopwatch_alerts.diagnosis.hand_offs import may_hand_off
from loopwatch_alerts.diagnosis.quotes import MAX_LENGTH, NEW_IN_PROMPT, Quoter
from loopwatch_alerts.diagnosis.run_index import RunIndex, Try
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.channels.channel import Excerpt
from loopwatch_alerts.rules import agent_loop
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.extract.repetition import repetition_in
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.run import Run, Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.prices import PriceList


def excerpt_of(stores: Stores, prices: PriceList, alert: Alert) -> Excerpt | None:
    is_circle = alert.rule == agent_loop.RULE.name
    run = stores.runs.run_of(alert.trace_id, prices) if alert.trace_id and (alert.tool or is_circle) else None
    if not run:
        return None
    quoter = Quoter({run: RunContent(run, stores.spans.content_of)})
    changes = quoter.quoted(clue for clue in alert.clues if clue.kind in NEW_IN_PROMPT)
    new_in_prompt = "\n".join(change.quote for change in changes if change.quote)
    repeated = _what_repeated(stores, run, alert)
    return replace(repeated or Excerpt("", ""), new_in_prompt=new_in_prompt) if new_in_prompt else repeated


def _what_repeated(stores: Stores, run: Run, alert: Alert) -> Excerpt | None:
    is_circle = alert.rule == agent_loop.RULE.name
    content, evidence = RunContent(run, stores.spans.content_of), {span.span_id for span in alert.evidence.spans}
    # A circle's evidence can be model calls: those that asked for its tool, or with no tool, those that went round.
    turns = [turn for turn in run.turns if turn.span.span_id in evidence] if is_circle else []
    if not alert.tool:
        return _from_model(content, turns[0]) if turns else None
    if alert.cause == "handoff_cycle":
        return _said_on_handing_off(content, run, evidence)
    asked, index = set(turns), RunIndex(run)
    diagnosed = (index.try_behind(clue) for clue in alert.clues if clue.kind in ("result", "outage"))
    others = (Try(call, None) for call in run.calls if call.span.span_id in evidence or call.turn in asked)
    if not (tried := next((each for each in chain(diagnosed, others) if each and each.call.name == alert.tool), None)):
        return None
    content.fetch_calls([tried.call])
    return Excerpt((content.arguments(tried.call) or "")[:MAX_LENGTH], (content.result(*tried) or "")[:MAX_LENGTH])


def _said_on_handing_off(content: RunContent, run: Run, evidence: set[str]) -> Excerpt | None:
    """The last hand-off's arguments and its agent's words. Its result says nothing."""
    calls = (call for call in reversed(run.calls) if may_hand_off(call) and call.turn)
    call = next((call for call in calls if call.span.span_id in evidence), None)
    if not (call and call.turn):
        return None
    arguments = (content.arguments(call) or "") if call.arguments and call.arguments.fields else ""
    said = content.said(call.turn) or ""
    return Excerpt(arguments[:MAX_LENGTH], said[:MAX_LENGTH]) if arguments or said else None


def _from_model(content: RunContent, turn: Turn) -> Excerpt | None:
    """The model call's error or its answer, and never its prompt."""
    text = content.error(turn) or content.said(turn)
    if repetition := repetition_in(content.output(turn) or ()):
        text = printable(repetition.passage)
    return Excerpt("", text[:MAX_LENGTH]) if text else None
