"""List prices from genai-prices' bundled data, under the names that clouds and gateways give models."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache

import genai_prices
from genai_prices.types import TieredPrices

from loopwatch_collector.model.facts import Usage

MILLION = 1_000_000
SLOT = 1800  # seconds; some prices change by the half hour
LATEST_SLOT = 2**32 // SLOT
_BEDROCK_ID = re.compile(r"(?:[a-z-]{2,6}\.)?(?:anthropic|amazon|meta|mistral|cohere|ai21|deepseek|openai|qwen)\.")
_DECORATION = re.compile(r"^(?:[a-z-]{2,6}\.)?(?:anthropic|openai)\.|-v\d+(?::\d+)?$|@(?:\d+|latest|default)$")
_SELF_HOSTED = ("ollama", "vllm", "llama.cpp", "llama_cpp", "llamacpp", "lm_studio", "lmstudio")
_OLLAMA_TAG = re.compile(r":(?:\d+(?:\.\d+)?b\b|latest$)")  # as in `deepseek-r1:7b`
_GATEWAYS = {"bedrock": "aws", "bedrock_converse": "aws", "vertex_ai": "google", "gemini": "google"}


@dataclass(frozen=True)
class Price:
    """Dollars a million tokens. Cached tokens cost as much as other input unless they have a price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    a_call: float = 0.0  # dollars, whatever the tokens

    def cost(self, usage: Usage) -> float:
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        total = fresh * self.input + usage.cache_read * read + usage.cache_write * write + usage.output * self.output
        return total / MILLION + self.a_call


class PriceList:
    def __init__(self, overrides: Mapping[str, Price] | None = None) -> None:
        self._overrides = {name.lower(): price for name, price in (overrides or {}).items()}
        # genai-prices takes 0.1 ms a call, more than all else that is done with a span.
        self._tiers = lru_cache(maxsize=4096)(self._look_up)

    def cost(self, model: str, provider: str, usage: Usage | None, at_ns: int) -> float | None:
        """None when the tokens or the price are unknown."""
        if usage is None:
            return None
        for start, price in self._tiers(model, provider, min(at_ns // 10**9 // SLOT, LATEST_SLOT)):
            if usage.input > start:
                return price.cost(usage)
        return None

    def _look_up(self, model: str, provider: str, slot: int) -> list[tuple[int, Price]]:
        """(input tokens past which it applies, price), highest first."""
        spellings = list(_spellings(model.strip().lower(), provider.lower()))
        for name, _ in spellings:
            for spelled in (name, re.sub(r"-(?:\d{4}-\d\d-\d\d|\d{8})$", "", name)):
                if spelled in self._overrides:
                    return [(-1, self._overrides[spelled])]
        if not model or any(name in f"{provider} {model.rpartition('/')[0]}".lower() for name in _SELF_HOSTED):
            return []
        if _OLLAMA_TAG.search(model):
            return []
        when = datetime.fromtimestamp(slot * SLOT, UTC) if slot else None
        for name, seller in spellings:
            try:
                found = genai_prices.calc_price(
                    genai_prices.Usage(), name, provider_id=seller, genai_request_timestamp=when
                ).model_price
            except LookupError:
                continue
            rates = [found.input_mtok, found.output_mtok, found.cache_read_mtok, found.cache_write_mtok]
            rates.append(found.requests_kcount)
            if not any(rates) and str(found):  # it is sold by the second or the image
                return []
            starts = {tier.start for rate in rates if isinstance(rate, TieredPrices) for tier in rate.tiers}
            return [(start, _price_past(start, rates)) for start in sorted({-1, *starts}, reverse=True)]
        return []


def _price_past(start: int, rates: list[Decimal | TieredPrices | None]) -> Price:
    def flat(rate: Decimal | TieredPrices | None) -> float | None:
        if isinstance(rate, TieredPrices):
            rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
        return None if rate is None else float(rate)

    input_rate, output_rate, cache_read, cache_write, a_thousand_calls = map(flat, rates)
    return Price(input_rate or 0.0, output_rate or 0.0, cache_read, cache_write, (a_thousand_calls or 0) / 1000)


def _spellings(model: str, provider: str) -> Iterator[tuple[str, str | None]]:
    """(model, provider) to try, the most exact first. The reported provider may be a framework, or just the API."""
    if provider:
        yield model, provider
    prefix, _, rest = model.partition("/")
    if rest:
        yield rest, _GATEWAYS.get(prefix, prefix)
    bare = model.rpartition("/")[2]  # also Vertex's paths and Bedrock's ARNs
    if _BEDROCK_ID.match(bare):
        yield bare, "aws"
    elif provider and bare != model:
        yield bare, provider
    if "@" in bare:
        yield bare, "google"
    yield bare, None
    if bare.startswith("gpt-35"):
        yield bare, "azure"
    yield _DECORATION.sub("", bare), None
    if rest:
        yield model, "openrouter"
