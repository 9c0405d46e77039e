"""Acknowledges alerts, undoes that, and adds notes to them. Their problems follow."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.problems import Action, HistoryEvent
from loopwatch_alerts.store.acknowledgements import AlertStanding
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.actions.outdated import require_current
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows, find_alert
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.site import Site

Verb = Literal["acknowledge", "unacknowledge"]
_ACTIONS: dict[str, Action] = {"acknowledge": "acknowledged", "unacknowledge": "unacknowledged", "note": "noted"}


class Outcome(NamedTuple):
    changed: int
    left: int  # alerts that were left alone, since someone acted on them after `as_of`


def act_on_alert(
    site: Site, alert_id: str, verb: Verb | Literal["note"], who: str, note: str = "", as_of: int | None = None
) -> AlertRow:
    """`as_of` is the `current_revision` of the person's page. Raises `Outdated` if what came later matters."""
    alert, event = find_alert(site, alert_id), _event(site, verb, who, note)
    if verb == "note" and not event.note:
        raise Invalid("The note is empty.")
    stored = site.stores.acknowledgements
    with site.stores.problems.lock:
        found = stored.standings([alert_id]) if verb != "note" else []
        if any(each.is_acknowledged != (verb == "acknowledge") for each in found):
            if as_of is not None:
                require_current(event.action, site.stores.problems.history.since(alert.problem_id, as_of), "problem")
                require_current(event.action, stored.history.since(alert_id, as_of), "alert")
            _store(site, found, event)
        elif event.note:
            # A page offers only what would change something, so from a page this is a colleague's work repeated.
            _add_note(site, alert, event if found and as_of is None else replace(event, action="noted"))
    return alert_rows(site, [alert])[0]


def act_on_matching(
    site: Site, wanted: AlertFilter, verb: Verb, who: str, note: str = "", as_of: int | None = None
) -> Outcome:
    with site.stores.problems.lock:
        standings = ("waiting",) if verb == "acknowledge" else ("own", "covered")
        found = [each for each in site.stores.acknowledgements.matching(wanted) if each.standing in standings]
        seen = [each for each in found if as_of is None or max(each.own_revision, each.problem_revision) <= as_of]
        _store(site, seen, _event(site, verb, who, note))
    return Outcome(len(seen), len(found) - len(seen))


def _store(site: Site, alerts: list[AlertStanding], event: HistoryEvent) -> None:
    stored = site.stores.acknowledgements
    (stored.acknowledge if event.action == "acknowledged" else stored.undo)(alerts, event)


def _add_note(site: Site, alert: Alert, event: HistoryEvent) -> None:
    history = site.stores.acknowledgements.history
    if all((last.by, last.note) != (event.by, event.note) for last in history.of([alert.id]).get(alert.id, [])[-1:]):
        history.add([(alert.id, alert.service, event)])


def _event(site: Site, verb: str, who: str, note: str) -> HistoryEvent:
    return HistoryEvent(site.now, _ACTIONS[verb], who, printable(note).strip())
