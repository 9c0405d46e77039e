"""Where a task's money went: its tokens and dollars by kind, and what could have been saved."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from loopwatch_collector.identity.prefixes import first_change
from loopwatch_collector.model.facts import Prefix, Usage
from loopwatch_collector.model.price import MILLION, Price
from loopwatch_collector.model.run import Run, Task, Turn
from loopwatch_collector.model.totals import LargeResults, TaskCost
from loopwatch_collector.runs.prompt_parts import PromptParts, prompt_parts

LARGE_RESULT = 2000  # tokens
MIN_CACHED_PROMPT = 1024  # tokens; OpenAI and Anthropic cache nothing shorter
CACHE_SLACK = 256  # tokens; a cache holds whole blocks, so the end of a prompt is never in it
CACHE_LIFETIME = 300 * 10**9  # nanoseconds; the shortest that those providers promise
CHARACTERS_A_TOKEN = 4
NO_PARTS, FREE = PromptParts(), Price(0, 0)


def root_agent(task: Task) -> str:
    """Empty until the root span has come, since the agents inside it end first."""
    first = task.traces[0]
    return next((span.agent for span in first.spans.values() if span.agent), "") if first.root else ""


class TaskCosts:
    """Works out the costs of one run's tasks. No saving is counted in a `wasted` call: all of that is a loop's."""

    def __init__(self, run: Run, wasted: Collection[Turn] = ()) -> None:
        self._parts, self._wasted = prompt_parts(run, LARGE_RESULT), wasted

    def of(self, task: Task) -> TaskCost:
        turns = [turn for turn in task.turns if not turn.model.embeds]
        reported = cached = system = definitions = reasoning = input_tokens = output_tokens = 0
        uncached_usd = discount_usd = output_usd = 0.0
        for turn in turns:
            if not (usage := turn.model.usage):
                continue
            price = turn.price or FREE
            input_tokens, output_tokens = input_tokens + usage.input, output_tokens + usage.output
            reasoning += usage.reasoning
            uncached_usd += usage.input * price.input
            discount_usd += usage.input * (price.input - price.cached_input)
            output_usd += usage.output * price.output
            if usage.knows_cache:
                reported, cached = reported + usage.input, cached + usage.cache_read
            if prefix := turn.model.prefix:
                of_system, of_definitions = fixed_tokens(prefix, usage)
                system, definitions = system + of_system, definitions + of_definitions
        tools = Counter([execution.tool.name for trace in task.traces for execution in trace.executions])
        busiest_tool, busiest_calls = tools.most_common(1)[0] if tools else ("", 0)
        misses = list(self._misses(turns)) if reported else []
        places = Counter([place for _, _, place in misses if place])
        first = turns[0].model.prefix if turns else None
        return TaskCost(
            began_ms=round(min([trace.first_received for trace in task.traces]) * 1000),
            calls=len(turns),
            usd=task.counts.cost_usd or 0.0,
            is_priced=not task.counts.unpriced_calls,
            agent=root_agent(task),
            models=tuple(Counter([turn.model.model for turn in turns]).most_common()),
            input_tokens=input_tokens,
            reported_tokens=reported,
            cached_tokens=cached,
            system_tokens=system,
            definition_tokens=definitions,
            output_tokens=output_tokens,
            reasoning_tokens=reasoning,
            uncached_usd=uncached_usd / MILLION,
            discount_usd=discount_usd / MILLION,
            output_usd=output_usd / MILLION,
            busiest_tool=busiest_tool,
            busiest_calls=busiest_calls,
            large_results=self._large_results(turns),
            missed_tokens=sum([tokens for tokens, _, _ in misses]),
            missed_usd=max(0.0, sum([usd for _, usd, _ in misses])),
            first_miss_usd=_first_miss_usd(turns[0]) if turns and turns[0] not in self._parts else 0.0,
            changes_at=places.most_common(1)[0][0] if places else "",
            opening=first.opening if first else "",
        )

    def _misses(self, turns: Sequence[Turn]) -> Iterator[tuple[int, float, str]]:
        """The tokens that a call repeated and the cache did not serve, what it would have saved, and why."""
        for turn in turns:
            usage, price, previous, parts = turn.model.usage, turn.price, turn.previous, self._parts.get(turn)
            if not (parts and usage and price and previous and usage.knows_cache) or turn in self._wasted:
                continue
            is_warm = turn.span.start - previous.span.start <= CACHE_LIFETIME
            missed = parts.repeated - usage.cache_read
            if not is_warm or previous.model.model != turn.model.model or price.cached_input >= price.input:
                continue
            if parts.repeated >= MIN_CACHED_PROMPT and missed > CACHE_SLACK:
                # Large results count as their own saving.
                missed -= sum([result.tokens_within(usage.cache_read, parts.repeated) for result in parts.results])
                usd = missed * (_fresh_rate(price, usage) - price.cached_input)
                if price.cache_write and not usage.cache_write:  # a cache must be paid to take the tokens
                    unwritten = parts.repeated - self._parts.get(previous, NO_PARTS).repeated
                    usd -= min(unwritten, missed) * (price.cache_write - price.input)
                yield missed, usd / MILLION, first_change(previous.model.prefix, turn.model.prefix)

    def _large_results(self, turns: Sequence[Turn]) -> tuple[LargeResults, ...]:
        by_tool: dict[str, LargeResults] = {}
        for turn in turns:
            if not (usage := turn.model.usage):
                continue
            price = turn.price or FREE
            for result in self._parts.get(turn, NO_PARTS).results:
                cached = result.tokens_within(0, usage.cache_read)
                usd = (cached * price.cached_input + (result.tokens - cached) * _fresh_rate(price, usage)) / MILLION
                is_resent = turn is not result.first_read_by and turn not in self._wasted
                known = by_tool.get(result.call.name) or LargeResults(result.call.name)
                by_tool[known.tool] = LargeResults(
                    known.tool,
                    max(known.largest_tokens, result.tokens),
                    known.sent_tokens + result.tokens,
                    known.usd + usd,
                    known.resent_usd + is_resent * usd,
                )
        return tuple(sorted(by_tool.values(), key=lambda results: (-results.usd, -results.sent_tokens)))


def fixed_tokens(prefix: Prefix, usage: Usage) -> tuple[int, int]:
    """Of the system prompt and of the tool definitions, estimated from their length."""
    system = min(prefix.system_size // CHARACTERS_A_TOKEN, usage.input)
    return system, min(prefix.tools_size // CHARACTERS_A_TOKEN, usage.input - system)


def _first_miss_usd(turn: Turn) -> float:
    usage, price, prefix = turn.model.usage, turn.price, turn.model.prefix
    if not (usage and price and prefix and usage.knows_cache):
        return 0.0
    opening = sum(fixed_tokens(prefix, usage))
    missed = opening - usage.cache_read
    # The opening's tokens are an estimate, so a cache that served half of them has served them all.
    is_missed = opening >= MIN_CACHED_PROMPT and missed > opening / 2
    return is_missed * missed * (_fresh_rate(price, usage) - price.cached_input) / MILLION


def _fresh_rate(price: Price, usage: Usage) -> float:
    """What the call paid for the tokens that no cache served. Writing them to one can cost more."""
    fresh = usage.input - usage.cache_read
    if price.cache_write is None or fresh <= 0:
        return price.input
    return price.input + (price.cache_write - price.input) * min(usage.cache_write / fresh, 1)
