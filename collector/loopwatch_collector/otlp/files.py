"""Reads files and folders of traces, in any form that Loopwatch knows, a record at a time."""

import io
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp import dataframes, from_json, from_protobuf
from loopwatch_collector.otlp.batch import BadRecord, Batch, MalformedRequest
from loopwatch_collector.otlp.exports import READERS
from loopwatch_collector.otlp.exports.reader import HoldsNoCalls, Reader
from loopwatch_collector.otlp.packing import ZSTD, Unpacked, kind_of_archive
from loopwatch_collector.otlp.parquet import PARQUET, rows_in
from loopwatch_collector.otlp.records import Record, records_in, too_large
from loopwatch_collector.otlp.saved_forms import as_otlp
from loopwatch_collector.otlp.signals import signal_of

MAX_RECORD_BYTES = 2**30
START_BYTES = 2**20  # of a file, by which its form is told
BINARY_SIGN_WITHIN = 256  # characters; a crash can leave zeros further on in a text file
MAX_LINES_NAMED = MAX_UNRELATED_NAMED = 5
MAX_UNKNOWN_IN_FOLDER = 200  # records at the start of a file, after which it is taken for unrelated
FIRST_WHITE_SPACE = 9  # no text begins with a lower byte
SCOPES_TAG = b"\x12"  # every protobuf request has one, and no JSON
PAGES = ("data", "runs", "spans")  # the keys under which APIs list their records
UNKNOWN_FORM = "not a form of traces that Loopwatch knows"
NOT_TEXT = "neither OTLP protobuf nor text"
KNOWN_FORMS = (
    "It reads OTLP, exports of Langfuse, LangSmith, Phoenix, Jaeger and Tempo, "
    "transcripts of Claude Code and Codex, and the Python SDK's console output."
)


class BadFile(Exception):
    """Nothing more can be read of a file."""


class UnrelatedFile(BadFile):
    """Nothing in a file is known to be a trace."""


@dataclass(frozen=True)
class Omission:
    """A file, or some lines of one, that gave no spans."""

    text: str
    is_damage: bool  # calls may be missing, as they are not for an unrelated file


def _log(omission: Omission) -> None:
    logging.getLogger("loopwatch").warning("%s", json.dumps(omission.text, ensure_ascii=False)[1:-1])


def read_file(path: Path, tell: Callable[[Omission], None] = _log) -> Iterator[Span]:
    """The spans of a file, or of all files in and below a folder. What is left out is told, and the rest is read."""
    if not path.is_dir():
        try:
            yield from _read_one(path, tell, None)
        except UnrelatedFile as problem:
            raise BadFile(f"{problem}. {KNOWN_FORMS}") from None
        return
    unrelated: Counter[str] = Counter()  # Claude Code's folders hold thousands, which would bury the rest
    for file in _files_below(path, tell):
        try:
            yield from _read_one(file, tell, MAX_UNKNOWN_IN_FOLDER)
        except UnrelatedFile as problem:
            unrelated[file.suffix] += 1
            if unrelated[file.suffix] <= MAX_UNRELATED_NAMED:
                tell(Omission(f"Skipped {problem}", is_damage=False))
        except BadFile as problem:
            tell(Omission(f"Skipped {problem}", is_damage=True))
    for suffix, count in unrelated.items():
        if (more := count - MAX_UNRELATED_NAMED) > 0:
            tell(Omission(f"Skipped {more:,} more like *{suffix} in {path}: no traces found", is_damage=False))


def _files_below(folder: Path, tell: Callable[[Omission], None]) -> Iterator[Path]:
    def refused(error: OSError) -> None:
        tell(Omission(f"Skipped {error.filename}: {error.strerror}", is_damage=True))

    seen = set(folder.resolve().parents)
    for parent, folders, names in os.walk(folder, onerror=refused, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name != ".git")
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file():
                yield path
            elif not path.exists():
                tell(Omission(f"Skipped {path}: a link to nothing", is_damage=False))
            else:  # opening a pipe would wait for ever
                tell(Omission(f"Skipped {path}: not a regular file", is_damage=False))


def _read_one(path: Path, tell: Callable[[Omission], None], max_unknown: int | None) -> Iterator[Span]:
    tally, unpacked = _Tally(), None
    try:
        with path.open("rb") as file:
            if file.peek(len(PARQUET)).startswith(PARQUET):
                tally.unit = "row"
                yield from _read_records(rows_in(file), tally, max_unknown)
            else:
                yield from _spans(io.BufferedReader(unpacked := Unpacked(file), START_BYTES), tally, max_unknown)
    except UnrelatedFile as problem:
        raise UnrelatedFile(f"{path}: {problem}") from None
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}") from None
    except UnicodeError:
        tally.reject(1, NOT_TEXT)
    except MalformedRequest as problem:
        raise BadFile(f"{path}: {(unpacked and unpacked.damage) or problem}") from None
    if unpacked and unpacked.damage:
        if not tally.read:
            raise BadFile(f"{path}: {unpacked.damage}")
        tell(Omission(f"Left out the end of {path}: {unpacked.damage}", is_damage=True))
    if tally.read and tally.bad:
        tell(Omission(f"Left out of {path}: {tally.describe()}", is_damage=True))
    elif not tally.read:
        raise (BadFile if tally.is_known else UnrelatedFile)(f"{path}: {tally.why_unread()}")


