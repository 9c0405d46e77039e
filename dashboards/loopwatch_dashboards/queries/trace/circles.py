"""The evidence of an `agent_loop` alert: tool calls for some causes, and model calls for the others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from msgspec import Struct
from msgspec.structs import asdict

from loopwatch_alerts.model.alert import EVIDENCE_AT_EACH_END, Alert, SpanRef
from loopwatch_collector.extract.repetition import repetition_in
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.run import Call, Run, Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.continuity import UNNAMED, speaker_of
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.trace.attachments import with_placeholders
from loopwatch_dashboards.queries.trace.calls import ToolDetails, tool_details
from loopwatch_dashboards.queries.trace.changed_words import Words, changed_words
from loopwatch_dashboards.queries.trace.marks import CallSpan, call_spans, named_by, turns_named_by
from loopwatch_dashboards.queries.trace.texts import MAX_LENGTH, cut, why_absent
from loopwatch_dashboards.site import Site

SHOWN_AT_EACH_END = 6
MAX_PATH_LENGTH = 12
PREVIEW_LENGTH = 600  # characters; the span's own panel has more


class Compaction(Struct, frozen=True):
    """A point at which the agent's prompt shrank."""

    number: int
    tokens_before: int | None
    tokens_after: int | None


class CircleCall(ToolDetails, frozen=True):
    """One tool call in the evidence."""

    number: int
    agent: str
    said: str | None  # by the agent as it handed off; empty if it said nothing
    words: list[Words] | None  # its arguments, compared with those of its agent's call before it
    same_result_as: int | None
    after: Compaction | None  # the latest one before it


class CircleTurn(SpanRef, frozen=True):
    """One model call in the evidence."""

    number: int
    agent: str
    model: str
    started_at: str
    waited_ms: float | None  # since the one before it ended
    text: str | None  # of a response that repeats itself, only what comes before that
    passage: str | None
    repeats: int
    same_text_as: int | None
    error: str | None
    finish_reason: str | None
    output_tokens: int | None
    cost_usd: float | None
    absent: str  # why a text is None


class CircleEvidence(Struct, frozen=True):
    """The calls of an agent loop, as the alert's page shows them."""

    calls: list[CircleCall]
    turns: list[CircleTurn]
    path: list[str]  # the first agents of a hand-off cycle, in order
    longer_by: int  # how many agents the path leaves out


def circle_of(site: Site, alert: Alert, runs: Sequence[Run]) -> CircleEvidence | None:
    """Returns None if the alert's spans have expired."""
    for run in runs:
        content, turns = RunContent(run, site.stores.spans.content_of), turns_named_by(alert, run)
        if not alert.tool and turns:
            return CircleEvidence([], list(_turns(site, alert, turns, content)), [], 0)
        calls = _delegations(alert, run, turns) if alert.cause == "recursion" else named_by(alert, call_spans([run]))
        if calls:
            path = _path(run, [span.call for span in calls.values()]) if alert.cause == "handoff_cycle" else []
            shown = list(_calls(site, alert, run, calls, content))
            return CircleEvidence(shown, [], path[:MAX_PATH_LENGTH], len(path[MAX_PATH_LENGTH:]))
    return None


def _shown_places(alert: Alert, places: Sequence[int]) -> dict[int, int]:
    """Maps the first and last positions in the evidence to their numbers in the whole loop."""
    left_out = max((alert.count or 0) - len(alert.evidence.spans), 0)
    ends = dict.fromkeys([*places[:SHOWN_AT_EACH_END], *places[-SHOWN_AT_EACH_END:]])
    return {place: place + 1 + (left_out if place >= EVIDENCE_AT_EACH_END else 0) for place in ends}


def _name(agent: str) -> str:
    return "" if agent.startswith(UNNAMED) else agent


