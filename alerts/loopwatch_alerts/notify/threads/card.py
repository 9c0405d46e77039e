"""What a problem's message says, and its buttons."""

from datetime import UTC, datetime
from textwrap import shorten

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.amounts import dollars, plural, usd
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.model.threads import ButtonAction
from loopwatch_alerts.notify.channels.channel import Excerpt
from loopwatch_alerts.notify.channels.slack import Block, payload, plain_text
from loopwatch_alerts.notify.channels.text import (
    Hyperlink,
    MessageText,
    joined,
    links_of,
    quotes_of,
    regression_prefix,
    stop_outcome,
)
from loopwatch_alerts.notify.threads.situation import Situation

MAX_LABEL_LENGTH, MAX_QUESTION_LENGTH = 75, 300
SILENCES = {"1h": "1 hour", "4h": "4 hours", "1d": "1 day", "1w": "1 week"}
ERASED = "The alerts of this problem have been erased."
REPLACED = "Another message in this channel follows this problem."


def card(now: Situation, excerpt: Excerpt | None, base_url: str, channel_name: str) -> Block:
    alert, size, buttons = now.alert, now.size, _buttons(now)
    is_alone = size.alert_count <= 1
    user = alert.evidence.user if is_alone else None
    facts = [
        ("Status", _state(now)),
        ("Service", joined(alert.service, alert.environment)),
        ("Tool", alert.tool or ""),
        ("Cause", alert.cause or ""),
        ("Alerts", joined(f"{max(size.alert_count, 1):,}", f"{now.running:,} still running" if now.running else "")),
        ("User", user) if user else ("Users", f"{now.users:,}" if now.users else ""),
        ("Wasted", dollars(size.wasted_usd) if size.wasted_usd else ""),
        ("Cost so far", usd(size.cost_usd) if alert.trace_id or size.cost_usd else ""),
        ("Version", _versions(now.versions)),
        ("Run", _outcome(*now.stops[0]) if now.stops and is_alone else ""),
        ("Silenced", _silenced(now.silence) if now.silence else ""),
        ("Paused", _paused(now)),
    ]
    stopped = [
        Hyperlink(f"{_outcome(each, stop)}. {each.summary}", f"{base_url}/alerts/{each.id}") for each, stop in now.stops
    ]
    which = "" if is_alone else "The costliest run that can be stopped: " if now.can_stop else "The latest: "
    text = MessageText(
        f"{_prefix(now)}{alert.title} in {alert.service}",
        which + alert.summary,
        [fact for fact in facts if fact[1]],
        alert.advice,
        [] if is_alone else stopped,
        links_of(alert, base_url),
        quotes_of(alert, excerpt),
        f"{'critical' if size.critical else alert.severity} · {alert.rule} · {alert.id}",
        alert.diagnosis,
    )
    # Slack keeps a menu's choice for as long as its block has the same id, and can't be given that choice again.
    block_id = f"{channel_name} {stable_id(buttons)}"
    return payload(text, {"type": "actions", "block_id": block_id, "elements": buttons})


def emptied(alert: Alert, problem_id: str, base_url: str) -> Block:
    """For a problem with no alert left. `alert` is the last that it had."""
    name, links = f"{alert.title} in {alert.service}", links_of(alert, base_url)[:1]
    if alert.problem_id != problem_id or alert.merged:
        return payload(MessageText(f"Moved: {name}", "Its run is now part of another problem.", links=links))
    lead = f"Spans that came later disprove this alert: {alert.summary}"
    return payload(MessageText(f"False alarm: {name}", lead, links=links))


def notice(text: str) -> Block:
    return payload(MessageText("Loopwatch", text))


def _prefix(now: Situation) -> str:
    status = now.status
    if status.state == "resolved":
        return "Resolved: "
    if status.acknowledgement:
        return "Grown since acknowledged: " if status.needs_someone(now.size) else "Acknowledged: "
    return regression_prefix(status.regression.version) if status.regression else ""


