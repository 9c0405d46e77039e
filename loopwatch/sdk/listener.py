"""Fetches a server's orders for this process's guards.

A native thread holds a long poll open. Guards only read its latest result, so no call waits on the network.
"""

import logging
import math
import os
import random
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import msgspec

from loopwatch.sdk import native, private
from loopwatch.sdk.serverless import handler_ends
from loopwatch.sdk.transport import LOCAL_GRPC, LOCAL_HTTP, Destination, HttpTransport, session_class
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.orders import MAX_WAIT, Order, Orders

if TYPE_CHECKING:
    import requests

logger = logging.getLogger("loopwatch")
# In seconds. Each pause is drawn from the upper half of its range, so that a fleet of agents doesn't ask all at once.
FIRST_ANSWER_TIMEOUT = 0.5
MIN_CATCH_UP_INTERVAL = 1
PAUSE_AFTER_ANSWER = 0.2
PAUSE_WHILE_DOWN = 2.5  # short enough that a stop given before a restart still arrives in time
PAUSE_WHILE_REFUSED = 60  # a server too old to give orders, or a wrong token
PAUSE_WHILE_NOT_LOOPWATCH = 600
EVERY_RUN = ""  # the key of a pause, which has none of its own
_jitter = random.SystemRandom()  # leaves the sequence of an application that seeds `random` unchanged


@dataclass(frozen=True)
class ActiveOrder:
    order: Order
    until: float  # in monotonic time


@dataclass(frozen=True)
class KnownOrders:
    """A snapshot of a service's orders, indexed by key so that a guard's step costs the same however many there are."""

    version: str = ""
    by_id: dict[str, ActiveOrder] = field(default_factory=dict)
    by_key: dict[str, tuple[ActiveOrder, ...]] = field(default_factory=dict)
    attributes: frozenset[str] = frozenset()  # that the budgets go by

    def updated(self, answer: Orders, environment: str) -> "KnownOrders":
        """The snapshot after the server's answer to a request with this version. Guards may be reading this one."""
        base, now = self if answer.since else KnownOrders(), time.monotonic()
        by_id, by_key = base.by_id.copy(), base.by_key.copy()
        for order_id in (*answer.removed, *(order.id for order in answer.orders)):
            if outdated := by_id.pop(order_id, None):
                for key in _keys_of(outdated.order):
                    if others := tuple(active for active in by_key.pop(key) if active is not outdated):
                        by_key[key] = others
        own = [order for order in answer.orders if order.environment in ("", environment)]
        for order in own:
            by_id[order.id] = ActiveOrder(order, math.inf if order.seconds_left is None else now + order.seconds_left)
            for key in _keys_of(order):
                by_key[key] = *by_key.get(key, ()), by_id[order.id]
        attributes = base.attributes.union(order.attribute for order in own if order.kind == "budget")
        return KnownOrders(answer.version, by_id, by_key, attributes)


def _keys_of(order: Order) -> set[str]:
    return {EVERY_RUN} if order.kind == "pause" else set(order.keys)


