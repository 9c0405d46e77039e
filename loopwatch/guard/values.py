"""Python values as JSON, so that calls and results can be compared."""

import copy
import dataclasses
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from hashlib import blake2b
from numbers import Number
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import msgspec

from loopwatch.guard.large.slices import CODE, SCALARS, paced
from loopwatch.guard.ledgers import as_json_value

MAX_PARTS = 2000  # a client or a session can reach the whole heap
MAX_DEPTH = 12
MAX_LABELS = 1000
_FULLY_SHOWN_BY_STR = (Number, date, time, timedelta, uuid.UUID, PurePath, Enum, range)


class ValueConverter:
    """Converts Python values to JSON's types.

    `str()` is not enough for an object: it may leave things out, or show an address that the next object gets too.
    """

    def __init__(self) -> None:
        self._labels: dict[int, tuple[Callable[[], Any], str]] = {}

    def of_arguments(self, arguments: Any) -> Any:
        return _as_json(arguments, lambda value: _dumped(value) or self._state(value))

    def of_result(self, result: Any) -> Any:
        """An object with a `str()` of its own becomes that text, which is what the model sees."""

        def unknown(value: Any) -> Any:
            return _dumped(value) or (self._state(value) if " at 0x" in (text := str(value)) else text)

        return _as_json(result, unknown)

    def label(self, value: Any) -> str:
        """A random id that stays the same for one object as long as it lives."""
        known = self._labels.get(id(value))
        if known is None or known[0]() is not value:
            if len(self._labels) >= MAX_LABELS:
                self._labels.clear()
            reference: Callable[[], Any] = lambda: value  # noqa: E731
            with suppress(TypeError):
                reference = weakref.ref(value)
            known = self._labels[id(value)] = reference, uuid.uuid4().hex
        return known[1]

    def _state(self, root: Any) -> Any:
        seen: dict[int, tuple[int, Any]] = {}  # holds each part, so that no address comes twice

        def walk(value: Any, depth: int) -> Any:
            if value is None or isinstance(value, str | int | float):
                return value
            if isinstance(value, _FULLY_SHOWN_BY_STR):
                return str(value)
            if id(value) in seen:
                return f"part {seen[id(value)][0]}"
            if depth > MAX_DEPTH or len(seen) > MAX_PARTS or isinstance(value, CODE):
                return self.label(value)
            seen[id(value)] = len(seen), value
            parts = _parts(value)
            if parts is None:
                return self.label(value)
            return [type(value).__qualname__, *(walk(part, depth + 1) for part in paced(parts))]

        return walk(root, 0)


def copy_of(result: Any) -> Any:
    """Copies data. Any other object is shared: it may be a client or a file, whose copy could close the original."""
    try:
        return _copied(result)
    except Exception:  # such as a list that holds itself
        return result


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind is str or kind in SCALARS or isinstance(value, CODE) or hasattr(kind, "__del__"):
        return value
    if isinstance(value, tuple):
        return getattr(kind, "_make", kind)(map(_copied, paced(value)))
    if isinstance(value, dict | list | deque):
        twin = copy.copy(value)
        for key, item in paced(value.items() if isinstance(value, dict) else enumerate(value)):
            twin[key] = _copied(item)
        return twin
    if dataclasses.is_dataclass(value) or hasattr(kind, "model_dump") or kind is SimpleNamespace:
        twin = copy.copy(value)
        for name in list(vars(value)) if hasattr(value, "__dict__") else kind.__dataclass_fields__:
            object.__setattr__(twin, name, _copied(getattr(value, name)))
        return twin
    is_data = isinstance(value, set | bytearray | msgspec.Struct) or hasattr(kind, "__deepcopy__")
    return copy.deepcopy(value) if is_data else value


def _parts(value: Any) -> list[Any] | None:
    """The values that an object holds, or None if it doesn't expose them."""
    with suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        return [view.shape, blake2b(view if view.c_contiguous else view.tobytes()).hexdigest()]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, Sequence | Set):
        return list(value)
    try:
        _, *recipe = value.__reduce_ex__(2)  # what `copy` would rebuild it from
    except Exception:
        return None
    return recipe[:2] if any(recipe[1:2]) or recipe[0] != (type(value),) else None


def _dumped(value: Any) -> Any:
    with suppress(ValueError, TypeError):  # such as a field of bytes, or of a plain class
        return as_json_value(value) if hasattr(value, "model_dump") else None
    return None


def _as_json(value: Any, unknown: Callable[[Any], Any]) -> Any:
    if isinstance(value, str):
        return value
    try:
        return msgspec.to_builtins(value, enc_hook=unknown, str_keys=True)
    except (TypeError, ValueError, RecursionError):  # such as a tuple for a key, or a list that holds itself
        return unknown(value)
