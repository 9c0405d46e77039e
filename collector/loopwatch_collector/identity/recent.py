"""A bounded cache whose hits cost no more than a dict's. Those of an LRU cache in Python cost ten times that."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class RecentDict(dict[K, V | None]):
    """Gives None for an unknown key. It keeps the last `size` entries that were used, and up to as many more."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._older: dict[K, V | None] = {}

    def __missing__(self, key: K) -> V | None:
        value = self._older.get(key)
        return value if value is None else self.remember(key, value)

    def remember(self, key: K, value: V) -> V:
        if len(self) >= self._size:
            self._older = self.copy()
            self.clear()
        self[key] = value
        return value
