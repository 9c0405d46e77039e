"""The results that guards hold in memory. All those of a process share one limit in bytes."""

import gc
import sys
import threading
import weakref
from collections import deque
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

MAX_BYTES = 32 * 2**20
BOOKKEEPING_BYTES = 500  # for each result, so that many small ones are bounded too
_NO_DATA = (type, ModuleType, FunctionType, FrameType, CoroutineType, GeneratorType, AsyncGeneratorType)


class KeptResult:
    """Its owner holds it, and it goes with its owner. The oldest lose their values when room is needed."""

    def __init__(self, value: Any) -> None:
        self.values = [value]  # empty once it has been dropped
        _budget.add(self, size_of(value) + BOOKKEEPING_BYTES)

    def drop(self) -> None:
        self.values = []


class _Budget:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: deque[tuple[weakref.ref[KeptResult], int]] = deque()
        self._bytes = 0  # also of those that have gone since room was last made

    def add(self, result: KeptResult, size: int) -> None:
        if size > MAX_BYTES // 2:  # it would push most others out
            result.drop()
            return
        with self._lock:
            self._kept.append((weakref.ref(result), size))
            self._bytes += size
            if self._bytes > MAX_BYTES:
                self._make_room()

    def _make_room(self) -> None:
        """A quarter of the limit at a time, so that it is seldom needed."""
        self._kept = deque((held, size) for held, size in self._kept if (result := held()) and result.values)
        self._bytes = sum(size for _, size in self._kept)
        while self._bytes > MAX_BYTES * 3 // 4:
            held, size = self._kept.popleft()
            self._bytes -= size
            if result := held():
                result.drop()


def size_of(value: Any) -> int:
    """The bytes of all that it keeps alive. Counting stops once they are too many to keep."""
    size, parts = 0, [value]
    seen: set[int] = set()
    while parts and size <= MAX_BYTES // 2:
        new = {id(part): part for part in parts if id(part) not in seen and not isinstance(part, _NO_DATA)}
        seen.update(new)
        size += sum(sys.getsizeof(part, 0) for part in new.values())
        parts = gc.get_referents(*new.values())
    return size


_budget = _Budget()
