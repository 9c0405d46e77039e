"""The tools that a model was offered, one by one, from the JSON text that any dialect holds them in."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parse


class ToolDefinition(NamedTuple):
    """One tool. `text` is its JSON with a field on each line, and is equal for equal tools."""

    name: str
    text: str


def read_definitions(definitions: Sequence[str]) -> list[ToolDefinition]:
    """JSON that a length limit cut is kept as it is, with no name."""
    tools: list[ToolDefinition] = []
    for text in definitions:
        value = parse(text)
        tools += [ToolDefinition("", text)] if value is NOT_JSON else _tools_in(value)
    return tools


def _tools_in(value: Any) -> Iterator[ToolDefinition]:
    for tool in map(dict_of, value if isinstance(value, list) else [value]):
        # Gemini groups its functions, and OpenAI and Bedrock wrap each one.
        grouped = list_of(first_of(tool, "function_declarations", "functionDeclarations"))
        for fields in map(dict_of, grouped or [first_of(tool, "function", "toolSpec") or tool]):
            # A cache's marker moves from call to call, and is no part of the tool.
            if own := {key: field for key, field in fields.items() if key != "cache_control"}:
                text = json.dumps(own, indent=2, sort_keys=True, ensure_ascii=False, default=str)
                yield ToolDefinition(text_of(first_of(own, "name", "type")), text)
