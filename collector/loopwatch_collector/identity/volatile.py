"""Takes out of a result what changes from call to call without meaning anything."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, parse

_VOLATILE_NAME = (
    r"(?:time_?stamp(?:_?(?:ms|ns|utc))?|ts|now"
    r"|(?:server|current|request|response|query|search|execution|processing|run)_?time(?:_?(?:ms|s))?"
    r"|(?:generated|fetched|checked|retrieved|queried|requested|served)_?at"
    r"|(?:ms|took|elapsed|duration|latency|time_?taken)(?:_?time)?(?:_?(?:ms|us|ns|s|secs?|seconds|millis))?"
    r"|(?:x[-_])?(?:(?:amzn?|ms|goog)[-_])?(?:request|req|query|trace|span|correlation|ray)[-_ ]?id"
    r"|(?:attempts?|retry|retries|tries)(?:_?(?:count|number|no))?)"
)
EPOCH_SECONDS = 10**9
_NAME = re.compile(_VOLATILE_NAME, re.IGNORECASE)
# The first digit stands apart, so that the search can skip to it.
_TIMES = re.compile(
    r"\d(?:\d{3}-\d\d-\d\d[t ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:z|[+-]\d\d:?\d\d)?"
    r"|(?<![\d:]\d)\d:\d\d:\d\d(?:[.,]\d+)?(?![\d:])"
    r"|(?<![\w.]\d)\d{0,8}(?:\.\d{1,9})? ?(?:ms|µs|ns|s|secs?|seconds?|milliseconds?)\b)"
)
# Only the start of a word is tried, and the names only where a colon or an equals sign follows.
_LABELLED = re.compile(
    r"\b(?=\w)(?:"
    rf"(?=[\w-]{{1,40}}+(?: id)?[\"']? ?[:=]){_VOLATILE_NAME}[\"']? ?[:=] ?[\"']?[\w.:+-]{{1,80}}"
    r"|(?:attempt|retry|try|failure) ?#?\d{1,6}(?: ?(?:of|/) ?\d{1,6})?"
    r"|\d{1,6}(?:st|nd|rd|th)? (?:attempts?|retry|retries|tries)\b"
    r"|request[ _-]?id [\w-]{1,80}|req_\w{8,80}|at 0x[0-9a-f]{6,16}"
    r"|(?<=\[)ref=\w{1,20}(?=\])|(?<=\s@)e\d{1,6}|uid=\d{1,6}_\d{1,6})"  # a browser's handles on the elements of a page
)
# Plain substring tests are many times faster than the patterns, and most text has none of these.
_LABEL_HINTS = (
    "time", "ts", "now", "_at", "edat", "took", "elapsed", "duration", "latency", "req", "trace", "span",
    "correlation", "ray", "attempt", "tr", "failure", "0x", "[ref=", "uid=", "@e",
)  # fmt: skip
_DIGIT_OR_ID = re.compile(r"\d|[iI][dD][\"']? ?[:=]")


def without_volatile_words(text: str) -> str:
    """In lower case if anything was taken out, and otherwise the same object. No match reaches across lines."""
    if _DIGIT_OR_ID.search(text):
        lowered = text.lower()
        stripped = _TIMES.sub("", lowered)
        if any(hint in stripped for hint in _LABEL_HINTS):
            stripped = _LABELLED.sub("", stripped)
        if len(stripped) != len(lowered):
            return stripped
    return text


def stable_text(text: str) -> str:
    text = without_volatile_words(text.strip())
    return "\n".join(sorted(text.splitlines())) if "\n" in text else text


@lru_cache(maxsize=4096)
def _is_volatile(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _is_volatile_field(name: str, value: Any) -> bool:
    if name in ("time", "at") and isinstance(value, int | Decimal) and value > EPOCH_SECONDS:
        return True
    return len(name) <= 40 and _is_volatile(name)


def stable_form(value: Any) -> Any:
    """A JSON value without timestamps, durations, request ids, attempt counters, element refs and item order."""
    if isinstance(value, str):
        inner = parse(value) if value.startswith(("{", "[")) else NOT_JSON
        return stable_text(value) if inner is NOT_JSON else canonical_json(stable_form(inner)).decode()
    if isinstance(value, dict):
        return {name: stable_form(item) for name, item in value.items() if not _is_volatile_field(name, item)}
    if isinstance(value, list):
        return sorted(map(stable_form, value), key=canonical_json)
    return value
