"""A local stand-in for Slack's Web API and Socket Mode, which refuses what Slack's documentation says that it refuses.

Slack's own SDK talks to it. Blocks are checked by the SDK's models, and by the limits that those leave out.
"""

import json
import queue
import re
import socket
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl

from slack_sdk.errors import SlackObjectFormationError
from slack_sdk.models.blocks import Block
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.servers import eventually

BOT_TOKEN, APP_TOKEN = "xoxb-1-2-b0tS3cr3t", "xapp-1-A0LOOP-3-appS3cr3t"
WORKSPACE, CHANNEL = "T0OURS", "C0ALERTS"
# Calls, and the seconds in which they are allowed. Slack lets a channel have short bursts above one message a second.
RATE_LIMITS = {"chat.postMessage": (6, 3), "chat.update": (50, 60), "chat.postEphemeral": (100, 60)}
ACKNOWLEDGE_WITHIN = 3


class Refused(Exception):
    pass


@dataclass
class Message:
    ts: str
    content: dict
    parent: str | None = None
    is_broadcast: bool = False
    updated_at: list = field(default_factory=list)

    @property
    def title(self):
        return self.content["blocks"][0]["text"]["text"]

    @property
    def facts(self):
        fields = (each["text"] for block in self.content["blocks"] for each in block.get("fields", ()))
        return dict(re.fullmatch(r"\*(.+)\*\n(.*)", text).groups() for text in fields)

    @property
    def buttons(self):
        """By label, each with its block's id."""
        return {
            (each.get("text") or each["placeholder"])["text"]: each | {"block_id": block["block_id"]}
            for block in self.content["blocks"]
            if block["type"] == "actions"
            for each in block["elements"]
        }

    def __contains__(self, text):
        return text in json.dumps(self.content, ensure_ascii=False)


def texts_in(part):
    if isinstance(part, dict) and part.get("type") in ("plain_text", "mrkdwn"):
        yield part
    elif isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from texts_in(inner)


def check_content(arguments):
    blocks = arguments.get("blocks", [])
    if not (arguments.get("text") or blocks):
        raise Refused("no_text")
    if len(arguments.get("text", "")) > 4000:
        raise Refused("msg_too_long")
    try:
        for block in blocks:
            Block.parse(block).to_dict()
    except (SlackObjectFormationError, AttributeError):
        raise Refused("invalid_blocks") from None
    ids = Counter(
        (n, each["action_id"])
        for n, block in enumerate(blocks)
        if block["type"] == "actions"
        for each in block["elements"]
    )
    is_too_long = any(len(each["text"]) > 2000 for block in blocks for each in block.get("fields", ()))
    is_empty = not all(each["text"] for each in texts_in(blocks)) or any(b.get("elements") == [] for b in blocks)
    if len(blocks) > 50 or is_too_long or is_empty or max(ids.values(), default=1) > 1:
        raise Refused("invalid_blocks")


