"""A line diff of two texts. Long lines are reduced to the parts that changed."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Literal

from loopwatch_alerts.diffs.matching import differences
from loopwatch_alerts.model.amounts import plural
from loopwatch_collector.identity.jsontext import printable

CONTEXT_LENGTH = 60  # characters shown on each side of a change
MAX_EXCERPT_LENGTH = 400  # characters; of a longer one, only the start and end are shown
MAX_EXCERPTS = 6  # in one line
_WORD = re.compile(r"\w{1,40}\W{0,4}|\W")

Line = tuple[Literal["added", "removed", "left_out"], str]


def changed_lines(old_text: str, new_text: str, max_changes: int) -> list[Line]:
    """If more than `max_changes` lines differ, only the first and last changes are returned."""
    old, new = old_text.split("\n"), new_text.split("\n")
    pairs: list[tuple[str | None, str | None]] = [
        pair
        for difference in differences(old, new)
        for pair in zip_longest((old[at] for at in difference.old), (new[at] for at in difference.new))
    ]
    if len(pairs) <= max_changes:
        return list(_lines(pairs))
    half = max_changes // 2
    note = f"{plural(len(pairs) - 2 * half, 'more changed line')} left out"
    return [*_lines(pairs[:half]), ("left_out", note), *_lines(pairs[-half:])]


def _lines(pairs: Sequence[tuple[str | None, str | None]]) -> Iterator[Line]:
    for old, new in pairs:
        old_words, new_words = _WORD.findall(old or ""), _WORD.findall(new or "")
        found = differences(old_words, new_words)
        if old is not None:
            yield "removed", _excerpt(old_words, [difference.old for difference in found])
        if new is not None:
            yield "added", _excerpt(new_words, [difference.new for difference in found])


def _excerpt(words: list[str], changed: list[range]) -> str:
    line = "".join(words)
    if len(line) <= MAX_EXCERPT_LENGTH:
        return printable(line)
    offsets = [0, *accumulate(map(len, words))]
    excerpts: list[tuple[int, int]] = []
    for change in changed:
        start, end = (
            max(offsets[change.start] - CONTEXT_LENGTH, 0),
            min(offsets[change.stop] + CONTEXT_LENGTH, len(line)),
        )
        excerpts.append((excerpts.pop()[0] if excerpts and start <= excerpts[-1][1] else start, end))
    pieces, shown_to = [], 0
    for start, end in excerpts[:MAX_EXCERPTS]:
        pieces += [_gap(start - shown_to, "unchanged character"), _cut_middle(line[start:end])]
        shown_to = end
    if more := len(excerpts[MAX_EXCERPTS:]):
        pieces.append(f" [… {plural(more, 'more change')} in this line left out]")
    else:
        pieces.append(_gap(len(line) - shown_to, "unchanged character"))
    return printable("".join(pieces))


def _cut_middle(text: str) -> str:
    half = MAX_EXCERPT_LENGTH // 2
    if len(text) <= MAX_EXCERPT_LENGTH:
        return text
    return f"{text[:half]}[… {plural(len(text) - MAX_EXCERPT_LENGTH, 'character')} left out …]{text[-half:]}"


def _gap(count: int, noun: str) -> str:
    return f"[… {plural(count, noun)} …]" if count else ""
