"""Joins the findings that describe one incident, so that it is one alert."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import get_args

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.rules import agent_loop, duplicate_write, tool_loop
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.rules.tuning import Tunings
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.connected import connected

RULES = {rule.name: rule for rule in (tool_loop.RULE, agent_loop.RULE, duplicate_write.RULE)}  # most telling first
MAX_TURNS_BETWEEN = 3  # a stuck agent often tries something else before it goes on
SEVERITIES = get_args(Severity)


def join_overlaps(findings: Iterable[Finding], runs: Sequence[Run], policy: Tunings) -> Iterator[Finding]:
    """A redelivery stays apart: it lies across runs, and its fix is not in any of them."""
    run_of = {trace.trace_id: run for run in runs for trace in run.traces}
    by_run: dict[tuple[Run, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        if finding.rule in RULES and finding.cause != duplicate_write.REDELIVERED:
            severity = policy.tuning(finding.service, finding.tool).of(finding.rule).severity
            rated = replace(finding, severity=severity or RULES[finding.rule].severity)
            by_run[run_of[finding.evidence[0].trace_id], finding.service].append(rated)
        else:
            yield finding
    for (run, _), of_run in by_run.items():
        numbers = {turn: number for number, turn in enumerate(run.turns, 1)}
        for found in _with_writes_apart(of_run):
            for parts in connected(found, [*_sharing_spans(found), *_close_in_time(found, run)]):
                incident = _incident(sorted(parts, key=_rank))
                yield replace(incident, since_turn=min((numbers[turn] for turn in incident.wasted or ()), default=None))


def _with_writes_apart(found: Sequence[Finding]) -> Iterable[list[Finding]]:
    """Someone must undo a second refund, also where they have silenced or acknowledged the searches around it."""
    written = {each.tool for each in found if each.rule == duplicate_write.RULE.name or each.cause == "repeated_write"}
    by_tool: dict[str | None, list[Finding]] = defaultdict(list)
    for finding in found:
        by_tool[finding.tool if finding.tool in written else None].append(finding)
    return by_tool.values()


def _sharing_spans(found: Sequence[Finding]) -> Iterator[tuple[int, int]]:
    first_with: dict[tuple[str, str], int] = {}
    for index, finding in enumerate(found):
        for span in (*finding.evidence, *(turn.span for turn in finding.wasted or ())):
            yield first_with.setdefault((span.trace_id, span.span_id), index), index


def _close_in_time(found: Sequence[Finding], run: Run) -> Iterator[tuple[int, int]]:
    """Loops of one agent, or of teammates at one tool, that overlap or follow each other in one task."""
    turns = sorted({call.turn_number for call in run.calls})
    stretches: dict[object, list[tuple[int, int, int]]] = defaultdict(list)
    for index, finding in enumerate(found):
        places = [bisect_left(turns, call.turn_number) for call in finding.calls]
        teams = {(call.turn.user_turn, finding.tool) for call in finding.calls if call.turn}
        for scope in {call.segment for call in finding.calls} | teams:
            stretches[scope].append((min(places), max(places), index))
    for together in map(sorted, stretches.values()):
        _, reach, owner = together[0]
        for first, last, index in together[1:]:
            if first - reach <= MAX_TURNS_BETWEEN + 1:
                yield owner, index
            reach, owner = max((reach, owner), (last, index))


def _rank(finding: Finding) -> tuple[int, int, int, int]:
    """The gravest comes first, so that joining never lowers a severity. Then the narrowest cause, then the earliest."""
    rule = RULES[finding.rule]
    breadth = list(rule.causes).index(finding.cause or "") if rule is agent_loop.RULE else 0
    return -SEVERITIES.index(finding.severity), list(RULES).index(rule.name), breadth, finding.evidence[0].start


def _incident(parts: Sequence[Finding]) -> Finding:
    lead = parts[0]
    if len(parts) == 1:
        return lead
    # A page shows the first of the evidence, which must be what the summary speaks of.
    own = set(lead.calls)
    others = {call: None for part in parts[1:] for call in part.calls if call not in own}
    more = sorted(others, key=attrgetter("span.start")) if lead.calls else []
    writes = (part for part in parts[1:] if part.rule == duplicate_write.RULE.name)
    sentences = [lead.summary, *(part.summary for part in writes if _adds_to(lead, part))]
    count = (lead.count or 0) + len(more)
    return replace(
        lead,
        summary=" ".join([*sentences, f"With the calls around these, {count} got nowhere."] if more else sentences),
        evidence=[*lead.evidence, *(call.span for call in more)],
        count=count,
        wasted=list(dict.fromkeys(turn for part in parts for turn in part.wasted or ())),
        tentative=all(part.tentative for part in parts),
        joined=parts,
    )


def _adds_to(lead: Finding, write: Finding) -> bool:
    return (lead.tool, lead.cause) != (write.tool, "repeated_write")
