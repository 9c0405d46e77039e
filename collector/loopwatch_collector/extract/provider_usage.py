"""The names in the usage objects of OpenAI, Anthropic, Gemini, Bedrock, DeepSeek, LangChain and DSPy."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from loopwatch_collector.extract.token_counts import Counts, count, counts_in, spellings, tier_of
from loopwatch_collector.extract.values import dict_of, first_of, text_of

MAX_DEPTH = 3
_UNBILLED_REGIONS = (None, "", "global", "not_available")  # Anthropic charges more to keep inference in one country
# As `_plain` spells them.
_BESIDE_INPUT = ("cache_read_input_tokens", "cache_creation_input_tokens", "cache_write_input_tokens")
_NAMES = spellings(
    input="input_tokens input_token_count",
    output="output_tokens output_token_count",
    total="total_tokens total_token_count",
    tool_input="tool_use_input_token_count",
    reasoning="thoughts_token_count reasoning_tokens output.reasoning_tokens output.reasoning",
    cache_read="cache_read_input_tokens cached_content_token_count cached_tokens input_cache_hit_tokens "
    "cache_read_tokens input.cached_tokens input.cache_read input.priority_cache_read input.flex_cache_read",
    cache_write="cache_creation_input_tokens cache_write_input_tokens input.cache_creation input.cache_write_tokens "
    "input.cache_creation_tokens cache_write_tokens",
    cache_write_5m="cache_creation.ephemeral_5m_input_tokens input.ephemeral_5m_input_tokens",
    cache_write_1h="cache_creation.ephemeral_1h_input_tokens input.ephemeral_1h_input_tokens cache_details.1h "
    "input.cache_creation.ephemeral_1h_input_tokens",
    input_audio="input.audio_tokens input.audio input_audio_tokens",
    input_image="input.image_tokens input.image",
    input_video="input.video_tokens input.video",
    cache_audio_read="cache.audio input.cached.audio_tokens",
    cache_image_read="cache.image input.cached.image_tokens",
    output_audio="output.audio_tokens output.audio output_audio_tokens",
    output_image="output.image_tokens output.image",
    output_video="output.video_tokens output.video",
    web_searches="server_tool_use.web_search_requests",
)


def provider_counts(usage: dict[str, Any]) -> tuple[Counts, bool]:
    """With whether the input leaves out the cached tokens, as Anthropic's and Bedrock's does."""
    flat = dict(_flattened(usage, "", 1))
    counts = counts_in(flat, _NAMES)
    if "thoughts_token_count" in flat:  # Gemini's never counts as output
        counts["thoughts"] = counts.pop("reasoning", 0)
    if "input_token_count" in flat and "total_token_count" in flat:  # Gemini leaves out each count that is zero
        counts.setdefault("cache_read", 0)
    return counts, any(map(flat.get, _BESIDE_INPUT)) and "prompt_tokens" not in usage


def provider_tier(usage: dict[str, Any], reply: dict[str, Any]) -> str:
    tier = first_of(reply, "service_tier", "serviceTier") or first_of(
        usage, "service_tier", "traffic_type", "trafficType"
    )
    region = usage.get("inference_geo")
    return tier_of(dict_of(tier).get("type", tier), usage.get("speed"), region not in _UNBILLED_REGIONS and region)


def _flattened(usage: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in usage.items():
        if not value and (value != 0 or "ache" not in key):  # only a cache's zero tells something
            continue
        name = prefix + _plain(key[:64])
        if isinstance(value, dict):
            yield from _flattened(value, f"{name}.", depth + 1) if depth < MAX_DEPTH else ()
        elif isinstance(value, list):  # Gemini lists a count for each modality, and Bedrock for each cache lifetime
            for part in map(dict_of, value):
                kind = text_of(first_of(part, "modality", "ttl")).lower().rpartition(".")[2]
                yield f"{name}.{kind}", count(first_of(part, "token_count", "tokenCount", "inputTokens"))
        else:
            yield name, value


@lru_cache(maxsize=512)
def _plain(key: str) -> str:
    """`promptTokensDetails` and `input_token_details` both become `input`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    name = re.sub(r"completion|candidates|^response", "output", name.replace("prompt", "input"))
    return re.sub(r"_tokens?_details$", "", name)
