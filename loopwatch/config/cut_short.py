"""Detects a settings file that may be only half-written.

Parsing can't detect this, because a YAML file that is cut at the end of any line is usually still valid.
"""

import re
from collections.abc import Iterator
from typing import Any

from loopwatch.config.loading import FileSnapshot, parsed
from loopwatch.errors import UserError
from loopwatch_alerts.config.judging_settings import JudgingSettings

# Losing one of these does harm: rules and budgets stop, calls lose their price, data is deleted or secrets are stored.
PROTECTED_KEYS = frozenset({*JudgingSettings.model_fields, "retention", "redact"})
KeyPath = tuple[str, ...]  # the keys that lead to a value
Values = dict[KeyPath, Any]  # in the file's order


def refuse_if_cut_short(new: FileSnapshot, old: FileSnapshot) -> None:
    """Raises if the file is gone, empty or cut off.

    At startup that means the defaults, but on a reload it is far more likely to be a failed save.
    """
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
    if re.fullmatch(r"[^#]*[:-]\s*(\s#.*)?", last_line) and _missing(_values(new), _values(old)):
        raise UserError(f"{new.path}: the file ends at a key with no value; if that is meant, add [] or {{}} to it")


def keys_lost_to_truncation(new: FileSnapshot, old: FileSnapshot) -> list[str]:
    """The protected keys that would lose a setting, if `new` looks like `old` with its end missing."""
    before, after = _values(old), _values(new)
    lost = _missing(after, before)
    if old.data.startswith(new.data):  # its last value may be cut too, such as a query of several lines
        lost |= {key_path for key_path in after if key_path in before and after[key_path] != before[key_path]}
    if not lost or list(before)[-1] not in lost:
        return []
    return sorted({key_path[0] for key_path in lost if _is_set(before[key_path])} & PROTECTED_KEYS)


def _is_set(value: Any) -> bool:
    return value is not False and value not in ({}, [])


def _missing(new: Values, old: Values) -> set[KeyPath]:
    """The settings of `old` that `new` lacks. One that was replaced by `[]`, `{}` or another value doesn't count."""
    return {
        key_path
        for key_path in old
        if key_path and not any(key_path[:depth] in new for depth in range(len(key_path) + 1))
    }


def _values(contents: FileSnapshot) -> Values:
    return dict(_leaves(parsed(contents), ()))


def _leaves(node: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, dict) and node:
        for key, value in node.items():
            yield from _leaves(value, (*key_path, str(key)))
    elif isinstance(node, list) and node:
        for index, item in enumerate(node):  # a custom rule is keyed by its name, not its position
            yield from _leaves(item, (*key_path, str(item.get("name", index) if isinstance(item, dict) else index)))
    elif node is not None:
        yield key_path, node
