"""Why runs cost more than usual.

Each cause is weighed by the dollars that would go if only that one thing were as usual. The heaviest is named.
"""

from collections.abc import Iterator
from typing import NamedTuple

from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_collector.identity.prefixes import describe_change, first_change
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.facts import Prefix
from loopwatch_collector.model.totals import LargeResults, TaskCost

FEW_CALLS = 30  # where nothing is usual, only the calls beyond these count as many
MIN_SHIFT = 0.02  # of the calls, from one model to another
MIN_REPORTED = 0.5  # of the input tokens; with less, the hit rate is unknown


class Reason(NamedTuple):
    usd: float
    cause: str | None  # None where the dollars are only on paper
    sentence: str


def hit_rate(cost: TaskCost) -> float | None:
    is_known = cost.reported_tokens > 0 and cost.reported_tokens >= MIN_REPORTED * cost.input_tokens
    return cost.cached_tokens / cost.reported_tokens if is_known else None


def reason_for_run(cost: TaskCost, usual: CostProfile | None) -> Reason:
    reasons = _against(_Runs(cost, 1, cost.changes_at), usual) if usual and usual.total.usd else ()
    heaviest = max(reasons, key=_weight, default=None)
    return heaviest if heaviest and heaviest.usd > 0 else max(_of_the_whole(cost), key=_weight)


def reason_for_runs(runs: CostProfile, usual: CostProfile) -> Reason:
    """A prompt that is steady within each run can still differ from one run to the next."""
    between_runs = first_change(*map(Prefix.of_opening, runs.openings)) if runs.openings else ""
    return max(_against(_Runs(runs.total, runs.runs, runs.total.changes_at or between_runs), usual), key=_weight)


def _weight(reason: Reason) -> float:
    return reason.usd


class _Runs(NamedTuple):
    total: TaskCost
    number: int
    changes_at: str


def _against(runs: _Runs, usual: CostProfile) -> Iterator[Reason]:
    cost, normal = runs.total, usual.total
    input_usd = cost.usd - cost.output_usd

    def excess(amount: float, usual_amount: float) -> float:
        """The share of an amount for each call that is above the usual."""
        return 1 - (usual_amount / normal.calls) / (amount / cost.calls) if amount else 0.0

    calls = cost.calls / runs.number
    yield Reason(
        cost.usd * (1 - normal.calls / usual.runs / calls),
        "many_calls",
        f"{'It made' if runs.number == 1 else 'A run makes'} {plural(round(calls), 'model call')}, "
        f"against the usual {normal.calls / usual.runs:,.0f}{_busiest(cost, runs.number)}.",
    )
    if listed := cost.uncached_usd + cost.output_usd:
        at_usual_prices = _rate(normal.uncached_usd, normal.input_tokens) * cost.input_tokens
        at_usual_prices += _rate(normal.output_usd, normal.output_tokens) * cost.output_tokens
        yield _prices(cost.usd * (1 - at_usual_prices / listed), runs, normal)
    yield Reason(
        cost.output_usd * excess(cost.output_tokens, normal.output_tokens),
        "long_output",
        f"A call's output is {_output(cost)}, against the usual {_output(normal)}.",
    )
    prompt_usd = input_usd * excess(cost.input_tokens, normal.input_tokens)
    usual_results = {results.tool: results.sent_tokens for results in normal.large_results}
    grown = [each.usd * excess(each.sent_tokens, usual_results.get(each.tool, 0)) for each in cost.large_results]
    if grown:
        # Results that grew at several tools are one cause.
        results_usd = sum(usd for usd in grown if usd > 0)
        yield Reason(results_usd, "large_result", _results(cost.large_results[grown.index(max(grown))], runs))
        prompt_usd -= results_usd
    part, now, before = max(
        ((part, _prompt(cost)[part], tokens) for part, tokens in _prompt(normal).items()), key=lambda p: p[1] - p[2]
    )
    part = part if cost.system_tokens or cost.definition_tokens else "The prompt"
    yield Reason(
        prompt_usd, "large_prompt", f"{part} grew from about {_tokens(before)} to {_tokens(now)} tokens a call."
    )
    if (usual_hits := hit_rate(normal)) is None:
        return
    if (hits := hit_rate(cost)) is None:
        sentence = f"Cache hits were {usual_hits:.0%} and are no longer reported, so all input is priced as fresh."
        yield Reason(usual_hits * cost.discount_usd, None, sentence)
    else:
        sentence = f"Cache hits fell from {usual_hits:.0%} to {hits:.0%}{_where(runs.changes_at, 'now')}"
        yield Reason((usual_hits - hits) * cost.discount_usd, "cache_miss", sentence)


