"""Limits on what one run may spend."""

import logging
import time
from collections.abc import Mapping
from functools import cache

from loopwatch_collector.extract.replies import usage_of
from loopwatch_collector.model.facts import Usage

logger = logging.getLogger("loopwatch")
Prices = Mapping[str, Mapping[str, float]]


class BudgetLimits:
    """The configured limits, which all runs of a guard share."""

    def __init__(self, model_calls: int | None, tokens: int | None, usd: float | None, prices: Prices) -> None:
        for name, limit in (("max_model_calls", model_calls), ("max_tokens", tokens), ("max_usd", usd)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be above zero")
        self.model_calls, self.tokens, self.usd = model_calls, tokens, usd
        self.prices = None
        if usd is not None:
            try:
                from loopwatch_collector.model.price import Price
                from loopwatch_collector.runs.prices import PriceList
            except ImportError as missing:
                raise ImportError("max_usd needs Loopwatch's 'prices' extra: pip install '.[prices]'") from missing
            self.prices = PriceList({model: Price(**price) for model, price in prices.items()})


class RunBudget:
    """What one run has spent against its limits."""

    def __init__(self, limits: BudgetLimits) -> None:
        self._limits = limits
        self.model_calls = self.tokens = 0
        self.usd = 0.0
        self._uncounted = ""

    def record(self, model: str, provider: str, usage: Usage | None) -> None:
        self.tokens += usage.input + usage.output if usage else 0
        cost = self._cost(model, provider, usage) if usage else None
        self.usd += cost or 0
        if usage is None and (self._limits.tokens or self._limits.usd):
            warn_once(f"{model or 'the model'} reported no tokens, so the guard's budget can't count that call")
        elif cost is None and self._limits.usd:
            self._uncounted = model or "the model"

    def _cost(self, model: str, provider: str, usage: Usage) -> float | None:
        """A tier or a kind of token with no list price counts as standard text, which is no reason to end a run."""
        prices, as_text = self._limits.prices, usage_of(usage.input, usage.output, usage.cache_read, usage.cache_write)
        costs = (prices.cost(model, provider, counts, time.time_ns()) for counts in (usage, as_text) if prices)
        return next((cost for cost in costs if cost is not None), None)

    def spent(self) -> str | None:
        """The reason why the run may spend no more, or None."""
        limits = self._limits
        if limits.model_calls and self.model_calls >= limits.model_calls:
            return f"it reached its budget of {limits.model_calls:,} model calls"
        if limits.tokens and self.tokens >= limits.tokens:
            return f"it used {self.tokens:,} tokens, and its budget is {limits.tokens:,}"
        if limits.usd and self.usd >= limits.usd:
            return f"it spent ${self.usd:.4g}, and its budget is ${limits.usd:.4g}"
        if self._uncounted:  # an unknown price is not $0
            return f"{self._uncounted} has no list price, so max_usd can't be kept; give its price in `prices`"
        return None


@cache
def warn_once(text: str) -> None:
    logger.warning("Loopwatch: %s", text)
