"""Email, Teams, PagerDuty and the other services that Apprise speaks to. It keeps to each one's limits."""

import logging
import re

from loopwatch_alerts.notify.channels.channel import Channel, DeliveryError, Message
from loopwatch_alerts.notify.channels.common_settings import CommonSettings
from loopwatch_alerts.notify.channels.posting import refusal
from loopwatch_alerts.notify.channels.wording import Wording, word

TIMEOUT = 30
TYPES = {"critical": "failure", "warning": "warning"}
_HTTP_STATUS = re.compile(r"error=(\d{3})\b")


class AppriseSettings(CommonSettings):
    TYPE = "apprise"

    def build(self) -> Channel:
        return Apprise(self.reveal("url"))


class Apprise:
    for_people = True
    spacing = 1.0

    def __init__(self, url: str) -> None:
        import apprise

        # Its log lines can quote the address, which holds the password.
        logging.getLogger("apprise").propagate = False
        logging.getLogger("apprise").setLevel(logging.WARNING)
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        self._service = apprise.Apprise()
        if not self._service.add(url):
            raise ValueError("Apprise does not accept this URL; its documentation lists the form for each service")

    def send(self, message: Message) -> None:
        import apprise

        wording = word(message)
        severity = message.alerts[0].severity if message.alerts and message.kind != "retraction" else ""
        result = self._service.notify(
            _harmless(body_of(wording)),
            _harmless(" ".join(wording.title.split())),
            apprise.NotifyType(TYPES.get(severity, "info")),
            body_format=apprise.NotifyFormat.TEXT,
            timeout=TIMEOUT,
            log_level=logging.WARNING,
        )
        if not result:
            # Apprise tells why only in its log, and only the status is safe to repeat.
            found = _HTTP_STATUS.search(" ".join(entry.message for entry in result.logs()))
            if not found:
                raise DeliveryError("the service could not be reached, or refused the message", may_be_the_message=True)
            raise refusal(int(found[1]))


def body_of(wording: Wording) -> str:
    paragraphs = [
        wording.lead,
        "\n".join(f"- {link.text} {link.url}" for link in wording.listed),
        "\n".join(f"{name}: {value}" for name, value in (*wording.facts, *wording.quoted)),
        wording.advice and f"Fix: {wording.advice}",
        "\n".join(f"{link.text}: {link.url}" for link in wording.links),
        wording.footer,
    ]
    return "\n\n".join(filter(None, paragraphs))


def _harmless(text: str) -> str:
    """Chat services read `@everyone`, `<!channel>` and `[text](address)` even in plain text."""
    return re.sub(r"(?<!\w)@|<|\](?=\()", lambda mark: mark[0] + "\u200b", text)
