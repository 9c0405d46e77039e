"""Hashes under which equal JSON values are equal, however they were spelled."""

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from hashlib import blake2b
from itertools import filterfalse
from typing import Any

from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, exact, parse
from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.identity.shell import command_in, only_inspects
from loopwatch_collector.identity.sketches import (
    LINE_END,
    MAX_MINHASHES,
    MAX_TEXT_LENGTH,
    MinhashPermutation,
    phrases_of,
    ranked_sketch,
    sketch,
    words_by_line,
    words_of,
)
from loopwatch_collector.identity.wording import REMARKS, REMARKS_BESIDE_COMMAND, wording_of
from loopwatch_collector.model.facts import Arguments, Outcome, Prefix

VERSION = "v1"
KEY_VARIABLE = "LOOPWATCH_HASH_KEY"
MAX_FIELDS = 32  # arguments with more top-level fields are compared whole
MAX_REMEMBERED_FACTS = 4096  # of arguments, and of results
DATA_KEY = "~"  # marks the digest of a key that is no parameter's name, such as an address, for a seal to hide
_PARAMETER = re.compile(r"(?=.{1,48}\Z)[$@]?[A-Za-z_][A-Za-z_-]*(?:[0-9][A-Za-z_-]*){0,3}")

# What instrumentors and scrubbers leave in place of a value. Two such values may have differed.
WITHHELD = re.compile(
    rb"__REDACTED__|[\[<](?:redacted|masked|elided|filtered|truncated|scrubbed due to)\b[^\]>]{0,60}[\]>]"
    rb'|"(?:REDACTED|\*{3,})"|\.\.\. ?\(?truncated\)?"',
    re.IGNORECASE,
)
_MAY_BE_WITHHELD = re.compile(rb"[<\[*]|\.\.\.|REDACTED")
# A whole command or a function call, and not the word in a sentence. Typing nothing is how a terminal is polled.
_SLEEP = re.compile(
    rb"""(?:["';&|(`]|\\n|\bdo|\bthen|^text:) *"""
    rb"""(?:sleep|Start-Sleep(?: -\w+)?)(?: |",")\d[\d.]*[smh]? *(?:["';&|)#`\\]|$)"""
    rb'|sleep\(\d|setTimeout\(\w+, ?\d{4}|"action":"wait"|"(?:keys|keystrokes|chars)":""'
)
_READING_METHODS = ("GET", "HEAD", "get", "head")
_DIGIT = re.compile(rb"\d")
_MAY_SLEEP = re.compile(rb'leep|"wait"|setTimeout|s":""')


def is_withheld(text: bytes) -> bool:
    return bool(_MAY_BE_WITHHELD.search(text) and WITHHELD.search(text))


def asks_to_sleep(text: bytes) -> bool:
    return bool(_MAY_SLEEP.search(text) and _SLEEP.search(text))


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@lru_cache(maxsize=4096)
def name_digest(name: str) -> str:
    """Never keyed: the server has to find a field or an agent by its name."""
    return blake2b(encoded(name), digest_size=4).hexdigest()


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    return name_digest(name) if _PARAMETER.fullmatch(name) else DATA_KEY + name_digest(name)


_COMMAND_KEY = name_digest("command")
_INPUT_KEYS = frozenset(map(name_digest, ("stdin", "input", "text", "message", "content", "body")))
_REMARK_KEYS = frozenset(map(name_digest, REMARKS))
_REMARK_KEYS_BESIDE_COMMAND = frozenset(map(name_digest, REMARKS_BESIDE_COMMAND))


