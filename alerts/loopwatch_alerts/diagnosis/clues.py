"""Adds to a loop's or a duplicate's alert what its own run shows. It reads only facts, so all of it may be sent."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from loopwatch_alerts.diagnosis.onset import onset_clues
from loopwatch_alerts.diagnosis.results import got_by_duplicates, kept_getting, varied_results
from loopwatch_alerts.diagnosis.run_index import RunIndex, Try, ref_of
from loopwatch_alerts.model.alert import Alert, Clue, ClueKind
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run

# These go before a loop's usual fix. Assistants are told to trust advice, so it holds no name from a span.
FIRST_STEPS: dict[ClueKind, str] = {
    "system_prompt": "This began when the system prompt changed, so look at that change first.",
    "tools": "This began when the model's tools changed, so look at that change first.",
    "cut_history": "This began when the history was cut, so keep what was done and found in what remains.",
    "outage": "The error may be an outage, so check the service behind the tool first.",
}


class Diagnoser:
    """For the findings on some runs. A run with no finding costs it nothing."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self._indexes: dict[Run, RunIndex] = {}

    def diagnosed(self, alert: Alert, finding: Finding) -> Alert:
        if not (finding.rule in RULES and RULES[finding.rule].chart and finding.evidence):
            return alert
        is_loop = RULES[finding.rule].chart == "loops"
        try:
            clues = tuple(self._of_loop(finding) if is_loop else self._of_duplicate(finding))
        except Exception:
            report_internal_error("diagnose an alert")
            return alert
        # A change that came with a new request may be how every request is built, and the request explains as much.
        requests = {clue.span for clue in clues if clue.kind == "user_message"}
        telling = (clue.kind for clue in clues if clue.kind == "outage" or clue.span not in requests)
        steps = [FIRST_STEPS[kind] for kind in telling if is_loop and kind in FIRST_STEPS]
        return replace(alert, clues=clues, advice=" ".join([*steps[-1:], alert.advice]))

    def _of_loop(self, finding: Finding) -> Iterator[Clue]:
        index, tries = self._index(finding.evidence[0]), self._tries(finding)
        if finding.cause == "handoff_cycle":
            tries = []  # a hand-off's result is the framework's fixed sentence
        turns = [turn for turn in finding.wasted or () if turn in index.numbers]
        stuck = min(turns, key=index.numbers.__getitem__, default=None)
        if kept := kept_getting(tries, finding.tool):
            may_pass = kept.example.outcome is not None and kept.example.outcome.transient
            yield index.clue_about("outage" if may_pass else "result", kept.text, kept.example)
        elif varied := varied_results(tries, finding.tool):
            yield index.clue_about("result", *varied)
        if stuck and stuck.span.failed and not tries:
            text = f"Requests to {stuck.model.model or 'the model'} began to fail at turn {index.numbers[stuck]:,}."
            yield Clue("model_error", text, ref_of(stuck.span))
        if stuck:
            askers = (part.calls[0].turn for part in finding.parts if part.calls)
            origin = min(filter(None, askers), key=index.numbers.__getitem__, default=None)
            unseen = next((each for each in tries if each.call.shown is False), None)
            yield from onset_clues(index, origin, stuck, "the first stuck one", kept.example if kept else unseen)

    def _of_duplicate(self, finding: Finding) -> Iterator[Clue]:
        tries = self._tries(finding)
        if kept := got_by_duplicates(tries, finding.tool):
            yield self._index(kept.example.span).clue_about("result", kept.text, kept.example)
        if finding.cause == "repeated_in_prompt":
            index, ref = self._index(finding.evidence[0]), ref_of(finding.evidence[0])
            yield Clue("first_shown", f"Turn {index.numbers[index.turns[ref]]:,} was the first to hold both.", ref)
        elif len(spans := finding.parts[0].evidence) > 1 and (timing := _timing(*spans[:2])):
            yield timing
        if len(tries) < 2 or tries[0].call is tries[1].call or not (again := tries[1].call.turn):
            return
        index, origin = self._index(again.span), tries[0].call.turn
        role = "which asked for the copies" if again is origin else "which asked again"
        # What led to the first call is no reason for the second.
        after_origin = index.following.get(origin) if origin and origin is not again else None
        first = tries[0] if kept and kept.example == tries[0] else None
        yield from onset_clues(index, after_origin, again, role, first, names_origin=False)

    def _tries(self, finding: Finding) -> list[Try]:
        """Those that its summary speaks of."""
        lead = finding.parts[0]
        spans = {ref_of(span): span for span in lead.evidence}
        tries = (each for ref, span in spans.items() for each in self._index(span).tries.get(ref, ()))
        own = set(lead.calls)
        return [each for each in tries if (each.call in own if own else each.call.name == lead.tool)]

    @cached_property
    def _run_of(self) -> dict[str, Run]:
        return {trace.trace_id: run for run in self._runs for trace in run.traces}

    def _index(self, span: SpanFacts) -> RunIndex:
        if (run := self._run_of[span.trace_id]) not in self._indexes:
            self._indexes[run] = RunIndex(run)
        return self._indexes[run]


def _timing(first: SpanFacts, second: SpanFacts) -> Clue | None:
    """A model span that stands for a tool's call doesn't say when the tool ran."""
    if ref_of(first) == ref_of(second) or (first.tool is None) != (second.tool is None):
        return None
    if first.tool is None and (first.trace_id == second.trace_id or (first.model and first.model.requests)):
        return None
    first, second = sorted((first, second), key=lambda span: span.start)
    seconds = (second.start - first.end) / 1e9
    gap = "under a second" if seconds < 1 else f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
    when = "before the first had ended" if seconds < 0 else f"{gap} after the first had ended"
    where = ", in another process" if first.process and second.process not in ("", first.process) else ""
    return Clue("timing", f"The second {'execution' if first.tool else 'answer'} began {when}{where}.", ref_of(second))
