"""What each button does. Each returns what to tell the person in private, if the message itself won't show it."""

from collections.abc import Callable
from functools import partial

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.threads import ButtonAction
from loopwatch_alerts.notify.threads.situation import silence_of
from loopwatch_dashboards.actions.problems import Verb, act_on_problem
from loopwatch_dashboards.actions.silences import expire_silence, silence_problem
from loopwatch_dashboards.actions.stopping import pause_service, resume_service, stop_run
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.pauses import obeys_orders, pause_orders
from loopwatch_dashboards.queries.problems import find_problem
from loopwatch_dashboards.queries.scope import duration
from loopwatch_dashboards.site import Site

Button = Callable[[Site, str, str, str], str]  # given the problem's id, the rest of its value, and who pressed it
SILENCE_REASON = "Silenced from Slack"


def _change_state(verb: Verb, site: Site, problem_id: str, seen: str, who: str) -> str:
    problem = act_on_problem(site, problem_id, verb, who, seen=int(seen))
    taken = problem.acknowledgement
    return f"{taken.by or 'Someone'} already has this problem." if taken and taken.by != who else ""


def _silence(site: Site, problem_id: str, length: str, who: str) -> str:
    for silence in site.stores.silences.all(site.now).values():
        if silence.is_in_force(site.now) and silence.matchers.get("problem_id") == problem_id:
            first = "You have" if silence.by == who else f"{silence.by} has"
            return f"{first} already silenced this problem. For another length, end that silence first."
    wider = silence_of(_latest_alert(site, problem_id), list(site.stores.silences.all(site.now).values()), site.now)
    if wider and wider.expires >= site.now + duration(length, "duration"):
        return "A wider silence already holds this problem for longer than that. You can end it on the dashboard."
    silence_problem(site, problem_id, length, SILENCE_REASON, who)
    return ""


def _end_silence(site: Site, problem_id: str, silence_id: str, who: str) -> str:
    expire_silence(site, silence_id, who)
    return ""


def _stop(site: Site, problem_id: str, alert_id: str, who: str) -> str:
    stop = stop_run(site, alert_id, who)
    if stop.state not in ("asked", "stopped"):
        return f"{stop.detail} {stop.fix or ''}".strip()
    return "" if stop.by == who else f"{stop.by} has already asked to stop this run. {stop.detail}"


def _pause(site: Site, problem_id: str, _: str, who: str) -> str:
    service = _latest_alert(site, problem_id).service
    if existing := pause_orders(site).get(service):
        return "" if existing.by == who else f"{existing.by} has already paused {service}."
    if not obeys_orders(site)(service):
        return f"{service} has had no guard in the last day, so nothing would obey a pause. It was not paused."
    pause_service(site, service, who)
    return ""


def _resume(site: Site, problem_id: str, paused_at: str, who: str) -> str:
    service = _latest_alert(site, problem_id).service
    if (pause := pause_orders(site).get(service)) and pause.created != float(paused_at):
        return f"{pause.by} has paused {service} again since this message was drawn, so it was not resumed."
    return "" if resume_service(site, service, who) else f"{service} is not paused."


def _latest_alert(site: Site, problem_id: str) -> Alert:
    return find_alert(site, find_problem(site, problem_id).summary.latest_alert_id)


BUTTONS: dict[ButtonAction, Button] = {
    "acknowledge": partial(_change_state, "acknowledge"),
    "resolve": partial(_change_state, "resolve"),
    "reopen": partial(_change_state, "reopen"),
    "silence": _silence,
    "end_silence": _end_silence,
    "stop": _stop,
    "pause": _pause,
    "resume": _resume,
}
