"""Cuts a text file into records, holding one at a time: JSON Lines, the items of a JSON array, or the rows of a CSV."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from loopwatch_collector.otlp.batch import MalformedRequest

CHUNK = 2**20  # characters
_PRINTED = re.compile(
    r'\{\r?\n {4}"(?:name": .*\n {4}"context|body": (?:.*\n(?: {5}| {4}[}\]]))*.*\n {4}"severity_number)"'
)
_CSV_HEADER = re.compile(r'(?![\s{\[])[^\n{]*?([,;\t])"?(?:start_time|startTime|bookmarked)\b')
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were concatenated keep their byte-order marks
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*[{\]]")
_SPREAD_OVER_LINES = re.compile(r"\{[ \t\r]*\n")
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" leaves such bytes
_decode = json.JSONDecoder().raw_decode


class Record(NamedTuple):
    line: int  # where it begins
    value: Any
    problem: str = ""


def records_in(file: TextIO, start: str, max_length: int) -> Iterator[Record]:
    """`start` is how the file begins. No record may be longer than `max_length`."""
    if header := _CSV_HEADER.match(start):
        return _rows(file, header[1], max_length)
    if _PRINTED.search(start):
        return _printed(_Text(file, max_length))
    return _json_values(_Text(file, max_length))


def too_large() -> MalformedRequest:
    return MalformedRequest("one record is larger than the limit of 1 GiB, also once unpacked; save it as JSON Lines")


class _Text:
    """The part of a file that has been read and is still needed."""

    def __init__(self, file: TextIO, max_length: int) -> None:
        self._file, self._max_length = file, max_length
        self.text, self.position, self.line = "", 0, 1

    def read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = len(self.text) - self.position
        if not (more := self._file.read(min(max(CHUNK, held), self._max_length + 1 - held))):
            return False
        self.text, self.position = self.text[self.position :] + more, 0
        if len(self.text) > self._max_length:
            raise too_large()
        return True

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def skip(self, pattern: re.Pattern[str]) -> bool:
        """False at the end of the file."""
        while found := pattern.match(self.text, self.position):
            self.move_to(found.end())
            if len(self.text) - self.position > CHUNK // 2 or not self.read_more():
                break
        return self.position < len(self.text)

    def skip_past(self, mark: str, keep: int = 0) -> None:
        while (found := self.text.find(mark, self.position)) < 0:
            self.move_to(max(self.position, len(self.text) - len(mark)))
            if not self.read_more():
                return self.move_to(len(self.text))
        return self.move_to(found + len(mark) - keep)

    def take_value(self) -> Record:
        """Stays where it is if there is a problem."""
        line = self.line
        while True:
            try:
                value, end = _decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # With a line break after it, the error is not for lack of text.
                if self.text.find("\n", error.pos) < 0 and self.read_more():
                    continue
                if _NOT_UTF_8.search(self.text, self.position, error.pos + 1):
                    return Record(line, None, "not UTF-8 text")
                at = line + self.text.count("\n", self.position, error.pos)
                is_spread = _SPREAD_OVER_LINES.match(self.text, self.position)
                return Record(at if is_spread else line, None, "not JSON, or cut short")
            except RecursionError:
                return Record(line, None, "the JSON is nested too deeply")
            except ValueError:
                return Record(line, None, "a number has too many digits")
            if not self.text.isascii() and _NOT_UTF_8.search(self.text, self.position, end):
                return Record(line, None, "not UTF-8 text")
            self.move_to(end)
            return Record(line, value)

    def skip_record(self) -> None:
        """To the next line, or for an object of many lines to the next that is indented alike."""
        if _SPREAD_OVER_LINES.match(self.text, self.position):
            before = self.text[self.text.rfind("\n", 0, self.position) + 1 : self.position]
            self.skip_past(f"\n{before if before.isspace() else ''}{{", keep=1)
        else:
            self.skip_past("\n")


def _json_values(text: _Text) -> Iterator[Record]:
    in_array = is_damaged = False
    while text.skip(_BETWEEN_ITEMS if in_array else _SPACE):
        if text.text.startswith("]", text.position) if in_array else _ARRAY_OF_OBJECTS.match(text.text, text.position):
            in_array = not in_array
            text.move_to(text.position + 1)
            continue
        yield (record := text.take_value())
        if is_damaged := bool(record.problem):
            text.skip_record()
    if in_array and not is_damaged:
        yield Record(text.line, None, "not JSON, or cut short")


def _printed(text: _Text) -> Iterator[Record]:
    """The console exporter's spans, among all else that a program prints."""
    while text.read_more():
        pass
    for found in _PRINTED.finditer(text.text):
        text.move_to(found.start())
        yield text.take_value()


def _rows(file: TextIO, delimiter: str, max_length: int) -> Iterator[Record]:
    csv.field_size_limit(max_length)  # a prompt is one cell
    rows = csv.reader(file, delimiter=delimiter, strict=True)
    header: list[str] = []
    while True:
        line = rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error:
            yield Record(line, None, "not CSV, or cut short")
            continue
        if row is None:
            return
        if not header or row == header or not any(map(str.strip, row)):
            header = header or row
        elif len(row) < len(header) or any(row[len(header) :]):
            yield Record(line, None, f"it has {len(row)} cells, and the header has {len(header)}")
        elif any(not cell.isascii() and _NOT_UTF_8.search(cell) for cell in row):
            yield Record(line, None, "not UTF-8 text")
        else:
            yield Record(line, {name: cell or None for name, cell in zip(header, row, strict=False)})
