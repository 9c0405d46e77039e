"""Queries and inserts, by the same code for embedded chDB and a ClickHouse server."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir
from importlib import import_module
from itertools import count
from typing import Any, TypeVar

import msgspec

from loopwatch_collector.store.clients import Clients, EmbeddedClients, Query, QueryFailed, ServerClients
from loopwatch_collector.store.errors import InsertTooLarge, StoreError
from loopwatch_collector.store.folder import DataFolder

T = TypeVar("T")
Row = dict[str, Any]
MAX_IDS = 2000  # in one query, to stay within a server's limit on the size of a parameter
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
# A change waits for every replica that is up, and for none that is down. Cloud's default waits for none at all.
# `alter_sync = 3` says just that, but in 25.8 only for Cloud's tables.
WAIT_FOR_ACTIVE_REPLICAS = {
    "alter_sync": 2,
    "replication_wait_for_inactive_replica_timeout": 0,
    "distributed_ddl_output_mode": "throw_only_active",
}
# Seconds that a server which still answers other queries may be silent on this one. The watchdog ends a hang sooner.
READ_TIMEOUT, COMMAND_TIMEOUT, SMALL_INSERT_TIMEOUT = 300, 3600, 8
MIN_BYTES_PER_SECOND = 4 * 2**20

_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder().decode_lines


def chunks(items: Iterable[T], size: int = MAX_IDS) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))


def halves(items: Sequence[T]) -> Iterator[list[T]]:
    return chunks(items, (len(items) + 1) // 2)


def number_array(numbers: Iterable[int]) -> str:
    """An Array parameter. The client formats a list ten times as slowly."""
    return str(list(numbers))


def ms(seconds: float) -> int:
    return max(0, round(seconds * 1000))


class Database:
    """A ClickHouse database, embedded or remote. Safe to share between threads. Every failure is a StoreError."""

    def __init__(self, clients: Clients, folder: DataFolder | None, cluster: str | None = None) -> None:
        self._clients = clients
        self.folder = folder
        self.cluster = cluster  # "" for replicated tables with no ON CLUSTER
        self.on_cluster = f"ON CLUSTER '{cluster}'" if cluster else ""
        self._refused_bytes = math.inf  # the smallest insert that a proxy found too large
        self._write_numbers, self._last_writes = count(1), dict[str, int]()  # by table

    @classmethod
    def embedded(cls, folder: DataFolder) -> "Database":
        with chdir(folder.path):  # on import, chDB loads any config.xml that is in the working folder
            import_module("chdb")
        return cls(EmbeddedClients(folder, SETTINGS | EMBEDDED_SETTINGS), folder)

    @classmethod
    def server(cls, url: str, cluster: str | None = None) -> "Database":
        settings = SETTINGS | READS_SEE_WRITES | WAIT_FOR_ACTIVE_REPLICAS | ({} if cluster is None else QUORUM_WRITES)
        return cls(ServerClients(url, settings), None, cluster)

    def restricted(self, **settings: Any) -> "Database":
        """The same data through clients that have these settings."""
        return Database(self._clients.with_settings(settings), self.folder, self.cluster)

    def wait_until_awake(self) -> None:
        self._clients.wait_until_awake()

    def raw(self, sql: str, form: str, **parameters: Any) -> bytes:
        return bytes(
            self._clients.run(lambda client: client.raw_query(sql, parameters or None, fmt=form), READ_TIMEOUT)
        )

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return _decode_lines(self.raw(sql, "JSONEachRow", **parameters))

    def value(self, sql: str, **parameters: Any) -> Any:
        return next((value for row in self.rows(sql, **parameters) for value in row.values()), None)

    def documents(self, decoder: msgspec.json.Decoder[T], sql: str, **parameters: Any) -> list[T]:
        """The values of a query's one column, which holds JSON."""
        return decoder.decode_lines(self.raw(sql, "TabSeparatedRaw", **parameters))

    def insert(self, table: str, rows: Sequence[Any]) -> None:
        if not rows:
            return
        lines = _encode_lines(rows)
        try:
            self._write(
                lambda client: client.raw_insert(table, insert_block=lines, fmt="JSONEachRow"), len(lines), len(rows)
            )
        except InsertTooLarge:
            if len(rows) == 1:
                raise
            for half in halves(rows):
                self.insert(table, half)
        finally:
            self._last_writes[table] = next(self._write_numbers)

    def insert_native(self, table: str, pieces: Sequence[bytes], rows: int = 1) -> None:
        self._write(
            lambda client: client.raw_insert(table, insert_block=(piece for piece in pieces), fmt="Native"),
            sum(map(len, pieces)),
            rows,
        )

    def command(self, sql: str, **parameters: Any) -> None:
        try:
            # The client's own `command` puts parameters in the URL, which a proxy limits to a few kilobytes.
            self._clients.run(lambda client: client.raw_query(sql, parameters or None), COMMAND_TIMEOUT)
        except QueryFailed as failure:
            if not failure.awaits_inactive_replicas:
                raise

    def delete(self, table: str, where: str, *, in_day: int | None = None, **parameters: Any) -> None:
        """Rewrites the parts that hold the rows, so they are gone from disk and not just hidden."""
        if self.value(f"SELECT 1 FROM {table} WHERE {where} LIMIT 1", **parameters):
            self.require_space()
            partition = "" if in_day is None else f"IN PARTITION {in_day:d}"
            sql = f"ALTER TABLE {table} DELETE {partition} WHERE {where} SETTINGS mutations_sync = 2"
            try:
                self.command(sql, **parameters)
            finally:
                self._last_writes[table] = next(self._write_numbers)

    def version(self, *tables: str) -> object:
        """Differs from the last answer if `insert` or `delete` may have changed one of the tables. It makes no query.

        Other servers can write to a shared store, so there it always differs.
        """
        return [self._last_writes.get(table) for table in tables] if self.folder else object()

    def require_space(self, floor_mb: int | None = None) -> None:
        if self.folder:
            self.folder.require_space(floor_mb)

    def has_space(self) -> bool:
        try:
            self.require_space()
        except StoreError:
            return False
        return True

    def close(self) -> None:
        self._clients.close()

    def _write(self, insert: Query[object], size: int, rows: int) -> None:
        if rows > 1 and size >= self._refused_bytes:
            raise InsertTooLarge(size)
        self.require_space()
        try:
            self._clients.run(insert, SMALL_INSERT_TIMEOUT + size // MIN_BYTES_PER_SECOND)
        except QueryFailed as failure:
            if not failure.is_too_large:
                raise
            self._refused_bytes = min(self._refused_bytes, size)
            raise InsertTooLarge(size) from None
        self.require_space()  # chDB reports success for a write that a full disk cut short
