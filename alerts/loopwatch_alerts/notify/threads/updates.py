"""Decides which message is updated next, and when, within Slack's rate limit."""

import math
from collections import deque
from contextlib import suppress

from loopwatch_alerts.model.threads import MessageRef, Thread
from loopwatch_alerts.notify.channels.channel import DeliveryError
from loopwatch_alerts.notify.channels.slack_app import MessageGone
from loopwatch_alerts.notify.threads import card
from loopwatch_alerts.notify.threads.messages import ProblemMessages

# All in seconds.
UPDATE_SPACING = 1.25  # Slack allows an app 50 updates a minute
MESSAGE_SPACING = 5  # between two updates of one message, unless a person has acted on its problem
LOOK_EVERY = 1
FIRST_RETRY, LAST_RETRY = 1, 15
BUSY_FOR = 10  # after an update, a channel counts as using its app's limit
MAX_SHARE_OF_TIME = 0.1  # spent on looking for changes, which reads every alert's row
# Lower goes first. A recheck catches what is stored just after an alert, such as its user.
PRESSED, HANDLED, GREW, RECHECK = range(4)


class Updates:
    def __init__(self, messages: ProblemMessages) -> None:
        self._messages, self._steady = messages, messages.clock.steady
        self._stale: dict[str, int] = {}  # by problem, how urgent its update is
        self._handled_at: dict[str, tuple[float, str]] = {}  # by problem, when its latest handling was noticed
        self._retry_after: float = FIRST_RETRY
        self._presses: deque[tuple[str, MessageRef | None]] = deque()
        self._strays: set[MessageRef] = set()
        self._free_at = self._look_at = -math.inf

    def pressed(self, problem_id: str, message: MessageRef | None) -> None:
        """Any thread may call it. `message` is where the button was, if that was in this channel."""
        self._presses.append((problem_id, message))

    def run(self) -> bool:
        """Makes one update, if one is due. Returns whether Slack took one, and raises DeliveryError if it refused."""
        messages, before = self._messages, self._messages.last_update_at
        messages.save()
        if self._steady() < self._ready_at or not (messages.threads or self._presses):
            return False
        self._find_stale()
        while (problem_id := self._next()) and self._steady() >= self._ready_at:
            self._update(problem_id)
        if self._strays and self._steady() >= self._ready_at:
            messages.last_update_at = self._steady()
            with suppress(MessageGone):
                messages.app.update(self._strays.pop(), card.notice(card.REPLACED))
        return messages.last_update_at != before

    @property
    def delay(self) -> float:
        """Until `run` may have more to do."""
        wait = self._ready_at - self._steady()
        return wait if wait > 0 else LOOK_EVERY

    def before_reply(self, problem_id: str, is_urgent: bool) -> None:
        """Slack may take a reply to a deleted message without a word, so an update first finds out if it is there."""
        if self._steady() >= self._free_at and (is_urgent or self._steady() >= self._spaced_until(problem_id)):
            with suppress(DeliveryError):  # the reply matters more
                self._update(problem_id, even_if_same=True)

    def recheck(self, problem_id: str) -> None:
        self._stale.setdefault(problem_id, RECHECK)

    @property
    def _ready_at(self) -> float:
        """The limit is the app's, so its busy channels share it."""
        own, lately = self._messages, self._steady() - BUSY_FOR
        others = (each for each in own.channels().values() if each is not own and each.last_update_at > lately)
        sharing = 1 + sum(each.app.identity == own.app.identity for each in others)
        is_pressed = self._presses or PRESSED in self._stale.copy().values()
        return max(self._free_at, own.last_update_at + UPDATE_SPACING * (1 if is_pressed else sharing))

    def _spaced_until(self, problem_id: str) -> float:
        return self._messages.written_at.get(problem_id, -math.inf) + MESSAGE_SPACING

    def _find_stale(self) -> None:
        messages = self._messages
        while self._presses:
            problem_id, message = self._presses.popleft()
            self._stale[problem_id] = PRESSED
            # A crash or a lost answer can leave a message that was never stored. Only a press tells us of it.
            if message and problem_id not in messages.threads:
                messages.keep(problem_id, Thread(message=message))
            elif message and message != messages.threads[problem_id].message:
                self._strays.add(message)
        if self._steady() >= self._look_at:
            began = self._steady()
            found = messages.changes.if_any(messages.threads) or {}
            self._look_at = began + max(LOOK_EVERY / 2, (self._steady() - began) / MAX_SHARE_OF_TIME)
            for problem_id, (now, _) in found.items():
                if now != (shown := messages.threads[problem_id].fingerprint):
                    urgency = HANDLED if now.handling != shown.handling else GREW
                    if now.handling != self._handled_at.get(problem_id, (0, shown.handling))[1]:
                        self._handled_at[problem_id] = began, now.handling
                    self._stale[problem_id] = min(urgency, self._stale.get(problem_id, urgency))

    def _next(self) -> str | None:
        """The latest action goes before what is left of a bulk one. Among equals, the oldest message goes first."""
        self._stale = {key: urgency for key, urgency in self._stale.items() if key in self._messages.threads}
        due = (
            (urgency, -self._handled_at.get(key, (0, ""))[0], self._spaced_until(key), key)
            for key, urgency in self._stale.items()
            if urgency <= HANDLED or self._spaced_until(key) <= self._steady()
        )
        first = min(due, default=None)
        return first[-1] if first else None

    def _update(self, problem_id: str, even_if_same: bool = False) -> None:
        self._handled_at.pop(problem_id, None)
        try:
            has_changed = self._messages.update(problem_id, even_if_same)
        except DeliveryError as error:
            if self._retry_after > FIRST_RETRY or problem_id not in self._stale:
                self._stale[problem_id] = GREW  # behind the others, in case the fault is this message's
            self._free_at = self._steady() + (error.retry_after or self._retry_after)
            self._retry_after = min(2 * self._retry_after, LAST_RETRY)
            raise
        self._retry_after = FIRST_RETRY
        if self._stale.pop(problem_id, None) != RECHECK and has_changed:
            self.recheck(problem_id)
