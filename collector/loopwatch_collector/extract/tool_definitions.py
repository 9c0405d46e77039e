"""The tools that a model was offered, in any provider's form."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import parsed


class ToolDefinition(NamedTuple):
    name: str
    description: str
    schema: dict[str, Any] | None  # of its parameters


def read_definitions(values: Iterable[Any]) -> Iterator[ToolDefinition]:
    """Each value is a definition or a list of them, as JSON text or as it is."""
    for value in map(parsed, values):
        for definition in (dict_of(parsed(item)) for item in list_of(value) or [value]):
            tool = dict_of(definition.get("function")) or definition
            schema = parsed(first_of(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema"))
            name, description = text_of(tool.get("name")), text_of(tool.get("description"))
            yield ToolDefinition(name, description, schema if isinstance(schema, dict) else None)
