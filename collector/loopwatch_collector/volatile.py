"""Takes out of a result what changes from call to call without meaning anything."""

import re
from functools import lru_cache
from typing import Any

from loopwatch_collector.jsontext import spell

_VOLATILE_NAME = (
    r"(?:time_?stamp|ts|now|(?:server|current|request|response|query|execution|processing|run)_?time(?:_?(?:ms|s))?"
    r"|(?:generated|fetched|checked|retrieved|queried|requested|served)_?at"
    r"|(?:took|elapsed|duration|latency|time_?taken)(?:_?time)?(?:_?(?:ms|us|ns|s|secs?|seconds|millis))?"
    r"|(?:x[-_])?(?:request|req|trace|span|correlation)[-_ ]?id"
    r"|(?:attempts?|retry|retries|tries)(?:_?(?:count|number|no))?)"
)
_NAME = re.compile(_VOLATILE_NAME, re.IGNORECASE)
_TIMES = re.compile(
    r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:z|[+-]\d\d:?\d\d)?"
    r"|(?<![\d:])\d\d:\d\d:\d\d(?:[.,]\d+)?(?![\d:])"
    r"|(?<![\w.])\d{1,9}(?:\.\d{1,9})? ?(?:ms|µs|ns|s|secs?|seconds?|milliseconds?)\b"
)
_LABELLED = re.compile(
    rf"\b{_VOLATILE_NAME}[\"']? ?[:=] ?[\"']?[\w.:+-]{{1,80}}"
    r"|\b(?:attempt|retry|try|failure) ?#?\d{1,6}(?: ?(?:of|/) ?\d{1,6})?"
    r"|\b\d{1,6}(?:st|nd|rd|th)? (?:attempts?|retry|retries|tries)\b"
    r"|\brequest[ _-]?id [\w-]{1,80}|\breq_\w{8,80}|\bat 0x[0-9a-f]{6,16}"
)
# Plain substring tests are many times faster than the patterns, and most text has none of these.
_LABEL_HINTS = (
    "time", "ts", "now", "_at", "edat", "took", "elapsed", "duration", "latency", "req", "trace", "span",
    "correlation", "attempt", "tr", "failure", "0x",
)  # fmt: skip
_DIGIT_OR_ID = re.compile(r"\d|[iI][dD][\"']? ?[:=]")


def text_gist(text: str) -> str:
    text = text.strip()
    if _DIGIT_OR_ID.search(text):
        lowered = text.lower()
        stripped = _TIMES.sub("", lowered)
        if any(hint in stripped for hint in _LABEL_HINTS):
            stripped = _LABELLED.sub("", stripped)
        if len(stripped) != len(lowered):
            text = stripped
    return "\n".join(sorted(text.splitlines())) if "\n" in text else text


@lru_cache(maxsize=4096)
def _is_volatile(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def gist(value: Any) -> Any:
    """A JSON value without timestamps, durations, request ids, attempt counters and the order of items."""
    if isinstance(value, str):
        return text_gist(value)
    if isinstance(value, dict):
        return {name: gist(item) for name, item in value.items() if len(name) > 40 or not _is_volatile(name)}
    if isinstance(value, list):
        return sorted(map(gist, value), key=spell)
    return value
