"""Whether a channel works, and the pause that it asked for. Every server reads this from the store."""

from msgspec.structs import replace

from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import DeliveryError
from loopwatch_alerts.store.stores import ChannelHealth, Stores

READ_PAUSE_EVERY = 10  # seconds; a person may have ended it through another server
# A write costs more than the attempt itself, so the same outcome is written only this often.
WRITE_SAME_ERROR_EVERY = 60
WRITE_SUCCESS_EVERY = 5


class HealthTracker:
    """Records a channel's successes and failures, and keeps to its Retry-After.

    The later of the two stored times says whether the channel works, so after a clock step neither stays in the future.
    """

    def __init__(self, channel: str, stores: Stores, clock: Clock) -> None:
        self._channel, self._stores, self._clock = channel, stores, clock
        self._known = self._read()
        self._success_written_at = float("-inf")  # in steady time, while nothing else has been written since
        pause = self._known.paused_until - max(clock.now(), self._known.last_error_at)
        self._free_at, self._read_at = clock.steady() + pause, clock.steady()

    @property
    def last_success(self) -> float:
        return self._known.last_success

    @property
    def error(self) -> str:
        """Empty unless the latest attempt failed."""
        return self._known.last_error if self._known.is_failing else ""

    def is_paused(self) -> bool:
        steady = self._clock.steady()
        if self._read_at + READ_PAUSE_EVERY <= steady < self._free_at:
            self._read_at = steady
            if not self._read().paused_until:
                self._free_at = steady
        return steady < self._free_at

    def read_again(self) -> None:
        self._read_at = float("-inf")

    def succeeded(self, is_test: bool = False) -> None:
        now = self._clock.now()
        self._free_at = float("-inf")
        error_at = min(self._known.last_error_at, now)
        self._known = replace(self._known, last_success=now, last_error_at=error_at, paused_until=0.0, by_test=is_test)
        if is_test or self._clock.steady() - self._success_written_at >= WRITE_SUCCESS_EVERY:
            self._write(self._known)
            self._success_written_at = float("-inf") if is_test else self._clock.steady()

    def failed(self, error: DeliveryError, is_test: bool = False) -> None:
        now, known = self._clock.now(), self._known
        self._free_at = max(self._free_at, self._clock.steady() + (error.retry_after or 0))
        pause = self._free_at - self._clock.steady()
        is_repeat = known.last_error == str(error) and known.last_success < known.last_error_at <= now
        if is_test or pause > 0 or not is_repeat or now - known.last_error_at >= WRITE_SAME_ERROR_EVERY:
            success = min(max(self._read().last_success, known.last_success), now - 0.001)
            self._write(ChannelHealth(success, str(error), now, now + pause if pause > 0 else 0.0, is_test))

    def _read(self) -> ChannelHealth:
        return self._stores.channel_health.get(self._channel) or ChannelHealth()

    def _write(self, health: ChannelHealth) -> None:
        self._known, self._success_written_at = health, float("-inf")
        self._stores.channel_health.put(self._channel, health, self._clock.now())
