"""Backs off from a channel that keeps failing, however many messages are waiting."""

from collections.abc import Callable

from loopwatch_alerts.notify.refusals import backoff
from loopwatch_alerts.store.deliveries import Delivery

MAX_PAUSE = 2  # seconds; a new alert waits this long, at most, once the channel works again
PROBE_INTERVAL = 1  # seconds; a probe costs no query, so it can be more frequent


class Backoff:
    """Doubles its pause with each failure in a row.

    While a channel is down, the last failed message is resent as a probe, which takes no query, until it may be stale.
    """

    def __init__(self, steady: Callable[[], float]) -> None:
        self._steady, self._stale_at = steady, float("-inf")
        self.reset()

    @property
    def probe(self) -> list[Delivery]:
        return self._probe if self._steady() < self._stale_at else []

    def reset(self) -> None:
        self._failures, self.until = 0, float("-inf")
        self._probe: list[Delivery] = []

    def fail(self) -> None:
        self._failures += 1
        self.until = self._steady() + min(backoff(self._failures), MAX_PAUSE)

    def fail_probe(self) -> None:
        self.until = self._steady() + PROBE_INTERVAL

    def probe_with(self, deliveries: list[Delivery]) -> None:
        self._probe = deliveries

    def forget_probe(self, next_is_good_for: float = 0) -> None:
        """The time counts from now, so a change in the store while the next probe is being read still ends it."""
        self._probe, self._stale_at = [], self._steady() + next_is_good_for
