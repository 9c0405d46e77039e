"""With content off no attribute leaves the process, so the server says which ones its budgets go by."""

import math
import time

from loopwatch.sdk import private
from loopwatch.sdk.transport import Destination, OverHttp

ASK_EVERY, ASK_AGAIN = 30, 2  # seconds after an answer, and after none


class BudgetedAttributes:
    def __init__(self) -> None:
        self._known: tuple[str, ...] = ()
        self._next_question = -math.inf

    def of(self, to: Destination, is_down: bool) -> tuple[str, ...]:
        """It may wait for the network, so it is for the thread that encodes spans."""
        if not (to.is_grpc or is_down) and time.monotonic() >= self._next_question:
            private.keep_this_thread_untraced()
            answer = OverHttp(to).budgeted_attributes()
            self._next_question = time.monotonic() + (ASK_AGAIN if answer is None else ASK_EVERY)
            self._known = self._known if answer is None else answer
        return self._known