class Hasher:
    """Makes hashes such as `v1:9f…`, or `v1-3c07aa:9f…` under a key."""

    def __init__(self, key: str | None = None) -> None:
        secret = blake2b(encoded(key)).digest() if key else b""
        self._blank = blake2b(key=secret, digest_size=16)
        self._scheme = f"{VERSION}-{self.digest(b'key id')[:6]}:" if key else f"{VERSION}:"
        self._shuffle = MinhashPermutation(secret) if key else None
        self.has_key = bool(key)
        # A result comes in its tool's span and again in the next prompt, and several spans may show one call.
        # Their facts are remembered under the text's hash(), so that no text is kept.
        self._arguments: RecentDict[tuple[int, bool], Arguments] = RecentDict(MAX_REMEMBERED_FACTS)
        self.outcomes: RecentDict[tuple[int, bool, str], Outcome] = RecentDict(MAX_REMEMBERED_FACTS)
        self.openings: RecentDict[int, Prefix] = RecentDict(MAX_REMEMBERED_FACTS)

    @classmethod
    def from_environment(cls) -> "Hasher":
        return cls(os.environ.get(KEY_VARIABLE))

    def digest(self, data: bytes | bytearray) -> str:
        state = self._blank.copy()
        state.update(data)
        return state.hexdigest()

    def hash(self, data: bytes | bytearray) -> str:
        return self._scheme + self.digest(data)

    def words(self, text: bytes) -> bytes:
        return self.sketch(words_of(text)) if len(text) <= MAX_TEXT_LENGTH else b""

    def words_and_numbers(self, text: bytes) -> tuple[bytes, bytes]:
        words = set(words_of(text)) if len(text) <= MAX_TEXT_LENGTH else set()
        return self.sketch(words), self.sketch(filter(_DIGIT.search, filterfalse(bytes.isalpha, words)))

    def words_or_phrases(self, text: bytes) -> tuple[bytes, bytes]:
        """A sketch of the words of a short text, or of the phrases of a long one. The other is empty."""
        words = [LINE_END, *(words_by_line(text) if len(text) <= MAX_TEXT_LENGTH else ()), LINE_END]
        if len(words) - words.count(LINE_END) > MAX_MINHASHES:
            return b"", self.ranked_sketch(phrases_of(words))
        return self.sketch(filter(LINE_END.__ne__, words)), b""

    def ranked_sketch(self, phrases: Iterable[bytes]) -> bytes:
        return self._shuffle.ranked(ranked_sketch(phrases)) if self._shuffle else ranked_sketch(phrases)

    def checksums(self, plain: bytes) -> bytes:
        return self._shuffle.keeping_zero(plain) if self._shuffle else plain

    def sketch(self, parts: Iterable[bytes]) -> bytes:
        return self._shuffle(sketch(parts)) if self._shuffle else sketch(parts)

    def arguments(self, given: Any, *, whole: bool) -> Arguments | None:
        """None when the arguments are absent, redacted or perhaps cut. `whole` says that no limit cut the text."""
        if not isinstance(given, str):
            return self._read_arguments(given, whole)
        key = hash(given), whole
        if (facts := self._arguments[key]) is None and (facts := self._read_arguments(given, whole)):
            self._arguments.remember(key, facts)
        return facts

    def _read_arguments(self, given: Any, whole: bool) -> Arguments | None:
        if not (known := _comparable(given, whole)):
            return None
        value, text = known
        fields = None
        if isinstance(value, dict) and len(value) <= MAX_FIELDS:
            fields = {field_key(name): self.digest(canonical_json([name, item]))[:12] for name, item in value.items()}
        sleeps = asks_to_sleep(text)
        if len(text) > MAX_TEXT_LENGTH:
            return Arguments(self.hash(text), fields, value is NOT_JSON, sleeps)
        only_reads = isinstance(value, dict) and value.get("method") in _READING_METHODS
        words, names, is_program, prose_fields = wording_of({"code": given} if value is NOT_JSON else value)
        sketches = self.sketch(words) if words else b"", self.sketch(names)
        prose = tuple([name_digest(name) for name in prose_fields if fields and name_digest(name) in fields])
        inspects = only_inspects(command) if (command := command_in(value)) else None
        is_broken = value is NOT_JSON
        return Arguments(self.hash(text), fields, is_broken, sleeps, *sketches, is_program, only_reads, inspects, prose)

    def arguments_hash(self, given: Any, *, whole: bool) -> str | None:
        known = _comparable(given, whole)
        return self.hash(known[1]) if known else None


def _comparable(given: Any, whole: bool) -> tuple[Any, bytes] | None:
    """The value of the arguments, and its canonical JSON."""
    if given is None:
        return None
    if not isinstance(given, str):
        value = exact(given)
        if value is NOT_JSON:
            return None
    elif whole and not given.strip():
        value = {}  # how streams spell a call with no arguments
    else:
        value = parse(given)
    if not whole and not isinstance(value, dict | list):
        return None
    text = b"text:" + encoded(given) if value is NOT_JSON else canonical_json(value)
    return None if is_withheld(text) else (value, text)


def scheme(found: str) -> str:
    return found.partition(":")[0]


def differ(one: str | None, other: str | None) -> bool:
    """True only when both are known, comparable and unequal."""
    return one is not None and other is not None and one != other and scheme(one) == scheme(other)


def remarks_in(arguments: Arguments) -> Collection[str]:
    """The keys of the fields in which the model only says why it makes the call. A call needs more than those."""
    fields = arguments.fields or {}
    is_in_a_shell = arguments.inspects is not None
    is_command = is_in_a_shell or arguments.is_program or _COMMAND_KEY in fields
    remarks = fields.keys() & (_REMARK_KEYS_BESIDE_COMMAND if is_command else _REMARK_KEYS)
    remarks.update(key for key in arguments.prose if is_in_a_shell and key not in _INPUT_KEYS)
    return remarks if len(remarks) < len(fields) else ()


def without_fields(arguments: Arguments, ignored: Collection[str], keys: Collection[str] = ()) -> str:
    """What is left to compare when some top-level fields don't count. They are given by name, or by their keys."""
    if not (ignored or keys) or arguments.fields is None:
        return arguments.hash
    left_out = {*map(name_digest, ignored), *keys}
    kept = sorted(digest for name, digest in arguments.fields.items() if name.removeprefix(DATA_KEY) not in left_out)
    return f"{scheme(arguments.hash)}-fields:{''.join(kept)}"
