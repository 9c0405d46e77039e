"""What each prompt of a run is made of, worked out from token counts alone.

A prompt that carries on the one before is longer by that call's output and by the results of its tools. So the growth
gives each result's tokens and place, with no tokenizer and no content.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.run import Call, Run, Turn

MAX_RESULTS = 100  # of one prompt; the largest are kept


class HeldResult(NamedTuple):
    """A tool's result in a prompt."""

    call: Call
    start: int  # the tokens before it
    tokens: int
    first_read_by: Turn

    def tokens_within(self, start: int, end: int) -> int:
        return max(0, min(end, self.start + self.tokens) - max(start, self.start))


class PromptParts(NamedTuple):
    repeated: int = 0  # its first so many tokens are the prompt before it
    results: tuple[HeldResult, ...] = ()


def prompt_parts(run: Run, min_tokens: int = 1) -> dict[Turn, PromptParts]:
    """For each call that carries on an earlier prompt. Once a prompt shrinks, its earlier results count as gone."""
    asked: dict[Turn | None, list[Call]] = defaultdict(list)
    for call in run.calls:
        asked[call.turn].append(call)
    parts: dict[Turn, PromptParts] = {}
    for turn in run.turns:
        previous = turn.previous
        while previous and previous.span.failed:
            previous = previous.previous
        usage, before = turn.model.usage, previous and previous.model.usage
        if not (previous and usage and before) or usage.input < before.input:
            continue
        calls = asked.get(previous, ())
        if calls or _adds_messages(previous, turn):
            held = parts[previous].results if previous in parts else ()
            if usage.input - before.input >= min_tokens and not (turn.opens_task or turn.after_gap):
                held += tuple(each for each in _new_results(calls, before, usage, turn) if each.tokens >= min_tokens)
            if len(held) > MAX_RESULTS:
                held = tuple(sorted(held, key=lambda result: result.tokens)[-MAX_RESULTS:])
            parts[turn] = PromptParts(before.input, held)
    return parts


def _adds_messages(previous: Turn, turn: Turn) -> bool:
    """Two steps of a pipeline have prompts of the same few messages, and share nothing."""
    earlier, later = previous.model.prompt, turn.model.prompt
    return bool(earlier and later and later.size > earlier.size + 1)


def _new_results(calls: Sequence[Call], before: Usage, usage: Usage, turn: Turn) -> Iterator[HeldResult]:
    """Results of one turn share its growth by their sizes. Most providers leave reasoning out of the next prompt."""
    start = min(before.input + before.output - before.reasoning, usage.input)
    growth = usage.input - start
    sizes = [(outcome.kilobytes if (outcome := call.answer or call.outcome) else 0) + 0.25 for call in calls]
    for call, size in zip(calls, sizes, strict=True):
        tokens = int(growth * size / sum(sizes))
        yield HeldResult(call, start, tokens, turn)
        start += tokens
