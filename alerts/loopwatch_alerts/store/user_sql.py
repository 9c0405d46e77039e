"""Runs a custom rule's SQL: one SELECT over the documented views, within limits."""

import re

from loopwatch_collector.store.database import Database, Row
from loopwatch_collector.store.errors import StoreError

VIEWS = ("traces", "model_calls", "tool_calls", "alerts")
MAX_ROWS = 100
LIMITS = {"max_execution_time": 5, "max_memory_usage": 256 * 2**20, "max_threads": 1, "max_result_bytes": 2**20}
# Read-only mode still lets a query read files and call other hosts.
_REACHES_OUT = re.compile(r"Function (?:file|dict\w+|joinGet\w*|getSetting\w*|catboost\w*|ai[A-Z]\w*)\b|Set$", re.I)


class UserSql:
    def __init__(self, database: Database) -> None:
        self._database = database.restricted(**LIMITS, readonly=2)

    def rows(self, sql: str) -> list[Row]:
        if ";" in re.sub(r"'(?:[^'\\]|\\.)*'|--.*", "", sql).strip().removesuffix(";"):
            raise StoreError("give one SELECT")
        query = f"SELECT * FROM (\n{sql.strip().removesuffix(';')}\n) LIMIT {MAX_ROWS + 1}"
        self._check(sql, self._database.raw(f"EXPLAIN AST {query}", "TabSeparatedRaw").decode(errors="replace"))
        rows = self._database.rows(query)
        more = {"key": "more rows", "summary": f"The query returns over {MAX_ROWS} rows, and the rest raise no alert."}
        return [*rows[:MAX_ROWS], more] if len(rows) > MAX_ROWS else rows

    def close(self) -> None:
        self._database.close()

    def _check(self, sql: str, tree: str) -> None:
        nodes = [line.strip() for line in tree.splitlines()]
        if not nodes:
            raise StoreError("give one SELECT")
        named = set(re.findall(r"(\w+)\s+AS\s*\(", sql, re.IGNORECASE))  # by WITH
        tables = {row["name"] for row in self._database.rows("SHOW TABLES")} - set(VIEWS)
        for above, node in zip(["", *nodes], nodes, strict=False):
            kind, name = [*node.split(), "", ""][:2]
            is_table = name.rpartition(".")[2] in tables or name.startswith("system.")  # `x IN table` names one too
            if (kind == "TableIdentifier" and name not in (*VIEWS, *named)) or (
                kind.endswith("Identifier") and is_table
            ):
                raise StoreError(f"a rule may read only the views {', '.join(VIEWS)}, not {name}")
            if _REACHES_OUT.match(node) or (above.startswith("TableExpression") and node.startswith("Function")):
                raise StoreError("a rule may use no table function, file, dictionary or SETTINGS clause")
