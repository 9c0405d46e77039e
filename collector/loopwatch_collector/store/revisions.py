"""Orders the versions of a row."""

import threading
import time

_revision = 0
_revision_lock = threading.Lock()


def next_revision() -> int:
    """Of two rows under one key, the one with the higher revision counts."""
    global _revision
    with _revision_lock:
        _revision = max(_revision + 1, time.time_ns())
        return _revision
