"""Queries and inserts, by the same code for embedded chDB and a ClickHouse server."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from importlib import import_module
from queue import Empty, LifoQueue
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import clickhouse_connect
import msgspec
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from loopwatch_collector.store.errors import StoreError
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

# They log each failed try, and every failure is reported as a StoreError anyway.
for library in ("clickhouse_connect", "urllib3"):
    logging.getLogger(library).setLevel(logging.ERROR)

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

    def __init__(self, connect: Callable[..., Client], folder: DataFolder | None, cluster: str | None = None) -> None:
        self._connect = connect
        self._idle: LifoQueue[Client] = LifoQueue()  # one client runs one query at a time
        self.folder = folder
        self.cluster = cluster  # "" for replicated tables with no ON CLUSTER
        self.on_cluster = f"ON CLUSTER '{cluster}'" if cluster else ""

    @classmethod
    def embedded(cls, folder: DataFolder) -> "Database":
        with chdir(folder.path):  # on import, chDB loads any config.xml that is in the working folder
            import_module("chdb")

        def connect(**settings: Any) -> Client:
            path, options = str(folder.engine_path), folder.engine_options()
            return clickhouse_connect.get_client(
                interface="chdb", path=path, chdb_options=options, settings=SETTINGS | settings
            )

        return cls(connect, folder)

    @classmethod
    def server(cls, url: str, cluster: str | None = None) -> "Database":
        parts = urlsplit(url)

        def connect(**settings: Any) -> Client:
            return clickhouse_connect.get_client(
                interface=parts.scheme,
                host=parts.hostname,
                port=parts.port or (8443 if parts.scheme == "https" else 8123),
                username=unquote(parts.username or "default"),
                password=unquote(parts.password or ""),
                database=unquote(parts.path.strip("/")) or "default",
                autogenerate_session_id=False,
                connect_timeout=3,
                query_retries=1,
                form_encode_query_params=True,
                settings=SETTINGS | settings,
            )

        return cls(connect, None, cluster)

    def restricted(self, **settings: Any) -> "Database":
        """The same data through clients that have these settings."""
        return Database(lambda: self._connect(**settings), self.folder, self.cluster)

    def raw(self, sql: str, form: str, **parameters: Any) -> bytes:
        with self._client() as client:
            return bytes(client.raw_query(sql, parameters or None, fmt=form))

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return _decode_lines(self.raw(sql, "JSONEachRow", **parameters))

    def value(self, sql: str, **parameters: Any) -> Any:
        return next((value for row in self.rows(sql, **parameters) for value in row.values()), None)

    def documents(self, decoder: msgspec.json.Decoder[T], sql: str, **parameters: Any) -> list[T]:
        """The values of a query's one column, which holds JSON."""
        return decoder.decode_lines(self.raw(sql, "TabSeparatedRaw", **parameters))

    def insert(self, table: str, rows: Sequence[Any]) -> None:
        if rows:
            with self._writing() as client:
                client.raw_insert(table, insert_block=_encode_lines(rows), fmt="JSONEachRow")

    def insert_native(self, table: str, pieces: Sequence[bytes]) -> None:
        with self._writing() as client:
            client.raw_insert(table, insert_block=(piece for piece in pieces), fmt="Native")

    def command(self, sql: str, **parameters: Any) -> None:
        with self._client() as client:
            client.command(sql, parameters or None)

    def delete(self, table: str, where: str, **parameters: Any) -> None:
        """Rewrites the parts that hold the rows, so they are gone from disk and not just hidden."""
        if self.value(f"SELECT 1 FROM {table} WHERE {where} LIMIT 1", **parameters):
            self.require_space()
            sql = f"ALTER TABLE {table} {self.on_cluster} DELETE WHERE {where} SETTINGS mutations_sync = 2"
            self.command(sql, **parameters)

    def drop_days_before(self, table: str, cutoff: float) -> None:
        days = self.rows(
            "SELECT DISTINCT toUInt32(partition) AS day FROM system.parts "
            "WHERE database = currentDatabase() AND table = {table:String} AND active AND rows > 0",
            table=table,
        )
        for day in (row["day"] for row in days if (row["day"] + 1) * DAY_MS <= ms(cutoff)):
            self.require_space()
            self.command(f"ALTER TABLE {table} {self.on_cluster} DROP PARTITION {day}")

    def require_space(self) -> None:
        if self.folder:
            self.folder.require_space()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    @contextmanager
    def _writing(self) -> Iterator[Client]:
        self.require_space()
        with self._client() as client:
            yield client
        self.require_space()  # chDB reports success for a write that a full disk cut short

    @contextmanager
    def _client(self) -> Iterator[Client]:
        client = None
        try:
            try:
                client = self._idle.get_nowait()
            except Empty:
                client = self._connect()
            yield client
        except (ClickHouseError, OSError) as error:
            raise StoreError(_one_line(error)) from None
        finally:
            if client:
                self._idle.put(client)


def _one_line(error: Exception) -> str:
    """Without the address, which may hold a password."""
    if unreachable := re.search(r"\[Errno -?\d+\] ([\w ]+)|(timed out)", str(error)):
        return (unreachable[1] or unreachable[2]).lower()
    text = re.sub(r"\(for url [^)]*\)|\w+://\S+|Stack trace.*", "", " ".join(str(error).split()))
    return text.strip()[:300] or type(error).__name__
