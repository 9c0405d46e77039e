"""Where two prompts first differ. A provider's cache serves a prompt only up to that place."""

from collections.abc import Iterator, Sequence

from loopwatch_collector.identity.sketches import in_order
from loopwatch_collector.model.facts import Prefix

TOOLS, SYSTEM, MESSAGE = "tools", "system", "message"
UNKNOWN = 0  # in place of the checksum of a part that a span does not show


def first_change(earlier: Prefix | None, later: Prefix | None) -> str:
    """Such as "tools", "system", "system 3" for its third line, or "message 2". Empty where none can be seen."""
    return next(all_changes(earlier, later), "")


def all_changes(earlier: Prefix | None, later: Prefix | None) -> Iterator[str]:
    if not (earlier and later) or earlier.hash.partition(":")[0] != later.hash.partition(":")[0]:
        return  # checksums under different keys always differ
    pairs = enumerate(zip(in_order(earlier.parts), in_order(later.parts), strict=False))
    yield from (_place(part, earlier, later) for part, (a, b) in pairs if a != b and UNKNOWN not in (a, b))


def _place(part: int, earlier: Prefix, later: Prefix) -> str:
    if part != 1:
        return f"{MESSAGE} {part - 1}" if part else TOOLS
    line = _first_difference(earlier.lines, later.lines)
    if line is None and len(earlier.lines) != len(later.lines):  # one goes on where the other ends
        line = min(len(earlier.lines), len(later.lines)) or None
    return SYSTEM if line is None else f"{SYSTEM} {line + 1}"


def describe_change(place: str, adverb: str = "") -> str:
    """A clause such as "the system prompt now changes at its first line"."""
    part, _, number = place.partition(" ")
    before_verb = f"{adverb} " if adverb else ""
    if part == TOOLS:
        return f"the tool definitions {before_verb}change"
    if part == MESSAGE:
        return f"message {number} of the history {before_verb}changes"
    line = "" if not number else " at its first line" if number == "1" else f" at line {number}"
    return f"the system prompt {before_verb}changes{line}"


def _first_difference(one: Sequence[int], other: Sequence[int]) -> int | None:
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), None)
