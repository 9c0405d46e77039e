"""Sends the stored deliveries of one channel."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify import refusals
from loopwatch_alerts.notify.backoff import Backoff
from loopwatch_alerts.notify.channels.channel import Channel, DeliveryError, Excerpt, Notification
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.channels.slack_app import SlackApp
from loopwatch_alerts.notify.composing import compose
from loopwatch_alerts.notify.health import HealthTracker
from loopwatch_alerts.notify.queue import DeliveryQueue
from loopwatch_alerts.notify.refused import RefusedMessages
from loopwatch_alerts.notify.threads.messages import ProblemMessages
from loopwatch_alerts.notify.threads.news import Threads
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
AT_ONCE = float("-inf")
POLL_INTERVAL = 10  # seconds; another process may have ended a silence or asked for a retry


def _is_outage(error: DeliveryError) -> bool:
    return not (error.may_be_the_message or error.permanent or error.retry_after)


class ChannelSender:
    """Sends, retries and backs off for one channel. Each channel has its own, so a dead one delays no other."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        settings: ChannelSettings,
        stores: Stores,
        metrics: Metrics,
        base_url: str,
        excerpt_of: Callable[[Alert], Excerpt | None],
        clock: Clock,
        require_lease: Callable[[], None],
        senders: Callable[[], Mapping[str, "ChannelSender"]],
    ) -> None:
        self.name, self.settings = name, settings
        self._channel, self._stores, self._metrics = channel, stores, metrics
        self._base_url, self._excerpt_of, self._clock = base_url, excerpt_of, clock
        self._health = HealthTracker(name, stores, clock)
        self._free_at = self._next_read_at = AT_ONCE  # both in steady time
        self._require_lease, self._senders = require_lease, senders
        self._queue = self._new_queue()
        self._refused = RefusedMessages(name, stores.deliveries, clock, self._save)
        self.threads: Threads | None = None
        self._follow_threads()
        self._update_error = ""  # of the last update of a Slack message
        # A message that keeps failing may itself be at fault, so it slows only the other retries.
        self._backoff, self._retry_backoff = Backoff(clock.steady), Backoff(clock.steady)
        self._unsaved: list[Delivery] = []
        self._is_in_use = True

    @property
    def unrecorded(self) -> list[Delivery]:
        """Sent, though the store does not say so yet."""
        return [delivery for delivery in self._unsaved if delivery.state == "sent"]

    def configure(self, wanted: tuple[ChannelSettings, Channel] | None) -> None:
        """Applies new settings from the next message on. With None it sends nothing, and its deliveries stay stored."""
        if wanted and not self._is_in_use:
            self.threads = None  # another entry may have had them meanwhile
        self._is_in_use = wanted is not None
        if wanted:
            before, (self.settings, self._channel) = (self.settings, self._channel.incident_scope), wanted
            self._queue = self._queue if (self.settings, self._channel.incident_scope) == before else self._new_queue()
            self._follow_threads()
            self._refused.may_work_now()
            self.wake()

    def wake(self) -> None:
        """Makes the next `run` read the store again."""
        self._backoff.forget_probe()
        self._next_read_at = AT_ONCE

    def probe_now(self) -> None:
        """Ends our own backoff, but not a Retry-After pause."""
        self._backoff.reset()
        self._retry_backoff.reset()
        self._health.read_again()
        self.wake()

    def run(self) -> float:
        """Sends all that is due, and returns the seconds until more may be. With nothing due it makes no query."""
        steady = self._clock.steady
        while self._may_send() and steady() >= self._next_read_at:
            self._next_read_at = steady() + POLL_INTERVAL
            try:
                self._send_due()
            except BaseException:
                self.wake()
                raise
        if not self._is_in_use:
            return POLL_INTERVAL
        update_in = self._update_messages(self.threads) if self.threads else POLL_INTERVAL
        if self._health.is_paused():
            return min(POLL_INTERVAL, update_in)
        return min(max(self._next_read_at, self._free_at, self._backoff.until) - steady(), update_in)

    def test(self) -> str | None:
        """Sends a test message, and returns what went wrong."""
        error = self._attempt(Notification(f"msg_{stable_id(self.name, self._clock.now())}", "test", self._base_url))
        if error:
            self._health.failed(error, is_test=True)
            return str(error)
        self._health.succeeded(is_test=True)
        self.probe_now()
        return None

    @property
    def is_for_programs(self) -> bool:
        return self._channel.audience == "programs"

    def _may_send(self) -> bool:
        is_free = self._clock.steady() >= max(self._free_at, self._backoff.until)
        return self._is_in_use and is_free and not self._health.is_paused()

    def _new_queue(self) -> DeliveryQueue:
        return DeliveryQueue(self.name, self._channel, self.settings.digest_every, self._stores, self._save)

    def _follow_threads(self) -> None:
        app, threads = self._channel, self.threads
        if not isinstance(app, SlackApp):
            self.threads = None
        elif threads and threads.messages.app.channel == app.channel:
            threads.messages.app = app
            threads.messages.excerpts.clear()  # `include_content` may have been turned off
        else:
            about = self._stores, self._clock, self._base_url, self._excerpt, self._require_lease
            self.threads = Threads(ProblemMessages(self.name, app, *about, self._slack_channels))

    def _slack_channels(self) -> dict[str, ProblemMessages]:
        return {name: threads.messages for name, each in self._senders().items() if (threads := each.threads)}

    def _update_messages(self, threads: Threads) -> float:
        """Returns the seconds until the next update may be due. Updates have a rate limit of their own."""
        try:
            if threads.updates.run() and self._update_error:
                if self._health.error == self._update_error:
                    self._health.succeeded()
                self._update_error = ""
        except DeliveryError as error:
            if not error.retry_after:
                if str(error) != self._update_error:
                    logger.warning("Channel %s: can't update a message: %s; will retry", self.name, error)
                self._update_error = str(error)
                self._health.failed(error)
        return threads.updates.delay

    def _save(self, deliveries: list[Delivery]) -> None:
        """Raises while the store is down. Nothing more is then sent, or every pass would send the same again."""
        self._unsaved += deliveries
        self._require_lease()
        self._stores.deliveries.write(self._unsaved)
        self._unsaved = []

    def _send_due(self) -> None:
        now, steady = self._clock.now(), self._clock.steady()
        self._save([])
        if probe := self._backoff.probe:
            self._send(probe, 0, is_probe=True)
            self._next_read_at = AT_ONCE
            return
        self._backoff.forget_probe(next_is_good_for=POLL_INTERVAL)
        self._refused.requeue_due(self._health.error != "", not self.is_for_programs)
        for deliveries, more in self._queue.due(now, retries_from=now + (self._retry_backoff.until - steady)):
            had_failed = self._retry_backoff.until > AT_ONCE or self._health.error
            was_taken = self._send(deliveries, more)
            self._free_at = max(self._free_at, self._clock.steady() + self._channel.spacing)
            if not was_taken or had_failed or self._channel.spacing:
                self._next_read_at = AT_ONCE  # what is due has changed
                return
        self._next_read_at = min(self._next_read_at, steady + (self._queue.next_due - now))

    def _send(self, deliveries: list[Delivery], more_to_come: int, is_probe: bool = False) -> bool:
        """Returns whether the channel took the message."""
        message = compose(deliveries, more_to_come, self._channel.audience, self._stores, self._base_url)
        message_id, alerts = message.id, message.alerts
        excerpts = self._excerpts(alerts)
        self._require_lease()
        if self._queue.incidents:
            self._queue.incidents.record_triggers(alerts, self._clock.now())
        error = self._attempt(dataclasses.replace(message, excerpts=excerpts))
        if error and error.permanent and error.may_be_the_message and excerpts and len(deliveries) == 1:
            self._require_lease()
            error = self._attempt(message)  # the alert matters more than its content
        now = self._clock.now()
        if error and is_probe and _is_outage(error):  # nothing new to record
            self._metrics.delivery_failed(self.name)
            self._backoff.fail_probe()
            return False
        if error:
            self._failed(deliveries, message_id, error, now)
            return False
        self._backoff.reset()
        self._retry_backoff.reset()
        self._save(
            [
                replace(delivery, state="sent", updated=now, attempts=delivery.attempts + 1, error="")
                for delivery in deliveries
            ]
        )
        self._metrics.delivered(self.name, len(deliveries))
        if self._health.error:
            self._refused.may_work_now()
        self._health.succeeded()
        return True

    def _excerpts(self, alerts: list[Alert]) -> dict[str, Excerpt]:
        quoted = alerts if len(alerts) == 1 or self.is_for_programs else []
        return {alert.id: excerpt for alert in quoted if (excerpt := self._excerpt(alert))}

    def _excerpt(self, alert: Alert) -> Excerpt | None:
        try:
            return self._excerpt_of(alert) if self.settings.include_content else None
        except StoreError:
            raise
        except Exception:
            report_internal_error("quote content in a message")
            return None

    def _attempt(self, message: Notification) -> DeliveryError | None:
        try:
            (self.threads or self._channel).send(message)
        except DeliveryError as error:
            return error
        except StoreError:
            raise
        except Exception as error:
            # Only its type and its place are logged: a library's own text may quote the address.
            bug = DeliveryError(f"could not be sent ({type(error).__name__})", may_be_the_message=True)
            bug.permanent = len(message.alerts) > 1  # so it is split at once, while a lone alert is retried
            try:
                raise bug.with_traceback(error.__traceback__) from None
            except DeliveryError:
                report_internal_error(f"write a message for {self.name}")
            return bug
        return None

    def _failed(self, deliveries: list[Delivery], message_id: str, error: DeliveryError, now: float) -> None:
        self._backoff.probe_with([])
        self._back_off(deliveries, error)
        # In an outage, splitting on doubt would turn one digest into hundreds of messages to people.
        may_split_on_doubt = self.is_for_programs or self._health.last_success > deliveries[0].updated
        if refusals.should_split(deliveries, error, may_split_on_doubt and not error.retry_after):
            logger.info("Channel %s: %s; splitting a message of %d", self.name, error, len(deliveries))
            self._save(refusals.halved(deliveries, error, now))
            return
        logger.warning("Channel %s: %s; will retry%s", self.name, error, " later" if error.permanent else "")
        if error.permanent and error.may_be_the_message and deliveries[0].attempts and not self._health.error:
            self._refused.blame(deliveries)
        self._metrics.delivery_failed(self.name)
        self._health.failed(error)
        self._save(postponed := refusals.postponed(deliveries, message_id, error, now))
        is_more_due = self._queue.next_due <= now
        if is_more_due and _is_outage(error) and self.is_for_programs:
            self._backoff.probe_with(postponed)

    def _back_off(self, deliveries: list[Delivery], error: DeliveryError) -> None:
        if error.permanent and error.may_be_the_message and len(deliveries) > 1:
            return  # its halves are tried at once
        self._retry_backoff.fail()
        is_new = not deliveries[0].message_id
        if is_new or not error.may_be_the_message:
            self._backoff.fail()
