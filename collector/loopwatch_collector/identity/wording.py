"""Splits a call's arguments into how they are worded and what they name.

`{"query": "refund rules for Acme", "year": 2024}` has the words "refund rules for acme", and names Acme and the year.
Other words for the same names are a rewording. Another name is other work, however alike the words are.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Any, NamedTuple

from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.identity.sketches import MAX_MINHASHES, words_of

MIN_WORDS = 3  # in a field that is not known to hold free text; two are as likely a person or a city
MAX_NAME_WORDS = 3
_FREE_TEXT = re.compile(r"(?:^|_)(?:q|query|queries|question|search|keywords?|key_words|terms?|prompt)$", re.IGNORECASE)
PATTERN_FIELDS = ("pattern", "regex")
_PROGRAM = re.compile(
    r"(?:^|_)(?:commands?|cmd|keystrokes|code|script|source|sql|expression|function|js)$", re.IGNORECASE
)
_SQL = re.compile(r"\s*(?:(?:SELECT|WITH|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|SHOW|PRAGMA) |select .{1,200} from )")
# Fields that say nothing of what is asked for: fresh handles and ids, limits and timeouts.
_IGNORED_FIELDS = re.compile(
    r"(?:element_?)?(?:ref|uid|handle)|coordinates?|nonce|(?:request|snapshot)_?id|idempotency_?key"
    r"|(?:top_?)?k|limit|(?:max|num|n)_?results|timeout(?:_?(?:ms|s|seconds))?",
    re.IGNORECASE,
)
# Some tools ask the model why it calls them. That changes nothing about the call.
REMARKS = frozenset({"explanation", "reason", "reasoning", "thought", "rationale", "justification", "why"})
REMARKS_BESIDE_COMMAND = REMARKS | {"description", "title", "summary", "comment", "intent", "purpose"}
# These hold prose even where it is a word or two.
_PROSE = re.compile(r"(?:^|_)(?:body|message|text|content|subject|notes?|memo|comment|description|summary|reason)$")
_QUERY_STRING = re.compile(r"(https?://[^\s'\"<>)?#]++)(?:[?#][^\s'\"<>)]*+)?")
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
    prose_fields: list[str]  # at the top level


def wording_of(arguments: Any) -> Wording:
    words: list[bytes] = []
    names: set[str] = set()
    settings: list[Any] = []
    is_program = False
    top_level = arguments if isinstance(arguments, dict) else {}
    prose = {name for name, value in top_level.items() if isinstance(value, str) and _is_named_as_prose(name)}
    for field, value in _leaves("", _without_remarks(arguments)):
        if not isinstance(value, str) or not (own := _free_text(field, value)):
            settings += [] if _IGNORED_FIELDS.fullmatch(field) else [field, _without_query_strings(value)]
            continue
        words += filterfalse(bytes.isdigit, own)
        if _PROGRAM.search(field) or _SQL.match(value):
            is_program = True
            addresses = _ADDRESS.findall(_without_query_strings(value))
            names.update(addresses or filter(_FILE_OR_ID.search, _TOKEN.findall(value)))
        else:
            prose.update([field] if top_level.get(field) is value else [])
            names.update(filter(_IDENTIFIER.search, _TOKEN.findall(value)), _proper_nouns(value, len(own)))
    named = [canonical_json(name) for name in sorted(names)]
    if len(named) >= MAX_MINHASHES:
        named = [b"".join(named)]  # a sample could miss the one that changed
    return Wording(words, [*named, canonical_json(settings)], is_program, sorted(prose))


@lru_cache(maxsize=4096)
def _is_named_as_prose(field: str) -> bool:
    return field in REMARKS or _PROSE.search(field) is not None


def _without_query_strings(value: Any) -> Any:
    """An address with another parameter names the same place. Its result shows whether the parameter mattered."""
    return _QUERY_STRING.sub(r"\1", value) if isinstance(value, str) and "://" in value else value


def _without_remarks(arguments: Any) -> Any:
    if not isinstance(arguments, dict):
        return arguments
    remarks = REMARKS_BESIDE_COMMAND if "command" in arguments or "cmd" in arguments else REMARKS
    return {name: value for name, value in arguments.items() if name not in remarks} or arguments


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
    if field in PATTERN_FIELDS:
        return words_of(value.encode(errors="ignore"))
    is_known = _FREE_TEXT.search(field)
    if value.isascii() and value.count(" ") < (1 if is_known or _PROGRAM.search(field) else MIN_WORDS - 1):
        return []
    words = words_of(value.encode(errors="ignore"))
    return words if len(words) >= (2 if is_known else MIN_WORDS) else []


def _proper_nouns(text: str, length: int) -> list[str]:
    """There are none if over half the words are capitalised, as in a title or in German, unless it is one name."""
    if length <= MAX_NAME_WORDS and text.istitle():
        return [text]
    found = [word for word in _CAPITALISED.findall(text) if word[0].isupper()]
    return found if 2 * len(found) <= length else []
