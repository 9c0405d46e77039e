"""A Slack app: its settings, its manifest, and its calls to the Web API. `notify/threads` decides what it says."""

import logging
import re
from collections.abc import Callable
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import SecretStr, model_validator

from loopwatch_alerts.model.threads import MessageRef
from loopwatch_alerts.notify.channels.channel import Audience, Channel, DeliveryError, Notification
from loopwatch_alerts.notify.channels.common_settings import CommonSettings
from loopwatch_alerts.notify.channels.posting import TIMEOUT, check_url, refusal, retry_seconds
from loopwatch_alerts.notify.channels.slack import MAX_SECTION_LENGTH, Block, escaped, payload, plain_text
from loopwatch_alerts.notify.channels.text import text_of

if TYPE_CHECKING:
    from slack_sdk.web import SlackResponse

SLACK_API_URL = "https://slack.com/api"
MAX_APP_NAME_LENGTH = 35
DEFAULT_RETRY_AFTER = 30  # seconds, for a rate limit that names no time

RATE_LIMITED = {"ratelimited", "rate_limited"}
TEMPORARY = {"fatal_error", "internal_error", "request_timeout", "service_unavailable", "update_failed"}
TEMPORARY |= {"team_added_to_org", "org_login_required", "external_channel_migrating"}
WRONG_TOKEN = {"invalid_auth", "not_authed", "not_allowed_token_type", "token_revoked", "token_expired"}
WRONG_TOKEN |= {"account_inactive"}
CHANNEL_FAULTS = {
    "not_in_channel": "the app is not in {channel}; type /invite there, and add the app",
    "channel_not_found": "{channel} doesn't exist, or is private and the app is not in it; invite it, or give the ID",
    "is_archived": "{channel} is archived",
    "restricted_action": "the workspace doesn't let the app post in {channel}",
    "restricted_action_read_only_channel": "{channel} is read-only",
}
WHERE_TOKENS_ARE = {
    "bot": "it begins with xoxb-, and is under OAuth & Permissions",
    "app": "it begins with xapp-, and is under Basic Information",
}
SCOPE_FIXES = {
    "bot": "chat:write; add it under OAuth & Permissions, and install the app again",
    "app": "connections:write; make a token with it under Basic Information",
}
# The message was deleted, or can no longer be changed or replied to.
MESSAGE_GONE = {"message_not_found", "thread_not_found", "cant_update_message", "edit_window_closed", "is_inactive"}
MESSAGE_GONE |= {"cannot_reply_to_message", "restricted_action_thread_locked", "channel_not_found", "is_archived"}
MESSAGE_GONE |= {"restricted_action_non_threadable_channel"}

# The SDK logs answers and addresses, and a socket's address is a secret. Its failures reach us as exceptions.
sdk_logger = logging.getLogger("loopwatch.slack_sdk")
sdk_logger.disabled = True


class MessageGone(DeliveryError):
    """The message to update or reply to is no longer there."""


class SlackAppSettings(CommonSettings):
    TYPE = "slack_app"
    REQUIRED_SECRETS: ClassVar[tuple[str, ...]] = ("bot_token", "app_token")

    channel: str | None = None
    bot_token: SecretStr | None = None
    bot_token_env: str | None = None
    bot_token_file: Path | None = None
    app_token: SecretStr | None = None
    app_token_env: str | None = None
    app_token_file: Path | None = None
    api_url: str = SLACK_API_URL

    @model_validator(mode="after")
    def _has_a_channel(self) -> Self:
        if self.type == SlackAppSettings.TYPE and not (self.channel or "").strip():
            raise ValueError('give channel, as its ID or as "#name" in quotes, since YAML takes # for a comment')
        return self

    def build(self) -> Channel:
        tokens = {name: self.reveal(name) for name in SlackAppSettings.REQUIRED_SECRETS}
        for name, token in tokens.items():
            if not re.fullmatch(r"[!-~]+", token):
                raise ValueError(f"its {name} has a space or a character that no Slack token has")
        channel = (self.channel or "").strip()
        if re.match(r"xox.-|xapp-", channel):  # errors name the channel
            raise ValueError("its channel is a token; give the channel's ID or name")
        # "Copy link" is the easiest way to a channel's ID.
        channel = re.sub(r"^https://[^/]+/(?:archives|client/\w+)/(\w+).*", r"\1", channel)
        return SlackApp(check_url(self.api_url), channel, **tokens)


def manifest(name: str) -> dict[str, Any]:
    """With its one scope, the app can read no message."""
    return {
        "display_information": {"name": name, "description": "Alerts on AI agents that loop or burn money."},
        "features": {"bot_user": {"display_name": name, "always_online": True}},
        "oauth_config": {"scopes": {"bot": ["chat:write"]}},
        "settings": {
            "interactivity": {"is_enabled": True},
            "socket_mode_enabled": True,
            "org_deploy_enabled": False,
            "token_rotation_enabled": False,
        },
    }


