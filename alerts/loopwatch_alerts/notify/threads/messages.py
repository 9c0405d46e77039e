"""The messages of one channel's problems: posts them, rewrites them, and stores where they are."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

from cachetools import LRUCache
from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.threads import Announcement, Thread
from loopwatch_alerts.notify.channels.channel import Excerpt
from loopwatch_alerts.notify.channels.slack import Block
from loopwatch_alerts.notify.channels.slack_app import MessageGone, SlackApp
from loopwatch_alerts.notify.threads import card
from loopwatch_alerts.notify.threads.changes import Changes, Latest
from loopwatch_alerts.notify.threads.situation import Situation, SituationReader
from loopwatch_alerts.store.stores import Stores
from loopwatch_alerts.store.threads import Scope


class ProblemMessages:
    """Only the leader uses it, from the one thread of its channel, so a post and an update never cross."""

    def __init__(
        self,
        name: str,
        app: SlackApp,
        stores: Stores,
        clock: Clock,
        base_url: str,
        excerpt_of: Callable[[Alert], Excerpt | None],
        require_lease: Callable[[], None],
        channels: Callable[[], Mapping[str, "ProblemMessages"]],
    ) -> None:
        self.app, self.clock = app, clock
        self.channels = channels  # of all Slack apps in force, by name
        self._name, self._stores, self._base_url = name, stores, base_url
        self._excerpt_of, self._require_lease = excerpt_of, require_lease
        self._scope = Scope(name, app.channel)
        self._reader = SituationReader(stores, clock)
        self.changes = Changes(stores, self._reader, clock)
        self.excerpts = LRUCache[str, Excerpt](1000)  # by alert id, since reading one loads its run
        self.written_at: dict[str, float] = {}  # by problem, in steady time
        self.last_update_at = -math.inf  # of any message
        self._unsaved: dict[str, float] = {}  # by problem, the time from which its thread is kept

    @cached_property
    def threads(self) -> dict[str, Thread]:
        """By problem id."""
        return self._stores.threads.take_over(self._scope, self.channels().keys(), self.clock.now())

    def thread_of(self, problem_id: str, alerts: list[Alert]) -> Thread | None:
        """A run's cause can change as it grows. If that leaves its first problem empty, the message follows it."""
        if problem_id not in self.threads:
            ids = {alert.id for alert in alerts}
            earlier = [key for key, thread in self.threads.items() if thread.alert_id in ids]
            if emptied := next(
                (k for k, size in self._stores.problems.sizes(earlier).items() if not size.live.alert_count), ""
            ):
                thread = self.threads[emptied]
                self.keep(problem_id, replace(thread, first_alert_id=thread.alert_id))
                self._forget(emptied)
        return self.threads.get(problem_id)

    def post(self, alert: Alert) -> None:
        """Posts a new message for the alert's problem. After a crash, the alert may not be stored yet."""
        problem_id = alert.problem_id
        latest = self.changes.of([problem_id])[problem_id]
        stored = self._stores.alerts.by_id([latest.alert_id]).get(latest.alert_id)
        now = self._reader.read(stored if stored and stored.state != "retracted" else alert)
        content = self._card(now)
        self._require_lease()
        self.written_at[problem_id] = self.clock.steady()
        thread = Thread(
            message=self.app.post(content),
            first_alert_id=alert.id,
            announcement=Announcement(self.clock.now(), now.size, now.alert.cost_usd or 0),
            alert_id=now.alert.id,
            alert_count=now.size.live.alert_count,
            digest=stable_id(content),
            fingerprint=latest.fingerprint,
        )
        self.keep(problem_id, thread)

    def update(self, problem_id: str, even_if_same: bool = False) -> bool:
        """Brings the message up to date, and returns whether that changed it."""
        thread, latest = self.threads[problem_id], self.changes.of([problem_id])[problem_id]
        alerts = self._stores.alerts.by_id([latest.alert_id, thread.alert_id])
        alert, shown = alerts.get(latest.alert_id), alerts.get(thread.alert_id)
        if not alert or alert.state == "retracted":
            return self._update_emptied(problem_id, latest, shown or alert)
        now = self._reader.read(alert)
        content = self._card(now)
        updated = replace(thread, alert_id=now.alert.id, alert_count=now.size.live.alert_count)
        updated = replace(updated, digest=stable_id(content), fingerprint=latest.fingerprint)
        if now.silence:  # the channel hears of it again when the silence ends
            updated = replace(updated, announcement=Announcement())
        if (even_if_same or updated.digest != thread.digest) and not self._rewrite(problem_id, content):
            # Whoever deleted it has seen what it said, so only a new alert brings it back.
            if updated.alert_count > thread.alert_count and now.status.needs_someone(now.size) and not now.silence:
                self.post(alert)
            else:
                self._forget(problem_id)
        elif updated != thread:
            self.keep(problem_id, updated, max(alert.updated, now.alert.updated))
        return updated.digest != thread.digest

    def keep(self, problem_id: str, thread: Thread, keep_from: float | None = None) -> None:
        """If the store is away, the thread stays in memory, so that its message is not posted again."""
        self.threads[problem_id], self._unsaved[problem_id] = thread, keep_from or self.clock.now()
        self.save()

    def save(self) -> None:
        """Needs no lease: the messages exist, and the next leader must know of them."""
        for problem_id, keep_from in list(self._unsaved.items()):
            self._stores.threads.put(self._scope, problem_id, self.threads[problem_id], keep_from)
            del self._unsaved[problem_id]

    def _update_emptied(self, problem_id: str, latest: Latest, alert: Alert | None) -> bool:
        thread = self.threads[problem_id]
        if not alert:
            if not thread.fingerprint.alerts:  # its alert is yet to be stored
                return False
            if self._stores.threads.has(self._scope, problem_id):  # or else it has expired, and not been erased
                self._rewrite(problem_id, card.notice(card.ERASED))
            self._forget(problem_id)
            return True
        has_moved = alert.problem_id != problem_id and alert.state != "retracted"
        if has_moved and alert.problem_id not in self.threads and self.thread_of(alert.problem_id, [alert]):
            return self.update(alert.problem_id)
        content = card.emptied(alert, problem_id, self._base_url)
        updated = replace(thread, alert_count=0, digest=stable_id(content), fingerprint=latest.fingerprint)
        if not (has_moved or alert.merged):  # after a false alarm, a real one must reach the channel
            updated = replace(updated, first_alert_id="", announcement=Announcement())
        if updated.digest != thread.digest and not self._rewrite(problem_id, content):
            self._forget(problem_id)
        elif updated != thread:
            self.keep(problem_id, updated, alert.updated)
        return updated.digest != thread.digest

    def _card(self, now: Situation) -> Block:
        if now.alert.id not in self.excerpts and (excerpt := self._excerpt_of(now.alert)):
            self.excerpts[now.alert.id] = excerpt
        return card.card(now, self.excerpts.get(now.alert.id), self._base_url, self._name)

    def _rewrite(self, problem_id: str, content: Block) -> bool:
        """Returns whether the message is still there."""
        self._require_lease()
        self.written_at[problem_id] = self.last_update_at = self.clock.steady()
        try:
            self.app.update(self.threads[problem_id].message, content)
        except MessageGone:
            return False
        return True

    def _forget(self, problem_id: str) -> None:
        self._stores.threads.erase(self._scope, problem_id)
        for by_problem in (self.threads, self.written_at, self._unsaved):
            by_problem.pop(problem_id, None)