class Listener:
    """Keeps `orders` up to date for one service."""

    def __init__(self, to: Destination, service: str, environment: str) -> None:
        self.orders = KnownOrders()
        self._to = replace(to, url=f"{LOCAL_HTTP}/v1/traces", is_grpc=False) if to.url == LOCAL_GRPC else to
        self._service, self._environment = service, environment
        self._is_loopwatch, self._is_closed = to.is_loopwatch, False
        self._handler_ends, self._handlers_seen = handler_ends(), 0
        self._caught_up_at = self._next_catch_up = -math.inf
        self._reset()
        _listeners.add(self)

    def start(self, *, waits: bool = False) -> None:
        """With `waits`, the first call waits briefly for the server's answer. Without that, a process that starts
        while its service is paused would begin one run."""
        try:
            self._unstarted.pop()
        except IndexError:
            self._catch_up()
            return
        if self._to.is_grpc:
            logger.info("Loopwatch's guards can't hear of stops over gRPC; set LOOPWATCH_ENDPOINT to the HTTP address")
            return
        session_class()  # in this thread: a fork in the middle of another's import would hang the child
        native.start_thread(self._keep_listening)
        if waits:
            self._has_asked.wait(FIRST_ANSWER_TIMEOUT)

    @property
    def seal(self) -> Seal:
        return Seal.from_authorization(self._to.headers.get("authorization", ""))

    def close(self) -> None:
        self._is_closed = True

    def _catch_up(self) -> None:
        """A process that was frozen after its last handler has missed its long poll's answer, so it asks again."""
        if not self._handler_ends or self._handler_ends.count == self._handlers_seen:
            return
        self._handlers_seen, now = self._handler_ends.count, time.monotonic()
        if now < self._next_catch_up or self._to.is_grpc or not self._is_loopwatch:
            return
        self._caught_up_at, self._next_catch_up = now, now + PAUSE_WHILE_REFUSED
        answered = native.Wakeup()

        def ask() -> None:
            private.keep_this_thread_untraced()
            with suppress(OSError, msgspec.MsgspecError):
                known = self.orders
                self._apply(known, HttpTransport(self._to).orders(self._service, known.version, 0))
                self._next_catch_up = now + MIN_CATCH_UP_INTERVAL
            answered.set()

        native.start_thread(ask)
        answered.wait(FIRST_ANSWER_TIMEOUT)

    def _reset(self) -> None:
        """A forked child keeps the orders, and starts its own thread at its first step."""
        self._unstarted, self._has_asked = [True], native.Wakeup()

    def _keep_listening(self) -> None:
        private.keep_this_thread_untraced()
        server, sleeper, pause = HttpTransport(self._to), native.Wakeup(), PAUSE_AFTER_ANSWER
        while not self._is_closed:
            try:
                max_pause = self._ask(server)
            except Exception:
                report_internal_error("ask for orders")
                max_pause = PAUSE_WHILE_REFUSED
            self._has_asked.set()
            pause = max_pause if max_pause == PAUSE_WHILE_NOT_LOOPWATCH else min(pause * 2, max_pause)
            sleeper.wait(_jitter.uniform(pause / 2, pause))

    def _ask(self, server: HttpTransport) -> float:
        """Returns how far the pause before the next request may grow."""
        if not self._is_loopwatch:
            if not (answer := server.is_loopwatch()):
                return PAUSE_WHILE_REFUSED if answer is None else PAUSE_WHILE_NOT_LOOPWATCH
            self._is_loopwatch = True
        asked, wait = time.monotonic(), _jitter.randint(MAX_WAIT // 2, MAX_WAIT)
        known = self.orders
        try:
            reply = server.orders(self._service, known.version, wait)
            if self._caught_up_at > asked:  # this answer may be the older one
                return PAUSE_AFTER_ANSWER
            if reply.status_code == 200:
                self._apply(known, reply)
                return PAUSE_WHILE_DOWN if self.orders.version == known.version else PAUSE_AFTER_ANSWER
        except OSError:
            return PAUSE_WHILE_DOWN
        except msgspec.MsgspecError:
            return PAUSE_WHILE_REFUSED
        if time.monotonic() - asked > PAUSE_WHILE_DOWN:  # the wait is over, or a proxy has cut it short
            return PAUSE_AFTER_ANSWER
        return PAUSE_WHILE_DOWN if reply.status_code == 304 or reply.status_code >= 500 else PAUSE_WHILE_REFUSED

    def _apply(self, known: KnownOrders, reply: "requests.Response") -> None:
        if reply.status_code == 200:
            self.orders = known.updated(msgspec.json.decode(reply.content, type=Orders), self._environment)


def _reset_all() -> None:
    for listener in _listeners:
        listener._reset()


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
