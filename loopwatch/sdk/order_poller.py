"""Fetches the orders of many services with one thread and one connection, for a gateway that serves them all."""

import os
import weakref
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from loopwatch.sdk import native, private
from loopwatch.sdk.listener import PAUSE_WHILE_DOWN, Listener
from loopwatch.sdk.transport import Destination, HttpTransport, session_class
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.orders import Orders

POLL_INTERVAL = 1  # seconds; a long poll could not be told of a new service
_decode = msgspec.json.Decoder(dict[str, Orders]).decode


class Followed(NamedTuple):
    listener: Listener  # it is never started, and only holds the orders
    first_poll: Future[None]  # done once the server has been asked, whatever came of it


class OrderPoller:
    def __init__(self, to: Destination, environment: str) -> None:
        self._to, self._environment = to, environment
        self._followed: dict[str, Followed] = {}
        self.is_down = False
        self._reset()
        if hasattr(os, "register_at_fork"):
            reset = weakref.WeakMethod(self._reset)
            os.register_at_fork(after_in_child=lambda: (method := reset()) and method())

    def _reset(self) -> None:
        self._is_started, self._ask_now = False, native.Wakeup()

    def follow(self, service: str) -> Followed:
        if service not in self._followed:
            self._followed[service] = Followed(Listener(self._to, service, self._environment), Future())
            if not self.is_down:
                self._ask_now.set()
        if not self._is_started:
            self._is_started = True
            session_class()  # in this thread: a fork in the middle of another's import would hang the child
            native.start_thread(self._keep_polling)
        return self._followed[service]

    def forget(self, service: str) -> None:
        self._followed.pop(service, None)

    def _keep_polling(self) -> None:
        private.keep_this_thread_untraced()
        server = HttpTransport(self._to)
        while True:
            followed = self._followed.copy()
            try:
                self.is_down = not self._poll(server, followed)
            except Exception:
                self.is_down = True
                report_internal_error("ask for orders")
            for _, first_poll in followed.values():
                if not first_poll.done():
                    first_poll.set_result(None)
            self._ask_now.wait(PAUSE_WHILE_DOWN if self.is_down else POLL_INTERVAL)

    def _poll(self, server: HttpTransport, followed: dict[str, Followed]) -> bool:
        """Returns whether the server gave an answer. Without one, the last orders stay in force."""
        try:
            reply = server.orders_of_many({service: each.listener.orders.version for service, each in followed.items()})
            if reply.status_code != 200:
                return False
            changed = _decode(reply.content)
        except (OSError, msgspec.MsgspecError):
            return False
        for service in changed.keys() & followed.keys():
            listener = followed[service].listener
            listener.orders = listener.orders.updated(changed[service], self._environment)
        return True
