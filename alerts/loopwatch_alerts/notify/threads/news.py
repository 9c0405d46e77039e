"""Sends a notification as a problem's first message, or as a reply under it."""

import dataclasses

from msgspec.structs import replace

from loopwatch_alerts.model.problems import ESCALATION_FACTOR
from loopwatch_alerts.model.threads import Announcement, Thread
from loopwatch_alerts.notify.channels.channel import Notification
from loopwatch_alerts.notify.channels.slack import payload
from loopwatch_alerts.notify.channels.slack_app import MessageGone
from loopwatch_alerts.notify.channels.text import text_of
from loopwatch_alerts.notify.threads.messages import ProblemMessages
from loopwatch_alerts.notify.threads.updates import Updates
from loopwatch_collector.store.upkeep import DAY

REMIND_AFTER = DAY  # nobody looks under an older message, so a problem that goes on would seem to be over


class Threads:
    """Stands between a sender and its Slack app."""

    def __init__(self, messages: ProblemMessages) -> None:
        self.messages, self.updates = messages, Updates(messages)

    def send(self, message: Notification) -> None:
        if not message.alerts:
            self.messages.app.send(message)
        # A retry keeps its alerts, though they may have changed problems since.
        for problem_id in dict.fromkeys(alert.problem_id for alert in message.alerts):
            alerts = [alert for alert in message.alerts if alert.problem_id == problem_id]
            self._tell(problem_id, dataclasses.replace(message, alerts=alerts))

    def _tell(self, problem_id: str, message: Notification) -> None:
        messages = self.messages
        messages.save()
        if thread := messages.thread_of(problem_id, message.alerts):
            if _is_the_first_again(thread, message):
                self.updates.recheck(problem_id)
                return
            self.updates.before_reply(problem_id, is_urgent=bool(message.regressions))
            if messages.threads.get(problem_id, thread).message != thread.message and message.kind == "alert":
                return  # it had been deleted, and its successor is the news
        if (thread := messages.threads.get(problem_id)) and self._reply(problem_id, thread, message):
            return
        if message.kind == "retraction":
            messages.app.send(message)
        else:
            messages.post(message.alerts[0])
            self.updates.recheck(problem_id)

    def _reply(self, problem_id: str, thread: Thread, message: Notification) -> bool:
        """Returns False if there is no message to reply to."""
        costliest = max(thread.announcement.costliest_run_usd, *(alert.cost_usd or 0 for alert in message.alerts))
        news = Announcement(self.messages.clock.now(), message.sizes[problem_id], costliest)
        is_for_all = _reaches_the_channel(message, news, thread.announcement)
        try:
            self.messages.app.reply(thread.message, payload(text_of(message)), also_in_channel=is_for_all)
        except MessageGone:
            return False
        if is_for_all:
            self.messages.keep(problem_id, replace(thread, announcement=news))
        return True


def _is_the_first_again(thread: Thread, message: Notification) -> bool:
    """It comes again after a crash, and when its alert moves to another problem."""
    ids = [alert.id for alert in message.alerts]
    return message.kind == "alert" and ids == [thread.first_alert_id] and not message.regressions


def _reaches_the_channel(message: Notification, news: Announcement, last: Announcement) -> bool:
    if message.kind == "retraction":
        return False
    can_compare = last.costliest_run_usd > 0 or message.kind == "tenfold"
    burns_on = can_compare and news.costliest_run_usd >= ESCALATION_FACTOR * last.costliest_run_usd
    has_grown = burns_on or news.size.has_outgrown(last.size)
    return bool(message.regressions) or has_grown or abs(news.at - last.at) >= REMIND_AFTER