class SlackApp:
    """One Slack channel, as an app reaches it. Every method raises DeliveryError."""

    audience: Audience = "threads"
    incident_scope = ""
    spacing = 1.0  # Slack allows one message a second in a channel

    def __init__(self, api_url: str, channel: str, bot_token: str, app_token: str) -> None:
        from slack_sdk import WebClient

        self.channel, self._app_token = channel, app_token
        self.identity = api_url, bot_token, app_token  # channels of one app share a socket
        # The SDK's own retry could post a message twice, unknown to the sender.
        self._client = WebClient(bot_token, api_url, TIMEOUT, logger=sdk_logger, retry_handlers=[])
        self._client.proxy = None  # urllib then reads the proxy variables itself, and unlike the SDK obeys NO_PROXY

    @cached_property
    def workspace_id(self) -> str:
        return str(self._call(self._client.auth_test)["team_id"])

    def send(self, message: Notification) -> None:
        """Posts a message that is never updated."""
        content = payload(text_of(message))
        if message.kind == "test":
            self._test(content)
        else:
            self.post(content)

    def post(self, content: Block) -> MessageRef:
        answer = self._call(self._client.chat_postMessage, channel=self.channel, **content)
        return MessageRef(answer["channel"], answer["ts"])  # an update needs the ID, even if a name was given

    def reply(self, parent: MessageRef, content: Block, also_in_channel: bool) -> None:
        where = {"channel": parent.channel, "thread_ts": parent.ts, "reply_broadcast": also_in_channel}
        self._call(self._client.chat_postMessage, **where, **content)

    def update(self, message: MessageRef, content: Block) -> None:
        # Unlike a post, an update makes links of bare words unless it is told not to.
        shown = {"text": content["text"], "blocks": content["blocks"], "parse": "none"}
        self._call(self._client.chat_update, channel=message.channel, ts=message.ts, **shown)

    def tell_privately(self, channel: str, user: str, text: str) -> None:
        blocks = [{"type": "section", "text": plain_text(text, MAX_SECTION_LENGTH)}]
        self._call(self._client.chat_postEphemeral, channel=channel, user=user, text=escaped(text), blocks=blocks)

    def new_socket_url(self) -> str:
        return str(self._call(self._client.apps_connections_open, app_token=self._app_token)["url"])

    def _test(self, content: Block) -> None:
        """Checks both tokens. The app token goes first, so that no message says that a broken app works."""
        errors = []
        try:
            self.new_socket_url()
        except DeliveryError as error:
            errors.append(error)
        try:
            if errors:
                self._call(self._client.auth_test)
            else:
                self._require_same_app(self._call(self._client.chat_postMessage, channel=self.channel, **content))
        except DeliveryError as error:
            errors.append(error)
        if errors:
            raise DeliveryError(". ".join(dict.fromkeys(map(str, errors))), permanent=True)

    def _require_same_app(self, posted: "SlackResponse") -> None:
        of_app_token = re.match(r"xapp-\d+-(A[A-Z0-9]+)-", self._app_token)
        of_bot_token = (posted["message"] or {}).get("app_id")
        if of_app_token and of_bot_token and of_app_token[1] != of_bot_token:
            raise DeliveryError("the two tokens belong to different apps, so no button would work")

    def _call(self, method: Callable[..., "SlackResponse"], **arguments: Any) -> "SlackResponse":
        from slack_sdk.errors import SlackApiError

        try:
            return method(**arguments)
        except SlackApiError as error:
            token = "app" if "app_token" in arguments else "bot"
            raise self._refusal(error.response, token, "ts" in arguments or "thread_ts" in arguments) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", None)
            raise DeliveryError(
                f"no answer ({type(cause if isinstance(cause, OSError) else error).__name__})"
            ) from None

    def _refusal(self, answer: "SlackResponse", token: str, names_a_message: bool) -> DeliveryError:
        # Slack names the fault in one word. Any other text is a proxy's, and might echo the token.
        error = answer.data.get("error") if isinstance(answer.data, dict) else None
        word = error if isinstance(error, str) and re.fullmatch(r"[a-z_]{2,60}", error) else ""
        if answer.status_code == 429 or word in RATE_LIMITED:
            wait = retry_seconds(answer.headers.get("Retry-After") or answer.headers.get("retry-after"))
            return DeliveryError("Slack's rate limit was reached", retry_after=wait or DEFAULT_RETRY_AFTER)
        if answer.status_code != 200:
            return refusal(answer.status_code, word)
        if not word or word in TEMPORARY:
            return DeliveryError(word or "the answer is not Slack's")
        if names_a_message and word in MESSAGE_GONE:
            return MessageGone(word)
        if word in WRONG_TOKEN:
            why = f"the {token} token is wrong or revoked; {WHERE_TOKENS_ARE[token]}"
        elif word == "missing_scope":
            why = f"the {token} token lacks the scope {SCOPE_FIXES[token]}"
        elif word in CHANNEL_FAULTS:
            why = CHANNEL_FAULTS[word].format(channel=self.channel)
        else:
            return DeliveryError(word, permanent=True, may_be_the_message=True)
        return DeliveryError(f"{word}: {why}", permanent=True)
