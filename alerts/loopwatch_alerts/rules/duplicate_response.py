"""The user gets, or the model reads, two answers to one input."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule
from loopwatch_collector.model.run import Run, Trace

CAUSES = {
    "overlapping_runs": Cause(
        "Runs of one conversation overlap in time and answer the same input.",
        "Two triggers start the same work. Take a lock on the conversation id, or de-duplicate the triggering event.",
    ),
    "repeated_in_prompt": Cause(
        "A prompt holds two assistant answers in a row.",
        "Store one final answer for each turn: not once from each layer, and not the running commentary.",
    ),
}


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        for traces in _overlapping_answers(run) if len(run.traces) > 1 else ():
            yield Finding(
                RULE.name,
                run.service,
                f"{len(traces)} runs of one conversation answered the same input at the same time.",
                [trace.turns[-1].span for trace in traces],
                count=len(traces),
                cause="overlapping_runs",
                wasted=[turn for trace in traces[1:] for turn in trace.turns],
            )
        stacked = [turn for turn in run.turns if turn.model.prompt and turn.model.prompt.stacked_answers]
        if stacked:
            yield Finding(
                RULE.name,
                stacked[0].span.service,
                "A prompt holds two assistant answers in a row, with no input between them.",
                [turn.span for turn in stacked],
                count=len(stacked),
                cause="repeated_in_prompt",
                severity="info",
            )


def _overlapping_answers(run: Run) -> Iterator[list[Trace]]:
    by_input: dict[object, list[list[Trace]]] = defaultdict(list)
    for trace in run.traces:
        prompt = trace.turns[0].model.prompt if trace.turns else None
        root = trace.root
        # A model call with a trace to itself is a helper, such as a guardrail or a title, beside the real run.
        if not prompt or not prompt.users or not root or root.model or not trace.conversation:
            continue
        last = trace.turns[-1]
        if last.model.requests == () and not last.span.failed:
            sets = by_input[trace.conversation, trace.turns[0].agent or root.name, prompt.users[-1], prompt.size]
            if not sets or trace.start >= sets[-1][-1].end:
                sets.append([])
            sets[-1].append(trace)
    for traces in (traces for sets in by_input.values() for traces in sets):
        yield from (of_one for of_one in _by_user(traces) if len(of_one) > 1)


def _by_user(traces: list[Trace]) -> list[list[Trace]]:
    """Splits by user: in a group chat, or under a constant id, several users can send the same text at once."""
    by_user: dict[str, list[Trace]] = defaultdict(list)
    for trace in traces:
        by_user[trace.user].append(trace)
    return list(by_user.values()) if len(by_user.keys() - {""}) > 1 else [traces]


RULE = Rule(
    "duplicate_response",
    "Duplicate response",
    "Overlapping runs answer one input, or a prompt holds two answers in a row.",
    "warning",
    judge,
    causes=CAUSES,
    causes_are_unrelated=True,
    chart="duplicates",
)
