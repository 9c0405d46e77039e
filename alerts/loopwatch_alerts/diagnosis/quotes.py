"""The content behind an alert's clues. It is read when it is shown, so it expires and is erased with its spans."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from loopwatch_alerts.diagnosis.run_index import RunIndex
from loopwatch_alerts.diffs.changed_lines import changed_lines
from loopwatch_alerts.diffs.prompts import TOOL_DEFINITION, DiffEntry, as_lines, diff_entries, tool_entries
from loopwatch_alerts.model.alert import Clue, ClueKind, SpanRef
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.run import Run, Turn
from loopwatch_collector.runs.content import RunContent

MAX_LENGTH, MAX_LINES = 500, 4
SIGNS = {"added": "+ ", "removed": "- ", "left_out": "… "}
NEW_IN_PROMPT: Sequence[ClueKind] = "system_prompt", "tools", "user_message", "cut_history", "setback"


class QuotedClue(Struct, frozen=True):
    """A clue with the start of its content. `quote` is None where there is none, or it was not kept."""

    kind: ClueKind
    text: str
    quote: str | None
    span: SpanRef


class Quoter:
    def __init__(self, contents: Mapping[Run, RunContent]) -> None:
        self._run_of, self._contents = {trace.trace_id: run for run in contents for trace in run.traces}, contents
        self._indexes: dict[Run, RunIndex] = {}

    def quoted(self, clues: Iterable[Clue]) -> list[QuotedClue]:
        return [QuotedClue(clue.kind, clue.text, _short(self._quote(clue)), clue.span) for clue in clues]

    def _quote(self, clue: Clue) -> str | None:
        if not (run := self._run_of.get(clue.span.trace_id)):
            return None
        if run not in self._indexes:
            self._indexes[run] = RunIndex(run)
        index, content = self._indexes[run], self._contents[run]
        if tried := index.try_behind(clue):
            return content.result(tried.call, tried.execution)
        turn = index.turns.get(clue.span)
        if turn and clue.kind == "model_error":
            return content.error(turn)
        if clue.kind not in NEW_IN_PROMPT or clue.place is not None or turn not in index.previous or not turn:
            return None
        content.fetch_turns([earlier := index.previous[turn], turn])
        return "\n".join(_change(clue.kind, content, earlier, turn)) or None


def _change(kind: ClueKind, content: RunContent, earlier: Turn, later: Turn) -> Iterable[str]:
    if kind == "tools":
        old_tools, new_tools = content.tools(earlier), content.tools(later)
        return _signed(tool_entries(old_tools, new_tools)) if old_tools and new_tools else ()
    before, after = content.input(earlier), content.input(later)
    if not (before and after):
        return ()
    if kind == "system_prompt":
        return _system_lines(before, after)
    # A compaction's summary comes as a user's message too.
    new = [entry.message for entry in diff_entries(before, after) if entry.change in ("added", "changed")]
    return [message.text for message in new if message.role == "user" and message.text][-1:]


def system_prompt_change(before: Sequence[Message], after: Sequence[Message]) -> str | None:
    """The start of the lines by which two prompts' system messages differ."""
    return _short("\n".join(_system_lines(before, after)) or None)


def _system_lines(before: Sequence[Message], after: Sequence[Message]) -> Iterator[str]:
    return _signed(diff_entries(*([each for each in side if each.role == "system"] for side in (before, after))))


def _signed(entries: Iterable[DiffEntry]) -> Iterator[str]:
    for change, message, earlier in entries:
        is_tool = message.role == TOOL_DEFINITION
        if earlier:
            yield from [f"{message.name}:"] if is_tool else ()
            lines = changed_lines(as_lines(earlier), as_lines(message), MAX_LINES)
            yield from (SIGNS[sign] + text for sign, text in lines)
        elif change != "same":
            yield SIGNS[change] + (message.name if is_tool else message.text)


def _short(text: str | None) -> str | None:
    return text and printable(text if len(text) <= MAX_LENGTH else text[: MAX_LENGTH - 1] + "…")
