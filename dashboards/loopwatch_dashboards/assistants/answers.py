"""Writes a tool's answer as JSON that fits in an assistant's context."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, to_builtins

from loopwatch_dashboards.assistants.untrusted import NOTICE, marked
from loopwatch_dashboards.queries.trace.texts import cut

MAX_ANSWER_LENGTH = 40_000  # characters
# (characters of a text, items of a list). These limits are tried in order until the answer fits.
TRUNCATION_STEPS = ((20_100, 200), (4000, 100), (1000, 50), (300, 20), (100, 10), (50, 3), (20, 1))
Fields = dict[str, Any]


def picked(row: Struct, *names: str) -> Fields:
    return {name: getattr(row, name) for name in names}


def fits(fields: Fields) -> bool:
    return len(_serialize(fields)) <= MAX_ANSWER_LENGTH


def answer(fields: Fields) -> str:
    """Serializes the fields. Long texts and lists are truncated to fit, and each cut is marked."""
    plain = to_builtins(fields)
    for max_length, max_items in TRUNCATION_STEPS:
        if len(text := _serialize(_truncate(plain, max_length, max_items))) <= MAX_ANSWER_LENGTH:
            break
    return text


def page(name: str, rows: Sequence[Any], offset: int, total: int, **about: Any) -> str:
    """One page of `rows`, which start at `offset`.

    Rows that don't fit go to the next page, so a row is truncated only if it is too large on its own.
    """
    shown: list[Any] = []
    remaining = MAX_ANSWER_LENGTH - len(_serialize(to_builtins(about))) - 200
    for row in to_builtins(rows):
        remaining -= len(_to_json(marked(row))) + 1
        if remaining < 0 and shown:
            break
        shown.append(row)
    end = offset + len(shown)
    return answer(about | {"total": total, "next_offset": end if shown and end < total else None, name: shown})


def _serialize(fields: Fields) -> str:
    return _to_json({"notice": NOTICE} | marked(fields))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _truncate(value: Any, max_length: int, max_items: int, field: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _truncate(item, max_length, max_items, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        left_out = [{"left_out": len(value) - max_items}] if len(value) > max_items else []
        return [_truncate(item, max_length, max_items, field) for item in value[:max_items]] + left_out
    if isinstance(value, str) and len(value) > max_length and marked(value, field) != value:
        return cut(value, max_length)
    return value