class Slack:
    """One workspace with one app and one channel. Tests set its attributes to make it fail."""

    def __init__(self, clock=time.monotonic):
        self.clock = clock
        self.scopes = {BOT_TOKEN: {"chat:write"}, APP_TOKEN: {"connections:write"}}
        self.app_id, self.is_invited, self.has_socket_mode = "A0LOOP", True, True
        self.failures = defaultdict(list)  # by method: (status, error, headers) for its next calls
        self.loses_answers = 0  # to so many posts, which it takes all the same
        self.messages, self.private = {}, []
        self.calls, self.limited = defaultdict(list), []
        self.sockets, self._tickets, self._acknowledged = [], set(), queue.Queue()
        self._numbers, self._lock = count(1), threading.Lock()
        slack = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                arguments = json.loads(body) if "json" in self.headers["Content-Type"] else dict(parse_qsl(body))
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                with slack._lock:
                    status, answer, headers = slack._answer(self.path.removeprefix("/api/"), token, arguments)
                    if slack.loses_answers and self.path.endswith("postMessage"):
                        slack.loses_answers -= 1
                        return
                reply = answer.encode() if isinstance(answer, str) else json.dumps(answer).encode()
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(reply)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        self._web = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._socket_server = serve(self._serve_socket, "127.0.0.1", 0, process_request=self._admit, close_timeout=0.1)
        self.url = f"http://127.0.0.1:{self._web.server_port}/api"
        threading.Thread(target=self._web.serve_forever, args=[0.01], daemon=True).start()
        threading.Thread(target=self._socket_server.serve_forever, daemon=True).start()

    def settings(self, **more):
        tokens = {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN}
        return {"type": "slack_app", "channel": "#alerts", "api_url": self.url} | tokens | more

    @property
    def variables(self):
        given = {"BOT_TOKEN": BOT_TOKEN, "APP_TOKEN": APP_TOKEN, "CHANNEL": "#alerts", "API_URL": self.url}
        return {f"LOOPWATCH_SLACK_{name}": value for name, value in given.items()}

    @property
    def posts(self):
        return [message for message in list(self.messages.values()) if not message.parent]

    @property
    def replies(self):
        return [message for message in list(self.messages.values()) if message.parent]

    def delete(self, message):
        del self.messages[message.ts]

    def press_of(self, message, label, user="U0ANA", workspace=WORKSPACE, choice=None):
        """The payload of a press on the message as it is now."""
        button = message.buttons[label]
        action = {key: button[key] for key in ("type", "action_id", "block_id", "value") if key in button}
        if choice:
            [action["selected_option"]] = [each for each in button["options"] if each["text"]["text"] == choice]
        return {
            "type": "block_actions",
            "api_app_id": self.app_id,
            "team": {"id": WORKSPACE, "domain": "ours"},
            "user": {"id": user, "username": user[2:].lower(), "team_id": workspace},
            "channel": {"id": CHANNEL, "name": "alerts"},
            "container": {"type": "message", "message_ts": message.ts, "channel_id": CHANNEL, "is_ephemeral": False},
            "message": {"type": "message", "ts": message.ts, **message.content},
            "actions": [action | {"action_ts": self._new_ts()}],
        }

    def deliver(self, payload):
        """Sends it over the newest socket, and fails unless it is acknowledged in time."""
        envelope = {"type": "interactive", "envelope_id": str(uuid.uuid4()), "accepts_response_payload": False}
        eventually(lambda: self.sockets)[-1].send(json.dumps(envelope | {"payload": payload}))
        assert self._acknowledged.get(timeout=ACKNOWLEDGE_WITHIN) == envelope["envelope_id"]

    def drop_sockets(self):
        """As a network would, without a word."""
        dropped, self.sockets = self.sockets, []
        for each in dropped:
            with suppress(OSError):
                each.socket.shutdown(socket.SHUT_RDWR)

    def ask_to_reconnect(self):
        self.sockets[-1].send(json.dumps({"type": "disconnect", "reason": "refresh_requested"}))

    def _new_ts(self):
        return f"1700000000.{next(self._numbers):06d}"

    def _answer(self, method, token, arguments):
        if self.failures[method]:
            status, error, headers = self.failures[method].pop(0)
            return status, error if " " in error else {"ok": False, "error": error}, headers
        allowed, seconds = RATE_LIMITS.get(method, (100, 60))
        if sum(self.clock() - at < seconds for at in self.calls[method]) >= allowed:
            self.limited.append(method)
            return 429, {"ok": False, "error": "ratelimited"}, {"Retry-After": seconds}
        self.calls[method].append(self.clock())
        try:
            self._authorize(method, token)
            return 200, {"ok": True} | getattr(self, "_" + method.replace(".", "_"))(arguments), {}
        except Refused as refused:
            return 200, {"ok": False, "error": str(refused)}, {}

    def _authorize(self, method, token):
        if token not in self.scopes:
            raise Refused("invalid_auth")
        needs_app_token = method == "apps.connections.open"
        if method != "auth.test" and token.startswith("xapp-") != needs_app_token:
            raise Refused("not_allowed_token_type")
        if (
            method != "auth.test"
            and ("connections:write" if needs_app_token else "chat:write") not in self.scopes[token]
        ):
            raise Refused("missing_scope")

    def _require_channel(self, given, *names):
        if given not in (CHANNEL, *names):
            raise Refused("channel_not_found")
        if not self.is_invited:
            raise Refused("not_in_channel")

    def _auth_test(self, arguments):
        return {"team_id": WORKSPACE, "user_id": "U0BOT", "bot_id": "B0BOT"}

    def _chat_postMessage(self, arguments):
        self._require_channel(arguments["channel"], "#alerts", "alerts")
        check_content(arguments)
        # A reply to a message that is gone lands in the channel.
        parent = arguments.get("thread_ts") if arguments.get("thread_ts") in self.messages else None
        message = Message(self._new_ts(), arguments, parent, bool(parent and arguments.get("reply_broadcast")))
        self.messages[message.ts] = message
        return {"channel": CHANNEL, "ts": message.ts, "message": {"ts": message.ts, "app_id": self.app_id}}

    def _chat_update(self, arguments):
        self._require_channel(arguments["channel"])
        if not (message := self.messages.get(arguments["ts"])):
            raise Refused("message_not_found")
        check_content(arguments)
        message.content = arguments
        message.updated_at.append(self.clock())
        return {"channel": CHANNEL, "ts": message.ts}

    def _chat_postEphemeral(self, arguments):
        self._require_channel(arguments["channel"])
        check_content(arguments)
        self.private.append((arguments["user"], arguments["text"]))
        return {"message_ts": self._new_ts()}

    def _apps_connections_open(self, arguments):
        self._tickets.add(ticket := uuid.uuid4().hex)
        return {"url": f"ws://127.0.0.1:{self._socket_server.socket.getsockname()[1]}/link/?ticket={ticket}"}

    def _admit(self, connection, request):
        """An address opens one socket."""
        ticket = request.path.rpartition("=")[2]
        if ticket not in self._tickets:
            return connection.respond(401, "")
        return self._tickets.remove(ticket)

    def _serve_socket(self, connection):
        with suppress(ConnectionClosed):
            if not self.has_socket_mode:
                connection.send(json.dumps({"type": "disconnect", "reason": "link_disabled"}))
                return
            connection.send(json.dumps({"type": "hello", "connection_info": {"app_id": self.app_id}}))
            self.sockets.append(connection)
            for text in connection:
                self._acknowledged.put(json.loads(text)["envelope_id"])
        self.sockets = [each for each in self.sockets if each is not connection]

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.drop_sockets()
        self._socket_server.shutdown()
        self._web.shutdown()
        self._web.server_close()
