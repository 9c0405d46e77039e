"""Finds alerts and problems by their ids."""

from typing import Literal

from loopwatch_collector.store.database import Database, Row
from loopwatch_collector.store.typed_ids import TypedId, best_fitting


def alerts_by(database: Database, column: Literal["id", "problem_id"], typed: TypedId, limit: int) -> list[Row]:
    """The latest alert for each id that matches."""
    sql = f"""SELECT {column} AS found, {typed.fit(column)} AS fit, service, rule, tool, updated_ms FROM alert_records
        WHERE {typed.matches_id(column)} ORDER BY fit, updated_ms DESC LIMIT 1 BY found LIMIT {limit:d}"""
    return best_fitting(database.rows(sql, **typed.parameters))
