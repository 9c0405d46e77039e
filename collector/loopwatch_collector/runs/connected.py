"""Groups things that are linked, directly or through others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def connected(items: Sequence[T], links: Iterable[tuple[int, int]]) -> list[list[T]]:
    """A link is two indexes. Groups, and the items in each, keep their order."""
    leader = list(range(len(items)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    for one, other in links:
        leader[find(one)] = find(other)
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[find(index)].append(item)
    return list(groups.values())
