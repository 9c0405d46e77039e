"""Takes a press of a button: checks who made it, carries it out once, and answers."""

import logging
import threading
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.threads import ButtonAction, MessageRef
from loopwatch_alerts.notify.channels.channel import DeliveryError
from loopwatch_alerts.notify.channels.slack_app import SlackApp
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.slack.buttons import BUTTONS

logger = logging.getLogger("loopwatch")
_lock = threading.Lock()  # so that a press and its copy can't both find that it is new
STORE_IS_AWAY = "Loopwatch can't reach its store, so this may not have been done. Press it again in a moment."
INTERNAL_ERROR = "Loopwatch failed at this, so it may not have been done. Its status page has the error."
UPDATE_IS_LATE = "Done. Slack is not taking updates just now, so the message will show it later."
MAX_SILENT_WAIT = 3  # seconds
SHARED_APP = "If several Loopwatch installations share this Slack app, give each an app of its own."


class _Member(Struct):
    id: str
    username: str = ""
    team_id: str = ""  # the member's own workspace, which in a shared channel may be another organization's


class _Option(Struct):
    value: str


class _Action(Struct):
    action_id: ButtonAction
    action_ts: str
    block_id: str = ""
    value: str = ""
    selected_option: _Option | None = None


class _Container(Struct):
    channel_id: str
    message_ts: str


class Press(Struct):
    """The parts of Slack's `block_actions` payload that matter here."""

    type: Literal["block_actions"]
    user: _Member
    container: _Container
    actions: Annotated[list[_Action], Meta(min_length=1)]

    @property
    def id(self) -> str:
        """The same for each copy that Slack sends."""
        return stable_id(self.user.id, self.container, self.actions[0].action_ts, self.actions[0].action_id)


def take_press(site: Site, app: SlackApp, payload: dict[str, Any]) -> None:
    try:
        press = msgspec.convert(payload, Press)
    except msgspec.ValidationError:
        return  # not one of our buttons
    try:
        if answer := _answer(site, app, press):
            app.tell_privately(press.container.channel_id, press.user.id, answer)
    except DeliveryError as error:
        logger.warning("Can't answer a press in Slack: %s", error)


def _answer(site: Site, app: SlackApp, press: Press) -> str:
    try:
        who = _responder(site, app, press.user)
        with _lock:
            return "" if site.stores.presses.get(press.id) else _carry_out(site, press, who)
    except Invalid as refusal:
        return str(refusal)
    except StoreError:
        return STORE_IS_AWAY
    except Exception:
        report_internal_error("carry out a press in Slack")
        return INTERNAL_ERROR


def _responder(site: Site, app: SlackApp, member: _Member) -> str:
    """The name under which the action is recorded."""
    if (mapped := site.people.in_slack) is None:
        if member.team_id != app.workspace_id:
            raise Invalid("Only members of the workspace that owns this app may use its buttons. Nothing was done.")
        return f"{label(member.username or member.id)} in Slack"  # no user's name has a space
    if not (person := mapped.get(member.id)):
        raise Invalid(
            "You are not a user of this Loopwatch, so nothing was done. "
            f"Its admin can add you under users, with slack: {member.id}"
        )
    if not person.has_role("responder"):
        raise Invalid(f"This needs the role responder, and yours is {person.role}. Nothing was done.")
    return person.name


def _carry_out(site: Site, press: Press, who: str) -> str:
    action = press.actions[0]
    problem_id, _, argument = (action.selected_option or action).value.partition(" ")
    try:
        answer = BUTTONS[action.action_id](site, problem_id, argument, who)
    except NotFound as missing:
        return f"{missing} {SHARED_APP}"
    except Invalid as refusal:
        answer = str(refusal)
    site.stores.presses.put(press.id, site.now, site.now)
    pressed_in, message = action.block_id.partition(" ")[0], press.container
    for name, sender in site.alerting.senders.items():
        if sender.threads:
            own = MessageRef(message.channel_id, message.message_ts) if name == pressed_in else None
            sender.threads.updates.pressed(problem_id, own)
            site.alerting.wake(name)
            if own and not answer and sender.threads.updates.delay > MAX_SILENT_WAIT:
                answer = UPDATE_IS_LATE
    return answer
