"""Keeps a Socket Mode connection open for each Slack app. Only the leader listens, so no two servers act on a press."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

import wrapt
from slack_sdk.errors import SlackClientNotConnectedError
from slack_sdk.socket_mode import SocketModeClient
from slack_sdk.socket_mode.client import BaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.socket_mode.response import SocketModeResponse

from loopwatch_alerts.notify.channels.channel import DeliveryError
from loopwatch_alerts.notify.channels.slack_app import SlackApp, sdk_logger
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.slack.presses import take_press

logger = logging.getLogger("loopwatch")
MAX_BACKOFF = 30  # seconds
STABLE_AFTER = 10  # seconds; Slack ends each connection at once if Socket Mode is turned off
DROPS_BEFORE_ERROR = 3
KEEPS_DROPPING = "Slack keeps closing the socket; check that Socket Mode is on in the app's settings"
OnPress = Callable[[SlackApp, dict[str, Any]], object]


class _Socket(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Raises when the other side has gone. The SDK would read nothing in a busy loop until its pings time out."""

    def recv(self, size: int) -> bytes:
        if received := self.__wrapped__.recv(size):
            return bytes(received)
        raise ConnectionResetError


class _Connection(SocketModeClient):
    """One connection. The SDK would make the next itself, but with no backoff, and asleep through a shutdown."""

    def __init__(self, url: str, on_payload: Callable[[dict[str, Any]], object]) -> None:
        super().__init__("", sdk_logger, auto_reconnect_enabled=False, concurrency=1)
        self.wss_uri, self._on_payload = url, on_payload
        self.proxy = None if proxy_bypass(urlsplit(url).hostname or "") else self.proxy  # the SDK ignores NO_PROXY
        self.is_ending, self.opened_at = False, time.monotonic()
        self.socket_mode_request_listeners.append(self._acknowledge)

    def connect(self) -> None:
        super().connect()
        if (session := self.current_session) and session.sock:
            session.sock = _Socket(session.sock)  # type: ignore[assignment]

    def connect_to_new_endpoint(self, force: bool = False) -> None:
        """The SDK calls this when Slack says that it will disconnect, which it does every few hours."""
        self.is_ending = True

    def _acknowledge(self, _: BaseSocketModeClient, request: SocketModeRequest) -> None:
        """Slack wants this within three seconds, so it doesn't wait for the action."""
        with suppress(SlackClientNotConnectedError):
            self.send_socket_mode_response(SocketModeResponse(request.envelope_id))
        self._on_payload(request.payload)

    def close_soon(self) -> None:
        """Closing waits up to three seconds for a read to time out."""
        self.socket_mode_request_listeners.clear()
        threading.Thread(target=self.close, name="loopwatch-slack-close", daemon=True).start()


class _Listener:
    """The connections of one app, one after the other."""

    def __init__(self, app: SlackApp, on_press: OnPress) -> None:
        self._app, self._on_press = app, on_press
        self._connection: _Connection | None = None
        self._attempts, self._next_attempt = 0, -math.inf  # since a connection last proved stable
        self.error = ""

    def maintain(self) -> None:
        old, now = self._connection, time.monotonic()
        if old and old.is_connected() and not old.is_ending:
            if now - old.opened_at >= STABLE_AFTER:
                self._attempts, self.error = 0, ""
        elif now >= self._next_attempt:
            self._attempts += 1
            self._next_attempt = now + min(2 ** min(self._attempts - 1, 10), MAX_BACKOFF)
            try:
                self._connect()
            except DeliveryError as error:
                self.error, self._next_attempt = str(error), max(self._next_attempt, now + (error.retry_after or 0))

    def close(self) -> None:
        if self._connection:
            self._connection.close_soon()
            self._connection = None

    def _connect(self) -> None:
        """The old connection listens until the new one does, so a refresh loses no press."""
        app = self._app
        url, _ = app.new_socket_url(), app.workspace_id  # asked for now, so that no press waits for it
        new = _Connection(url, lambda payload: self._on_press(app, payload))
        new.connect()
        if not new.is_connected():
            new.close_soon()
            raise DeliveryError("the socket can't be opened; a firewall or a proxy may be refusing WebSockets")
        keeps_dropping = self._attempts > DROPS_BEFORE_ERROR and self.error in ("", KEEPS_DROPPING)
        self.close()
        self._connection, self.error = new, KEEPS_DROPPING if keeps_dropping else ""


class SlackSockets:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._listeners: dict[object, _Listener] = {}
        self._reported: dict[str, str] = {}  # by channel, the error that the store has
        self._workers = ThreadPoolExecutor(4, "loopwatch-slack")
        self._is_closed, self._lock = False, threading.Lock()

    def maintain(self, is_leader: bool) -> None:
        """Opens, reopens and closes connections, to match the channels in force."""
        channels = self._site.alerting.setup.channels.items() if is_leader else ()
        apps = {name: app for name, (_, app) in channels if isinstance(app, SlackApp)}
        with self._lock:
            if self._is_closed:
                return
            for identity in self._listeners.keys() - {app.identity for app in apps.values()}:
                self._listeners.pop(identity).close()
            for app in apps.values():
                self._listeners.setdefault(app.identity, _Listener(app, self._take)).maintain()
            errors = {name: self._listeners[app.identity].error for name, app in apps.items()}
        self._report(errors)

    def close(self) -> None:
        """Finishes the presses that were acknowledged."""
        with self._lock:
            self._is_closed = True
            for listener in self._listeners.values():
                listener.close()
        self._workers.shutdown()

    def _take(self, app: SlackApp, payload: dict[str, Any]) -> None:
        self._workers.submit(take_press, self._site, app, payload)

    def _report(self, errors: dict[str, str]) -> None:
        changed = {name: error for name, error in errors.items() if self._reported.get(name) != error}
        self._site.stores.socket_errors.put_all(changed, self._site.now)
        for name, error in changed.items():
            if error:
                logger.warning("Channel %s: its buttons don't work: %s", name, error)
            else:
                logger.info("Channel %s: listening to its buttons", name)
        self._reported = errors
