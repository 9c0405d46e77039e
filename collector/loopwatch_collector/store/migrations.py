"""Brings a store's tables up to this version."""

import logging
from collections.abc import Mapping, Sequence

from loopwatch_collector.store.clients import ACCESS_DENIED, QueryFailed
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.folder import check_versions

logger = logging.getLogger("loopwatch")

# For each part of the store, its steps in order. A released step never changes, and each statement must be safe
# to run twice, since a crash or a second receiver can repeat one.
Schemas = Mapping[str, Sequence[Sequence[str]]]

DURABLE = (
    "fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, "
    "old_parts_lifetime = 5, cleanup_delay_period = 5, max_cleanup_delay_period = 20"
)


def versions_of(schemas: Schemas) -> dict[str, int]:
    return {part: len(steps) for part, steps in schemas.items()}


def render(statement: str, database: Database) -> str:
    replicated = "" if database.cluster is None else "Replicated"
    return statement.format(on_cluster=database.on_cluster, replicated=replicated, durable=DURABLE)


def migrate(database: Database, schemas: Schemas) -> None:
    database.wait_until_awake()
    done = []
    if database.value("EXISTS TABLE schema_versions"):
        rows = database.rows("SELECT DISTINCT part, version FROM schema_versions ORDER BY version")
        done = [(row["part"], row["version"]) for row in rows]
        check_versions(dict(done), versions_of(schemas))
    else:
        database.require_space()
        table = """CREATE TABLE IF NOT EXISTS schema_versions {on_cluster} (part String, version UInt32)
            ENGINE = {replicated}MergeTree ORDER BY part SETTINGS {durable}"""
        database.command(render(table, database))
    for part, steps in schemas.items():
        for version, statements in enumerate(steps, 1):
            if (part, version) not in done and _apply(database, statements):
                database.insert("schema_versions", [{"part": part, "version": version}])


def _apply(database: Database, statements: Sequence[str]) -> bool:
    """A step that only replaces views holds up nothing else. Without the grant for it, it waits for a later start."""
    database.require_space()
    try:
        for statement in statements:
            database.command(render(statement, database))
    except QueryFailed as failure:
        if failure.code != ACCESS_DENIED or not all(each.startswith("CREATE OR REPLACE VIEW") for each in statements):
            raise
        logger.warning("A view stays out of date until the ClickHouse user is granted DROP VIEW: %s", failure)
        return False
    return True
