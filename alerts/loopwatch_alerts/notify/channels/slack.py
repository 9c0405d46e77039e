"""Slack's incoming webhooks, as Block Kit."""

import json
import re
from typing import Any

from loopwatch_alerts.notify.channels.channel import Audience, Channel, Notification
from loopwatch_alerts.notify.channels.common_settings import UrlSettings
from loopwatch_alerts.notify.channels.posting import check_url, post
from loopwatch_alerts.notify.channels.text import MessageText, text_of

MAX_HEADER_LENGTH, MAX_SECTION_LENGTH, MAX_FIELD_LENGTH = 150, 3000, 2000
MAX_FIELDS, LINES_IN_A_SECTION = 10, 5
Block = dict[str, Any]


class SlackSettings(UrlSettings):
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


def payload(text: MessageText, buttons: Block | None = None) -> Block:
    blocks: list[Block] = [
        {"type": "header", "text": plain_text(text.title, MAX_HEADER_LENGTH)},
        {"type": "section", "text": plain_text(text.lead, MAX_SECTION_LENGTH)},
    ]
    if text.diagnosis:
        blocks.append({"type": "section", "text": plain_text(f"In this run: {text.diagnosis}", MAX_SECTION_LENGTH)})
    if text.listed:
        lines = [f"• <{escaped(link.url)}|{_inline(link.text, 250)}>" for link in text.listed]
        sections = ("\n".join(lines[at : at + LINES_IN_A_SECTION]) for at in range(0, len(lines), LINES_IN_A_SECTION))
        blocks += [{"type": "section", "text": _markdown(section)} for section in sections]
    if text.facts:
        fields = [_markdown(f"*{name}*\n{_inline(value, MAX_FIELD_LENGTH - 100)}") for name, value in text.facts]
        blocks += [
            {"type": "section", "fields": fields[at : at + MAX_FIELDS]} for at in range(0, len(fields), MAX_FIELDS)
        ]
    blocks += [
        {"type": "section", "text": plain_text(f"{name}: {quote}", MAX_SECTION_LENGTH)} for name, quote in text.quoted
    ]
    if text.advice:
        blocks.append({"type": "section", "text": plain_text(f"Fix: {text.advice}", MAX_SECTION_LENGTH)})
    if buttons:
        blocks.append(buttons)
    # Not link buttons: under a webhook's message, they make Slack warn that the app has no interactivity URL.
    if links := "   ".join(f"*<{escaped(link.url)}|{link.text}>*" for link in text.links):
        blocks.append({"type": "section", "text": _markdown(links)})
    if text.footer:
        blocks.append({"type": "context", "elements": [plain_text(text.footer, MAX_FIELD_LENGTH)]})
    # `text` is what a phone's notification shows.
    preview = _cut(escaped(f"{text.title}. {text.lead}"), 1000)
    return {"text": preview, "mrkdwn": False, "blocks": blocks, "unfurl_links": False}


def escaped(text: str) -> str:
    """Without this, a tool named `<!channel>` would ping everyone."""
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else re.sub(r"&\w*$", "", text[: limit - 1]) + "…"


def _inline(text: str, limit: int) -> str:
    """Slack has no escape for its formatting marks, so look-alikes stand in for them."""
    marks = str.maketrans("*`~|", "\u2217\u02cb\u223c\u2223")
    return _cut(escaped(" ".join(text.split()).translate(marks)), limit)


def plain_text(text: str, limit: int) -> Block:
    return {"type": "plain_text", "text": _cut(escaped(text), limit), "emoji": False}


def _markdown(text: str) -> Block:
    return {"type": "mrkdwn", "text": text, "verbatim": True}  # verbatim: no links or mentions from bare words
