"""Runs each query on a client of its own, and turns every failure into a StoreError."""

import logging
import random
import re
import time
from collections.abc import Callable
from queue import Empty, LifoQueue
from typing import Any, Protocol, TypeVar, cast
from urllib.parse import unquote, urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError
from clickhouse_connect.driver.httpclient import HttpClient
from urllib3 import Timeout

from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.folder import DataFolder
from loopwatch_collector.store.watchdog import Watchdog

T = TypeVar("T")
Query = Callable[[Client], T]
ACCESS_DENIED = 497
UNFINISHED = 341
# Errors after which nothing was done and replication will catch up, with the seconds for which each is retried.
RETRY_FOR = {
    286: 3,  # UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE
    289: 3,  # REPLICA_IS_NOT_IN_QUORUM
    517: 60,  # CANNOT_ASSIGN_ALTER: this replica has yet to apply an earlier ALTER
}
MIN_SERVER_VERSION = "25.8"
CONNECT_TIMEOUT = 30
PROBE_TIMEOUT = 5
WAKE_TIMEOUT = 60  # ClickHouse Cloud holds the first query while an idle service starts

# They log each failed try, and every failure is reported as a StoreError anyway.
for library in ("clickhouse_connect", "urllib3"):
    logging.getLogger(library).setLevel(logging.ERROR)


class QueryFailed(StoreError):
    """ClickHouse, or the way to it, failed a query."""

    def __init__(self, error: Exception) -> None:
        super().__init__(_one_line(error))
        self.code: int | None = getattr(error, "code", None)
        self.was_answered = not isinstance(error, OperationalError | OSError)
        self.is_too_large = "HTTP status 413" in str(error)  # only a proxy answers so
        # The replicas that are up have done it, and the others will when they are back.
        self.awaits_inactive_replicas = self.code == UNFINISHED and "replicas are inactive" in str(error)


class Clients(Protocol):
    """Runs queries on a pool of connections."""

    def run(self, query: Query[T], timeout: int) -> T: ...

    def with_settings(self, settings: dict[str, Any]) -> "Clients": ...

    def wait_until_awake(self) -> None: ...

    def close(self) -> None: ...


class EmbeddedClients:
    """Clients of chDB. A query in this process has no timeout, since there is no connection to lose."""

    def __init__(self, folder: DataFolder, settings: dict[str, Any]) -> None:
        self._folder, self._settings, self._pool = folder, settings, _Pool()

    def run(self, query: Query[T], timeout: int) -> T:
        return self._pool.run(query, self._connect)

    def with_settings(self, settings: dict[str, Any]) -> Clients:
        return EmbeddedClients(self._folder, self._settings | settings)

    def wait_until_awake(self) -> None:
        self._pool.run(_select_one, self._connect)

    def close(self) -> None:
        self._pool.close()

    def _connect(self) -> Client:
        path, options = str(self._folder.engine_path), self._folder.engine_options()
        return clickhouse_connect.get_client(interface="chdb", path=path, chdb_options=options, settings=self._settings)


class ServerClients:
    """Clients of a ClickHouse server, with timeouts, retries and a watchdog."""

    def __init__(self, url: str, settings: dict[str, Any]) -> None:
        self._url, self._settings, self._pool = url, settings, _Pool()
        self._watchdog = Watchdog(self._answers)

    def run(self, query: Query[T], timeout: int) -> T:
        began = time.monotonic()
        while True:
            try:
                return self._watchdog.run(lambda: self._send(query, timeout))
            except QueryFailed as failure:
                waited = time.monotonic() - began
                if failure.code not in RETRY_FOR or waited > RETRY_FOR[failure.code]:
                    raise
            time.sleep(random.uniform(0.01, 0.1) + waited / 10)

    def with_settings(self, settings: dict[str, Any]) -> Clients:
        return ServerClients(self._url, self._settings | settings)

    def wait_until_awake(self) -> None:
        self._send(_select_one, WAKE_TIMEOUT)

    def close(self) -> None:
        self._watchdog.close()
        self._pool.close()

    def _answers(self) -> bool:
        """Reads a table, since a server whose disk or Keeper hangs still answers a ping."""
        try:
            self._send(lambda client: client.raw_query("SELECT part FROM schema_versions LIMIT 1"), PROBE_TIMEOUT)
        except StoreError as failure:
            return not isinstance(failure, QueryFailed) or failure.was_answered
        return True

    def _send(self, query: Query[T], timeout: int) -> T:
        def within_timeout(client: Client) -> T:
            cast(HttpClient, client).timeout = Timeout(connect=min(timeout, CONNECT_TIMEOUT), read=timeout)
            return query(client)

        return self._pool.run(within_timeout, lambda: self._connect(timeout))

    def _connect(self, timeout: int) -> Client:
        parts = urlsplit(self._url)
        client = clickhouse_connect.get_client(
            interface=parts.scheme,
            host=parts.hostname,
            port=parts.port or (8443 if parts.scheme == "https" else 8123),
            username=unquote(parts.username or "default"),
            password=unquote(parts.password or ""),
            database=unquote(parts.path.strip("/")) or "default",
            autogenerate_session_id=False,
            connect_timeout=3,
            send_receive_timeout=min(timeout, WAKE_TIMEOUT),
            query_retries=1,
            form_encode_query_params=True,
            settings=self._settings,
        )
        if not client.min_version(MIN_SERVER_VERSION):
            client.close()
            raise StoreError(f"it is version {client.server_version}; Loopwatch needs {MIN_SERVER_VERSION} or later")
        return client


class _Pool:
    def __init__(self) -> None:
        self._idle: LifoQueue[Client] = LifoQueue()  # one client runs one query at a time

    def run(self, query: Query[T], connect: Callable[[], Client]) -> T:
        client = None
        try:
            try:
                client = self._idle.get_nowait()
            except Empty:
                client = connect()
            return query(client)
        except (ClickHouseError, OSError) as error:
            raise QueryFailed(error) from None
        finally:
            if client:
                self._idle.put(client)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()


def _select_one(client: Client) -> object:
    return client.raw_query("SELECT 1")


def _one_line(error: Exception) -> str:
    """Without the address, which may hold a password."""
    if unreachable := re.search(r"\[Errno -?\d+\] ([\w ]+)|(timed out)", str(error)):
        return (unreachable[1] or unreachable[2]).lower()
    if page := re.search(r"HTTP status \d+.*?<title>(.*?)</title>", str(error), re.DOTALL):
        return f"a proxy in front of ClickHouse answered {page[1][:100]}"
    text = re.sub(r"\(for url [^)]*\)|\w+://\S+|Stack trace.*", "", " ".join(str(error).split()))
    return text.strip()[:300] or type(error).__name__
