"""Queries and inserts, by the same code for embedded chDB and a ClickHouse server."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from loopwatch_collector.store.clients import Clients, EmbeddedClients, Query, ServerClients
from loopwatch_collector.store.folder import DataFolder

T = TypeVar("T")
Row = dict[str, Any]
MOST_IDS = 2000  # in one query, to stay within a server's limit on the size of a parameter
DAY_MS = 86_400_000
SETTINGS = {
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_validate_utf8": 1,
    "input_format_json_named_tuples_as_objects": 0,
    # Inserts are already grouped, and success must mean stored.
    "async_insert": 0,
    # Most queries are small, and starting threads for them costs more than it saves. Large ones ask for more.
    "max_threads": 1,
    "max_insert_threads": 1,
    "wait_for_async_insert": 1,
}
# Compiling small queries, and starting threads for their input and output, took an eighth of chDB's time.
EMBEDDED_SETTINGS = {
    "compile_expressions": 0,
    "compile_aggregate_expressions": 0,
    "compile_sort_description": 0,
    "input_format_parallel_parsing": 0,
    "output_format_parallel_formatting": 0,
}
# A load balancer, such as ClickHouse Cloud's, may send a read to a replica that has not yet seen the last write.
READS_SEE_WRITES = {"select_sequential_consistency": 1}
# ReplicatedMergeTree keeps that promise only for writes that a majority took, one at a time. Cloud ignores these.
QUORUM_WRITES = {"insert_quorum": "auto", "insert_quorum_parallel": 0}
# Seconds that a server which still answers other queries may be silent on this one. The watchdog ends a hang sooner.
SLOWEST_READ, SLOWEST_COMMAND, SLOWEST_SMALL_INSERT = 300, 3600, 8
SLOWEST_BYTES_A_SECOND = 4 * 2**20

_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder().decode_lines


def chunks(items: Iterable[T], size: int = MOST_IDS) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def number_array(numbers: Iterable[int]) -> str:
    """An Array parameter. The client formats a list ten times as slowly."""
    return str(list(numbers))


def ms(seconds: float) -> int:
    return max(0, round(seconds * 1000))


class Database:
    """Safe to share between threads. Every failure is a StoreError."""

    def __init__(self, clients: Clients, folder: DataFolder | None, cluster: str | None = None) -> None:
        self._clients = clients
        self.folder = folder
        self.cluster = cluster  # "" for replicated tables with no ON CLUSTER
        self.on_cluster = f"ON CLUSTER '{cluster}'" if cluster else ""

    @classmethod
    def embedded(cls, folder: DataFolder) -> "Database":
        with chdir(folder.path):  # on import, chDB loads any config.xml that is in the working folder
            import_module("chdb")
        return cls(EmbeddedClients(folder, SETTINGS | EMBEDDED_SETTINGS), folder)

    @classmethod
    def server(cls, url: str, cluster: str | None = None) -> "Database":
        settings = SETTINGS | READS_SEE_WRITES | ({} if cluster is None else QUORUM_WRITES)
        return cls(ServerClients(url, settings), None, cluster)

    def restricted(self, **settings: Any) -> "Database":
        """The same data through clients that have these settings."""
        return Database(self._clients.with_settings(settings), self.folder, self.cluster)

    def wait_until_awake(self) -> None:
        self._clients.wait_until_awake()

    def raw(self, sql: str, form: str, **parameters: Any) -> bytes:
        return bytes(
            self._clients.run(lambda client: client.raw_query(sql, parameters or None, fmt=form), SLOWEST_READ)
        )

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return _decode_lines(self.raw(sql, "JSONEachRow", **parameters))

    def value(self, sql: str, **parameters: Any) -> Any:
        return next((value for row in self.rows(sql, **parameters) for value in row.values()), None)

    def documents(self, decoder: msgspec.json.Decoder[T], sql: str, **parameters: Any) -> list[T]:
        """The values of a query's one column, which holds JSON."""
        return decoder.decode_lines(self.raw(sql, "TabSeparatedRaw", **parameters))

    def insert(self, table: str, rows: Sequence[Any]) -> None:
        if rows:
            lines = _encode_lines(rows)
            self._write(lambda client: client.raw_insert(table, insert_block=lines, fmt="JSONEachRow"), len(lines))

    def insert_native(self, table: str, pieces: Sequence[bytes]) -> None:
        self._write(
            lambda client: client.raw_insert(table, insert_block=(piece for piece in pieces), fmt="Native"),
            sum(map(len, pieces)),
        )

    def command(self, sql: str, **parameters: Any) -> None:
        self._clients.run(lambda client: client.command(sql, parameters or None), SLOWEST_COMMAND)

    def delete(self, table: str, where: str, **parameters: Any) -> None:
        """Rewrites the parts that hold the rows, so they are gone from disk and not just hidden."""
        if self.value(f"SELECT 1 FROM {table} WHERE {where} LIMIT 1", **parameters):
            self.require_space()
            sql = f"ALTER TABLE {table} DELETE WHERE {where} SETTINGS mutations_sync = 2"
            self.command(sql, **parameters)

    def days_before(self, table: str, cutoff: float) -> list[int]:
        """The partitions that ended by then. Asked of the table, since system.parts needs a grant of its own."""
        rows = self.rows(f"SELECT _partition_id AS day FROM {table} GROUP BY _partition_id")
        return sorted(day for row in rows if ((day := int(row["day"])) + 1) * DAY_MS <= ms(cutoff))

    def drop_day(self, table: str, day: int) -> None:
        self.require_space()
        # By default ClickHouse refuses to drop more than 50 GB.
        self.command(f"ALTER TABLE {table} DROP PARTITION {day} SETTINGS max_partition_size_to_drop = 0")

    def require_space(self) -> None:
        if self.folder:
            self.folder.require_space()

    def close(self) -> None:
        self._clients.close()

    def _write(self, insert: Query[object], size: int) -> None:
        self.require_space()
        self._clients.run(insert, SLOWEST_SMALL_INSERT + size // SLOWEST_BYTES_A_SECOND)
        self.require_space()  # chDB reports success for a write that a full disk cut short
