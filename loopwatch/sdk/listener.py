"""Hears a server's orders for this process's guards.

A native thread holds a long poll open. Guards only read what it last heard, so no call waits on the network.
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
from loopwatch.sdk.transport import LOCAL_GRPC, LOCAL_HTTP, Destination, OverHttp, session_class
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.orders import MAX_WAIT, Order, Orders

if TYPE_CHECKING:
    import requests

logger = logging.getLogger("loopwatch")
# In seconds. Each pause is drawn from the upper half of its range, so that a fleet doesn't ask in step.
FIRST_ANSWER = 0.5
BETWEEN_ANSWERS = 0.2
BETWEEN_CATCH_UPS = 1
WHILE_DOWN = 2.5  # a stop that outlives a restart is still heard in time
WHILE_REFUSED = 60  # a server too old to give orders, or a wrong token
WHILE_NOT_LOOPWATCH = 600
_jitter = random.SystemRandom()  # a seeded application must draw what it drew before


@dataclass(frozen=True)
class Standing:
    order: Order
    until: float  # on the steady clock


@dataclass(frozen=True)
class Heard:
    """Orders by what they name, so that a step costs the same however many there are."""

    version: str = ""
    pauses: list[Standing] = field(default_factory=list)
    by_key: dict[str, list[Standing]] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)  # of the budgets

    @classmethod
    def of(cls, orders: Orders, environment: str) -> "Heard":
        heard, now = cls(orders.version), time.monotonic()
        for order in orders.orders:
            if order.environment not in ("", environment):
                continue
            standing = Standing(order, math.inf if order.seconds_left is None else now + order.seconds_left)
            if order.kind == "pause":
                heard.pauses.append(standing)
            elif order.kind == "budget":
                heard.attributes.add(order.attribute)
            for key in order.keys:
                heard.by_key.setdefault(key, []).append(standing)
        return heard


class Listener:
    def __init__(self, to: Destination, service: str, environment: str) -> None:
        self.heard = Heard()
        self._to = replace(to, url=f"{LOCAL_HTTP}/v1/traces", is_grpc=False) if to.url == LOCAL_GRPC else to
        self._service, self._environment = service, environment
        self._is_loopwatch, self._is_closed = to.is_loopwatch, False
        self._handler_ends, self._handlers_seen = handler_ends(), 0
        self._caught_up_at = self._next_catch_up = -math.inf
        self._reset()
        _listeners.add(self)

    def start(self, *, waits: bool = False) -> None:
        """With `waits`, the call that starts it gives the server a moment. Or a process that starts while its service
        is paused would begin one run."""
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
            self._has_asked.wait(FIRST_ANSWER)

    @property
    def seal(self) -> Seal:
        return Seal.from_authorization(self._to.headers.get("authorization", ""))

    def close(self) -> None:
        self._is_closed = True

    def _catch_up(self) -> None:
        """A process that was frozen after its last handler has missed its long poll's answer, so it asks anew."""
        if not self._handler_ends or self._handler_ends.count == self._handlers_seen:
            return
        self._handlers_seen, now = self._handler_ends.count, time.monotonic()
        if now < self._next_catch_up or self._to.is_grpc or not self._is_loopwatch:
            return
        self._caught_up_at, self._next_catch_up = now, now + WHILE_REFUSED
        answered = native.Wakeup()

        def ask() -> None:
            private.keep_this_thread_untraced()
            with suppress(OSError, msgspec.MsgspecError):
                self._hear(OverHttp(self._to).orders(self._service, self.heard.version, 0))
                self._next_catch_up = now + BETWEEN_CATCH_UPS
            answered.set()

        native.start_thread(ask)
        answered.wait(FIRST_ANSWER)

    def _reset(self) -> None:
        """A forked child keeps what was heard, and starts its own thread at its first step."""
        self._unstarted, self._has_asked = [True], native.Wakeup()

    def _keep_listening(self) -> None:
        private.keep_this_thread_untraced()
        server, never_rung, pause = OverHttp(self._to), native.Wakeup(), BETWEEN_ANSWERS
        while not self._is_closed:
            try:
                longest = self._ask(server)
            except Exception:
                report_internal_error("ask for orders")
                longest = WHILE_REFUSED
            self._has_asked.set()
            pause = longest if longest == WHILE_NOT_LOOPWATCH else min(pause * 2, longest)
            never_rung.wait(_jitter.uniform(pause / 2, pause))

    def _ask(self, server: OverHttp) -> float:
        """Returns how far the pause before the next request may grow."""
        if not self._is_loopwatch:
            if not (answer := server.is_loopwatch()):
                return WHILE_REFUSED if answer is None else WHILE_NOT_LOOPWATCH
            self._is_loopwatch = True
        asked, wait = time.monotonic(), _jitter.randint(MAX_WAIT // 2, MAX_WAIT)
        try:
            reply = server.orders(self._service, self.heard.version, wait)
            if self._caught_up_at > asked:  # this answer may be the older one
                return BETWEEN_ANSWERS
            if reply.status_code == 200:
                known = self.heard.version
                self._hear(reply)
                return WHILE_DOWN if self.heard.version == known else BETWEEN_ANSWERS
        except OSError:
            return WHILE_DOWN
        except msgspec.MsgspecError:
            return WHILE_REFUSED
        if time.monotonic() - asked > WHILE_DOWN:  # the wait is over, or a proxy has cut it short
            return BETWEEN_ANSWERS
        return WHILE_DOWN if reply.status_code == 304 or reply.status_code >= 500 else WHILE_REFUSED

    def _hear(self, reply: "requests.Response") -> None:
        if reply.status_code == 200:
            self.heard = Heard.of(msgspec.json.decode(reply.content, type=Orders), self._environment)


def _reset_all() -> None:
    for listener in _listeners:
        listener._reset()


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
