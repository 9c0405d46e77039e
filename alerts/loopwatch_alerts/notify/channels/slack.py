"""Slack's incoming webhooks, as Block Kit."""

import json
import re
from typing import Any

from loopwatch_alerts.notify.channels.channel import Audience, Channel, Notification
from loopwatch_alerts.notify.channels.common_settings import CommonSettings
from loopwatch_alerts.notify.channels.posting import check_url, post
from loopwatch_alerts.notify.channels.text import MessageText, text_of

MAX_HEADER_LENGTH, MAX_SECTION_LENGTH, MAX_FIELD_LENGTH = 150, 3000, 2000
MAX_FIELDS, LINES_IN_A_SECTION = 10, 5
Block = dict[str, Any]


class SlackSettings(CommonSettings):
    TYPE = "slack"

    def build(self) -> Channel:
        return Slack(self.reveal("url"))


class Slack:
    audience: Audience = "people"
    incident_scope = ""
    spacing = 1.0  # Slack allows a webhook one message a second

    def __init__(self, url: str) -> None:
        self._url = check_url(url)

    def send(self, message: Notification) -> None:
        post(self._url, json.dumps(payload(text_of(message))).encode())


def payload(text: MessageText) -> Block:
    blocks: list[Block] = [
        {"type": "header", "text": _plain(text.title, MAX_HEADER_LENGTH)},
        {"type": "section", "text": _plain(text.lead, MAX_SECTION_LENGTH)},
    ]
    if text.listed:
        lines = [f"• <{_escaped(link.url)}|{_inline(link.text, 250)}>" for link in text.listed]
        sections = ("\n".join(lines[at : at + LINES_IN_A_SECTION]) for at in range(0, len(lines), LINES_IN_A_SECTION))
        blocks += [{"type": "section", "text": _markdown(section)} for section in sections]
    if text.facts:
        fields = [_markdown(f"*{name}*\n{_inline(value, MAX_FIELD_LENGTH - 100)}") for name, value in text.facts]
        blocks += [
            {"type": "section", "fields": fields[at : at + MAX_FIELDS]} for at in range(0, len(fields), MAX_FIELDS)
        ]
    blocks += [
        {"type": "section", "text": _plain(f"{name}: {quote}", MAX_SECTION_LENGTH)} for name, quote in text.quoted
    ]
    if text.advice:
        blocks.append({"type": "section", "text": _plain(f"Fix: {text.advice}", MAX_SECTION_LENGTH)})
    # Links, since a button makes Slack warn that the app has no interactivity URL.
    links = "   ".join(f"*<{_escaped(link.url)}|{link.text}>*" for link in text.links)
    blocks.append({"type": "section", "text": _markdown(links)})
    if text.footer:
        blocks.append({"type": "context", "elements": [_plain(text.footer, MAX_FIELD_LENGTH)]})
    # `text` is what a phone's notification shows.
    preview = _cut(_escaped(f"{text.title}. {text.lead}"), 1000)
    return {"text": preview, "mrkdwn": False, "blocks": blocks, "unfurl_links": False}


def _escaped(text: str) -> str:
    """Without this, a tool named `<!channel>` would ping everyone."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _cut(escaped: str, limit: int) -> str:
    return escaped if len(escaped) <= limit else re.sub(r"&\w*$", "", escaped[: limit - 1]) + "…"


def _inline(text: str, limit: int) -> str:
    """Slack has no escape for its formatting marks, so look-alikes stand in for them."""
    marks = str.maketrans("*`~|", "\u2217\u02cb\u223c\u2223")
    return _cut(_escaped(" ".join(text.split()).translate(marks)), limit)


def _plain(text: str, limit: int) -> Block:
    return {"type": "plain_text", "text": _cut(_escaped(text), limit), "emoji": False}


def _markdown(text: str) -> Block:
    return {"type": "mrkdwn", "text": text, "verbatim": True}  # verbatim: no links or mentions from bare words
