"""The work that one server does for all, from when it takes the lease until it loses or leaves it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from loopwatch_alerts.engine.evaluation.runs import RunEngine
from loopwatch_alerts.engine.periodic.periodic_rules import PeriodicRules
from loopwatch_alerts.engine.runtime.retention import EXPIRE_EVERY, Retention
from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from loopwatch_alerts.engine.runtime.setup import Channels, Setup
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.notify.sender import ChannelSender
from loopwatch_alerts.store.erasing import HEAD_START
from loopwatch_alerts.store.stores import Stores

# A tick and its deliveries take some thirty queries however few spans there are, so in a flood fewer are better.
FLOOD, PAUSE_IN_A_FLOOD = 3000, 1.0  # spans in one tick, and seconds
TICK = 0.5  # seconds
DRAIN_TIMEOUT = 10


@dataclass
class Term:
    """Its parts read their state from the store when they are made, so each term has new ones."""

    stores: Stores
    clock: Clock
    runs: RunEngine
    watches: PeriodicRules
    new_sender: Callable[[str, Channel, ChannelSettings], ChannelSender]
    retention: Retention | None
    scheduler: Scheduler = field(default_factory=Scheduler)

    def __post_init__(self) -> None:
        self._erased = self.stores.erasures.follow()
        self._erasing_until = float("-inf")
        self.senders: Mapping[str, ChannelSender] = {}
        # Also of channels that were taken out. One that is put back has the same, so no two ever send at once.
        self.every_sender: dict[str, ChannelSender] = {}

    def follow(self, setup: Setup) -> None:
        """It waits for no job. If the store is away, it raises before anything has changed."""
        self._staff(setup.channels)
        self.runs.setup = self.watches.setup = setup
        if self.retention and setup.kept:
            self.retention.kept = setup.kept
        self.scheduler.wake("run the watches")

    def start(self) -> None:
        add = self.scheduler.add
        add("judge runs", TICK, self._catch_up)
        add("review long runs", TICK, self.runs.review)
        add("run the watches", 1, self.run_watches)
        add("end idle alerts", 30, self.runs.end_idle_alerts)
        add("finish erasures", 1, lambda: self.stores.eraser.finish(self.clock.now()))
        if self.retention:
            add("delete what has expired", EXPIRE_EVERY, self.retention.run)
        self.scheduler.start()

    def drain(self) -> None:
        """Stops the jobs, judges what has been stored, and gives each channel one more chance."""
        deadline = time.monotonic() + DRAIN_TIMEOUT
        self.scheduler.stop()
        while self.scheduler.attempt("judge runs", self.runs.tick) and time.monotonic() < deadline:
            pass
        self.scheduler.attempt("review long runs", self.runs.review)
        for name, sender in self.senders.items():
            if time.monotonic() < deadline:
                sender.probe_now()
                self.scheduler.attempt(f"deliver to {name}", sender.run)

    def wake(self, channel: str | None) -> None:
        senders = self.senders
        for name in senders.keys() & {channel} if channel else senders:
            senders[name].wake()
            self.scheduler.wake(f"deliver to {name}")

    def run_watches(self) -> None:
        # An erasure is on record before its alerts are deleted, so one fresh look at them is not enough.
        if self._erased.refresh():
            self._erasing_until = self.clock.steady() + 2 * HEAD_START
        if self.clock.steady() < self._erasing_until:
            self.watches.forget()
            self.wake(None)
        self.watches.tick()

    def _staff(self, channels: Channels) -> None:
        new = {
            name: self.new_sender(name, channel, given)
            for name, (given, channel) in channels.items()
            if name not in self.every_sender
        }
        for name, sender in self.every_sender.items():
            sender.follow(channels.get(name))
        self.every_sender = self.every_sender | new
        self.senders = {name: self.every_sender[name] for name in channels}
        for name, sender in new.items():
            self.scheduler.add(f"deliver to {name}", 0.35, sender.run)

    def _catch_up(self) -> None:
        while self.runs.tick() and not self.scheduler.stopping:
            pass
        if self.runs.spans_in_last_tick > FLOOD:
            time.sleep(PAUSE_IN_A_FLOOD)
