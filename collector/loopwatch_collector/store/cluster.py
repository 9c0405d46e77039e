"""Refuses a ClickHouse cluster on which a read could miss an earlier write."""

import logging
import re

from loopwatch_collector.store.clients import ACCESS_DENIED, QueryFailed
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")


def check_cluster(database: Database) -> None:
    sql = "SELECT engine FROM system.tables WHERE database = currentDatabase() AND name = 'schema_versions'"
    engine = database.value(sql)
    if engine == "ReplicatedMergeTree" and database.cluster is None:
        raise StoreError("its tables are replicated; set clickhouse_cluster or clickhouse_replicated")
    if engine == "MergeTree" and database.cluster is not None:
        raise StoreError(
            "its tables were made without replication; unset clickhouse_cluster and clickhouse_replicated, "
            "or give Loopwatch an empty database"
        )
    if database.cluster is not None and (shards := _count_shards(database, database.cluster)) > 1:
        raise StoreError(
            f"its cluster has {shards} shards, each of which would hold only some of the runs; "
            "give Loopwatch a cluster of one shard, with any number of replicas"
        )


def _count_shards(database: Database, cluster: str) -> int:
    """With no ON CLUSTER, the database is a replicated one, which is listed as a cluster under its own name."""
    name = re.sub(r"\{(\w+)\}", lambda macro: database.value("SELECT getMacro({name:String})", name=macro[1]), cluster)
    sql = """SELECT uniqExact(shard_num) FROM system.clusters
        WHERE cluster = if({name:String} = '', currentDatabase(), {name:String})"""
    try:
        return int(database.value(sql, name=name))
    except QueryFailed as failure:
        if failure.code != ACCESS_DENIED:
            raise
        logger.warning("The cluster must have one shard. To have that checked, grant SELECT ON system.clusters")
        return 1
