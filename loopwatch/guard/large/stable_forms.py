"""The server's `stable_form` of a large value, worked out a slice at a time.

Two values have the same form here when they have on the server. Up to `MAX_TEXT_LENGTH` the bytes are the same too.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from typing import Any, Generic, TypeVar

from loopwatch.guard.large.json_reader import UnparsedItems, parse_large, unchanged
from loopwatch.guard.large.json_writer import converted, json_key
from loopwatch.guard.large.slices import BINARY, MAX_SMALL_SIZE, batches, is_large, opened, yield_gil
from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, exact
from loopwatch_collector.identity.sketches import MAX_TEXT_LENGTH
from loopwatch_collector.identity.volatile import stable_form, without_volatile_words

Item = TypeVar("Item", bytes, tuple[str, bytes])
# Where to cut a text, best first. No timestamp, duration or id has one of the first six inside it.
_CUTS = ("\n", ", ", ". ", ">", "}", ',"', " ")
_NOT_SPACE = re.compile(r"\S")


class Digest(bytes):
    """Stands in for a form that is longer than `MAX_TEXT_LENGTH`."""

    size: int  # of that form, but for the escapes in its long strings

    @classmethod
    def of(cls, digest: bytes, size: int) -> "Digest":
        made = cls(digest)
        made.size = size
        return made


def size_of(form: bytes) -> int:
    return form.size if isinstance(form, Digest) else len(form)


class _Multiset(Generic[Item]):
    """Items whose order doesn't count. Past `MAX_TEXT_LENGTH`, only the sum of their hashes is kept."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self._length = self._size = self._hash_sum = 0

    def add(self, items: list[Item], forms: list[bytes], size_of_names: int = 0) -> None:
        # Python's own hash will do: it has 64 bits under a random key, and the sum never leaves the process.
        self._hash_sum += sum(map(hash, items))
        has_digest = Digest in map(type, forms)
        length = sum(map(size_of if has_digest else len, forms)) + len(forms)
        self._size += length + size_of_names
        self._length += MAX_TEXT_LENGTH + 1 if has_digest else length
        self._items += items if self._length <= MAX_TEXT_LENGTH else ()

    def joined(self, join: Callable[[list[Item]], bytes]) -> bytes:
        yield_gil()
        if self._length > MAX_TEXT_LENGTH:
            return Digest.of(join([]) + b"%x" % self._hash_sum, len(join([])) + self._size - 1)
        self._items.sort()
        yield_gil()
        return join(self._items)


def stable_json(value: Any, convert: Callable[[Any], Any]) -> bytes:
    """`spell(stable_form(exact(convert(value))))`, or a `Digest`. Raises ValueError on a value that it can't slice."""
    if not is_large(value):
        return canonical_json(stable_form(exact(convert(value))))
    if isinstance(value := opened(value), str):
        form = stable_string(value)
        return form if isinstance(form, Digest) else canonical_json(form.decode(errors="surrogatepass"))
    if isinstance(value, BINARY):
        return Digest.of(blake2b(value).digest(), len(value))  # `hashlib` releases the GIL
    if isinstance(value, dict):
        return _stable_object(value, convert)
    if isinstance(value, list | tuple | set | frozenset):
        return _stable_array(value, convert)
    return stable_json(convert(value), convert)


def stable_string(text: str) -> bytes:
    """`encoded(stable_form(text))`, or a `Digest`."""
    inner = parse_large(text) if text.startswith(("{", "[")) else NOT_JSON
    return _stable_lines(text) if inner is NOT_JSON else stable_json(inner, unchanged)


def _stable_array(items: Iterable[Any], convert: Callable[[Any], Any]) -> bytes:
    multiset: _Multiset[bytes] = _Multiset()
    for batch, is_large_item in batches(items):
        if is_large_item and not isinstance(batch[0], UnparsedItems):
            forms = [stable_json(batch[0], convert)]
        else:
            small_items = batch[0].parse() if is_large_item else exact(converted(batch, convert))
            forms = [canonical_json(stable_form(item)) for item in small_items]
        multiset.add(forms, forms)
        yield_gil()
    return multiset.joined(lambda forms: b"[%b]" % b",".join(forms))


def _stable_object(fields: dict[Any, Any], convert: Callable[[Any], Any]) -> bytes:
    multiset: _Multiset[tuple[str, bytes]] = _Multiset()
    for batch, is_large_item in batches(fields.items()):
        if is_large_item:
            [(key, value)] = batch
            forms = {name: stable_json(value, convert) for name in stable_form({json_key(key, convert): None})}
        else:
            forms = {
                name: canonical_json(item) for name, item in stable_form(exact(converted(dict(batch), convert))).items()
            }
        multiset.add(list(forms.items()), list(forms.values()), sum(map(len, forms)) + len('"":') * len(forms))
    return multiset.joined(
        lambda pairs: b"{%b}" % b",".join(canonical_json(name) + b":" + form for name, form in pairs)
    )


def _stable_lines(text: str) -> bytes:
    """As `stable_text`: a text with anything volatile goes to lower case, and its lines count in any order."""
    has_volatile_words = any(without_volatile_words(part) is not part for part in _stripped_slices(text))
    has_lines = any("\n" in part for part in _stripped_slices(text))
    multiset: _Multiset[bytes] = _Multiset()
    open_line = bytearray()
    for part in _stripped_slices(text):
        part = without_volatile_words(part).lower() if has_volatile_words else part
        # The added character makes the last line one that the next slice goes on with, even an empty one.
        *lines, rest = map(encoded, f"{part}.".splitlines() if has_lines else [f"{part}."])
        if lines:
            open_line += lines[0]
            lines[0], open_line = _line_form(open_line), bytearray()
            multiset.add(lines, lines)
        open_line += rest[:-1]
    last_line = [_line_form(open_line)] if open_line else []
    multiset.add(last_line, last_line)
    return multiset.joined(b"\n".join)


def _line_form(line: bytearray) -> bytes:
    return bytes(line) if len(line) <= MAX_TEXT_LENGTH else Digest.of(blake2b(line).digest(), len(line))


def _stripped_slices(text: str) -> Iterator[str]:
    """The slices of `text.strip()`, which itself would copy the whole text."""
    start, end = found.start() if (found := _NOT_SPACE.search(text)) else len(text), len(text)
    while end > start and (tail := text[max(start, end - MAX_SMALL_SIZE) : end])[-1].isspace():
        end -= len(tail) - len(tail.rstrip())
    while end - start > MAX_SMALL_SIZE:
        limit = start + MAX_SMALL_SIZE
        cut = next((index + 1 for mark in _CUTS if (index := text.rfind(mark, start, limit)) >= 0), limit)
        yield text[start:cut]
        yield_gil()
        start = cut
    yield text[start:end]
