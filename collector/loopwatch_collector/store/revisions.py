"""Orders the versions of a row. Revisions follow the clock, but never fall behind one that was read from the store."""

import threading
import time

from loopwatch_collector.store.database import Database

_revision = 0
_revision_lock = threading.Lock()


def next_revision() -> int:
    """Of two rows under one key, the one with the higher revision counts."""
    global _revision
    with _revision_lock:
        _revision = max(_revision + 1, time.time_ns())
        return _revision


def advance_past(revision: int) -> None:
    """Call before replacing a row that another process, with another clock, may have written."""
    global _revision
    with _revision_lock:
        _revision = max(_revision, revision)


def advance_past_tables(database: Database, *tables: str) -> None:
    for table in tables:
        advance_past(database.value(f"SELECT max(revision) FROM {table}"))
