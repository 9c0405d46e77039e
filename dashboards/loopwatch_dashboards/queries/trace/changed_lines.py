"""The lines in which two texts differ. Of a long line, the places that differ."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Literal

from loopwatch_alerts.model.amounts import plural
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.trace.matching import differences

AROUND = 60  # characters shown on each side of a change
MAX_PLACE_LENGTH = 400  # characters; a longer stretch is shown by its ends
MAX_PLACES = 6  # in one line
_WORD = re.compile(r"\w{1,40}\W{0,4}|\W")

Line = tuple[Literal["added", "removed", "left_out"], str]


def changed_lines(old_text: str, new_text: str, most: int) -> list[Line]:
    """Past `most` changes, the first and the last of them."""
    old, new = old_text.split("\n"), new_text.split("\n")
    pairs: list[tuple[str | None, str | None]] = [
        pair
        for each in differences(old, new)
        for pair in zip_longest((old[at] for at in each.old), (new[at] for at in each.new))
    ]
    if len(pairs) <= most:
        return list(_lines(pairs))
    half = most // 2
    note = f"{plural(len(pairs) - 2 * half, 'more changed line')} left out"
    return [*_lines(pairs[:half]), ("left_out", note), *_lines(pairs[-half:])]


def _lines(pairs: Sequence[tuple[str | None, str | None]]) -> Iterator[Line]:
    for old, new in pairs:
        old_words, new_words = _WORD.findall(old or ""), _WORD.findall(new or "")
        found = differences(old_words, new_words)
        if old is not None:
            yield "removed", _excerpt(old_words, [each.old for each in found])
        if new is not None:
            yield "added", _excerpt(new_words, [each.new for each in found])


def _excerpt(words: list[str], changed: list[range]) -> str:
    line = "".join(words)
    if len(line) <= MAX_PLACE_LENGTH:
        return printable(line)
    offsets = [0, *accumulate(map(len, words))]
    places: list[tuple[int, int]] = []
    for each in changed:
        start, end = max(offsets[each.start] - AROUND, 0), min(offsets[each.stop] + AROUND, len(line))
        places.append((places.pop()[0] if places and start <= places[-1][1] else start, end))
    pieces, shown_to = [], 0
    for start, end in places[:MAX_PLACES]:
        pieces += [_gap(start - shown_to, "unchanged character"), _by_its_ends(line[start:end])]
        shown_to = end
    if more := len(places[MAX_PLACES:]):
        pieces.append(f" [… {plural(more, 'more change')} in this line left out]")
    else:
        pieces.append(_gap(len(line) - shown_to, "unchanged character"))
    return printable("".join(pieces))


def _by_its_ends(text: str) -> str:
    half = MAX_PLACE_LENGTH // 2
    if len(text) <= MAX_PLACE_LENGTH:
        return text
    return f"{text[:half]}[… {plural(len(text) - MAX_PLACE_LENGTH, 'character')} left out …]{text[-half:]}"


def _gap(count: int, noun: str) -> str:
    return f"[… {plural(count, noun)} …]" if count else ""