def _state(now: Situation) -> str:
    status = now.status
    if status.state == "resolved" and status.resolution:
        return "Cleared by a change of settings" if status.clearing else _by("Resolved", status.resolution.by)
    if taken := status.acknowledgement:
        had_fewer, before = status.needs_someone(now.size), plural(taken.size.alert_count, "alert")
        return _by("Acknowledged", taken.by) + (f" when it had {before}" if had_fewer else "")
    if status.regression and status.resolution and status.resolution.by:
        return f"Nobody has it. It came back after {status.resolution.by} resolved it"
    return "Nobody has it"


def _by(what: str, who: str) -> str:
    return f"{what} by {who}" if who else what


def _versions(newest_first: list[str]) -> str:
    return " to ".join(dict.fromkeys(newest_first[-1:] + newest_first[:1]))


def _outcome(alert: Alert, stop: StoredOrder) -> str:
    has_ended_by_itself = alert.state != "open" and not stop.obeyed_at
    return f"Ended by itself, after {stop.by} asked to stop it" if has_ended_by_itself else stop_outcome(stop)


def _silenced(silence: Silence) -> str:
    until = datetime.fromtimestamp(silence.expires, UTC)
    return _by(f"Until {until.day} {until:%b, %H:%M} UTC", silence.by)


def _paused(now: Situation) -> str:
    if not now.pause:
        return ""
    return f"By {now.pause.by}" + (", but it has gone on spending" if now.pause.is_ignored else "")


def _buttons(now: Situation) -> list[Block]:
    """Each value begins with the problem's id. A button for its state also says how much history the reader saw.

    The message changes within a double tap, so a button that takes the place of another must ask first.
    """
    alert, status = now.alert, now.status

    def button(label: str, action: ButtonAction, argument: object = "", **more: object) -> Block:
        value = f"{alert.problem_id} {argument}".strip()
        return {"type": "button", "text": _label(label), "action_id": action, "value": value, **more}

    seen, buttons = len(status.history), []
    if status.needs_someone(now.size):
        buttons.append(button("Acknowledge", "acknowledge", seen, style="primary"))
    else:
        confirm = _confirmation("Reopen this problem?", "It will need someone again.", "Reopen")
        buttons.append(button("Reopen", "reopen", seen, confirm=confirm))
    if status.state != "resolved":
        buttons.append(button("Resolve", "resolve", seen))
    if now.silence and "problem_id" in now.silence.matchers:  # a wider one would be ended for other problems too
        confirm = _confirmation("End this silence?", "The problem's messages will come again.", "End it")
        buttons.append(button("End silence", "end_silence", now.silence.id, confirm=confirm))
    else:
        options = [{"text": _label(name), "value": f"{alert.problem_id} {length}"} for length, name in SILENCES.items()]
        menu = {"type": "static_select", "action_id": "silence", "placeholder": _label("Silence for…")}
        buttons.append(menu | {"options": options})
    if now.can_stop:
        others = f" {plural(now.running - 1, 'other run')} will go on." if now.running > 1 else ""
        question = f"Its guard ends it at its next step.{others} {shorten(alert.summary, 200, placeholder='…')}"
        confirm = _confirmation("Stop this run?", question, "Stop")
        buttons.append(button("Stop this run", "stop", alert.id, style="danger", confirm=confirm))
    if now.pause:
        buttons.append(button("Resume", "resume", now.pause.since))
    elif now.can_pause:
        question = (
            f"Its guarded runs end, in every environment, and no new one starts until you resume {alert.service}."
        )
        buttons.append(button("Pause", "pause", confirm=_confirmation("Pause the whole service?", question, "Pause")))
    return buttons


def _confirmation(title: str, question: str, verb: str) -> Block:
    texts = {"title": _label(title), "text": plain_text(question, MAX_QUESTION_LENGTH)}
    return texts | {"confirm": _label(verb), "deny": _label("Cancel"), "style": "danger"}


def _label(text: str) -> Block:
    return plain_text(text, MAX_LABEL_LENGTH)
