"""The activity log: who did what."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from loopwatch_alerts.model.activity import ActivityEntry
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.erasures import name_digest
from loopwatch_dashboards.queries.silences import SilenceRow, silence_row
from loopwatch_dashboards.site import Site

MAX_ACTIONS = 200


class ActionRow(Struct, frozen=True):
    """One entry of the activity log."""

    at: str | None
    by: str
    what: str
    service: str | None  # None if the action named no service, or the service was erased
    silence: SilenceRow | None
    alert_id: str | None  # of a stopped run, unless it has expired or was erased
    trace_id: str | None


def latest_actions(site: Site) -> list[ActionRow]:
    actions = sorted(site.stores.activity.all().values(), key=lambda action: -action.at)[:MAX_ACTIONS]
    names: dict[int | None, str] = {
        name_digest(row["service"]): row["service"] for row in site.stores.browse.services()
    }
    silences = site.stores.silences.some(_shown_silence_ids(site, actions))
    alerts = site.stores.alerts.by_id(action.alert_id for action in actions if action.alert_id)
    return [
        ActionRow(
            timestamp(action.at),
            action.by,
            action.what,
            names.get(action.service_digest),
            silence_row(silence) if silence else None,
            alert.id if alert else None,
            alert.trace_id if alert else None,
        )
        for action in actions
        for silence, alert in [(silences.get(action.silence_id), alerts.get(action.alert_id))]
    ]


def _shown_silence_ids(site: Site, actions: Sequence[ActivityEntry]) -> Iterator[str]:
    """A silence that names a service is left out once that service has been erased."""
    index = site.stores.erasures.follow()
    index.refresh()
    erased = [each.subject for each in index.erasures.values() if each.subject.kind == "service"]
    for action in actions:
        if action.silence_id and not any(
            each.name == action.service_digest and action.at <= each.at for each in erased
        ):
            yield action.silence_id
