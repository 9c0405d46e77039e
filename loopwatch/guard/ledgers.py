"""Ledgers: which calls have been executed, and what they returned."""

import json
import os
import sqlite3
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec

from loopwatch.guard.large.json_writer import json_bytes

CALL_RETENTION = 24 * 3600  # seconds, as long as `duplicate_id` looks back
ONCE, ONCE_RETENTION = "once", 30 * CALL_RETENTION  # how the keys of `once` begin, and how long they are kept
MAX_CALLS = 1000


def lifetime(key: str) -> int:
    return ONCE_RETENTION if key.startswith(ONCE) else CALL_RETENTION


@dataclass(frozen=True)
class LedgerEntry:
    """One execution of a call. Ledgers store its fields as JSON."""

    started: float
    done: bool = False
    result: Any = None


class Ledger(Protocol):
    """A record of executed calls, by key."""

    def claim(self, key: str) -> LedgerEntry | None:
        """None when the caller is the first, and now owns the call. Atomic among all who share the ledger."""

    def get(self, key: str) -> LedgerEntry | None: ...

    def finish(self, key: str, result: Any) -> None: ...

    def release(self, key: str) -> None:
        """The call failed, and may be tried again."""


class MemoryLedger:
    """A ledger for one process, which keeps the latest `size` entries."""

    def __init__(self, size: int = MAX_CALLS) -> None:
        self._size = size
        self._entries: OrderedDict[str, LedgerEntry] = OrderedDict()
        self._lock = threading.Lock()

    def claim(self, key: str) -> LedgerEntry | None:
        with self._lock:
            if entry := self.get(key):
                return entry
            self._entries[key] = LedgerEntry(time.time())
            if len(self._entries) > self._size:
                self._entries.popitem(last=False)
            return None

    def get(self, key: str) -> LedgerEntry | None:
        entry = self._entries.get(key)
        return entry if entry and time.time() - entry.started < lifetime(key) else None

    def finish(self, key: str, result: Any) -> None:
        with self._lock:
            if key in self._entries:
                self._entries[key] = LedgerEntry(time.time(), True, result)

    def release(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)


def as_json_value(value: Any) -> Any:
    """Converts a value that JSON has no form for."""
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def encode(entry: LedgerEntry) -> bytes | memoryview:
    return json_bytes(entry, partial(msgspec.to_builtins, enc_hook=as_json_value, str_keys=True))


class SQLiteLedger:
    """A ledger for the processes of one host. The file holds tool results, so only its owner can read it."""

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path).expanduser().resolve()
        os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        with self._transaction() as database:
            database.execute("CREATE TABLE IF NOT EXISTS calls (key TEXT PRIMARY KEY, at REAL, entry TEXT)")
            database.execute("CREATE INDEX IF NOT EXISTS calls_by_age ON calls (at)")

    def claim(self, key: str) -> LedgerEntry | None:
        now = time.time()
        with self._transaction() as database:
            database.execute("DELETE FROM calls WHERE at < ?", [now - CALL_RETENTION])
            if row := database.execute("SELECT entry FROM calls WHERE key = ?", [key]).fetchone():
                return LedgerEntry(**json.loads(row[0]))
            at = now + lifetime(key) - CALL_RETENTION  # a row goes a day after its `at`, whichever version sweeps
            database.execute("INSERT INTO calls VALUES (?, ?, ?)", [key, at, encode(LedgerEntry(now))])
            return None

    def get(self, key: str) -> LedgerEntry | None:
        with self._transaction() as database:
            query = "SELECT entry FROM calls WHERE key = ? AND at >= ?"
            row = database.execute(query, [key, time.time() - CALL_RETENTION]).fetchone()
        return LedgerEntry(**json.loads(row[0])) if row else None

    def finish(self, key: str, result: Any) -> None:
        entry = encode(LedgerEntry(time.time(), True, result))
        with self._transaction() as database:
            database.execute("UPDATE calls SET entry = zeroblob(?) WHERE key = ?", [len(entry), key])
            # A query's parameter is copied under the GIL, and a blob is written without it.
            for (row,) in database.execute("SELECT rowid FROM calls WHERE key = ?", [key]).fetchall():
                with database.blobopen("calls", "entry", row) as blob:
                    blob.write(entry)

    def release(self, key: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM calls WHERE key = ?", [key])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection of its own each time, which is safe across threads and forks."""
        with closing(sqlite3.connect(self._path, timeout=10, isolation_level=None)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            yield database
