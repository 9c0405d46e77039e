"""Writes ClickHouse's Native format, which it takes in at under half the cost of JSON.

The client's own writer first asks the server for the table's columns, and works a value at a time.
Measured on the recorded runs: chDB takes 11 µs of CPU for a span's content this way, and 29 µs as JSONEachRow.
"""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

Column = list[bytes]  # its name, its type and its values, to be joined
_NUMBER_FORMATS = {"Bool": "?", "UInt32": "I", "UInt64": "Q"}


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


_LENGTHS = [_varint(length) for length in range(2**14)]


def _with_lengths(values: Iterable[bytes]) -> list[bytes]:
    listed = list(values)
    interleaved = listed * 2
    interleaved[::2] = [_LENGTHS[size] if size < 2**14 else _varint(size) for size in map(len, listed)]
    interleaved[1::2] = listed
    return interleaved


def _header(name: str, kind: str) -> Column:
    return _with_lengths([name.encode(), kind.encode()])


def _packed(kind: str, values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}{_NUMBER_FORMATS[kind]}", *values)


def bytes_column(name: str, values: Iterable[bytes]) -> Column:
    return _header(name, "String") + _with_lengths(values)


def text_column(name: str, values: Iterable[str]) -> Column:
    return bytes_column(name, map(str.encode, values))


def number_column(name: str, kind: str, values: Sequence[int]) -> Column:
    return [*_header(name, kind), _packed(kind, values)]


def array_column(name: str, kind: str, arrays: Sequence[Sequence[int]]) -> Column:
    ends, items = list(accumulate(map(len, arrays))), list(chain.from_iterable(arrays))
    return [*_header(name, f"Array({kind})"), _packed("UInt64", ends), _packed(kind, items)]


def block(rows: int, *columns: Column) -> bytes:
    return b"".join(chain([_varint(len(columns)), _varint(rows)], *columns))
