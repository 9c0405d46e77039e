"""The tools that a model was offered, one by one, in any provider's form."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parse, parsed


class ToolDefinition(NamedTuple):
    """One tool. `text` is its JSON with a field on each line, and is equal for equal tools."""

    name: str
    text: str

    @property
    def description(self) -> str:
        return text_of(dict_of(parse(self.text)).get("description"))

    @property
    def schema(self) -> dict[str, Any] | None:
        return schema_in(dict_of(parse(self.text)))


def read_definitions(definitions: Sequence[str]) -> list[ToolDefinition]:
    """JSON that a length limit cut is kept as it is, with no name."""
    tools: list[ToolDefinition] = []
    for text in definitions:
        value = parse(text)
        tools += [ToolDefinition("", text)] if value is NOT_JSON else map(_definition, tools_in(value))
    return tools


def tools_in(value: Any) -> Iterator[dict[str, Any]]:
    """Each tool's own fields, from a definition or a list of them, as JSON text or as it is."""
    value = parsed(value)
    for tool in (dict_of(parsed(item)) for item in list_of(value) or [value]):
        # Gemini groups its functions, and OpenAI and Bedrock wrap each one.
        grouped = list_of(first_of(tool, "function_declarations", "functionDeclarations"))
        for fields in map(dict_of, grouped or [first_of(tool, "function", "toolSpec") or tool]):
            # A cache's marker moves from call to call, and is no part of the tool.
            if own := {key: field for key, field in fields.items() if key != "cache_control"}:
                yield own


def schema_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Of the tool's parameters."""
    schema = parsed(first_of(fields, "parameters", "input_schema", "inputSchema", "parameters_json_schema"))
    return schema if isinstance(schema, dict) else None


def _definition(fields: dict[str, Any]) -> ToolDefinition:
    text = json.dumps(fields, indent=2, sort_keys=True, ensure_ascii=False, default=str)
    return ToolDefinition(text_of(first_of(fields, "name", "type")), text)
