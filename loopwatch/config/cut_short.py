"""Tells a settings file that may be half-written from one that was edited. Any run of whole lines is valid YAML."""

import re
from collections.abc import Iterator
from typing import Any

from loopwatch.config.loading import Contents, parsed
from loopwatch.errors import UserError
from loopwatch_alerts.config.judging_settings import JudgingSettings

# Without these, budgets and rules are lifted, calls lose their price, data is deleted sooner and secrets are stored.
PROTECTED_KEYS = frozenset({*JudgingSettings.model_fields, "retention", "redact"})
Place = tuple[str, ...]  # the keys that lead to a value
Values = dict[Place, Any]  # in the file's order


def refuse_if_cut_short(new: Contents, old: Contents) -> None:
    """At the start these would mean the defaults. Later, a save that failed is far likelier."""
    if new.error:
        raise UserError(f"{new.path}: {new.error}")
    if not old.lines:
        return
    if not new.lines:
        state = "is empty" if new.path else "is gone"
        raise UserError(f"{new.path or old.path}: the file {state}; for no settings, write {{}} in it")
    lost_line_break = old.data.endswith(b"\n") and not new.data.endswith(b"\n")
    last_line = new.lines[-1]
    if lost_line_break and any(line != last_line and line.startswith(last_line) for line in old.lines):
        raise UserError(f"{new.path}: the file is cut off within a line; if that is meant, end it with a line break")
    if re.fullmatch(r"[^#]*[:-]\s*(\s#.*)?", last_line) and _lost(_values(new), _values(old)):
        raise UserError(f"{new.path}: the file ends at a key with no value; if that is meant, add [] or {{}} to it")


def lifted_by_lost_end(new: Contents, old: Contents) -> list[str]:
    """The protected keys that lose something, if the file lacks the end of the one in force."""
    before, after = _values(old), _values(new)
    lost = _lost(after, before)
    if old.data.startswith(new.data):  # its last value may be cut too, such as a query of several lines
        lost |= {place for place in after if place in before and after[place] != before[place]}
    if not lost or list(before)[-1] not in lost:
        return []
    return sorted({place[0] for place in lost if _is_set(before[place])} & PROTECTED_KEYS)


def _is_set(value: Any) -> bool:
    return value is not False and value not in ({}, [])


def _lost(new: Values, old: Values) -> set[Place]:
    """A setting is not lost where `[]`, `{}` or another value stands in its place, since that is meant."""
    return {place for place in old if place and not any(place[:depth] in new for depth in range(len(place) + 1))}


def _values(contents: Contents) -> Values:
    return dict(_leaves(parsed(contents), ()))


def _leaves(node: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _leaves(value, (*place, str(key)))
    elif isinstance(node, list) and node:
        for index, item in enumerate(node):  # a custom rule goes by its name, wherever it stands
            yield from _leaves(item, (*place, str(item.get("name", index) if isinstance(item, dict) else index)))
    elif node is not None:
        yield place, node
