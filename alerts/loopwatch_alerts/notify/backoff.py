"""Backs off from a channel that keeps failing, however many messages it is owed."""

from collections.abc import Callable

from loopwatch_alerts.notify.refusals import backoff

LONGEST_PAUSE = 2  # seconds; a new alert waits this long, at most, once the channel works again


class Backoff:
    """Doubles its pause with each failure in a row."""

    def __init__(self, steady: Callable[[], float]) -> None:
        self._steady = steady
        self.reset()

    def reset(self) -> None:
        self._failures, self.until = 0, float("-inf")

    def fail(self) -> None:
        self._failures += 1
        self.until = self._steady() + min(backoff(self._failures), LONGEST_PAUSE)
