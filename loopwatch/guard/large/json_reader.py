"""Parses a large JSON text, a slice at a time."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from loopwatch.guard.large.slices import MAX_SMALL_SIZE, yield_gil
from loopwatch_collector.identity.jsontext import NOT_JSON, parse

MAX_PARSED_AT_ONCE = 2**15  # characters
MAX_PARSED_ITEMS = 100  # of a large array. Millions of objects would set off long runs of the garbage collector.
_decode_prefix = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda name: parse(f"[{name}]")[0]).raw_decode
_SPACE = re.compile(r"[ \t\n\r]*")
# Whole characters only, so that a slice never ends inside an escape or a surrogate pair.
_STRING_PART = re.compile(r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u.{4}|\\u(?![dD][89abAB]).{4})*')


@dataclass(slots=True)
class UnparsedItems:
    """Stands in a list for a run of small items, which are known to be valid."""

    text: str
    start: int
    end: int

    def parse(self) -> Any:
        return parse(f"[{self.text[self.start : self.end]}]")


def parse_large(text: str) -> Any:
    """As `parse`, except that a long list may hold `UnparsedItems`."""
    if len(text) <= MAX_PARSED_AT_ONCE:
        return parse(text)
    reader = _JsonCursor(text)
    try:
        value = reader.read_value()
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON
    return NOT_JSON if reader.peek() else value


def unchanged(value: Any) -> Any:
    """The conversion for what was parsed, and so has JSON's types already. Another would make text of a `Decimal`."""
    return value


class _JsonCursor:
    """A position in a JSON text. Python's parser reads each small value, and this class the large ones around them."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def peek(self) -> str:
        """Skips white space, and returns the next character."""
        self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
        return self._text[self._position : self._position + 1]

    def read_value(self) -> Any:
        value = self._read_small()
        return self._read_large() if value is NOT_JSON else value

    def _read_small(self) -> Any:
        yield_gil()
        self.peek()
        try:
            value, length = _decode_prefix(self._text[self._position : self._position + MAX_SMALL_SIZE])
        except ValueError:
            return NOT_JSON
        self._position += length
        return value

    def _read_large(self) -> Any:
        opener = self._expect('"[{')
        return self._read_string() if opener == '"' else self._read_array() if opener == "[" else self._read_object()

    def _read_string(self) -> str:
        string = ""
        while part := _STRING_PART.match(self._text, self._position, self._position + MAX_SMALL_SIZE)[0]:  # type: ignore[index]
            string += json.loads(f'"{part}"')
            self._position += len(part)
            yield_gil()
        self._expect('"')
        return string

    def _read_array(self) -> list[Any]:
        items: list[Any] = []
        while True:
            start, item = self._position, self._read_small()
            if item is NOT_JSON:
                items.append(self._read_large())
            elif len(items) < MAX_PARSED_ITEMS:
                items.append(item)
            elif isinstance(run := items[-1], UnparsedItems) and self._position - run.start <= MAX_SMALL_SIZE:
                run.end = self._position
            else:
                items.append(UnparsedItems(self._text, start, self._position))
            if self._expect(",]") == "]":
                return items

    def _read_object(self) -> dict[str, Any]:
        fields = {}
        while True:
            if not isinstance(key := self.read_value(), str):
                raise ValueError("a key must be a string")
            self._expect(":")
            fields[key] = self.read_value()
            if self._expect(",}") == "}":
                return fields

    def _expect(self, allowed: str) -> str:
        if not (character := self.peek()) or character not in allowed:
            raise ValueError(f"expected one of {allowed}")
        self._position += 1
        return character
