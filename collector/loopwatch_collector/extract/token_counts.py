"""Makes one `Usage` of the counts that a sender reports, whichever of them it leaves out of its totals."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from loopwatch_collector.model.facts import Usage

MAX_TOKENS = 2**40
# Of an answer from a cache, whose span repeats the counts of the call that filled it. No other call has only zeros.
FROM_CACHE = Usage()
# By the fields of `Usage`, and also "total", "cache_write_5m", "tool_input" and "thoughts", which is reasoning that
# `output` leaves out.
Counts = dict[str, int]

_STANDARD_TIERS = {"", "auto", "default", "standard", "standard_only", "normal", "on_demand", "unspecified"}
_TIER = re.compile(r"[a-z_]{1,32}")
_THINKS_APART = re.compile(r"gemini|gemma|grok", re.IGNORECASE)
_SPEAKS_OR_DRAWS = re.compile(r"audio|realtime|image|transcribe|\blive\b", re.IGNORECASE)


def count(value: Any) -> int:
    if type(value) is not int:
        try:
            value = int(float(value or 0))
        except (TypeError, ValueError, OverflowError):
            return 0
    return value if 0 <= value <= MAX_TOKENS // 8 else 0


def spellings(prefix: str = "", /, **names: str) -> dict[str, str]:
    """From each count's names, with spaces between them, to a table for `counts_in`."""
    return {prefix + name: field for field, listed in names.items() for name in listed.split()}


def counts_in(source: Mapping[str, Any], table: dict[str, str]) -> Counts:
    """Zeros are left out, but for a reported zero of cached tokens. Of two names for one count, the higher wins."""
    counts: Counts = {}
    for name in table.keys() & source.keys():
        if (value := count(source[name])) > counts.get(table[name], 0):
            counts[table[name]] = value
        elif table[name] == "cache_read" and source[name] in (0, "0"):
            counts.setdefault("cache_read", 0)
    return counts


def tier_of(*reported: Any) -> str:
    """From a service tier, a speed and the like. No price list has two together, so such a call is unpriced."""
    tier = ""
    for value in reported:
        if value and isinstance(value, str):
            name = value.lower().removeprefix("on_demand_").removeprefix("traffic_type_").removeprefix("service_tier_")
            if name not in _STANDARD_TIERS:
                tier += ("+" if tier else "") + (name if _TIER.fullmatch(name) else "other")
    return tier


def usage_from(counts: Counts, model: str = "", tier: str = "", *, cache_apart: bool = False) -> Usage | None:
    """Uses up `counts`. None when nothing was counted: a stream without usage reports zeros, and was not free.

    The conventions count cached tokens inside the input and reasoning inside the output, but many senders pass on
    their provider's own numbers. That shows as a part that exceeds its whole, or a total that is too high.
    """
    take = counts.pop
    given, output, reasoning = take("input", 0) + take("tool_input", 0), take("output", 0), take("reasoning", 0)
    reports_no_hits = counts.get("cache_read") == 0
    read, thoughts = take("cache_read", 0), take("thoughts", 0)
    output += thoughts
    written = max(take("cache_write", 0), take("cache_write_5m", 0) + counts.get("cache_write_1h", 0))
    cached, total = read + written, take("total", 0)
    if not (given or output or cached):
        return None
    if cached and (cache_apart or given < cached or total - given - output in (cached, cached + reasoning)):
        given += cached
    surplus = max(0, total - given - output)
    if surplus and (surplus == reasoning or _THINKS_APART.search(model)):
        output, reasoning, surplus = output + surplus, max(reasoning, surplus), 0
    elif reasoning > output:
        output, surplus = output + reasoning, max(0, surplus - reasoning)
    counts["reasoning"] = min(max(reasoning, thoughts), output)
    return Usage(
        given, output, read, written, **counts, tier=tier, unclassified=surplus > 0, reports_no_hits=reports_no_hits
    )


def checked_for_media(usage: Usage | None, model: str) -> Usage | None:
    """Audio and images cost up to thirteen times as much as text, so totals alone can't price a model made for them."""
    if usage is None or not _is_for_media(model) or not (usage.input or usage.output):
        return usage
    is_split = usage.input_audio or usage.output_audio or usage.output_image
    return usage if is_split else replace(usage, unclassified=True)


@lru_cache(maxsize=256)
def _is_for_media(model: str) -> bool:
    return _SPEAKS_OR_DRAWS.search(model) is not None
