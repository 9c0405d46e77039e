"""Each model call's tokens by kind, and what its prompt is made of."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_alerts.model.normals import MEASURES
from loopwatch_alerts.patterns.overspend import hit_rate
from loopwatch_collector.identity.prefixes import describe_change, first_change
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.run import Run, Turn
from loopwatch_collector.model.totals import TaskCost
from loopwatch_collector.runs.prompt_parts import PromptParts, prompt_parts
from loopwatch_collector.runs.task_costs import CACHE_SLACK, MIN_CACHED_PROMPT, NO_PARTS, fixed_tokens

NAMED_RESULTS, COSTLIEST_CALLS = 3, 3
_TOKENS = attrgetter("tokens")


class Tokens(Struct, frozen=True):
    """Cached and fresh tokens add up to the input. Both are None where the cache is not reported."""

    input: int
    cached: int | None
    fresh: int | None
    cache_write: int  # among the fresh
    output: int
    reasoning: int  # among the output


class PromptResult(SpanRef, frozen=True):
    """A tool call whose result a prompt holds."""

    name: str
    tokens: int


class PromptMakeup(Struct, frozen=True):
    """Estimates, which add up to the input tokens."""

    system_tokens: int
    definition_tokens: int
    results: list[PromptResult]  # the largest
    other_result_tokens: int
    other_tokens: int


class CacheMiss(Struct, frozen=True):
    tokens: int  # that the call before also sent, and the cache did not serve
    prefix_change: str | None  # where the two prompts first differ; None where that doesn't show


class CallCost(SpanRef, frozen=True):
    """Where one model call's money went."""

    number: int
    model: str
    cost_usd: float | None
    tokens: Tokens | None
    prompt: PromptMakeup | None
    cache_miss: CacheMiss | None


class Spending(Struct, frozen=True):
    """Where the money of an alert's run went."""

    tokens: Tokens
    cache_hit_rate: float | None
    costliest_calls: list[CallCost]


def call_costs(run: Run, turns: Iterable[Turn]) -> list[CallCost]:
    parts, numbers = prompt_parts(run), {turn: number for number, turn in enumerate(run.turns, 1)}
    return [_call_cost(turn, numbers[turn], parts) for turn in turns]


def spending_of(alert: Alert, runs: Sequence[Run]) -> Spending | None:
    """None unless the alert is about a limit on one run, and its spans have token counts."""
    if not any(measure.rule in (alert.rule, *(part.rule for part in alert.joined)) for measure in MEASURES):
        return None
    for run in runs:
        for task in run.tasks:
            turns = [turn for turn in task.turns if turn.model.usage]
            if turns and any(trace.trace_id == alert.trace_id for trace in task.traces):
                costliest = sorted(turns, key=_dearness)[-COSTLIEST_CALLS:]
                usages = [turn.model.usage for turn in turns if turn.model.usage]
                return Spending(_tokens(usages), cache_hit_rate(turns), call_costs(run, reversed(costliest)))
    return None


def cache_hit_rate(turns: Iterable[Turn]) -> float | None:
    usages = [turn.model.usage for turn in turns if turn.model.usage and not turn.model.embeds]
    return hit_rate(
        TaskCost(
            input_tokens=sum([usage.input for usage in usages]),
            reported_tokens=sum([usage.input for usage in usages if usage.knows_cache]),
            cached_tokens=sum([usage.cache_read for usage in usages]),
        )
    )


def _dearness(turn: Turn) -> tuple[float, int]:
    return turn.cost or 0, turn.model.usage.input if turn.model.usage else 0


def _call_cost(turn: Turn, number: int, parts: Mapping[Turn, PromptParts]) -> CallCost:
    usage, own = turn.model.usage, parts.get(turn, NO_PARTS)
    about = turn.span.trace_id, turn.span.span_id, number, turn.model.model, turn.cost
    if not usage:
        return CallCost(*about, None, None, None)
    return CallCost(*about, _tokens([usage]), _makeup(turn, usage, own), _cache_miss(turn, usage, own))


def _tokens(usages: Sequence[Usage]) -> Tokens:
    total = cached = written = output = reasoning = 0
    is_known = False
    for usage in usages:
        total, cached, written = total + usage.input, cached + usage.cache_read, written + usage.cache_write
        output, reasoning, is_known = output + usage.output, reasoning + usage.reasoning, is_known or usage.knows_cache
    fresh = max(0, total - cached) if is_known else None
    return Tokens(total, cached if is_known else None, fresh, written, output, reasoning)


def _makeup(turn: Turn, usage: Usage, parts: PromptParts) -> PromptMakeup:
    held = sorted(parts.results, key=_TOKENS, reverse=True)
    largest = [
        PromptResult(result.call.span.trace_id, result.call.span.span_id, result.call.name, result.tokens)
        for result in held[:NAMED_RESULTS]
    ]
    left = usage.input - sum(map(_TOKENS, held))
    # A text's length is a rougher guide than the prompt's growth, so these two give way.
    system, definitions = fixed_tokens(turn.model.prefix, usage) if turn.model.prefix else (0, 0)
    system = min(system, left)
    definitions = min(definitions, left - system)
    others = sum(map(_TOKENS, held[NAMED_RESULTS:]))
    return PromptMakeup(system, definitions, largest, others, left - system - definitions)


def _cache_miss(turn: Turn, usage: Usage, parts: PromptParts) -> CacheMiss | None:
    missed = parts.repeated - usage.cache_read
    if not (usage.knows_cache and turn.previous and parts.repeated >= MIN_CACHED_PROMPT and missed > CACHE_SLACK):
        return None
    place = first_change(turn.previous.model.prefix, turn.model.prefix)
    return CacheMiss(missed, describe_change(place) if place else None)
