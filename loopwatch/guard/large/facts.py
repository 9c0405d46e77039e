"""The outcome of a result and the facts of a call's arguments, for values of any size."""

import heapq
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
from msgspec.structs import replace

from loopwatch.guard.large.json_reader import parse_large, unchanged
from loopwatch.guard.large.json_writer import JsonWriter, json_key
from loopwatch.guard.large.previews import preview_of
from loopwatch.guard.large.slices import CANT_BE_SLICED, MAX_SMALL_SIZE, is_large, opened, yield_gil
from loopwatch.guard.large.stable_forms import Digest, size_of, stable_json, stable_string
from loopwatch_collector.extract.outcomes import MAX_LITERAL_LENGTH, kilobytes_of, read_outcome, unwrapped
from loopwatch_collector.identity.hashing import MAX_FIELDS, Hasher, asks_to_sleep, field_key, is_withheld
from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, exact, parse
from loopwatch_collector.identity.numbering import without_numbering
from loopwatch_collector.identity.sketches import (
    LINE_END,
    MAX_MINHASHES,
    MAX_PHRASES,
    MAX_TEXT_LENGTH,
    phrases_of,
    words_by_line,
)
from loopwatch_collector.model.facts import Arguments, Outcome

WINDOW_OVERLAP = 200  # bytes; more than a sign of a sleep or of a withheld value takes
_JSON_START = re.compile(r'\s*[{\["]')
_WORD_BREAK = re.compile(rb"[ ,\n]|\Z")


def outcome_of(hasher: Hasher, result: Any, convert: Callable[[Any], Any], *, failed: bool) -> Outcome | None:
    """As `read_outcome(hasher, convert(result))`. A large result has its stable hash in place of its exact one."""
    if is_large(result):
        with suppress(*CANT_BE_SLICED):
            return _large_outcome(hasher, result, convert, failed)
    return read_outcome(hasher, convert(result), failed=failed)


def _large_outcome(hasher: Hasher, result: Any, convert: Callable[[Any], Any], failed: bool) -> Outcome | None:
    value, convert_parts = _parsed(opened(result), convert)
    if isinstance(value, dict | list) and (inner := unwrapped(value)) is not value:
        failed = failed or (isinstance(value, dict) and True in (value.get("isError"), value.get("is_error")))
        result, convert = inner, convert_parts
        value, convert_parts = _parsed(opened(inner), convert)
    may_be_repr = value is result and isinstance(value, str) and len(value) <= MAX_LITERAL_LENGTH
    if may_be_repr or not is_large(value):
        return read_outcome(hasher, convert(result), failed=failed)
    # Whether it is an error, a wait or a refusal shows in its beginning.
    outcome = read_outcome(hasher, preview_of(value, convert_parts), failed=failed)
    if outcome is None or not outcome.stable_hash:
        return outcome
    form = stable_string(value) if isinstance(value, str) else stable_json(value, convert_parts)
    unnumbered = form if isinstance(form, Digest) else without_numbering(form, yield_gil)
    words, phrases = (b"", b"") if isinstance(form, Digest) else _sketches(hasher, unnumbered)
    form_hash, unnumbered_hash = (
        hasher.hash(form),
        None if unnumbered is form or outcome.failed else hasher.hash(unnumbered),
    )
    hashes = {"hash": form_hash, "stable_hash": form_hash, "unnumbered_hash": unnumbered_hash}
    size = kilobytes_of(size_of(form))
    return replace(
        outcome, **hashes, words=words, phrases=phrases, is_bare=False, is_empty=False, declines=False, kilobytes=size
    )


def _parsed(value: Any, convert: Callable[[Any], Any]) -> tuple[Any, Callable[[Any], Any]]:
    """The value of a JSON text, or else the value itself, with the conversion that its parts need."""
    is_json = isinstance(value, str) and _JSON_START.match(value) and (parsed := parse_large(value)) is not NOT_JSON
    return (parsed, unchanged) if is_json else (value, convert)


def _sketches(hasher: Hasher, text: bytes) -> tuple[bytes, bytes]:
    """As `Hasher.words_or_phrases`. A sketch takes the lowest checksums, so each slice gives only its lowest."""
    last_words = [LINE_END]
    phrases: list[bytes] = []
    start = count = 0
    while start < len(text):
        end = _WORD_BREAK.search(text, min(start + MAX_SMALL_SIZE, len(text))).end()  # type: ignore[union-attr]
        words = words_by_line(text[start:end]) + [LINE_END] * (end == len(text))
        phrases += heapq.nsmallest(MAX_PHRASES, set(phrases_of(last_words + words)), key=crc32)
        last_words, start, count = (last_words + words)[-2:], end, count + len(words) - words.count(LINE_END)
        yield_gil()
    return (b"", hasher.ranked_sketch(phrases)) if count > MAX_MINHASHES else hasher.words_or_phrases(text)


def arguments_of(hasher: Hasher, given: Any, convert: Callable[[Any], Any]) -> Arguments | None:
    """As `hasher.arguments(convert(given), whole=True)`. Ledgers store the hash, so it must be exactly that."""
    if is_large(given):
        with suppress(*CANT_BE_SLICED):
            value, to_json = (parse(given), unchanged) if isinstance(given, str) else (opened(given), convert)
            if isinstance(value, dict | list) and len(text := _spelling(value, to_json)) > MAX_TEXT_LENGTH:
                return _large_arguments(hasher, value, text, to_json)
    return hasher.arguments(convert(given), whole=True)


def _large_arguments(hasher: Hasher, value: Any, text: bytearray, convert: Callable[[Any], Any]) -> Arguments | None:
    if any(map(is_withheld, _windows(text))):
        return None
    fields = None
    if isinstance(value, dict) and len(value) <= MAX_FIELDS:
        named = ((json_key(key, convert), item) for key, item in value.items())
        fields = {field_key(name): hasher.digest(_spelling([name, item], convert))[:12] for name, item in named}
    return Arguments(hasher.hash(text), fields, sleeps=any(map(asks_to_sleep, _windows(text))))


def _spelling(value: Any, convert: Callable[[Any], Any]) -> bytearray:
    return JsonWriter(convert, _spell_exactly, sorts_keys=True).write(value)


def _spell_exactly(value: Any) -> bytes:
    """A lone surrogate changes how `canonical_json` writes the whole value, so such a value can't be sliced."""
    msgspec.json.encode(value, enc_hook=str)  # raises on one
    return canonical_json(value if isinstance(value, str) else exact(value))


def _windows(text: bytearray) -> Iterator[bytes]:
    for start in range(0, len(text), MAX_SMALL_SIZE):
        yield bytes(text[start : start + MAX_SMALL_SIZE + WINDOW_OVERLAP])
        yield_gil()
