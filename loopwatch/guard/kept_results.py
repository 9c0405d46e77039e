"""The results that guards hold in memory. All those of a process share one limit in bytes."""

import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from loopwatch.guard.large.slices import SCALARS, paced, yield_gil

MAX_BYTES = 32 * 2**20
BOOKKEEPING_BYTES = 500  # for each result, so that many small ones are bounded too
MAX_UNSHARED_LENGTH = 100  # a shorter text counts each time it occurs, since remembering its address costs as much
_NO_DATA = (type, ModuleType, FunctionType, FrameType, CoroutineType, GeneratorType, AsyncGeneratorType)


class KeptResult:
    """A copy of a result, which lives as long as its ledger entry. The oldest are dropped when room is needed."""

    def __init__(self, value: Any, copy: Callable[[Any], Any]) -> None:
        self.values = []  # empty once it has been dropped
        max_size = MAX_BYTES // 2  # a larger one would push most others out
        if (size := size_of(value, max_size) + BOOKKEEPING_BYTES) <= max_size:
            self.values = [copy(value)]
            _memory_limit.add(self, size)

    def drop(self) -> None:
        self.values = []


class _MemoryLimit:
    """Keeps the kept results of the whole process under `MAX_BYTES`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: deque[tuple[weakref.ref[KeptResult], int]] = deque()
        self._bytes = 0  # also of those that have gone since room was last made

    def add(self, result: KeptResult, size: int) -> None:
        with self._lock:
            self._kept.append((weakref.ref(result), size))
            self._bytes += size
            if self._bytes > MAX_BYTES:
                self._make_room()

    def _make_room(self) -> None:
        """Frees a quarter of the limit at a time, so that this seldom runs."""
        self._kept = deque((held, size) for held, size in self._kept if (result := held()) and result.values)
        self._bytes = sum(size for _, size in self._kept)
        while self._bytes > MAX_BYTES * 3 // 4:
            held, size = self._kept.popleft()
            self._bytes -= size
            if result := held():
                result.drop()


def size_of(value: Any, max_size: int) -> int:
    """The bytes that a value keeps alive. Counting stops once it is over `max_size`."""
    size, waiting = 0, [[value]]
    seen: set[int] = set()
    while waiting:
        for part in paced(waiting.pop()):
            if type(part) in SCALARS or (type(part) is str and len(part) < MAX_UNSHARED_LENGTH):
                size += sys.getsizeof(part)
            elif id(part) not in seen and not isinstance(part, _NO_DATA):
                seen.add(id(part))
                size += sys.getsizeof(part, 0)
                if size <= max_size:
                    waiting.append(part if type(part) is list else gc.get_referents(part))
            if size > max_size:
                return size
        yield_gil()
    return size


_memory_limit = _MemoryLimit()
