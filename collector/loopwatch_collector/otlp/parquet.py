"""Reads the rows of a Parquet file as the records that they would be in JSON."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from importlib import import_module
from typing import Any, BinaryIO

from loopwatch_collector.otlp.batch import MalformedRequest
from loopwatch_collector.otlp.records import Record

PARQUET = b"PAR1"
ROWS_AT_ONCE, BYTES_AT_ONCE = 64, 2**20  # a row may hold a whole prompt


def rows_in(file: BinaryIO) -> Iterator[Record]:
    try:  # it is large, so only the server's extra brings it
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        raise MalformedRequest("to read Parquet, run: pip install pyarrow") from None
    try:
        batches = parquet.ParquetFile(file, buffer_size=BYTES_AT_ONCE, pre_buffer=False).iter_batches(ROWS_AT_ONCE)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record(number, {name: _plain(cell) for name, cell in row.items()})
    except (arrow.ArrowException, OSError, ValueError, OverflowError):
        raise MalformedRequest("not valid Parquet, or cut short") from None


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case dict():  # a column of objects gives each of them the keys of all
            return {key: _plain(item) for key, item in value.items() if item is not None}
        case [tuple(), *_]:  # a map
            return {str(_plain(key)): _plain(item) for key, item in value}
        case list():
            return list(map(_plain, value))
        case bytes():
            return value.decode(errors="replace")
        case datetime():
            return value.isoformat()
        case Decimal():
            return float(value)
    return str(value)
