"""The services, environments and tools that the store has heard of."""

from typing import Literal

from loopwatch_collector.store.database import Database

MAX_NAMES = 100_000


def known_names(database: Database, label: Literal["service", "environment", "tool"]) -> set[str]:
    sources = [f"{label} AS known FROM alert_records"]
    if label == "tool":
        sources.append("name AS known FROM calls WHERE is_tool")
    else:  # a service may only make calls within the traces of others
        sources.append(f"arrayJoin(arrayPushBack(guests.{label}, {label})) AS known FROM trace_totals")
    return {row["known"] for each in sources for row in database.rows(f"SELECT DISTINCT {each} LIMIT {MAX_NAMES}")}
