"""Writes a large value as JSON, a slice at a time."""

import base64
import heapq
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from loopwatch.guard.large.slices import (
    BINARY,
    CANT_BE_SLICED,
    MAX_SMALL_SIZE,
    batches,
    is_large,
    opened,
    paced,
    slices_of,
    yield_gil,
)

BYTES_AT_ONCE = 3 * MAX_SMALL_SIZE  # a multiple of three, so that base64 needs no padding
SORTED_AT_ONCE = 1000  # keys


@dataclass
class JsonWriter:
    """Gives the bytes that `encode(convert(value))` would. Raises ValueError on a value that it can't slice."""

    convert: Callable[[Any], Any]  # from a Python value to JSON's types
    encode: Callable[[Any], bytes]  # with no spaces
    sorts_keys: bool
    text: bytearray = field(default_factory=bytearray)

    def write(self, value: Any) -> bytearray:
        """Returns all that has been written."""
        if not is_large(value):
            self.text += self.encode(self.convert(value))
        elif isinstance(value := opened(value), str):
            self._write_string(self.encode(part)[1:-1] for part in slices_of(value))
        elif isinstance(value, BINARY):
            self._write_string(_base64_slices(value))
        elif isinstance(value, dict):
            self._write_object(value)
        elif isinstance(value, list | tuple | set | frozenset):
            self._write_array(value)
        else:
            self.write(self.convert(value))
        return self.text

    def _write_string(self, parts: Iterable[bytes]) -> None:
        self.text += b'"'
        for part in parts:
            self.text += part
        self.text += b'"'

    def _write_array(self, items: Iterable[Any]) -> None:
        self.text += b"["
        for batch, is_large_item in batches(items):
            if is_large_item:
                self.write(batch[0])
            else:
                self.text += self.encode(converted(batch, self.convert))[1:-1]
            self.text += b","
        self._close(b"]")

    def _write_object(self, fields: dict[Any, Any]) -> None:
        self.text += b"{"
        for batch, is_large_item in batches(self._sorted_items(fields) if self.sorts_keys else fields.items()):
            if is_large_item:
                [(key, value)] = batch
                self.text += self.encode(json_key(key, self.convert)) + b":"
                self.write(value)
            else:
                self.text += self.encode(converted(dict(batch), self.convert))[1:-1]
            self.text += b","
        self._close(b"}")

    def _close(self, bracket: bytes) -> None:
        if self.text.endswith(b","):
            self.text.pop()
        self.text += bracket

    def _sorted_items(self, fields: dict[Any, Any]) -> Iterable[tuple[str, Any]]:
        runs: list[dict[str, Any]] = [{}]
        for key, value in paced(fields.items()):
            if len(runs[-1]) == SORTED_AT_ONCE:
                runs.append({})
            runs[-1][json_key(key, self.convert)] = value
        for index, run in enumerate(runs):
            runs[index] = {key: run[key] for key in sorted(run)}
            yield_gil()
        return heapq.merge(*(run.items() for run in runs), key=itemgetter(0))


def json_bytes(value: Any, convert: Callable[[Any], Any]) -> bytes | memoryview:
    """`json.dumps(convert(value)).encode()`, except for its spaces."""
    if is_large(value):
        with suppress(*CANT_BE_SLICED):
            return memoryview(JsonWriter(convert, _compact_json, sorts_keys=False).write(value))
    return json.dumps(convert(value)).encode()


def _compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def is_plain_json(value: Any, also: tuple[type, ...] = ()) -> bool:
    """Whether it holds only what JSON gives back unchanged, and instances of `also`."""
    if type(value) is dict:
        return all(type(key) is str and is_plain_json(item, also) for key, item in paced(value.items()))
    if type(value) is list:
        return all(is_plain_json(item, also) for item in paced(value))
    return value is None or type(value) in (str, int, float, bool) or isinstance(value, also)


def base64_text(data: bytes) -> str:
    return _joined(_base64_slices(data))


def ascii_text(data: bytes | memoryview) -> str:
    return _joined(_byte_slices(data))


def _joined(parts: Iterable[bytes | memoryview]) -> str:
    text = ""
    for part in parts:
        text += str(part, "ascii")  # CPython extends the text in place, and a join would copy all of it at once
    return text


def _base64_slices(data: bytes | bytearray | memoryview) -> Iterator[bytes]:
    return map(base64.b64encode, _byte_slices(data))


def _byte_slices(data: bytes | bytearray | memoryview) -> Iterator[memoryview]:
    view = memoryview(data).cast("B")
    for start in range(0, len(view), BYTES_AT_ONCE):
        yield view[start : start + BYTES_AT_ONCE]
        yield_gil()


def converted(batch: list[Any] | dict[Any, Any], convert: Callable[[Any], Any]) -> Any:
    if type(result := convert(batch)) is not type(batch):
        raise ValueError("JSON has no form for it, such as a tuple for a key")
    return result


def json_key(key: Any, convert: Callable[[Any], Any]) -> str:
    return key if type(key) is str else str(next(iter(converted({key: None}, convert))))
