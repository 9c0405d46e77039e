"""Acknowledges, resolves and reopens a problem, and adds notes to it."""

from typing import Literal

from loopwatch_alerts.model.problems import Action, HistoryEvent, ProblemSize, ProblemStatus
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.actions.outdated import require_current
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.problems import ProblemRow, RankedProblem, find_problem, problem_rows
from loopwatch_dashboards.site import Site

Verb = Literal["acknowledge", "resolve", "reopen", "note"]


def act_on_problem(
    site: Site, problem_id: str, verb: Verb, who: str, note: str = "", seen: int | None = None
) -> ProblemRow:
    """`seen` is the length of the problem's history as the person saw it. Raises `Outdated` if that matters."""
    note = printable(note).strip()
    if verb == "note" and not note:
        raise Invalid("The note is empty.")
    with site.stores.problems.lock:
        problem = find_problem(site, problem_id)
        latest, action = find_alert(site, problem.summary.latest_alert_id), _action(problem, verb)
        if seen is not None and action != "noted":
            require_current(action, problem.status.history[seen:], "problem")
        if action == "acknowledged" and problem.status.state == "resolved":  # it would hide a later regression
            raise Invalid("This problem was resolved. Reopen it to acknowledge it.")
        event = HistoryEvent(site.now, action, who, note, problem.size if action == "acknowledged" else ProblemSize())
        is_repeat = any((last.by, last.note) == (who, note) for last in problem.status.history[-1:])
        if action != "noted" or (note and not is_repeat):
            site.stores.problems.history.add([(problem_id, latest.service, event)])
        if action == "resolved":
            site.alerting.outbox.on_resolved(latest, event)
    return problem_rows(site, [find_problem(site, problem_id)])[0]


def undo_on_problem(site: Site, problem_id: str, who: str, seen: int) -> None:
    """Takes back the acknowledgement or resolution that ends the first `seen` events."""
    with site.stores.problems.lock:
        problem = find_problem(site, problem_id)
        history, service = problem.status.history, find_alert(site, problem.summary.latest_alert_id).service
        if problem.status.state == "open":
            return
        require_current("reopened", history[seen:], "problem")
        before, events = ProblemStatus.after(history[: seen - 1]), [HistoryEvent(site.now, "reopened", who)]
        if before.acknowledgement and not before.needs_someone(problem.size):
            events.append(before.acknowledgement)
        site.stores.problems.history.add([(problem_id, service, event) for event in events])


def _action(problem: RankedProblem, verb: Verb) -> Action:
    """The action to record. If the problem is already in the requested state, only the note is added."""
    state = problem.status.state
    if verb == "acknowledge" and (state == "resolved" or problem.status.needs_someone(problem.size)):
        return "acknowledged"
    if verb == "resolve" and state != "resolved":
        return "resolved"
    return "reopened" if verb == "reopen" and state != "open" else "noted"
