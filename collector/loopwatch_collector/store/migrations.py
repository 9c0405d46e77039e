"""Brings a store's tables up to this version."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from loopwatch_collector.store.clients import ACCESS_DENIED, QueryFailed
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.folder import check_versions

logger = logging.getLogger("loopwatch")

# For each part of the store, its steps in order. Each statement must be safe to run twice, as a crash can repeat one.
Schemas = Mapping[str, Sequence[Sequence[str]]]

DURABLE = (
    "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, "
    "old_parts_lifetime = 5, cleanup_delay_period = 5, max_cleanup_delay_period = 20"
)
VERSIONS = """CREATE TABLE IF NOT EXISTS schema_versions {on_cluster} (part String, version UInt32)
    ENGINE = {replicated}MergeTree ORDER BY part SETTINGS {durable}"""
# A step that writes no rows may run on a disk that is under its floor, so that the server can start and make room.
DEFINITIONS_FLOOR_MB = 2
_WRITES_ROWS = re.compile(r"\b(INSERT|DELETE|UPDATE|MATERIALIZE|(MODIFY|DROP|RENAME) COLUMN)\b")


class Step(NamedTuple):
    part: str
    version: int
    statements: Sequence[str]


def versions_of(schemas: Schemas) -> dict[str, int]:
    return {part: len(steps) for part, steps in schemas.items()}


def tables_of(schemas: Schemas) -> set[str]:
    """Views too."""
    text = " ".join(statement for steps in schemas.values() for step in steps for statement in step)
    return set(re.findall(r"CREATE (?:TABLE|VIEW) IF NOT EXISTS (\w+)", text))


def render(statement: str, database: Database) -> str:
    replicated = "" if database.cluster is None else "Replicated"
    return statement.format(on_cluster=database.on_cluster, replicated=replicated, durable=DURABLE)


def pending_steps(database: Database, schemas: Schemas) -> list[Step]:
    """In an empty database, it begins the record of steps."""
    tables = {row["name"] for row in database.rows("SHOW TABLES")}
    if "schema_versions" not in tables:
        if taken := ", ".join(sorted(tables & tables_of(schemas))):
            raise StoreError(f"its database already has {taken}, which Loopwatch did not make; give it one of its own")
        database.require_space()
        database.command(render(VERSIONS, database))
    rows = database.rows("SELECT DISTINCT part, version FROM schema_versions ORDER BY version")
    recorded = [(row["part"], row["version"]) for row in rows]
    check_versions(dict(recorded), versions_of(schemas))
    steps = (Step(part, *numbered) for part, steps in schemas.items() for numbered in enumerate(steps, 1))
    return [step for step in steps if (step.part, step.version) not in recorded]


def migrate(database: Database, schemas: Schemas, may_go_on: Callable[[], bool] = lambda: True) -> bool:
    """Returns whether it got to the end. `may_go_on` is asked before each statement."""
    for step in pending_steps(database, schemas):
        database.require_space(None if any(map(_WRITES_ROWS.search, step.statements)) else DEFINITIONS_FLOOR_MB)
        record = f"INSERT INTO schema_versions SELECT '{step.part}', {step.version:d}"
        try:
            for statement in [*step.statements, record]:
                if not may_go_on():
                    return False
                database.command(render(statement, database))
        except QueryFailed as failure:
            if not may_go_on():  # another server took over, and may have dropped what this statement reads
                return False
            # A step that only replaces views holds up nothing else. Without the grant, it waits for a later start.
            if failure.code != ACCESS_DENIED or not _only_replaces_views(step):
                raise
            logger.warning("A view stays out of date until the ClickHouse user is granted DROP VIEW: %s", failure)
    return True


def _only_replaces_views(step: Step) -> bool:
    return bool(step.statements) and all(each.startswith("CREATE OR REPLACE VIEW") for each in step.statements)
