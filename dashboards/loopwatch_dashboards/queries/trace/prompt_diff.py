"""What changed in the prompt since the previous model call."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

from msgspec import Struct

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.tool_definitions import ToolDefinition
from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.content import RunContent, as_text
from loopwatch_dashboards.queries.trace.attachments import with_placeholders
from loopwatch_dashboards.queries.trace.changed_lines import Line, changed_lines
from loopwatch_dashboards.queries.trace.matching import differences
from loopwatch_dashboards.queries.trace.texts import MAX_LENGTH, ShownMessage, shown_message

TOOL_DEFINITION, TOOL_ORDER = "tool definition", "order of tools"  # the roles under which tools are shown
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


class _DiffEntry(NamedTuple):
    """One message and what happened to it. `earlier` is the old version of an edited message."""

    change: Literal["same", "added", "removed", "changed"]
    message: Message
    earlier: Message | None = None


def changes_between(content: RunContent, earlier: Turn, later: Turn) -> list[Change] | None:
    """In the tools, the system prompt and the messages of two model calls. None where a prompt is not stored."""
    before, after = content.input(earlier), content.input(later)
    return prompt_diff(before, after, content.tools(earlier), content.tools(later)) if before and after else None


def as_message(tool: ToolDefinition) -> Message:
    return Message(TOOL_DEFINITION, tool.name, tool.text)


def prompt_diff(
    before: list[Message],
    after: list[Message],
    tools_before: Sequence[ToolDefinition] | None = None,
    tools_after: Sequence[ToolDefinition] | None = None,
) -> list[Change]:
    """Tools are compared only where both lists are known, and those that did not change are not counted."""
    entries = [] if tools_before is None or tools_after is None else list(_tool_entries(tools_before, tools_after))
    entries += _diff_entries(before, after)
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


def _tool_entries(before: Sequence[ToolDefinition], after: Sequence[ToolDefinition]) -> Iterator[_DiffEntry]:
    gone, come = (
        list((Counter(these) - Counter(those)).elements()) for these, those in ((before, after), (after, before))
    )
    for tool in come:
        if earlier := next((each for each in gone if each.name == tool.name), None):
            gone.remove(earlier)
        yield _DiffEntry("changed" if earlier else "added", as_message(tool), earlier and as_message(earlier))
    yield from (_DiffEntry("removed", as_message(tool)) for tool in gone)
    if not (gone or come) and list(before) != list(after):  # a new order is a new prompt, and misses the cache
        old, new = (Message(TOOL_ORDER, text=", ".join(tool.name for tool in tools)) for tools in (before, after))
        yield _DiffEntry("changed", new, old)


def _diff_entries(before: list[Message], after: list[Message]) -> Iterator[_DiffEntry]:
    done = 0
    for old, new in differences(list(map(_identity, before)), list(map(_identity, after))):
        yield from (_DiffEntry("same", message) for message in after[done : new.start])
        done = new.stop
        for earlier, later in zip_longest(before[old.start : old.stop], after[new.start : new.stop]):
            if earlier and later and _is_edit(earlier, later):
                yield _DiffEntry("changed", later, earlier)
                continue
            if earlier:
                yield _DiffEntry("removed", earlier)
            if later:
                yield _DiffEntry("added", later)
    yield from (_DiffEntry("same", message) for message in after[done:])


def _positions_to_show(entries: list[_DiffEntry]) -> set[int]:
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


def _shown(entry: _DiffEntry, shown_count: int) -> Change:
    message = shown_message(entry.message, min(MAX_CHARACTERS // shown_count, MAX_LENGTH))
    if entry.earlier:
        old, new = (with_placeholders(_as_lines(each)) for each in (entry.earlier, entry.message))
        lines = changed_lines(old, new, MAX_LINES // shown_count)
        return EditedMessage("changed", message, lines)
    return WholeMessage("added" if entry.change == "added" else "removed", message)


def _is_edit(earlier: Message, later: Message) -> bool:
    """Whether `later` is an edit of `earlier`. Messages with different call ids count only if both have text."""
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
