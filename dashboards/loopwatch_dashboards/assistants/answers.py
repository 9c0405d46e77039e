"""Writes a tool's answer as JSON that fits in an assistant's context."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, to_builtins

from loopwatch_dashboards.assistants.untrusted import NOTICE, marked
from loopwatch_dashboards.queries.trace.texts import cut

MAX_ANSWER_LENGTH = 40_000  # characters
# The longest text and list of each try at making an answer fit.
CUTS = ((20_100, 200), (4000, 100), (1000, 50), (300, 20), (100, 10), (50, 3), (20, 1))
Fields = dict[str, Any]


def picked(row: Struct, *names: str) -> Fields:
    return {name: getattr(row, name) for name in names}


def fits(fields: Fields) -> bool:
    return len(_written(fields)) <= MAX_ANSWER_LENGTH


def answer(fields: Fields) -> str:
    """What is too long is cut, and says so where it is."""
    plain = to_builtins(fields)
    for longest, most in CUTS:
        if len(written := _written(_shortened(plain, longest, most))) <= MAX_ANSWER_LENGTH:
            break
    return written


def page(name: str, rows: Sequence[Any], offset: int, total: int, **about: Any) -> str:
    """`rows` start at `offset`. Those that don't fit are left to the next page, so a row is cut only if it is alone."""
    shown: list[Any] = []
    room = MAX_ANSWER_LENGTH - len(_written(to_builtins(about))) - 200
    for row in to_builtins(rows):
        room -= len(_dumped(marked(row))) + 1
        if room < 0 and shown:
            break
        shown.append(row)
    end = offset + len(shown)
    return answer(about | {"total": total, "next_offset": end if shown and end < total else None, name: shown})


def _written(fields: Fields) -> str:
    return _dumped({"notice": NOTICE} | marked(fields))


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _shortened(value: Any, longest: int, most: int, field: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _shortened(each, longest, most, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        left_out = [{"left_out": len(value) - most}] if len(value) > most else []
        return [_shortened(each, longest, most, field) for each in value[:most]] + left_out
    if isinstance(value, str) and len(value) > longest and marked(value, field) != value:
        return cut(value, longest)
    return value
