"""A diff of two sequences that takes about linear time."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

MAX_COMPARED = 200  # items; beyond this difflib, which is at least quadratic, is too slow


class Difference(NamedTuple):
    """A range of the old sequence, and the range of the new one that replaces it. Either may be empty."""

    old: range
    new: range


def differences(old: Sequence[str], new: Sequence[str]) -> list[Difference]:
    start = _common_prefix_length(old, new)
    end = _common_prefix_length(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > MAX_COMPARED:
        found = list(_greedy_differences(old, new))
    else:
        found = [
            (a, b, c, d) for tag, a, b, c, d in SequenceMatcher(None, old, new, False).get_opcodes() if tag != "equal"
        ]
    return [Difference(range(a + start, b + start), range(c + start, d + start)) for a, b, c, d in found]


def _common_prefix_length(old: Sequence[str], new: Sequence[str]) -> int:
    return next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _greedy_differences(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int, int, int]]:
    """At each difference, skips the fewest items after which the two agree again."""
    positions: dict[str, list[int]] = defaultdict(list)
    for position, item in enumerate(old):
        positions[item].append(position)
    in_old = in_new = 0
    while in_old < len(old) or in_new < len(new):
        if in_old < len(old) and in_new < len(new) and old[in_old] == new[in_new]:
            in_old, in_new = in_old + 1, in_new + 1
            continue
        old_to, new_to = len(old), len(new)
        for ahead in range(in_new, len(new)):
            if in_old + ahead >= old_to + new_to:
                break
            same = positions.get(new[ahead], [])
            if (at := bisect_left(same, in_old)) < len(same) and same[at] + ahead < old_to + new_to:
                old_to, new_to = same[at], ahead
        yield in_old, old_to, in_new, new_to
        in_old, in_new = old_to, new_to
