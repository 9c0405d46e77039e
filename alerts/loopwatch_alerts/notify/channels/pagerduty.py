"""PagerDuty's Events API v2, through Apprise's `pagerduty://`. A problem is one incident."""

import dataclasses
from collections.abc import Callable
from copy import copy
from textwrap import shorten
from typing import TYPE_CHECKING

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.notify.channels.channel import Audience, Notification
from loopwatch_alerts.notify.channels.text import text_of

if TYPE_CHECKING:
    from apprise import NotifyBase
    from apprise.plugins.pagerduty import NotifyPagerDuty

MAX_SUMMARY_LENGTH = 1024
MAX_DETAIL_LENGTH = 4000  # so that twenty of them stay under the 512 KB of an event, however they are escaped
Notify = Callable[["NotifyBase", Notification, str], None]


class PagerDuty:
    audience: Audience = "pager"
    spacing = 1.0  # it allows an integration key about 120 events a minute

    def __init__(self, service: "NotifyPagerDuty", notify: Notify) -> None:
        self._service, self._notify = service, notify
        self.incident_scope = stable_id(service.integration_key)  # the key is random, so this tells nothing of it

    def send(self, message: Notification) -> None:
        if message.resolves:
            self._notify(self._event("resolve", message.resolves), message, "Resolved")
            return
        # A retry keeps its alerts, though they may have changed problems since.
        for problem_id in dict.fromkeys(alert.problem_id for alert in message.alerts) or [message.id]:
            alerts = [alert for alert in message.alerts if alert.problem_id == problem_id]
            self._trigger(dataclasses.replace(message, alerts=alerts), problem_id)

    def _trigger(self, message: Notification, key: str) -> None:
        text, event = text_of(message), self._event("trigger", key)
        links = [(link.text, link.url) for link in text.links]
        worst = "\n".join(f"{link.text} {link.url}" for link in text.listed)
        details = (
            *text.facts,
            ("In this run", text.diagnosis),
            *text.quoted,
            ("Worst", worst),
            ("Fix", text.advice),
            *links,
        )
        event.details = {name: value[:MAX_DETAIL_LENGTH] for name, value in details if value} | event.details
        event.click = event.click or text.links[0].url
        lead = text.listed[0].text if text.listed else text.lead
        self._notify(event, message, shorten(f"{text.title}. {lead}", MAX_SUMMARY_LENGTH, placeholder="…"))

    def _event(self, action: str, key: str) -> "NotifyPagerDuty":
        event = copy(self._service)
        event.action, event.dedup = action, key
        return event
