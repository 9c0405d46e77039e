"""The activity log: who did what."""

from msgspec import Struct

from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.erasures import name_digest
from loopwatch_dashboards.site import Site

MAX_ACTIONS = 200


class ActionRow(Struct, frozen=True):
    """One entry of the activity log."""

    at: str | None
    by: str
    what: str
    service: str | None  # None if the action named no service, or the service was erased


def latest_actions(site: Site) -> list[ActionRow]:
    actions = sorted(site.stores.activity.all().values(), key=lambda action: -action.at)[:MAX_ACTIONS]
    names: dict[int | None, str] = {
        name_digest(row["service"]): row["service"] for row in site.stores.browse.services()
    }
    return [
        ActionRow(timestamp(action.at), action.by, action.what, names.get(action.service_digest)) for action in actions
    ]
