"""Reads files of OTLP traces and logs: JSON, JSON Lines or protobuf."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp import from_json, from_protobuf
from loopwatch_collector.otlp.batch import Batch, MalformedRequest

LARGEST_FILE = 2**30
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were concatenated keep their byte-order marks


class BadFile(Exception):
    pass


def read_file(path: Path) -> Iterator[Span]:
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > LARGEST_FILE else file.read(LARGEST_FILE + 1)
        if max(len(data), path.stat().st_size) > LARGEST_FILE:
            raise MalformedRequest("larger than the limit of 1 GiB; split it into several files")
        for batch in _batches(data):
            if batch.rejected:
                raise MalformedRequest(f"{batch.rejected} of its records can't be read: {batch.first_problem}")
            yield from batch.spans
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}") from None
    except MalformedRequest as problem:
        raise BadFile(f"{path}: {problem}") from None


def _batches(data: bytes) -> Iterator[Batch]:
    if data.startswith(b"\x1f\x8b"):
        raise MalformedRequest("compressed with gzip; unpack it first")
    # Both protobuf requests begin with a line feed, and so can a JSON file.
    if data.startswith(b"\n") and (batch := _protobuf(data)):
        yield batch
        return
    found = False
    for document in _documents(data):
        if not isinstance(document, dict) or not (document.keys() & {"resourceSpans", "resourceLogs"} or not document):
            raise MalformedRequest('not OTLP: expected a JSON object with "resourceSpans" or "resourceLogs"')
        found = True
        yield from (from_json.traces_in(document), from_json.logs_in(document))
    if not found:
        raise MalformedRequest("the file is empty")


def _protobuf(data: bytes) -> Batch | None:
    for read in (from_protobuf.read_traces, from_protobuf.read_logs):
        try:
            batch = read(data)
        except MalformedRequest:
            continue
        if batch.spans or read is from_protobuf.read_logs:
            return batch
    return None


def _documents(data: bytes) -> Iterator[Any]:
    try:
        text = data.decode(json.detect_encoding(data))
        decoder, position = json.JSONDecoder(), 0
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            document, position = decoder.raw_decode(text, space.end())
            yield from document if isinstance(document, list) else [document]
    except UnicodeDecodeError as error:
        raise MalformedRequest(f"neither OTLP protobuf nor UTF-8 text (byte {error.start:,})") from None
    except RecursionError:
        raise MalformedRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise MalformedRequest(f"not JSON: {error}") from None
