"""What changed in the prompt since the previous model call."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

from msgspec import Struct

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.runs.content import as_text
from loopwatch_dashboards.queries.trace.changed_lines import Line, changed_lines
from loopwatch_dashboards.queries.trace.matching import differences
from loopwatch_dashboards.queries.trace.texts import MAX_LENGTH, ShownMessage, shown_message

MAX_CHANGES = 100  # messages
MAX_LINES, MAX_CHARACTERS = 200, 200_000  # shared among the messages that are shown


class SameMessages(Struct, frozen=True):
    change: Literal["same"]
    count: int


class WholeMessage(Struct, frozen=True):
    change: Literal["added", "removed"]
    message: ShownMessage


class EditedMessage(Struct, frozen=True):
    change: Literal["changed"]
    message: ShownMessage
    lines: list[Line]


class LeftOutMessages(Struct, frozen=True):
    """One stretch of the prompt, with how many of its messages fared each way."""

    change: Literal["left_out"]
    added: int
    removed: int
    changed: int
    same: int


Change = SameMessages | WholeMessage | EditedMessage | LeftOutMessages


class _Fate(NamedTuple):
    change: Literal["same", "added", "removed", "changed"]
    message: Message
    earlier: Message | None = None


def prompt_diff(before: list[Message], after: list[Message]) -> list[Change]:
    fates = list(_fates(before, after))
    shown = _places_to_show(fates)
    changes: list[Change] = []
    for is_shown, stretch in groupby(enumerate(fates), key=lambda each: each[0] in shown):
        if is_shown:
            changes += [_shown(fate, len(shown)) for _, fate in stretch]
        elif (counts := Counter(fate.change for _, fate in stretch)).keys() == {"same"}:
            changes.append(SameMessages("same", counts["same"]))
        else:
            changes.append(
                LeftOutMessages("left_out", counts["added"], counts["removed"], counts["changed"], counts["same"])
            )
    return changes


def _fates(before: list[Message], after: list[Message]) -> Iterator[_Fate]:
    done = 0
    for old, new in differences(list(map(_identity, before)), list(map(_identity, after))):
        yield from (_Fate("same", message) for message in after[done : new.start])
        done = new.stop
        for earlier, later in zip_longest(before[old.start : old.stop], after[new.start : new.stop]):
            if earlier and later and _is_edit(earlier, later):
                yield _Fate("changed", later, earlier)
                continue
            if earlier:
                yield _Fate("removed", earlier)
            if later:
                yield _Fate("added", later)
    yield from (_Fate("same", message) for message in after[done:])


def _places_to_show(fates: list[_Fate]) -> set[int]:
    """Past the limit, the first and last of each kind, so that one edit is not lost among many additions."""
    by_kind: dict[str, list[int]] = defaultdict(list)
    for place, fate in enumerate(fates):
        if fate.change != "same":
            by_kind[fate.change].append(place)
    shown: set[int] = set()
    for done, places in enumerate(sorted(by_kind.values(), key=len)):
        share = (MAX_CHANGES - len(shown)) // (len(by_kind) - done)
        shown.update(places if len(places) <= share else places[: share // 2] + places[-(share // 2) :])
    return shown


def _shown(fate: _Fate, among: int) -> Change:
    message = shown_message(fate.message, min(MAX_CHARACTERS // among, MAX_LENGTH))
    if fate.earlier:
        lines = changed_lines(_as_lines(fate.earlier), _as_lines(fate.message), MAX_LINES // among)
        return EditedMessage("changed", message, lines)
    return WholeMessage("added" if fate.change == "added" else "removed", message)


def _is_edit(earlier: Message, later: Message) -> bool:
    """Messages about other calls are other messages, unless both also say something."""
    is_same_one = bool(earlier.text and later.text) or _call_ids(earlier) == _call_ids(later)
    return earlier.role == later.role and is_same_one and _as_lines(earlier) != _as_lines(later)


def _call_ids(message: Message) -> list[str]:
    return [call.call_id for call in message.calls] + [result.call_id for result in message.results]


def _identity(message: Message) -> str:
    return repr((message.role, _call_ids(message), _as_lines(message)))


def _as_lines(message: Message) -> str:
    parts = [
        message.name and f"name: {message.name}",
        message.reasoning and f"reasoning: {message.reasoning}",
        message.text,
        *(f"{call.name} {as_text(call.arguments) or ''}" for call in message.calls),
        *(as_text(result.value) for result in message.results),
    ]
    return "\n".join(filter(None, parts))
