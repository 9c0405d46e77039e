"""What a reader is, and how it makes spans. They have OpenInference's attributes, which take a provider's own JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from hashlib import blake2b
from typing import Any

from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.identity.jsontext import NOT_JSON, printable
from loopwatch_collector.model.span import MAX_TIME, Span
from loopwatch_collector.otlp.batch import BadRecord

Object = dict[str, Any]
KIND = "openinference.span.kind"
EPOCH = datetime.fromtimestamp(0, UTC)
EARLIEST_TIME = 10**18  # in 2001; a smaller number counts a coarser unit than nanoseconds
_HEX = re.compile(r"[0-9a-f]*[1-9a-f][0-9a-f]*")


class HoldsNoCalls(Exception):
    """A sound record of a table that has no calls. Its message says which table has."""


class Reader(ABC):
    """Reads the records of one file, in order."""

    @abstractmethod
    def knows(self, record: Object) -> bool: ...

    @abstractmethod
    def read(self, record: Object) -> Iterable[Span]: ...

    def finish(self) -> Iterable[Span]:
        """The spans that waited for further records."""
        return ()


def trace_id(given: Any) -> str:
    return _id(given, 32)


def span_id(given: Any) -> str:
    return _id(given, 16) if given else ""


def _id(given: Any, digits: int) -> str:
    """The product's own id where it fits, so that it can be searched for. Otherwise a digest of it."""
    if not given or not isinstance(given, str | int):
        raise BadRecord("an id is missing")
    plain = str(given).replace("-", "").lower()
    if len(plain) == digits and _HEX.fullmatch(plain):
        return plain
    return blake2b(printable(str(given)).encode(), digest_size=digits // 2).hexdigest()


def unix_ns(time: Any) -> int:
    """From ISO 8601, which is UTC where it names no zone, or from a Unix time in any unit."""
    try:
        if isinstance(time, str):
            moment = datetime.fromisoformat(time.strip('" '))  # Langfuse's CSV has its times in JSON
            time = (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000
        else:
            while 0 < time < EARLIEST_TIME:
                time *= 1000
        return max(0, min(int(time), MAX_TIME))
    except (TypeError, ValueError, OverflowError):
        raise BadRecord("a time is missing, or is not written like 2026-01-31T12:00:00Z") from None


def structure(value: Any) -> Any:
    """A field that may have been saved as text, in JSON or as Python prints it. Other text stays as it is."""
    if not isinstance(value, str) or not value.startswith(("{", "[", '"')):
        return value
    try:
        return structure(json.loads(value))
    except ValueError:
        return value if (read := parse_repr(value)) is NOT_JSON else read


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=float))


def attributes_of(fields: Object) -> Object:
    """Without what is empty, and with structures as JSON text."""
    return {
        printable(key): value if type(value) in (bool, int) and abs(value) <= MAX_TIME else as_text(value)
        for key, value in fields.items()
        if value is not None and (value != "" or key == "output.value")
    }


def tool_definitions(tools: Iterable[Any]) -> Object:
    return {f"llm.tools.{index}.tool.json_schema": tool for index, tool in enumerate(tools)}


def flattened(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Objects, and lists of objects, under keys with dots."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def under(prefix: str, fields: Object) -> Object:
    return {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