@dataclass
class _Tally:
    """How the records of one file fared."""

    read: int = 0
    bad: int = 0
    unit: str = "line"
    is_known: bool = False  # a reader knew a record, even if it then could not read it
    first_problems: list[tuple[int, str]] = field(default_factory=list)

    def reject(self, line: int, problem: str) -> None:
        self.bad += 1
        if len(self.first_problems) < MAX_LINES_NAMED:
            self.first_problems.append((line, problem))

    def describe(self) -> str:
        named = "; ".join(f"{self.unit} {line:,}: {problem}" for line, problem in dict.fromkeys(self.first_problems))
        more = f"; and {self.bad - MAX_LINES_NAMED:,} more" if self.bad > MAX_LINES_NAMED else ""
        return f"{self.bad:,} of {self.read + self.bad:,} records can't be read ({named}{more})"

    def why_unread(self) -> str:
        if not self.bad:
            return "the file is empty"
        line, problem = self.first_problems[0]
        if problem in (UNKNOWN_FORM, NOT_TEXT):
            return problem
        placed = f"{self.unit} {line:,}: {problem}"
        return placed if self.is_known else f"no traces found ({placed})"


def _spans(file: io.BufferedReader, tally: _Tally, max_unknown: int | None) -> Iterator[Span]:
    start = file.peek(START_BYTES)
    if start[4:8] == ZSTD:
        raise MalformedRequest("each message is packed with zstd; turn off the file exporter's `compression`")
    if start.startswith(PARQUET):
        raise MalformedRequest("Parquet that was packed again; unpack it first")
    if kind := kind_of_archive(start):
        raise UnrelatedFile(f"{kind}; unpack it first")
    # A protobuf request begins with a line feed, and so can a JSON file.
    if start.startswith(b"\n") and SCOPES_TAG in start:
        yield from _read_messages([_at_most(file, MAX_RECORD_BYTES + 1)], tally)
    elif start[4:5] == b"\n" and start[0] < FIRST_WHITE_SPACE:
        yield from _read_messages(_length_prefixed(file), tally)
    elif "\0" in (opening := start.decode(encoding := json.detect_encoding(start), "replace"))[:BINARY_SIGN_WITHIN]:
        tally.reject(1, NOT_TEXT)
    else:
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"  # UTF-16 may be cut anywhere
        text = io.TextIOWrapper(file, encoding, errors, newline="")
        yield from _read_records(records_in(text, opening, MAX_RECORD_BYTES), tally, max_unknown)


def _read_messages(messages: Iterable[bytes], tally: _Tally) -> Iterator[Span]:
    for message in messages:
        tally.read += 1
        if (signal := signal_of(message)) != "metrics":
            yield from _accepted((from_protobuf.read_logs if signal == "logs" else from_protobuf.read_traces)(message))


def _at_most(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) > MAX_RECORD_BYTES:
        raise too_large()
    return data


def _length_prefixed(file: BinaryIO) -> Iterator[bytes]:
    """The Collector's file exporter writes each message after its size, in four bytes."""
    position = 0
    while prefix := file.read(4):
        size = int.from_bytes(prefix)
        message = _at_most(file, min(size, MAX_RECORD_BYTES + 1))
        if len(prefix) < 4 or len(message) < size:
            raise MalformedRequest(f"the protobuf message at byte {position:,} is cut short")
        position += 4 + size
        yield message


def _accepted(batch: Batch) -> list[Span]:
    if batch.rejected:
        raise MalformedRequest(f"{batch.rejected} of its spans can't be read: {batch.first_problem}")
    return batch.spans


def _read_records(records: Iterable[Record], tally: _Tally, max_unknown: int | None) -> Iterator[Span]:
    readers = [reader() for reader in READERS]
    for line, value, problem in records:
        for item in _listed_in(value):
            if cause := problem or (yield from _read_record(item, readers, tally)):
                tally.reject(line, cause)
            else:
                tally.read += 1
        if not tally.is_known and max_unknown and tally.bad >= max_unknown:
            return
    for reader in readers:
        yield from reader.finish()


def _listed_in(value: Any) -> list[Any]:
    """The records of an API's page or of a dataframe, or else the value itself."""
    if rows := dataframes.rows_of(value):
        return rows
    if isinstance(value, dict) and "processes" not in value and "type" not in value:
        return next((value[key] or [{}] for key in PAGES if isinstance(value.get(key), list)), [value])
    return [value]


def _read_record(record: Any, readers: list[Reader], tally: _Tally) -> Generator[Span, None, str]:
    """Returns why it can't be read, if so."""
    if not isinstance(record, dict):
        return UNKNOWN_FORM
    try:
        if reader := next((reader for reader in readers if reader.knows(record)), None):
            yield from reader.read(dataframes.without_gaps(record))
        elif (document := as_otlp(record)) is not None:
            yield from _accepted(from_json.traces_in(document)) + _accepted(from_json.logs_in(document))
        else:
            return "not of the file's format" if tally.is_known else UNKNOWN_FORM
        problem = ""
    except HoldsNoCalls as error:
        return str(error)
    except (BadRecord, MalformedRequest) as error:
        problem = str(error)
    except KeyError as error:
        problem = f"it lacks {str(error.args[0])[:100]}"
    except RecursionError:
        problem = "the JSON is nested too deeply"
    except (LookupError, TypeError, ValueError, AttributeError):
        problem = "a field has a value of the wrong kind"
    tally.is_known = True
    return problem
