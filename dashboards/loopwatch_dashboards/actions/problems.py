"""Acknowledges, resolves and reopens a problem, and adds notes to it."""

import threading
from typing import Literal

from loopwatch_alerts.model.problems import Action, Event, Size
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.queries.problems import Problem, ProblemRow, find_problem, problem_rows
from loopwatch_dashboards.site import Site

Verb = Literal["acknowledge", "resolve", "reopen", "note"]
_acting = threading.Lock()  # a double click is one action


def act_on_problem(site: Site, problem_id: str, verb: Verb, who: str, note: str = "") -> ProblemRow:
    note = printable(note).strip()
    if verb == "note" and not note:
        raise Invalid("The note is empty.")
    with _acting:
        problem = find_problem(site, problem_id)
        latest, action = find_alert(site, problem.summary.latest_alert_id), _action(problem, verb)
        event = Event(site.now, action, who, note, problem.size if action == "acknowledged" else Size())
        is_repeat = any((last.by, last.note) == (who, note) for last in problem.status.history[-1:])
        if action != "noted" or (note and not is_repeat):
            site.stores.problems.history.add([(problem_id, latest.service, event)])
        if action == "resolved":
            site.alerting.outbox.on_resolved(latest, event)
    return problem_rows(site, [find_problem(site, problem_id)])[0]


def _action(problem: Problem, verb: Verb) -> Action:
    """Asking for the state that a problem already has only adds the note."""
    state = problem.status.state
    if verb == "acknowledge" and state == "resolved":  # it would hide that the problem came back
        raise Invalid("This problem was resolved. Reopen it to acknowledge it.")
    if verb == "acknowledge" and problem.status.needs_someone(problem.size):
        return "acknowledged"
    if verb == "resolve" and state != "resolved":
        return "resolved"
    return "reopened" if verb == "reopen" and state != "open" else "noted"