def _turns(site: Site, alert: Alert, turns: Mapping[int, Turn], content: RunContent) -> Iterator[CircleTurn]:
    numbers = _shown_places(alert, list(turns))
    content.fetch_turns(turns[place] for place in numbers)
    first_with_text: dict[str, int] = {}
    for place, number in numbers.items():
        turn, before = turns[place], turns.get(place - 1)
        speech, usage, text, passage = turn.model.speech, turn.model.usage, content.said(turn), None
        if alert.cause == "repeated_text" and (found := repetition_in(content.output(turn) or ())):
            text, passage = printable(found.before), printable(found.passage)
        first = first_with_text.setdefault(speech.hash, number) if speech and speech.hash else number
        yield CircleTurn(
            trace_id=turn.span.trace_id,
            span_id=turn.span.span_id,
            number=number,
            agent=speaker_of(turn),
            model=turn.model.model,
            started_at=rfc3339(turn.span.start),
            waited_ms=max(turn.span.start - before.span.end, 0) / 1e6 if before else None,
            text=cut(text, PREVIEW_LENGTH),
            passage=cut(passage, PREVIEW_LENGTH),
            repeats=speech.repeats if speech else 0,
            same_text_as=first if first != number else None,
            error=cut(content.error(turn), PREVIEW_LENGTH),
            finish_reason=cut(content.finish_reason(turn), PREVIEW_LENGTH),
            output_tokens=usage.output if usage else None,
            cost_usd=turn.cost,
            absent=why_absent(site, content, turn.span),
        )


def _delegations(alert: Alert, run: Run, turns: Mapping[int, Turn]) -> dict[int, CallSpan]:
    """The delegating tool calls of a recursion.

    Its evidence is model calls, because the tool spans don't end until the whole chain does.
    """
    asked: dict[Turn | None, list[CallSpan]] = defaultdict(list)
    for call_span in call_spans([run]):
        asked[call_span.call.turn].append(call_span)
    return {
        place: min(asked[turn], key=lambda call_span: call_span.call.name != alert.tool)
        for place, turn in turns.items()
        if asked[turn]
    }


def _calls(
    site: Site, alert: Alert, run: Run, calls: Mapping[int, CallSpan], content: RunContent
) -> Iterator[CircleCall]:
    numbers = _shown_places(alert, list(calls))
    content.fetch_calls(calls[place].call for place in numbers)
    agent = next(iter(calls.values())).call.agent
    compactions = _compactions(run, agent) if alert.cause == "context_lost" else {}
    first_with_result: dict[str, int] = {}
    last_arguments: dict[str, str] = {}  # by agent
    for place, number in numbers.items():
        _, call, execution = call_span = calls[place]
        arguments = with_placeholders(content.arguments(call) or "")[:MAX_LENGTH]
        speaker = speaker_of(call.turn) if call.turn else _name(call.agent)
        asker = "" if alert.cause == "recursion" else speaker  # there, the task passes from agent to agent
        before = last_arguments.get(asker)
        first = first_with_result.setdefault(call_span.result, number) if call_span.result else number
        yield CircleCall(
            **asdict(tool_details(site, run, call, execution, content, PREVIEW_LENGTH)),
            number=number,
            agent=speaker,
            said=cut(content.said(call.turn), PREVIEW_LENGTH) if call.turn and alert.cause == "handoff_cycle" else None,
            words=changed_words(arguments, before) if arguments and before else None,
            same_result_as=first if first != number else None,
            after=compactions.get(call.turn),
        )
        last_arguments[asker] = arguments


def _compactions(run: Run, agent: str) -> dict[Turn | None, Compaction]:
    """Maps each of an agent's turns with calls to the latest compaction before it."""
    working = dict.fromkeys(call.turn for call in run.calls if call.turn and call.agent == agent)
    found: dict[Turn | None, Compaction] = {}
    latest = None
    for before, turn in pairwise(working):
        if before.model.prompt and turn.model.prompt and turn.model.prompt.size < before.model.prompt.size:
            tokens = [side.model.usage.input if side.model.usage else None for side in (before, turn)]
            latest = Compaction(latest.number + 1 if latest else 1, tokens[0], tokens[1])
        if latest:
            found[turn] = latest
    return found


def _path(run: Run, hand_offs: Sequence[Call]) -> list[str]:
    """From the agent that made the first hand-off to the one that got the last. Empty where spans name no agents."""
    asked = [run.turns.index(call.turn) for call in (hand_offs[0], hand_offs[-1]) if call.turn]
    turns = run.turns[min(asked) : max(asked) + 2] if asked else []
    path = [name for name, _ in groupby(filter(None, map(speaker_of, turns)))]
    return path if len(path) > 1 else []
