"""Tells the ids that a provider draws at random from those that it counts or derives from the tool's name."""

import re
from functools import lru_cache

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_TOKEN = re.compile(r"[A-Za-z0-9]{8,}")
_WORDS_AND_COUNTER = re.compile(r"[A-Za-z]?[a-z]*(?:[A-Z][a-z]+)*\d*")
# Ollama draws eight letters and digits, and xAI eight digits.
_SHORT_RANDOM = re.compile(r"call_(?!.*(?:tool|func|call|test))[a-z0-9]{8}")
LONG_TOKEN = 20  # no counter or word is this long
PADDING = "00000"
_PREFIX_AND_LONG_TOKEN = re.compile(rf"[a-z]+_[A-Za-z0-9]{{{LONG_TOKEN},}}")


@lru_cache(maxsize=32_768)
def is_random(call_id: str, tool: str = "") -> bool:
    """`call_Jq3f…` and UUIDs are random. `call_0`, `gem_get_user_0`, `functions.search:3` and `` are not."""
    if len(tool) > 3:
        call_id = call_id.replace(tool, " ")
    if _PREFIX_AND_LONG_TOKEN.fullmatch(call_id) and PADDING not in call_id and len(set(call_id[-LONG_TOKEN:])) > 4:
        return True  # the usual case
    if _SHORT_RANDOM.fullmatch(call_id) and PADDING not in call_id:
        return True
    for token in _TOKEN.findall(call_id):
        if len(token) >= LONG_TOKEN:
            if PADDING * 2 not in token and len(set(token)) > 4:
                return True
        elif PADDING not in token and not _WORDS_AND_COUNTER.fullmatch(token):
            return True
    return _UUID.search(call_id) is not None and PADDING * 2 not in call_id
