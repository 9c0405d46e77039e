"""Logs warnings about spans and content that never reached Loopwatch."""

import logging
import math
import time

from loopwatch.sdk import native

logger = logging.getLogger("loopwatch")
LOG_INTERVAL = 60  # seconds
LOST_SPANS, LOST_CONTENT = (
    "Loopwatch lost %d spans: %s",
    "Loopwatch lost the content of %d spans, and kept their facts: %s",
)


class LossLog:
    """A rate-limited log of losses. The first is logged at once, and later ones are summed under their first cause."""

    def __init__(self) -> None:
        self._unlogged: dict[str, tuple[int, str]] = {}
        self._lock, self._next_write = native.new_lock(), -math.inf

    def add(self, cause: str, *, spans: int = 0, content: int = 0) -> None:
        with self._lock:
            for message, count in ((LOST_SPANS, spans), (LOST_CONTENT, content)):
                if count:
                    earlier, first_cause = self._unlogged.get(message, (0, cause))
                    self._unlogged[message] = earlier + count, first_cause

    def write(self, *, is_final: bool = False) -> None:
        if not self._unlogged or (time.monotonic() < self._next_write and not is_final):
            return
        with self._lock:
            unlogged, self._unlogged, self._next_write = self._unlogged, {}, time.monotonic() + LOG_INTERVAL
        for message, (count, cause) in unlogged.items():
            logger.warning(message, count, cause)
