"""Who did what."""

from msgspec import Struct

from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.erasures import name_digest
from loopwatch_dashboards.site import Site

MAX_ACTIONS = 200


class ActionRow(Struct, frozen=True):
    at: str | None
    by: str
    what: str
    service: str | None  # None also once it has been erased


def latest_actions(site: Site) -> list[ActionRow]:
    actions = sorted(site.stores.activity.all().values(), key=lambda each: -each.at)[:MAX_ACTIONS]
    names: dict[int | None, str] = {
        name_digest(row["service"]): row["service"] for row in site.stores.browse.services()
    }
    return [ActionRow(timestamp(each.at), each.by, each.what, names.get(each.service_digest)) for each in actions]
