"""Splits a call's arguments into how they are worded and what they name.

`{"query": "refund rules for Acme", "year": 2024}` has the words "refund rules for acme", and names Acme and the year.
Other words for the same names are a rewording. Another name is other work, however alike the words are.
"""

import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.identity.sketches import MAX_MINHASHES, words_of

MIN_WORDS = 3  # in a field that is not known to hold free text; two are as likely a person or a city
_FREE_TEXT = re.compile(r"(?:^|_)(?:q|query|queries|question|search|keywords?|key_words|terms?|prompt)$", re.IGNORECASE)
_PROGRAM = re.compile(r"(?:^|_)(?:commands?|cmd|code|script|source|sql|expression|function|js)$", re.IGNORECASE)
_SQL = re.compile(r"\s*(?:(?:SELECT|WITH|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|SHOW|PRAGMA) |select .{1,200} from )")
# Fields that say nothing of what is asked for: fresh handles and ids, limits and timeouts.
_IGNORED_FIELDS = re.compile(
    r"(?:element_?)?(?:ref|uid|handle)|coordinates?|nonce|(?:request|snapshot)_?id|idempotency_?key"
    r"|(?:top_?)?k|limit|(?:max|num|n)_?results|timeout(?:_?(?:ms|s|seconds))?",
    re.IGNORECASE,
)
_COMMENTS = frozenset({"explanation", "reason", "reasoning", "thought", "rationale", "justification"})
_ADDRESS = re.compile(r"://[^\s'\"<>)]+")
_TOKEN = re.compile(r"\w+(?:[@/.:-]{1,3}\w+)*", re.ASCII)
_FILE_OR_ID = re.compile(r"/|[A-Za-z][_-]?\d|\d[A-Za-z]{2}|\.[a-z]{1,4}$")
_IDENTIFIER = re.compile(r"[\d_@/.]|[a-z][A-Z]")
_CAPITALISED = re.compile(r"(?<=[^\s.!?:] )[^\w\s]{0,2}((?![a-z])[^\W\d_]{2,})")


class Wording(NamedTuple):
    """The free text of a call's arguments, and the names in them."""

    words: list[bytes]
    names: list[bytes]
    is_program: bool


def wording_of(arguments: Any) -> Wording:
    words: list[bytes] = []
    names: set[str] = set()
    settings: list[Any] = []
    is_program = False
    for field, value in _leaves("", _without_comments(arguments)):
        if not isinstance(value, str) or not (own := _free_text(field, value)):
            settings += [] if _IGNORED_FIELDS.fullmatch(field) else [field, value]
            continue
        words += filterfalse(bytes.isdigit, own)
        if _PROGRAM.search(field) or _SQL.match(value):
            is_program = True
            names.update(_ADDRESS.findall(value) or filter(_FILE_OR_ID.search, _TOKEN.findall(value)))
        else:
            names.update(filter(_IDENTIFIER.search, _TOKEN.findall(value)), _proper_nouns(value, len(own)))
    named = [canonical_json(name) for name in sorted(names)]
    if len(named) >= MAX_MINHASHES:
        named = [b"".join(named)]  # a sample could miss the one that changed
    return Wording(words, [*named, canonical_json(settings)], is_program)


def _without_comments(arguments: Any) -> Any:
    """Some tools ask the model why it calls them. That changes nothing about the call."""
    if not isinstance(arguments, dict):
        return arguments
    comments = _COMMENTS | {"description"} if "command" in arguments else _COMMENTS
    return {name: value for name, value in arguments.items() if name not in comments} or arguments


def _leaves(field: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name in sorted(value):
            yield from _leaves(name, value[name])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(field, item)
    else:
        yield field, value


def _free_text(field: str, value: str) -> list[bytes]:
    """The words of a value that is free text. A name or an id gives none."""
    is_known = _FREE_TEXT.search(field)
    if value.isascii() and value.count(" ") < (1 if is_known or _PROGRAM.search(field) else MIN_WORDS - 1):
        return []
    words = words_of(value.encode(errors="ignore"))
    return words if len(words) >= (2 if is_known else MIN_WORDS) else []


def _proper_nouns(text: str, length: int) -> list[str]:
    """There are none if over half the words are capitalised, as in a title or in German."""
    found = [word for word in _CAPITALISED.findall(text) if word[0].isupper()]
    return found if 2 * len(found) <= length else []
