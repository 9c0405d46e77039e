"""Which messages and tools one prompt has added, removed or edited since another."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from loopwatch_alerts.diffs.matching import differences
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.tool_definitions import ToolDefinition
from loopwatch_collector.runs.content import as_text

TOOL_DEFINITION, TOOL_ORDER = "tool definition", "order of tools"  # the roles under which tools are shown


class DiffEntry(NamedTuple):
    """One message and what happened to it. `earlier` is the old version of an edited message."""

    change: Literal["same", "added", "removed", "changed"]
    message: Message
    earlier: Message | None = None


def as_message(tool: ToolDefinition) -> Message:
    return Message(TOOL_DEFINITION, tool.name, tool.text)


def tool_entries(before: Sequence[ToolDefinition], after: Sequence[ToolDefinition]) -> Iterator[DiffEntry]:
    gone, come = (
        list((Counter(these) - Counter(those)).elements()) for these, those in ((before, after), (after, before))
    )
    for tool in come:
        if earlier := next((each for each in gone if each.name == tool.name), None):
            gone.remove(earlier)
        yield DiffEntry("changed" if earlier else "added", as_message(tool), earlier and as_message(earlier))
    yield from (DiffEntry("removed", as_message(tool)) for tool in gone)
    if not (gone or come) and list(before) != list(after):  # a new order is a new prompt, and misses the cache
        old, new = (Message(TOOL_ORDER, text=", ".join(tool.name for tool in tools)) for tools in (before, after))
        yield DiffEntry("changed", new, old)


def diff_entries(before: list[Message], after: list[Message]) -> Iterator[DiffEntry]:
    done = 0
    for old, new in differences(list(map(_identity, before)), list(map(_identity, after))):
        yield from (DiffEntry("same", message) for message in after[done : new.start])
        done = new.stop
        for earlier, later in zip_longest(before[old.start : old.stop], after[new.start : new.stop]):
            if earlier and later and _is_edit(earlier, later):
                yield DiffEntry("changed", later, earlier)
                continue
            if earlier:
                yield DiffEntry("removed", earlier)
            if later:
                yield DiffEntry("added", later)
    yield from (DiffEntry("same", message) for message in after[done:])


def _is_edit(earlier: Message, later: Message) -> bool:
    """Whether `later` is an edit of `earlier`. Messages with different call ids count only if both have text."""
    is_same_one = bool(earlier.text and later.text) or _call_ids(earlier) == _call_ids(later)
    return earlier.role == later.role and is_same_one and as_lines(earlier) != as_lines(later)


def _call_ids(message: Message) -> list[str]:
    return [call.call_id for call in message.calls] + [result.call_id for result in message.results]


def _identity(message: Message) -> str:
    return repr((message.role, _call_ids(message), as_lines(message)))


def as_lines(message: Message) -> str:
    parts = [
        message.name and f"name: {message.name}",
        message.reasoning and f"reasoning: {message.reasoning}",
        message.text,
        *(f"{call.name} {as_text(call.arguments) or ''}" for call in message.calls),
        *(as_text(result.value) for result in message.results),
    ]
    return "\n".join(filter(None, parts))
