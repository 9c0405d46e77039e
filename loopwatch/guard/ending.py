"""Whether a run has been ended, by its guard or by an order, and why."""

import logging
import threading

from loopwatch.guard import marks
from loopwatch.guard.orders import OrderedRun

logger = logging.getLogger("loopwatch")
STOP_PREFIX = "Stopped by Loopwatch: "


class RunStopped(Exception):
    """The guard has ended the run. Its text is the reason."""


class StopState:
    """Whether one run is stopped, and why."""

    def __init__(self, orders: OrderedRun, lock: threading.RLock, observe: bool, log_level: int) -> None:
        self.orders, self._lock, self._observe, self._log_level = orders, lock, observe, log_level
        self._reason: str | None = None
        self._ordered_by = ""  # the kind of the order that ended the run, if one did

    @property
    def reason(self) -> str | None:
        return None if self._observe else self._reason

    def stop(self, why: str, reason: str, order_id: str = "") -> None:
        if self._reason is None:
            self._reason = f"{STOP_PREFIX}{reason}."
            logger.log(
                self._log_level, "Loopwatch %s the run: %s", "would stop" if self._observe else "stopped", reason
            )
            marks.mark_stop(why, not self._observe, self.orders, order_id)

    def obey(self, conversation: str | None, *, has_begun: bool) -> bool:
        """Stops the run if an order covers it, and lifts a stop whose order has ended. Returns whether one is
        enforced."""
        with self._lock:
            order = self.orders.order(conversation, observes=self._observe)
            if order and self._reason is None:
                self.stop(order.kind, order.reason.removesuffix("."), order.id)
                self._ordered_by = order.kind
            elif not order and self._ordered_by and not (has_begun and self._ordered_by == "stop"):
                # A guard that serves a whole process would otherwise refuse every task after a resume.
                self._reason, self._ordered_by = None, ""
        return bool(order and self.reason)
