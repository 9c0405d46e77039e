"""What changed in the prompt since the previous model call."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.trace.texts import ShownMessage, shown_message

MOST_CHANGES = 100
MOST_COMPARED = 1000  # messages or lines; matching is quadratic


class SameMessages(Struct, frozen=True):
    change: Literal["same"]
    count: int


class WholeMessage(Struct, frozen=True):
    change: Literal["added", "removed"]
    message: ShownMessage


class EditedMessage(Struct, frozen=True):
    change: Literal["changed"]
    message: ShownMessage
    lines: list[tuple[str, str]]  # "added" or "removed", and the line


Change = SameMessages | WholeMessage | EditedMessage


def prompt_diff(before: list[Message], after: list[Message]) -> list[Change]:
    return list(_changes(before, after))[-MOST_CHANGES:]


def _blocks(old: list[str], new: list[str]) -> Iterator[tuple[str, int, int, int, int]]:
    same = next((at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b), len(old))
    yield "equal", 0, same, 0, same
    if max(len(old), len(new)) - same > MOST_COMPARED:
        yield "replace", same, len(old), same, len(new)
        return
    for tag, *ends in SequenceMatcher(None, old[same:], new[same:], autojunk=False).get_opcodes():
        yield tag, ends[0] + same, ends[1] + same, ends[2] + same, ends[3] + same


def _changes(before: list[Message], after: list[Message]) -> Iterator[Change]:
    for tag, old_from, old_to, new_from, new_to in _blocks(list(map(repr, before)), list(map(repr, after))):
        if tag == "equal":
            if new_to > new_from:
                yield SameMessages("same", new_to - new_from)
            continue
        for old, new in zip_longest(before[old_from:old_to], after[new_from:new_to]):
            if old and new and old.role == new.role and old.text and new.text and old.text != new.text:
                yield EditedMessage("changed", shown_message(new), _lines(old.text, new.text))
                continue
            if old:
                yield WholeMessage("removed", shown_message(old))
            if new:
                yield WholeMessage("added", shown_message(new))


def _lines(old_text: str, new_text: str) -> list[tuple[str, str]]:
    old, new = old_text.splitlines(), new_text.splitlines()
    lines = []
    for tag, old_from, old_to, new_from, new_to in _blocks(old, new):
        if tag != "equal":
            lines += [("removed", line) for line in old[old_from:old_to]]
            lines += [("added", line) for line in new[new_from:new_to]]
    return [(change, printable(line[:2000])) for change, line in lines[:MOST_CHANGES]]
