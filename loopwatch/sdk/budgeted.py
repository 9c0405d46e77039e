"""Asks the server which attributes its budgets group by. With content off, only digests of those are sent."""

import math
import time

from loopwatch.sdk import private
from loopwatch.sdk.transport import Destination, HttpTransport

REFRESH_INTERVAL, RETRY_INTERVAL = 30, 2  # seconds, after an answer and after a failure


class BudgetedAttributes:
    """A cache of the server's answer."""

    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()
        self._next_probe = -math.inf

    def of(self, destination: Destination, is_down: bool) -> tuple[str, ...]:
        """May wait for the network, so call it only on the thread that encodes spans."""
        if not (destination.is_grpc or is_down) and time.monotonic() >= self._next_probe:
            private.keep_this_thread_untraced()
            answer = HttpTransport(destination).budgeted_attributes()
            self._next_probe = time.monotonic() + (RETRY_INTERVAL if answer is None else REFRESH_INTERVAL)
            self._known = self._known if answer is None else answer
        return self._known
