"""What changed in the prompt since the previous model call."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.diffs.changed_lines import Line, changed_lines
from loopwatch_alerts.diffs.prompts import DiffEntry, as_lines, diff_entries, tool_entries
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.tool_definitions import ToolDefinition
from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.content import RunContent
from loopwatch_dashboards.queries.trace.attachments import with_placeholders
from loopwatch_dashboards.queries.trace.texts import MAX_LENGTH, ShownMessage, shown_message

MAX_CHANGES = 100  # messages
MAX_LINES, MAX_CHARACTERS = 200, 200_000  # shared among the messages that are shown


class SameMessages(Struct, frozen=True):
    """Consecutive messages that did not change."""

    change: Literal["same"]
    count: int


class WholeMessage(Struct, frozen=True):
    """A message that was added or removed."""

    change: Literal["added", "removed"]
    message: ShownMessage


class EditedMessage(Struct, frozen=True):
    """A message whose content changed, with its line diff."""

    change: Literal["changed"]
    message: ShownMessage
    lines: list[Line]


class LeftOutMessages(Struct, frozen=True):
    """Consecutive messages that are not shown, counted by kind of change."""

    change: Literal["left_out"]
    added: int
    removed: int
    changed: int
    same: int


Change = SameMessages | WholeMessage | EditedMessage | LeftOutMessages


def changes_between(content: RunContent, earlier: Turn, later: Turn) -> list[Change] | None:
    """In the tools, the system prompt and the messages of two model calls. None where a prompt is not stored."""
    before, after = content.input(earlier), content.input(later)
    return prompt_diff(before, after, content.tools(earlier), content.tools(later)) if before and after else None


def prompt_diff(
    before: list[Message],
    after: list[Message],
    tools_before: Sequence[ToolDefinition] | None = None,
    tools_after: Sequence[ToolDefinition] | None = None,
) -> list[Change]:
    """Tools are compared only where both lists are known, and those that did not change are not counted."""
    entries = [] if tools_before is None or tools_after is None else list(tool_entries(tools_before, tools_after))
    entries += diff_entries(before, after)
    shown = _positions_to_show(entries)
    changes: list[Change] = []
    for is_shown, group in groupby(enumerate(entries), key=lambda pair: pair[0] in shown):
        if is_shown:
            changes += [_shown(entry, len(shown)) for _, entry in group]
        elif (counts := Counter(entry.change for _, entry in group)).keys() == {"same"}:
            changes.append(SameMessages("same", counts["same"]))
        else:
            changes.append(
                LeftOutMessages("left_out", counts["added"], counts["removed"], counts["changed"], counts["same"])
            )
    return changes


def _positions_to_show(entries: list[DiffEntry]) -> set[int]:
    """With too many changes, shows the first and last of each kind, so that many additions can't hide one edit."""
    by_kind: dict[str, list[int]] = defaultdict(list)
    for position, entry in enumerate(entries):
        if entry.change != "same":
            by_kind[entry.change].append(position)
    shown: set[int] = set()
    for done, positions in enumerate(sorted(by_kind.values(), key=len)):
        share = (MAX_CHANGES - len(shown)) // (len(by_kind) - done)
        shown.update(positions if len(positions) <= share else positions[: share // 2] + positions[-(share // 2) :])
    return shown


def _shown(entry: DiffEntry, shown_count: int) -> Change:
    message = shown_message(entry.message, min(MAX_CHARACTERS // shown_count, MAX_LENGTH))
    if entry.earlier:
        old, new = (with_placeholders(as_lines(each)) for each in (entry.earlier, entry.message))
        lines = changed_lines(old, new, MAX_LINES // shown_count)
        return EditedMessage("changed", message, lines)
    return WholeMessage("added" if entry.change == "added" else "removed", message)