def _prices(usd: float, runs: _Runs, normal: TaskCost) -> Reason:
    now, before = ({name: calls / cost.calls for name, calls in cost.models} for cost in (runs.total, normal))
    change = {name: now.get(name, 0) - before.get(name, 0) for name in (*now, *before)}
    risen, fallen = (pick(change, key=change.__getitem__, default="") for pick in (max, min))
    if change.get(risen, 0) < MIN_SHIFT:
        return Reason(usd, None, "Its models are the same, and their tokens cost more, as in another tier.")
    ran = f"It {'ran' if runs.number == 1 else 'runs'} on {risen}"
    if risen in before or now[risen] < 1:
        ran += f" in {now[risen]:.0%} of its calls, against the usual {before.get(risen, 0):.0%}"
        return Reason(usd, "costlier_model", f"{ran}, and less on {fallen}.")
    return Reason(usd, "costlier_model", f"{ran}, where {fallen} was usual.")


def _of_the_whole(cost: TaskCost) -> Iterator[Reason]:
    results_usd = sum(each.usd for each in cost.large_results)
    of_few_calls = min(1, FEW_CALLS / cost.calls)
    part = max(_prompt(cost).items(), key=lambda each: each[1])[0]
    mostly = f", most of it {part.lower()}" if cost.system_tokens or cost.definition_tokens else ""
    yield Reason(
        (cost.usd - cost.output_usd - cost.missed_usd - results_usd) * of_few_calls,
        "large_prompt",
        f"A call's prompt has about {_tokens(cost.input_tokens / cost.calls)} tokens{mostly}.",
    )
    sentence = f"It made {plural(cost.calls, 'model call')}{_busiest(cost, 1)}."
    yield Reason(cost.usd * (1 - of_few_calls), "many_calls", sentence)
    yield Reason(cost.output_usd * of_few_calls, "long_output", f"A call's output is {_output(cost)}.")
    if cost.large_results:
        yield Reason(results_usd * of_few_calls, "large_result", _results(cost.large_results[0], _Runs(cost, 1, "")))
    if (hits := hit_rate(cost)) is not None:
        yield Reason(cost.missed_usd, "cache_miss", f"Cache hits are {hits:.0%}{_where(cost.changes_at)}")


def _prompt(cost: TaskCost) -> dict[str, float]:
    """The tokens of an average call, by part. Where the spans don't show the parts, it is all one."""
    history = cost.input_tokens - cost.system_tokens - cost.definition_tokens
    parts = {"The system prompt": cost.system_tokens, "The tool definitions": cost.definition_tokens}
    return {part: tokens / cost.calls for part, tokens in (parts | {"The history": history}).items()}


def _rate(usd: float, tokens: int) -> float:
    return usd / tokens if tokens else 0.0


def _tokens(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def _busiest(cost: TaskCost, runs: int) -> str:
    if not cost.busiest_tool:
        return ""
    if runs == 1:
        return f", and called {cost.busiest_tool} {plural(cost.busiest_calls, 'time')}"
    return f". The most called tool is {cost.busiest_tool}"


def _output(cost: TaskCost) -> str:
    reasoning = f" ({cost.reasoning_tokens / cost.calls:,.0f} of reasoning)" if cost.reasoning_tokens else ""
    return f"{cost.output_tokens / cost.calls:,.0f} tokens{reasoning}"


def _results(results: LargeResults, runs: _Runs) -> str:
    """Of many runs it gives shares, since an average could exceed the median that the alert begins with."""
    tokens, whole = _tokens(results.largest_tokens), runs.total.usd
    if runs.number == 1:
        resent = f", of which {dollars(results.resent_usd)} is for sending them again" if results.resent_usd else ""
        cost = f"Its results have cost {dollars(results.usd)}{resent}."
        return f"The tool {results.tool} returned about {tokens} tokens. {cost}"
    resent = f", and sending them again alone is {results.resent_usd / whole:.0%}" if results.resent_usd else ""
    cost = f"Its results are {results.usd / whole:.0%} of the cost{resent}."
    return f"The tool {results.tool} returns up to about {tokens} tokens. {cost}"


def _where(place: str, adverb: str = "") -> str:
    return f": {describe_change(place, adverb)}." if place else ", and no change shows at the start of the prompt."
