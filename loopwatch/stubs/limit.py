"""Ends an agent that keeps calling, so that a test of a loop comes to an end."""

import threading

MODEL_CALLS_PER_TOOL_CALL = 3  # two instrumentors may trace one model call, and some turns call no tool


class TooManyCalls(SystemExit):
    """Frameworks hand a tool's exception to the model and go on. An exit gets past them, and past an event loop."""


class CallLimit:
    """Also counts model calls, since an agent can loop without reaching a tool."""

    def __init__(self, max_calls: int) -> None:
        self.failure: str | None = None
        self._limits = {"tool": max_calls, "model": MODEL_CALLS_PER_TOOL_CALL * max_calls}
        self._counts = dict.fromkeys(self._limits, 0)
        self._lock = threading.Lock()

    def count(self, kind: str) -> None:
        """`kind` is "tool" or "model"."""
        with self._lock:
            self._counts[kind] += 1
            if self._counts[kind] > self._limits[kind]:
                self.failure = self.failure or (
                    f"The agent was still going after {self._limits[kind]:,} {kind} calls, so Loopwatch ended it. "
                    "If it needs more, raise max_calls."
                )
                raise TooManyCalls(self.failure)
