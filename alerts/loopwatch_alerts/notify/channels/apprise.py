"""Email, Teams and the other services that Apprise speaks to. It knows each one's limits."""

import logging
import re
from typing import TYPE_CHECKING

from loopwatch_alerts.notify.channels.channel import Audience, Channel, DeliveryError, Notification
from loopwatch_alerts.notify.channels.common_settings import UrlSettings
from loopwatch_alerts.notify.channels.pagerduty import PagerDuty
from loopwatch_alerts.notify.channels.posting import refusal
from loopwatch_alerts.notify.channels.text import MessageText, text_of

if TYPE_CHECKING:
    import apprise

TIMEOUT = 30
TYPES = {"critical": "failure", "warning": "warning"}
_HTTP_STATUS = re.compile(r"error=(\d{3})\b")


class AppriseSettings(UrlSettings):
    TYPE = "apprise"

    def build(self) -> Channel:
        import apprise
        from apprise.plugins.pagerduty import NotifyPagerDuty

        # Its log lines can quote the address, which holds the password.
        logging.getLogger("apprise").propagate = False
        logging.getLogger("apprise").setLevel(logging.WARNING)
        logging.getLogger("urllib3").setLevel(logging.ERROR)
        parsed = apprise.Apprise()
        if not parsed.add(self.reveal("url")):
            raise ValueError("Apprise does not accept this URL; its documentation lists the form for each service")
        services = list(parsed)
        for service in services:
            if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # its default, which ignores the limits
                service.overflow_mode = apprise.OverflowMode.TRUNCATE
        pagers = [service for service in services if isinstance(service, NotifyPagerDuty)]
        if pagers and len(services) > 1:
            raise ValueError("a pagerduty:// URL needs a channel of its own")
        return PagerDuty(pagers[0], lambda event, *what: _notify([event], *what)) if pagers else Apprise(services)


class Apprise:
    audience: Audience = "people"
    incident_scope = ""
    spacing = 1.0

    def __init__(self, services: "list[apprise.NotifyBase]") -> None:
        self._services = services

    def send(self, message: Notification) -> None:
        text = text_of(message)
        _notify(self._services, message, _defused(body_of(text)), _defused(" ".join(text.title.split())))


def _notify(services: "list[apprise.NotifyBase]", message: Notification, body: str, title: str = "") -> None:
    import apprise

    severities = {alert.severity for alert in message.alerts if alert.state != "retracted"}
    result = apprise.Apprise(list(services)).notify(
        body,
        title,
        apprise.NotifyType(next((kind for severity, kind in TYPES.items() if severity in severities), "info")),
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


def body_of(text: MessageText) -> str:
    """The first link comes early, since a service with a short limit loses the end."""
    links = [f"{link.text}: {link.url}" for link in text.links]
    paragraphs = [
        links[0],
        text.lead,
        text.diagnosis and f"In this run: {text.diagnosis}",
        "\n".join(f"- {link.text} {link.url}" for link in text.listed),
        "\n".join(f"{name}: {value}" for name, value in (*text.facts, *text.quoted)),
        text.advice and f"Fix: {text.advice}",
        "\n".join(links[1:]),
        text.footer,
    ]
    return "\n\n".join(filter(None, paragraphs))


def _defused(text: str) -> str:
    """Chat services read `@everyone`, `<!channel>` and `[text](address)` even in plain text."""
    return re.sub(r"(?<!\w)@|<|\](?=\()", lambda mark: mark[0] + "\u200b", text)
