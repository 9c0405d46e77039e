"""Undoes what pandas does to records that are saved through a dataframe."""

import math
from typing import Any

from loopwatch_collector.otlp.exports.reader import Object

TIME_COLUMNS = ("start_time", "startTime")  # every export has one


def rows_of(value: Any) -> list[Object]:
    """Empty for any other value. `to_json()` writes column by column, unless it is told otherwise."""
    match value:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case dict() if all(isinstance(column, dict) for column in value.values()):
            labels = next((value[name] for name in TIME_COLUMNS if name in value), ())
            return [{name: column.get(label) for name, column in value.items()} for label in labels]
    return []


def without_gaps(record: Object) -> Object:
    """An empty cell is NaN, also in a column of ids."""
    return {name: None if type(cell) is float and math.isnan(cell) else cell for name, cell in record.items()}
