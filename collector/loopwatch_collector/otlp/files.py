"""Reads files of traces and logs: JSON, JSON Lines or protobuf, packed or not."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp import from_json, from_protobuf
from loopwatch_collector.otlp.batch import Batch, MalformedRequest
from loopwatch_collector.otlp.saved_forms import as_otlp
from loopwatch_collector.otlp.signals import signal_of

MAX_FILE_BYTES = 2**30
GZIP, ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
FIRST_WHITE_SPACE = 9  # no text begins with a lower byte
_PRINTED = re.compile(
    r'\{\r?\n {4}"(?:name": .*\n {4}"context|body": (?:.*\n(?: {5}| {4}[}\]]))*.*\n {4}"severity_number)"'
)
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were concatenated keep their byte-order marks


class BadFile(Exception):
    pass


def read_file(path: Path) -> Iterator[Span]:
    try:
        for batch in _batches(_unpacked(path)):
            if batch.rejected:
                raise MalformedRequest(f"{batch.rejected} of its records can't be read: {batch.first_problem}")
            yield from batch.spans
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(f"{path}: not valid gzip: {error}") from None
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}") from None
    except MalformedRequest as problem:
        raise BadFile(f"{path}: {problem}") from None


def _unpacked(path: Path) -> bytes:
    with path.open("rb") as file:
        is_too_large = path.stat().st_size > MAX_FILE_BYTES
        source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file
        data = b"" if is_too_large else source.read(MAX_FILE_BYTES + 1)
    if is_too_large or len(data) > MAX_FILE_BYTES:
        raise MalformedRequest("larger than the limit of 1 GiB, also once unpacked; split it into several files")
    return data


def _batches(data: bytes) -> Iterator[Batch]:
    if ZSTD in (data[:4], data[4:8]):
        raise MalformedRequest("compressed with zstd; save it with no compression, or with gzip")
    # A protobuf request begins with a line feed, and so can a JSON file.
    if data.startswith(b"\n") and (signal := signal_of(data)):
        yield _protobuf(data, signal)
    elif data[4:5] == b"\n" and data[0] < FIRST_WHITE_SPACE:
        yield from (_protobuf(message, signal_of(message)) for message in _length_prefixed(data))
    else:
        documents = [as_otlp(document) for document in _documents(data)]
        if not documents:
            raise MalformedRequest("the file is empty")
        yield from (read(document) for document in documents for read in (from_json.traces_in, from_json.logs_in))


def _protobuf(message: bytes, signal: str | None) -> Batch:
    if signal == "metrics":
        return Batch()
    return from_protobuf.read_logs(message) if signal == "logs" else from_protobuf.read_traces(message)


def _length_prefixed(data: bytes) -> Iterator[bytes]:
    """The Collector's file exporter writes each message after its size, in four bytes."""
    position = 0
    while position < len(data):
        start = position + 4
        position = start + int.from_bytes(data[position:start])
        if position > len(data):
            raise MalformedRequest(f"the protobuf message at byte {start - 4:,} is cut short")
        yield data[start:position]


def _documents(data: bytes) -> Iterator[Any]:
    try:
        text = data.decode(json.detect_encoding(data))
        decoder, position = json.JSONDecoder(), 0
        if printed := [found.start() for found in _PRINTED.finditer(text)]:  # among all else that a program prints
            yield from (decoder.raw_decode(text, start)[0] for start in printed)
            return
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            document, position = decoder.raw_decode(text, space.end())
            yield from document if isinstance(document, list) else [document]
    except UnicodeDecodeError as error:
        raise MalformedRequest(f"neither OTLP protobuf nor UTF-8 text (byte {error.start:,})") from None
    except RecursionError:
        raise MalformedRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise MalformedRequest(f"not JSON: {error}") from None
