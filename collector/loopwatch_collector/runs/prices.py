"""List prices from genai-prices' bundled data, under the names that clouds and gateways give models."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, partial

import genai_prices
from genai_prices.types import ModelPrice, TieredPrices
from msgspec.structs import asdict, astuple

from loopwatch_collector.extract.token_counts import FROM_CACHE
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.price import Price

SLOT = 1800  # seconds; some prices change by the half hour
MAX_SLOT = 2**32 // SLOT
_BEDROCK_ID = re.compile(r"(?:[a-z-]{2,6}\.)?(?:anthropic|amazon|meta|mistral|cohere|ai21|deepseek|openai|qwen)\.")
_DECORATION = re.compile(r"^(?:[a-z-]{2,6}\.)?(?:anthropic|openai)\.|-v\d+(?::\d+)?$|@(?:\d+|latest|default)$")
_SELF_HOSTED = ("ollama", "vllm", "llama.cpp", "llama_cpp", "llamacpp", "lm_studio", "lmstudio")
_OLLAMA_TAG = re.compile(r":(?:\d+(?:\.\d+)?b\b|latest$)")  # as in `deepseek-r1:7b`
_OPENROUTER_VARIANT = re.compile(r"^(?:openrouter/)?([^/:]+/[^/:]+:[a-z]+)$")  # as in `openai/gpt-4o:extended`
_DETAILS = slice(4, Usage.__struct_fields__.index("reasoning"))  # what a flat `Price` may not know
_NO_DETAILS = astuple(Usage())[_DETAILS]
# genai-prices' ids, by the first word of a provider's name, where it would find no list or the wrong one.
_SELLERS = {"az": "azure", "azure": "azure", "gcp": "google", "x": "x-ai", "togetherai": "together"}


@dataclass(frozen=True, eq=False)
class _Rates:
    by_length: list[tuple[int, Price]]  # the input tokens past which each applies, highest first
    listed: ModelPrice | None = None  # None for a price from the settings, which holds for every call


class PriceList:
    def __init__(self, overrides: Mapping[str, Price] | None = None) -> None:
        self._overrides = {name.lower(): price for name, price in (overrides or {}).items()}
        # genai-prices takes 0.1 ms a call, more than all else that is done with a span.
        self._rates = lru_cache(maxsize=4096)(self._look_up)

    def cost(self, model: str, provider: str, usage: Usage | None, at_ns: int) -> float | None:
        """None when the tokens or the price are unknown."""
        return self.cost_and_price(model, provider, usage, at_ns)[0]

    def cost_and_price(
        self, model: str, provider: str, usage: Usage | None, at_ns: int
    ) -> tuple[float | None, Price | None]:
        """With the rates for text that applied to the call."""
        if usage is None:
            return None, None
        rates = self._rates(model, provider, usage.tier, min(at_ns // 10**9 // SLOT, MAX_SLOT))
        if usage == FROM_CACHE:
            return 0.0, None
        if rates is None:
            return None, None
        for start, price in rates.by_length:
            if usage.input > start:
                is_flat = rates.listed is None or astuple(usage)[_DETAILS] == _NO_DETAILS
                cost = price.cost(usage) if is_flat else _detailed_cost(rates, usage)
                return cost, None if cost is None else price
        return None, None

    def is_overridden(self, model: str) -> bool:
        """Whether the settings give its price."""
        return self._override(model.strip().lower(), "") is not None

    def _override(self, model: str, provider: str) -> Price | None:
        for name, _ in _spellings(model, provider):
            for spelled in (name, re.sub(r"-(?:\d{4}-\d\d-\d\d|\d{8})$", "", name)):
                if spelled in self._overrides:
                    return self._overrides[spelled]
        return None

    def _look_up(self, model: str, provider: str, tier: str, slot: int) -> _Rates | None:
        model, provider = model.strip().lower(), provider.lower()
        if price := self._override(model, provider):
            return _Rates([(-1, price)])
        spellings = list(_spellings(model, provider))
        if not model or any(name in f"{provider} {model.rpartition('/')[0]}" for name in _SELF_HOSTED):
            return None
        if _OLLAMA_TAG.search(model):
            return None
        if model.endswith(":free"):
            return _Rates([(-1, Price(0, 0))])
        if variant := _OPENROUTER_VARIANT.match(model):  # the maker's own price is not the variant's
            spellings = [(variant[1], "openrouter")]
        found = _list_price(spellings, tier, datetime.fromtimestamp(slot * SLOT, UTC) if slot else None)
        if found is None:
            return None
        rates = [found.input_mtok, found.output_mtok, found.cache_read_mtok, found.cache_write_mtok]
        rates.append(found.requests_kcount)
        if not any(rates) and str(found):  # it is sold by the second or the image
            return None
        starts = {step.start for rate in rates if isinstance(rate, TieredPrices) for step in rate.tiers}
        return _Rates([(start, _price_past(start, rates)) for start in sorted({-1, *starts}, reverse=True)], found)


def _list_price(spellings: list[tuple[str, str | None]], tier: str, when: datetime | None) -> ModelPrice | None:
    for name, seller in spellings:
        calculate = partial(
            genai_prices.calc_price, genai_prices.Usage(), name, provider_id=seller, genai_request_timestamp=when
        )
        try:
            standard = calculate().model_price
        except LookupError:
            continue
        if not tier:
            return standard
        # genai-prices answers with the standard price for a tier that it doesn't know.
        varied = calculate(price_context=dict.fromkeys(("service_tier", "speed", "processing"), tier)).model_price
        return None if varied == standard else varied
    return None


@lru_cache(maxsize=16_384)  # a run is priced again whenever it grows
def _detailed_cost(rates: _Rates, usage: Usage) -> float | None:
    listed, counts = rates.listed, asdict(usage)
    assert listed is not None
    del counts["tier"], counts["reasoning"], counts["reports_no_hits"]
    lacks_rate = (
        (usage.cache_write_1h and listed.cache_write_1h_mtok is None)
        or (usage.web_searches and listed.web_searches_kcount is None)
        or (usage.storage_searches and listed.storage_searches_kcount is None)
    )
    if counts.pop("unclassified") or lacks_rate:
        return None
    units = {name if name.endswith("searches") else f"{name}_tokens": value for name, value in counts.items()}
    try:
        return float(listed.calc_price(genai_prices.Usage(**units))["total_price"])
    except ValueError:  # the parts don't fit into their totals
        return None


def _price_past(start: int, rates: list[Decimal | TieredPrices | None]) -> Price:
    def flat(rate: Decimal | TieredPrices | None) -> float | None:
        if isinstance(rate, TieredPrices):
            rate = next((tier.price for tier in reversed(rate.tiers) if tier.start <= start), rate.base)
        return None if rate is None else float(rate)

    input_rate, output_rate, cache_read, cache_write, a_thousand_calls = map(flat, rates)
    return Price(input_rate or 0.0, output_rate or 0.0, cache_read, cache_write, (a_thousand_calls or 0) / 1000)


def _spellings(model: str, provider: str) -> Iterator[tuple[str, str | None]]:
    """(model, provider) to try, the most exact first. The reported provider may be a framework, or just the API."""
    yield from ((model, seller) for seller in _sellers(provider))
    prefix, _, rest = model.partition("/")
    if rest:
        yield from ((rest, seller) for seller in _sellers(prefix))
    bare = model.rpartition("/")[2]  # also Vertex's paths and Bedrock's ARNs
    if _BEDROCK_ID.match(bare):
        yield bare, "aws"
    elif bare != model:
        yield from ((bare, seller) for seller in _sellers(provider))
    if "@" in bare:
        yield bare, "google"
    yield bare, None
    if bare.startswith("gpt-35"):
        yield bare, "azure"
    yield _DECORATION.sub("", bare), None
    if rest:
        yield model, "openrouter"


def _sellers(provider: str) -> list[str]:
    """Senders add the product or the API to the seller's name: `azure.ai.inference`, `fireworks_ai`, `groq.chat`."""
    first_word = re.split(r"[._]", provider)[0]
    names = [_SELLERS[first_word]] if first_word in _SELLERS else [provider, first_word]
    return [name for name in dict.fromkeys(names) if name]
